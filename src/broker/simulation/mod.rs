//! A seeded simulation of the broker, with no sockets, no clock and a disk that fails.
//!
//! A feed publishes and backs off, subscribers with any options and views join, stall and read, time passes, the
//! spill thread runs at random, and now and then the broker restarts. Each subscription checks after
//! every delivery that its picture is right or that it has been told otherwise, and at the end that
//! it equals the cache. `TICKWELL_SEEDS` sets how many seeds each test runs.

mod checker;
mod disk;
mod feed;
mod orders;
mod past;
mod subscriber;
mod view;
mod world;

use std::time::Duration;

use self::world::{Conditions, Totals, World};
use crate::settings::{Flow, Limits};

/// Those that never conflate come first.
const KINDS: &[&str] = &[
    "image",
    "image,window=5",
    "image,ack=dups_ok,window=30",
    "image,ack=dups_ok,window_bytes=600",
    "full",
    "full,window_bytes=100",
    "live",
    "live,window=3",
    "image,conflate",
    "image,conflate,window=2",
    "image,interval=20ms",
    "full,conflate",
];
const UNCONFLATED: usize = 8;

/// Names the seed of a run that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("this was seed {}", self.0);
        }
    }
}

fn simulate(conditions: &Conditions) -> Totals {
    let mut totals = Totals::default();
    for seed in 0..std::env::var("TICKWELL_SEEDS").map_or(6, |seeds| seeds.parse().unwrap()) {
        let _named = Seed(seed);
        let mut conditions = conditions.clone();
        conditions.flow.max_connection_buffer_size = [1, 700, 4096][seed as usize % 3];
        World::new(seed, conditions, &mut totals).run();
    }
    totals
}

fn with_flow(flow: Flow) -> Conditions {
    let max_buffer_memory = Limits::default().max_buffer_memory;
    Conditions { flow, max_buffer_memory, fault_rate: 0, kinds: KINDS, has_history: false }
}

fn small_queue() -> Flow {
    Flow {
        max_persistent_store_size: Some(20_000),
        enable_publisher_slowdown: false,
        ..Flow::default()
    }
}

#[track_caller]
fn assert_losses_are_mended(conditions: &Conditions) {
    let totals = simulate(conditions);
    assert!(totals.spilled > 0 && totals.dropped > 0 && totals.conflated > 0, "{totals:?}");
}

#[test]
fn with_room_on_disk_nothing_is_lost() {
    let totals = simulate(&with_flow(Flow::default()));
    assert!(totals.spilled > 0 && totals.conflated > 0 && totals.orders > 0, "{totals:?}");
    assert!(totals.restarts > 0 && totals.dropped == 0, "{totals:?}");
}

#[test]
fn those_who_join_from_random_times_find_no_gap_and_no_duplicate() {
    let totals = simulate(&Conditions { has_history: true, ..with_flow(Flow::default()) });
    assert!(totals.caught_up > 50 && totals.dropped == 0, "{totals:?}");
}

#[test]
fn backing_off_keeps_a_small_queue_from_dropping() {
    let flow = Flow {
        max_persistent_store_size: Some(80_000),
        publish_wait: Duration::from_millis(1),
        ..Flow::default()
    };
    let totals = simulate(&Conditions { kinds: &KINDS[..UNCONFLATED], ..with_flow(flow) });
    assert!(totals.publisher_waits > 0 && totals.dropped == 0, "{totals:?}");
}

#[test]
fn dropping_the_newest_is_told_and_mended() {
    assert_losses_are_mended(&with_flow(small_queue()));
}

#[test]
fn dropping_the_oldest_is_told_and_mended() {
    assert_losses_are_mended(&with_flow(Flow { drop_oldest_message: true, ..small_queue() }));
}

#[test]
fn without_a_disk_overflow_is_told_and_mended() {
    for drop_oldest_message in [false, true] {
        let flow = Flow { store_message_to_disk: false, drop_oldest_message, ..Flow::default() };
        let totals = simulate(&with_flow(flow));
        assert!(totals.spilled == 0 && totals.dropped > 0, "{totals:?}");
    }
}

#[test]
fn torn_writes_and_damaged_reads_are_told_and_mended() {
    assert_losses_are_mended(&Conditions { fault_rate: 25, ..with_flow(Flow::default()) });
}

#[test]
fn with_no_memory_for_names_or_deltas_images_stand_in() {
    for drop_oldest_message in [false, true] {
        let roomy = with_flow(Flow { drop_oldest_message, ..small_queue() });
        assert_losses_are_mended(&Conditions {
            max_buffer_memory: 16_384,
            fault_rate: 50,
            ..roomy
        });
    }
}
