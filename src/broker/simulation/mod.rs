//! A seeded simulation of the broker, with no sockets, no clock and a disk that fails.
//!
//! A feed publishes, subscribers of every kind join, stall and read, and the spill thread runs at
//! random. Each subscriber checks after every delivery that its picture is right or that it has
//! been told otherwise, and at the end that it equals the cache.

mod feed;
mod subscriber;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use self::feed::Feed;
use self::subscriber::Subscriber;
use super::admin::Admin;
use super::{Account, Client, Counter, Hello, Message, Resources, Vpn};
use crate::cache::{Cache, Caches};
use crate::settings::{self, Flow, Settings};
use crate::store::disk::Use;
use crate::store::spill::{Files, SpillStore};

const KINDS: [&str; 9] = [
    "image",
    "image,window=5",
    "image,ack=dups_ok,window=30",
    "image,conflate",
    "image,conflate,window=2",
    "image,interval=20ms",
    "full",
    "full,conflate",
    "live",
];

#[derive(Default)]
struct Disk {
    files: BTreeMap<u64, Vec<u8>>,
    /// One call in this many fails; none if zero.
    fault_rate: u32,
}

struct FaultyFiles(Arc<Mutex<Disk>>, Rng);

impl FaultyFiles {
    fn fails(&mut self) -> bool {
        let rate = self.0.lock().fault_rate;
        rate > 0 && self.1.u32(..rate) == 0
    }
}

impl Files for FaultyFiles {
    fn write_at(&mut self, file: u64, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let torn = self.fails().then(|| self.1.usize(..bytes.len()));
        let files = &mut self.0.lock().files;
        let file = files.entry(file).or_default();
        let written = &bytes[..torn.unwrap_or(bytes.len())];
        let place = offset as usize..offset as usize + written.len();
        file.resize(file.len().max(place.end), 0);
        assert!(file[place.clone()].iter().all(|&byte| byte == 0), "a block is written over");
        file[place].copy_from_slice(written);
        if torn.is_some() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn read_at(&mut self, file: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.0.lock().files[&file][offset as usize..][..bytes.len()]);
        if self.fails() {
            bytes[self.1.usize(..bytes.len())] ^= 1;
        }
        Ok(())
    }

    fn remove(&mut self, file: u64) {
        self.0.lock().files.remove(&file);
    }
}

/// Returns the messages that were spilled, dropped and conflated.
fn simulate(seed: u64, flow: Flow, fault_rate: u32) -> [u64; 3] {
    let (mut random, folder) = (Rng::with_seed(seed), tempfile::tempdir().unwrap());
    let resources =
        Resources::new(&Settings { data_dir: folder.path().into(), ..Settings::default() });
    let disk = Arc::new(Mutex::new(Disk { fault_rate, ..Disk::default() }));
    let mut store =
        SpillStore::new(Box::new(FaultyFiles(disk.clone(), random.fork())), resources.disk.clone());
    let caches = Caches::new(vec![Cache::standard(Default::default())]);
    let settings = settings::Vpn { flow, ..Default::default() };
    let vpn = Vpn::open("default", &settings, caches, folder.path(), resources.clone()).unwrap();
    let admin = Admin::new(vpn.clone(), Account::unrestricted("default"));

    let (mut feed, mut publisher) =
        (Feed::new(random.fork()), Client::inside(&vpn, Hello::default()));
    let (mut subscribers, mut now) = (Vec::<Subscriber>::new(), 1_000_000);
    for _ in 0..1200 {
        now += random.u64(..3);
        match random.u32(..100) {
            0..2 if subscribers.len() < 6 => {
                let kind = KINDS[random.usize(..KINDS.len())];
                let pattern = ["md.>", "md.>", "md.quote.*", "md.book.1"][random.usize(..4)];
                let pattern = if kind == "live" { "md.>" } else { pattern };
                subscribers.push(Subscriber::join(&vpn, kind, pattern, &feed));
            }
            2 => _ = admin.delete_images(&feed.withdraw()).unwrap(),
            3..20 => _ = resources.spiller.step(&mut store),
            20..45 if !subscribers.is_empty() => {
                // Those at the end of the list hardly ever read.
                let chosen =
                    random.usize(..subscribers.len()).min(random.usize(..subscribers.len()));
                subscribers[chosen].read(random.usize(1..40), now, &feed);
            }
            _ => publisher.batch(now, |batch| {
                for (subject, payload) in feed.next_messages() {
                    // A message with a reply subject is never conflated.
                    let reply = if random.u8(..20) == 0 { &b"back"[..] } else { &[] };
                    let message = Message::new(subject.as_bytes(), payload.as_bytes());
                    batch.publish(Message { reply, ..message }).unwrap();
                }
            }),
        }
    }

    disk.lock().fault_rate = 0;
    for subscriber in &mut subscribers {
        for _ in 0..4 {
            now += 100;
            while subscriber.read(50, now, &feed) | resources.spiller.step(&mut store) {}
        }
        subscriber.assert_final(&admin, &feed, seed);
    }
    store.delete_unused();
    assert!(disk.lock().files.is_empty(), "seed {seed}: a drained queue keeps files");
    assert_eq!((resources.disk.used(Use::Spill), resources.memory.used()), (0, 0));
    [Counter::Spilled, Counter::Dropped, Counter::Conflated]
        .map(|counter| vpn.monitor().count(counter))
}

fn simulate_many(flow: &Flow, fault_rate: u32) -> [u64; 3] {
    let seeds = std::env::var("TICKWELL_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    let runs = (0..seeds).map(|seed| {
        let buffer = [1, 700, 4096][seed as usize % 3];
        simulate(seed, Flow { max_connection_buffer_size: buffer, ..flow.clone() }, fault_rate)
    });
    runs.fold([0; 3], |sum, run| [0, 1, 2].map(|n| sum[n] + run[n]))
}

fn small_queue() -> Flow {
    Flow { max_persistent_store_size: Some(30_000), ..Flow::default() }
}

#[test]
fn with_room_on_disk_nothing_is_lost() {
    let [spilled, dropped, conflated] = simulate_many(&Flow::default(), 0);
    assert!(spilled > 0 && conflated > 0);
    assert_eq!(dropped, 0);
}

#[test]
fn dropping_the_newest_is_told_and_mended() {
    assert!(simulate_many(&small_queue(), 0).iter().all(|&count| count > 0));
}

#[test]
fn dropping_the_oldest_is_told_and_mended() {
    let flow = Flow { drop_oldest_message: true, ..small_queue() };
    assert!(simulate_many(&flow, 0).iter().all(|&count| count > 0));
}

#[test]
fn without_a_disk_overflow_is_told_and_mended() {
    for drop_oldest_message in [false, true] {
        let flow = Flow { store_message_to_disk: false, drop_oldest_message, ..Flow::default() };
        let [spilled, dropped, _] = simulate_many(&flow, 0);
        assert!(spilled == 0 && dropped > 0);
    }
}

#[test]
fn torn_writes_and_damaged_reads_are_told_and_mended() {
    assert!(simulate_many(&Flow::default(), 25).iter().all(|&count| count > 0));
}
