//! What the broker does as time passes, and not because a message came.

use std::sync::Arc;
use std::time::Duration;

use super::chores::step_through;
use super::router::{Asked, LockedImage, Router};
use super::subscribing::remove_spent;
use super::vpn::{Resources, Vpn};
use super::work::Work;
use crate::cache::{Cache, Position};
use crate::clock::{self, Millis};

const TICK: Duration = Duration::from_millis(50);
/// Steps of the caches looked at in one tick: all of a small cache, and a million images in a second.
const STEPS_PER_TICK: usize = 128;
/// Connections that are rebalanced before others get a turn.
const CONNECTIONS_AT_ONCE: usize = 256;

/// One VPN's upkeep. It takes the time as an argument, and works a turn at a time.
pub struct Upkeep {
    vpn: Arc<Vpn>,
    /// How far the caches have been looked through for ages and unanswered recap requests.
    position: Position,
    steps_left: usize,
    /// Subjects that hold messages for a second line, whose wait may be over.
    waiting: Vec<Box<[u8]>>,
}

impl Upkeep {
    pub fn new(vpn: Arc<Vpn>) -> Self {
        Self { vpn, position: Position::default(), steps_left: 0, waiting: Vec::new() }
    }

    /// Runs until it is dropped.
    pub async fn run(mut self) {
        let shared = self.vpn.routing.shared.clone();
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut replays = tokio::task::JoinSet::new();
        loop {
            for replay in self.vpn.new_replays.lock().drain(..) {
                let vpn = self.vpn.clone();
                replays.spawn(async move {
                    replay.run(&vpn.routing, &vpn.resources.history_readers).await
                });
            }
            while let Some(ended) = replays.try_join_next() {
                ended.expect("a replay has panicked");
            }
            if self.do_some(clock::now()) {
                shared.has_chores.notify_one();
                tokio::task::yield_now().await;
            }
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(clock::now()),
                () = shared.has_chores.notified() => {}
            }
        }
    }

    /// Notes that it is time for another round.
    pub fn tick(&mut self, now: Millis) {
        self.vpn.routing.recaps.expire(now);
        self.vpn.durables.tidy();
        self.steps_left = STEPS_PER_TICK;
        if self.waiting.is_empty() {
            let caches = self.vpn.caches().all.iter();
            self.waiting = caches.flat_map(|cache| cache.waiting_subjects(now)).collect();
        }
        self.vpn.publish_events(now);
    }

    /// Does a turn's worth of what is due. Returns whether there is more.
    pub fn do_some(&mut self, now: Millis) -> bool {
        self.release_some(now)
            | self.vpn.chores.do_some(&self.vpn.routing, now)
            | remove_spent(&self.vpn)
            | self.sweep(now)
    }

    fn release_some(&mut self, now: Millis) -> bool {
        if !self.waiting.is_empty() {
            self.vpn.maintain(now, |router| {
                while let Some(subject) =
                    self.waiting.pop_if(|_| !router.fanout.touched.work.is_enough())
                {
                    router.release_overdue(&subject);
                }
            });
        }
        !self.waiting.is_empty()
    }

    fn sweep(&mut self, now: Millis) -> bool {
        if self.steps_left == 0 {
            return false;
        }
        let routing = &self.vpn.routing;
        let is_heard = routing.routes.read().has_recap_listeners();
        let has_work = |cache: &Cache| {
            let settings = &cache.settings;
            let ages = [settings.stale_after, settings.lifetime, settings.crossed_after]
                != [Duration::ZERO; 3];
            (ages && cache.subjects() > 0) || (is_heard && cache.suspects() > 0)
        };
        if !self.vpn.caches().all.iter().any(has_work) {
            self.steps_left = 0;
        }
        let mut work = Work::default();
        while self.steps_left > 0 && !work.is_enough() {
            let next = step_through(routing, self.position, now, &mut work, |router, at| {
                router.age(LockedImage { locked: at.locked, ..at });
                if is_heard {
                    ask_again(router, at);
                }
            });
            self.position = next.unwrap_or_default();
            self.steps_left = if next.is_some() { self.steps_left - 1 } else { 0 };
        }
        self.steps_left > 0
    }
}

fn ask_again(router: &mut Router<'_>, LockedImage { locked, slot, .. }: LockedImage<'_, '_>) {
    let now = router.now();
    let Some(image) = locked.image(slot) else { return };
    let is_due = |_: &_| router.routing.recaps.is_due(image, now);
    let Some(reason) = image.suspicion().filter(is_due) else { return };
    if let Asked::Now | Asked::NobodyListens = router.ask_for_recap(image.subject(), reason.name())
    {
        locked.note_asked(slot, now, true);
    }
}

/// Takes back memory and disk from backlogs that had them before they became scarce. It runs until
/// it is dropped.
pub async fn share_out(resources: &Resources, vpns: &[Arc<Vpn>]) {
    loop {
        tokio::time::sleep(TICK).await;
        let excess = resources.disk.take_spill_excess();
        if excess == 0 && !resources.memory.is_short() {
            continue;
        }
        let connections: Vec<_> = vpns.iter().flat_map(|vpn| vpn.connections()).collect();
        let mut on_disk = Vec::new();
        for connections in connections.chunks(CONNECTIONS_AT_ONCE) {
            on_disk.extend(connections.iter().map(|each| (each.outbox.rebalance(), &each.outbox)));
            tokio::task::yield_now().await;
        }
        let largest = on_disk.into_iter().max_by_key(|&((bytes, _), _)| bytes);
        if let Some(((_, backlog), outbox)) = largest.filter(|_| excess > 0) {
            outbox.shed(backlog, excess);
        }
    }
}
