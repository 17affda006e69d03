//! One run of the simulation: a broker, its clients, and the seed that decides who acts next.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::disk::{Disk, FaultyFiles};
use super::feed::Feed;
use super::orders::Orders;
use super::past::Past;
use super::subscriber::Subscriber;
use crate::broker::admin::Admin;
use crate::broker::pause::Pause;
use crate::broker::upkeep::Upkeep;
use crate::broker::{Account, Client, Counter, Hello, Import, Message, Resources, Tag, Vpn};
use crate::cache::{Cache, Caches, Position, Reason, SavedImage};
use crate::clock::{self, MILLISECOND, Millis};
use crate::settings::{self, Flow, Limits, Settings};
use crate::store::disk::Use;
use crate::store::spill::SpillStore;

const STEPS: usize = 1500;
const MAX_SUBSCRIBERS: usize = 6;

/// What a run is set up with.
#[derive(Clone)]
pub struct Conditions {
    pub flow: Flow,
    pub max_buffer_memory: u64,
    /// One disk call in this many fails; none if zero.
    pub fault_rate: u32,
    /// The options that subscribers choose from.
    pub kinds: &'static [&'static str],
    /// The cache keeps history, and most of those who take images begin there.
    pub has_history: bool,
}

/// How often things happened, so that a test can tell that it has tried them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub spilled: u64,
    pub dropped: u64,
    pub conflated: u64,
    pub publisher_waits: u64,
    pub restarts: u64,
    pub orders: u64,
    /// Subscriptions that began in history and went live.
    pub caught_up: u64,
}

/// What a restart replaces.
struct Node {
    vpn: Arc<Vpn>,
    admin: Admin,
    upkeep: Upkeep,
    publisher: Client,
    /// The publisher's wait, and when it began.
    pause: Option<(Pause, Millis)>,
    subscribers: Vec<Subscriber>,
    past: Option<Past>,
}

pub struct World<'a> {
    conditions: Conditions,
    totals: &'a mut Totals,
    random: Rng,
    now: Millis,
    folder: TempDir,
    resources: Arc<Resources>,
    disk: Arc<Mutex<Disk>>,
    store: SpillStore,
    feed: Feed,
    orders: Orders,
    node: Node,
}

impl Node {
    fn start(
        conditions: &Conditions,
        folder: &TempDir,
        resources: &Arc<Resources>,
        now: Millis,
    ) -> Self {
        let cache = settings::Cache {
            stale_after: Duration::from_millis(60),
            lifetime: Duration::from_millis(150),
            ..Default::default()
        };
        let caches = Caches::new(vec![Cache::standard(cache)]);
        let settings = settings::Vpn { flow: conditions.flow.clone(), ..Default::default() };
        let vpn =
            Vpn::open("default", &settings, caches, folder.path(), resources.clone()).unwrap();
        Self {
            admin: Admin::new(vpn.clone(), Account::unrestricted("default")),
            upkeep: Upkeep::new(vpn.clone()),
            publisher: feed_handler(&vpn, now),
            pause: None,
            subscribers: Vec::new(),
            past: conditions.has_history.then(|| Past::start(&vpn)),
            vpn,
        }
    }
}

/// It listens for recap requests, so its images turn suspect when it goes.
fn feed_handler(vpn: &Arc<Vpn>, now: Millis) -> Client {
    let mut client = Client::inside(vpn, Hello::default());
    client
        .subscribing(now, |edit| edit.subscribe(Tag::from_slice(b"1"), b"$RECAP.>", None))
        .unwrap();
    client
}

impl<'a> World<'a> {
    pub fn new(seed: u64, conditions: Conditions, totals: &'a mut Totals) -> Self {
        let mut random = Rng::with_seed(seed);
        let now = 1_000_000;
        clock::pretend(now * MILLISECOND);
        let folder = tempfile::tempdir().unwrap();
        let limits =
            Limits { max_buffer_memory: conditions.max_buffer_memory, ..Limits::default() };
        let resources = Resources::new(&Settings {
            data_dir: folder.path().into(),
            limits,
            ..Settings::default()
        });
        let disk =
            Arc::new(Mutex::new(Disk { fault_rate: conditions.fault_rate, ..Disk::default() }));
        let files = Box::new(FaultyFiles(disk.clone(), random.fork()));
        let node = Node::start(&conditions, &folder, &resources, now);
        Self {
            store: SpillStore::new(files, resources.disk.clone()),
            feed: Feed::new(random.fork()),
            orders: Orders::new(random.fork(), &node.vpn, now),
            conditions,
            totals,
            random,
            now,
            folder,
            resources,
            disk,
            node,
        }
    }

    pub fn run(mut self) {
        for _ in 0..STEPS {
            self.step();
        }
        self.disk.lock().fault_rate = 0;
        // The first subscription of each connection keeps its window shut, and holds up no other.
        for first in [1, 0] {
            self.drain(first);
            for subscriber in &mut self.node.subscribers {
                subscriber.assert_final(first, &self.node.admin, &self.feed);
            }
        }
        self.totals.orders += self.orders.assert_final(&self.node.vpn, self.now);
        self.store.delete_unused();
        assert!(self.disk.lock().files.is_empty(), "a drained queue keeps files");
        self.stop_node();
        let Self { node, resources, .. } = self;
        drop(node);
        assert_eq!((resources.disk.used(Use::Spill), resources.memory.used()), (0, 0));
    }

