//! The link's task: what it waits for, and what it makes of time, beats and reconnects.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::Subscriber;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tokio_util::task::AbortOnDropHandle;

use super::instance::Instance;
use super::ledger::{Full, Ledger, SILENCE};
use super::view::View;
use super::wire::{Beat, DIRECT, OriginId};
use super::{Input, Shared};
use crate::broker::options::Options;
use crate::broker::{Client, EVENT_PREFIX, Hello, RECAP_PREFIX, Session, is_reserved};
use crate::cache::Reason;
use crate::clock::{self, Millis};
use crate::settings::{Flow, MIB};
use crate::subject;

pub const TICK: Duration = Duration::from_millis(50);
const BEAT_INTERVAL: Millis = 250;
/// Bytes of messages kept for a bus that is away or slow. Past them the oldest are dropped.
const MAX_UNSENT: u64 = 32 * MIB;
const LEAVING_PATIENCE: Duration = Duration::from_secs(2);
const INPUTS_AT_ONCE: usize = 256;

pub struct Link {
    pub(super) shared: Arc<Shared>,
    pub(super) client: Client,
    pub(super) exports: Session,
    /// Messages taken from `exports` so far.
    pub(super) exported: u64,
    /// `exports` still holds what was published while the node was cut off.
    pub(super) backlog: bool,
    pub(super) lanes: Vec<Subscriber>,
    /// At least this many of the messages received no longer wait in `lanes`.
    pub(super) dealt_with: u64,
    pub(super) ledger: Ledger,
    /// In the order of the VPN's caches.
    pub(super) instances: Vec<Instance>,
    inputs: mpsc::Receiver<Input>,
    connection: Option<u64>,
    beats: u64,
    next_beat: Millis,
    _tasks: [AbortOnDropHandle<()>; 3],
}

impl Link {
    pub(super) async fn open(
        shared: Arc<Shared>,
        inputs: mpsc::Receiver<Input>,
    ) -> anyhow::Result<Self> {
        let id = (getrandom::u64()? | DIRECT).max(DIRECT + 1);
        let (bus, own_lanes) = (&shared.connection.client, &shared.carried.lanes);
        let recaps = own_lanes.iter().map(|lane| format!("{}{lane}", subject::text(RECAP_PREFIX)));
        let voice: Vec<_> = recaps.chain([format!("{}>", subject::text(EVENT_PREFIX))]).collect();
        let (mut lanes, mut control) = (Vec::new(), Vec::new());
        for lane in own_lanes {
            lanes.push(bus.subscribe(lane.clone()).await?);
        }
        let internal =
            [format_args!("beat"), format_args!("to.{id:x}.*")].map(|s| shared.internal(s));
        for subject in internal.into_iter().chain(voice.clone()) {
            control.push(bus.subscribe(subject).await?);
        }
        let mut client = shared.connect_inside();
        let flow = Flow {
            max_connection_buffer_size: MAX_UNSENT,
            store_message_to_disk: false,
            drop_oldest_message: true,
            enable_publisher_slowdown: false,
            ..Flow::default()
        };
        let exports =
            client.open(b"bus"[..].into(), "bus", Some(Options::default()), Some(flow))?;
        for pattern in own_lanes.iter().chain(&voice) {
            client.follow(&exports, pattern.as_bytes())?;
        }
        let (reading, writing, name) =
            (shared.clone(), shared.clone(), &shared.vpn.resources.node_name);
        let asked = shared.internal(format_args!("ask.node.{name}.>"));
        let _tasks = [
            spawn(async move { reading.pass_on(control, |m| Some(Input::Control(m))).await }),
            spawn(async move { writing.connection.write(&writing.vpn).await }),
            shared.take_requests(vec![format!("$CACHE.{name}"), asked]),
        ];
        let caches = 0..shared.vpn.caches().all.len();
        let link = Self {
            ledger: Ledger::new(shared.space, id, own_lanes),
            instances: caches.map(|n| Instance::new(&shared, n, clock::now())).collect(),
            shared: shared.clone(),
            client,
            exports,
            exported: 0,
            dealt_with: 0,
            backlog: false,
            lanes,
            inputs,
            connection: None,
            beats: 0,
            next_beat: 0,
            _tasks,
        };
        link.show();
        Ok(link)
    }