    fn step(&mut self) {
        self.now += self.random.u64(..3);
        clock::pretend(self.now * MILLISECOND);
        if let Some(past) = &mut self.node.past {
            self.totals.caught_up += past.step(&self.node.vpn, &mut self.random);
        }
        let Self { random, node, feed, .. } = self;
        let now = self.now;
        // Those at the end of the list are hardly ever chosen.
        let count = node.subscribers.len().max(1);
        let subscriber = node.subscribers.get_mut(random.usize(..count).min(random.usize(..count)));
        match (random.u32(..1000), subscriber) {
            (0, _) if random.bool() => self.restart(),
            (1..3, _) => node.publisher = feed_handler(&node.vpn, now),
            (3..10, _) => _ = node.admin.delete_images(&feed.withdraw()).unwrap(),
            (10..30, _) if count < MAX_SUBSCRIBERS => self.add_subscriber(),
            (30..40, Some(subscriber)) => {
                subscriber.unsubscribe_any(random, now);
                let subject = random.choice(Vec::from_iter(Feed::subjects())).unwrap();
                let kind = random.choice(self.conditions.kinds).unwrap();
                subscriber.subscribe(
                    &Past::vary(node.past.as_ref(), kind, random),
                    &subject,
                    now,
                    feed,
                );
            }
            (40..70, _) => {
                node.upkeep.tick(now);
                while node.upkeep.do_some(now) {}
            }
            (70..100, _) => self.orders.step(&node.vpn, now),
            (100..270, _) => _ = self.resources.spiller.step(&mut self.store),
            (270..480, Some(subscriber)) => _ = subscriber.read(random.usize(1..40), now, feed),
            (480..580, Some(subscriber)) => _ = subscriber.acknowledge(|_| random.u8(..4) > 0),
            _ => self.publish(),
        }
    }

    fn add_subscriber(&mut self) {
        let mut subscriber = Subscriber::new(&self.node.vpn, self.random.fork());
        let patterns = match self.random.u8(..5) {
            0 | 1 => Feed::subjects().collect(),
            2 => vec!["md.quote.*".into(), "md.book.1".into()],
            _ => vec!["md.>".into()],
        };
        let mut kind = self.random.choice(self.conditions.kinds).unwrap();
        for pattern in patterns {
            let varied = Past::vary(self.node.past.as_ref(), kind, &mut self.random);
            subscriber.subscribe(&varied, &pattern, self.now, &self.feed);
            if self.random.u8(..4) == 0 {
                kind = self.random.choice(self.conditions.kinds).unwrap();
            }
        }
        self.node.subscribers.push(subscriber);
    }

    fn publish(&mut self) {
        let Node { publisher, pause, .. } = &mut self.node;
        if let Some((wait, began)) = pause {
            let waited = Duration::from_millis(self.now - *began);
            if wait
                .next_nap(publisher.connection(), &self.conditions.flow, waited, self.now)
                .is_some()
            {
                return;
            }
        }
        publisher.batch(self.now, |batch| {
            for (subject, payload) in self.feed.next_messages() {
                // A message with a reply subject is never conflated.
                let reply = if self.random.u8(..20) == 0 { &b"back"[..] } else { &[] };
                let message = Message::new(subject.as_bytes(), payload.as_bytes());
                batch.publish(Message { reply, ..message }).unwrap();
            }
        });
        publisher.connection().outbox.pull_all(self.now, |_| true);
        *pause = publisher.take_pause().map(|pause| (pause, self.now));
    }

    /// The images are saved and come back suspect, and every client has to connect again.
    fn restart(&mut self) {
        let mut records = Vec::new();
        self.node.vpn.export(Position::default(), usize::MAX, |_, _| true, &mut records);
        self.stop_node();
        self.node = Node::start(&self.conditions, &self.folder, &self.resources, self.now);
        let how = Import { mark: Some(Reason::Restart), replace: false };
        for image in SavedImage::read_all(&records).unwrap() {
            assert!(self.node.vpn.maintain(self.now, |router| router.import(&image, how)).unwrap());
        }
        self.totals.restarts += 1;
    }

    fn stop_node(&mut self) {
        self.orders.disconnect();
        self.node.subscribers.clear();
        self.node.past = None;
        self.node.vpn.new_replays.lock().clear();
        self.node.vpn.close();
        let count = |counter| self.node.vpn.monitor().count(counter);
        self.totals.spilled += count(Counter::Spilled);
        self.totals.dropped += count(Counter::Dropped);
        self.totals.conflated += count(Counter::Conflated);
        self.totals.publisher_waits += count(Counter::PublisherWaits);
    }

    /// Lets everyone read all that there is, and acknowledge from subscription `first` on.
    fn drain(&mut self, first: usize) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            self.now += 100;
            let mut is_busy = self.resources.spiller.step(&mut self.store);
            if let Some(past) = &mut self.node.past {
                is_busy |= past.step_all(&self.node.vpn, &mut self.totals.caught_up);
            }
            is_busy |= self.node.publisher.connection().outbox.pull_all(self.now, |_| true);
            for subscriber in &mut self.node.subscribers {
                is_busy |= subscriber.read(50, self.now, &self.feed);
                is_busy |= subscriber.acknowledge(|place| place >= first);
            }
            quiet_rounds = if is_busy { 0 } else { quiet_rounds + 1 };
        }
    }
}