    pub async fn run(mut self) {
        let (shared, connection) = (self.shared.clone(), self.client.connection().clone());
        let (mut ticks, mut inputs, mut turn) = (tokio::time::interval(TICK), Vec::new(), 0);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let may_send = self.connection.is_some() && shared.connection.has_room();
            let (lanes, turn) = (&mut self.lanes, &mut turn);
            let arrival = std::future::poll_fn(|context| Self::poll_lanes(lanes, turn, context));
            tokio::select! {
                () = shared.context.stop.cancelled() => return self.leave().await,
                (lane, message) = arrival => {
                    self.import(lane, Some(message)).await;
                    self.check_connection().await;
                    tokio::task::yield_now().await;
                }
                () = connection.outbox.wait(), if may_send => self.export_some(),
                () = shared.connection.drained.notified(), if !may_send => {}
                _ = self.inputs.recv_many(&mut inputs, INPUTS_AT_ONCE) => self.take(&mut inputs).await,
                _ = ticks.tick() => self.tick().await,
            }
        }
    }

    async fn take(&mut self, inputs: &mut Vec<Input>) {
        self.catch_up().await;
        self.check_connection().await;
        let (now, mut requests) = (clock::now(), Vec::new());
        for input in inputs.drain(..) {
            match input {
                Input::Control(message) => self.control(&message, now),
                Input::Request(request) => requests.push(request),
            }
        }
        self.answer(requests, now).await;
    }

    fn control(&mut self, message: &async_nats::Message, now: Millis) {
        let payload = &message.payload;
        let read = match message.subject.rsplit('.').next() {
            _ if is_reserved(message.subject.as_bytes()) => return self.import_voice(message, now),
            Some("beat") => serde_json::from_slice(payload).map(|beat| self.hear(beat, now)),
            Some("copy") => serde_json::from_slice(payload).map(|r| self.answer_page_request(&r)),
            _ => return self.take_piece(payload, now),
        };
        if let Err(error) = read {
            self.shared.refuse(&message.subject, &error.to_string());
        }
    }

    fn hear(&mut self, beat: Beat, now: Millis) {
        let (origin, node, leaving) = (beat.origin, beat.node.clone(), beat.leaving);
        let is_token = |name: &str| subject::is_literal(name.as_bytes()) && !name.contains('.');
        let names_are_tokens =
            is_token(&node) && beat.instances.iter().all(|i| is_token(&i.cluster));
        if origin <= DIRECT || origin == self.ledger.id || !names_are_tokens {
            return self.shared.refuse("", "a beat is malformed");
        }
        let monitor = self.shared.vpn.monitor();
        let limit = |Full(limit)| monitor.limit(limit, || json!({"peer": node}));
        self.ledger.learn_lanes(&beat.lanes).unwrap_or_else(limit);
        let Ok(found) = self.ledger.hear(beat, now).map_err(limit) else { return };
        if found.is_new {
            self.beat(false, now);
        }
        found.lanes_with_loss.into_iter().for_each(|lane| self.lose_in_lane(lane, now));
        if found.bus_gap {
            self.distrust(DIRECT, Reason::BusLoss, json!({"state": "gap", "peer": node}));
        }
        if found.distrust {
            let (reason, state) =
                if leaving { (Reason::PublisherGone, "left") } else { (Reason::BusLoss, "back") };
            self.distrust(origin, reason, json!({"state": state, "peer": node}));
        }
        self.show();
    }

    /// Marks the images whose last message came from `publisher`.
    fn distrust(&mut self, publisher: OriginId, reason: Reason, mut detail: serde_json::Value) {
        let vpn = &self.shared.vpn;
        detail["suspect"] =
            vpn.mark_suspect(reason, |_, image| image.publisher == publisher).into();
        vpn.monitor().raise("bus", || detail);
        self.instances.iter_mut().for_each(|instance| instance.restart_copy(clock::now()));
    }

    /// Whether something has happened that [`Self::check_connection`] will take for a loss.
    pub(super) fn may_have_lost(&self) -> bool {
        let connection = &self.shared.connection;
        connection.current() != self.connection || connection.reports.dropped.load(Relaxed)
    }

    /// Marks the images, and answers nothing until [`Self::check_connection`] has seen to the rest.
    pub(super) fn suspend(&self) {
        if self.shared.last_tick.swap(0, Relaxed) != 0 {
            self.instances.iter().filter(|i| !i.lanes.is_empty()).for_each(Instance::distrust);
        }
    }

    /// Notices a reconnect, a drop inside the client library, or that this process stood still.
    async fn check_connection(&mut self) {
        let (shared, now) = (self.shared.clone(), clock::now());
        let (current, last) = (shared.connection.current(), self.connection);
        let cause = if current != last {
            let state = if current.is_some() { "connected" } else { "disconnected" };
            shared.vpn.monitor().raise("bus", || json!({"state": state}));
            state
        } else if shared.connection.reports.dropped.swap(false, Relaxed) {
            "slow-consumer"
        } else if current.is_some() && now >= shared.last_tick.load(Relaxed) + SILENCE {
            "stalled"
        } else {
            return shared.last_tick.store(now, Relaxed);
        };
        self.suspend();
        // An image from before the loss must not clear its mark.
        self.catch_up().await;
        let now = clock::now();
        self.connection = current;
        self.client.connection().outbox.set_writable(current.is_some());
        self.backlog = self.exports.gauges(now).is_some_and(|gauges| gauges.messages > 0);
        let may_have_peer = |i: &Instance, ledger: &Ledger| {
            current.is_some() && (current != last || i.best_peer(ledger, now).is_some())
        };
        self.lose(cause, |_| true, may_have_peer, now);
        if current.is_none() {
            let waiting = self.instances.iter_mut().filter(|i| i.recovery.is_some());
            waiting.for_each(|instance| instance.serve(cause, now));
            self.show();
        }
        self.ledger.excuse_silence(clock::now());
        shared.last_tick.store(clock::now(), Relaxed);
    }

    pub(super) fn lose_in_lane(&mut self, lane: usize, now: Millis) {
        let has_peer = |i: &Instance, ledger: &Ledger| i.best_peer(ledger, now).is_some();
        self.lose("gap", |instance| instance.lanes.contains(&lane), has_peer, now);
    }

    fn lose(
        &mut self,
        cause: &str,
        is_hit: impl Fn(&Instance) -> bool,
        may_have_peer: impl Fn(&Instance, &Ledger) -> bool,
        now: Millis,
    ) {
        let is_hit = |instance: &Instance| !instance.lanes.is_empty() && is_hit(instance);
        for instance in self.instances.iter_mut().filter(|instance| is_hit(instance)) {
            instance.lose(cause, may_have_peer(instance, &self.ledger), now);
        }
        self.show();
        self.instances.iter().filter(|instance| is_hit(instance)).for_each(Instance::distrust);
        self.next_beat = now;
    }

    async fn tick(&mut self) {
        // Beats that wait in the inbox are no silence.
        let (now, waiting) = (clock::now(), self.inputs.len());
        let mut inputs = (0..waiting).map_while(|_| self.inputs.try_recv().ok()).collect();
        self.take(&mut inputs).await;
        if self.connection.is_none() {
            return;
        }
        for id in self.ledger.expire(now) {
            let node = self.ledger.origins[&id].beat.as_ref().map(|beat| beat.node.clone());
            self.distrust(id, Reason::BusLoss, json!({"state": "silent", "peer": node}));
        }
        let was_recovering = self.recovering();
        for number in 0..self.instances.len() {
            if !self.backlog {
                self.instances[number].choose(&self.ledger, now);
            }
            while self.advance_copy(number, clock::now()) && clock::now() < now + BEAT_INTERVAL {
                tokio::task::yield_now().await;
                self.catch_up().await;
            }
        }
        if now >= self.next_beat || self.recovering() != was_recovering {
            self.beat(false, now);
            self.show();
        }
    }

    fn recovering(&self) -> Vec<bool> {
        self.instances.iter().map(|instance| instance.recovery.is_some()).collect()
    }

    fn beat(&mut self, leaving: bool, now: Millis) {
        let Some(connection) = self.connection else { return };
        (self.beats, self.next_beat) = (self.beats + 1, now + BEAT_INTERVAL);
        let on_the_bus = self.instances.iter().filter(|instance| !instance.lanes.is_empty());
        let beat = Beat {
            origin: self.ledger.id,
            node: self.shared.vpn.resources.node_name.clone(),
            connection,
            number: self.beats,
            lanes: self.shared.carried.lanes.clone(),
            sent: self.ledger.sent(),
            backlog: self.backlog,
            leaving,
            publishers_listen: self.shared.publishers_listen.load(Relaxed),
            instances: on_the_bus.map(Instance::standing).collect(),
        };
        let subject = self.shared.internal(format_args!("beat"));
        self.shared.connection.send(subject, None, json!(beat).to_string().into());
    }

    /// Brings the view up to date.
    fn show(&self) {
        let (own, name) =
            (self.instances.iter().map(Instance::standing), &self.shared.vpn.resources.node_name);
        let view = View::new(self.connection.is_some(), own.collect(), name, &self.ledger);
        self.shared.view.store(Arc::new(view));
    }

    async fn leave(mut self) {
        if self.connection.is_some() {
            // Clients are cut off by now, but may have been in the middle of a batch.
            let vpn = self.shared.vpn.clone();
            vpn.without_publishers(|| self.export_all(), |(), _| ());
            self.beat(true, clock::now());
            _ = tokio::time::timeout(LEAVING_PATIENCE, self.shared.connection.flush()).await;
        }
    }
}

impl Shared {
    /// A client whose plain session gets the broker's replies.
    pub(super) fn connect_inside(&self) -> Client {
        Client::inside(
            &self.vpn,
            Hello {
                protocol: "bus",
                name: "bus".into(),
                no_echo: true,
                reply_tag: Some(b"reply"[..].into()),
                is_bus: true,
                ..Hello::default()
            },
        )
    }
}

fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}
