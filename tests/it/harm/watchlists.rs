//! A connection with one subscription for each symbol.

use super::{publish_round, symbol, watch};
use crate::support::{Broker, Client, wait_until};

const SMALL_QUEUE: &str = "[flow]\nmax_connection_buffer_size = '64KiB'\n\
    max_persistent_store_size = '1MiB'\nenable_publisher_slowdown = false\n";

fn screen(broker: &Broker, options: &str, symbols: usize) -> Client {
    let mut screen = broker.client();
    watch(&mut screen, options, symbols);
    let last_event = if options.contains("image") { "end-of-images" } else { "start" };
    (0..symbols).for_each(|_| drop(screen.messages_until_event(last_event)));
    screen
}

/// Reads until every subscription has had `rounds` messages or been told of their loss, each at
/// its place. Returns how many were lost.
fn read_rounds(screen: &mut Client, symbols: usize, rounds: u64) -> u64 {
    let mut accounted_for = vec![0; symbols];
    let mut lost = 0;
    while accounted_for.iter().any(|&count| count < rounds) {
        let message = screen.message();
        let number: usize = message.sid.parse().unwrap();
        if message.event().is_some() {
            let dropped = message.json()["dropped"].as_u64().unwrap();
            accounted_for[number] += dropped;
            lost += dropped;
        } else {
            accounted_for[number] += 1;
            assert_eq!(message.subject, symbol(number));
            assert_eq!(message.json()["MdSeqNum"], accounted_for[number]);
        }
    }
    assert_eq!(accounted_for, vec![rounds; symbols]);
    lost
}

#[test]
fn a_stalled_watchlist_spills_into_a_few_files_and_loses_nothing() {
    let broker = Broker::start("limits.max_buffer_memory = '4MiB'");
    let mut screen = screen(&broker, "live", 2000);
    let mut feed = broker.client();
    (1..=10).for_each(|round| publish_round(&mut feed, 2000, "INITIAL", round));
    wait_until("the backlog is on disk", || broker.metric("tickwell_spill_bytes") > 4e6);
    let files = std::fs::read_dir(broker.data_dir().join("spill")).unwrap().count();
    assert!(files < 20, "{files} files");
    assert_eq!(read_rounds(&mut screen, 2000, 10), 0);
}

#[test]
fn each_subscription_is_told_its_own_losses_at_their_place() {
    for setting in ["", "drop_oldest_message = true", "store_message_to_disk = false"] {
        let broker = Broker::start(&format!("{SMALL_QUEUE}{setting}"));
        let mut screen = screen(&broker, "live", 200);
        let mut feed = broker.client();
        (1..=80).for_each(|round| publish_round(&mut feed, 200, "INITIAL", round));
        let lost = read_rounds(&mut screen, 200, 80);
        assert!(lost > 0, "{setting}");
        assert_eq!(broker.metric("tickwell_messages_dropped_total"), lost as f64, "{setting}");
    }
}

#[test]
fn each_picture_of_a_watchlist_is_mended_after_a_loss() {
    let broker = Broker::start(SMALL_QUEUE);
    let mut feed = broker.client();
    publish_round(&mut feed, 200, "INITIAL", 1);
    let mut screen = screen(&broker, "image", 200);
    (2..=80).for_each(|round| publish_round(&mut feed, 200, "QUOTE", round));
    let mut last_numbers = [1; 200];
    let mut is_told = [false; 200];
    let mut losses = 0;
    while last_numbers != [80; 200] || is_told.contains(&true) {
        let message = screen.message();
        let number: usize = message.sid.parse().unwrap();
        match message.event().as_deref() {
            Some("loss") => {
                is_told[number] = true;
                losses += 1;
            }
            Some("mended") => is_told[number] = false,
            Some(other) => panic!("an event {other}"),
            None => {
                let sequence = message.json()["MdSeqNum"].as_u64().unwrap();
                assert!(is_told[number] || sequence == last_numbers[number] + 1, "{message:?}");
                last_numbers[number] = sequence;
            }
        }
    }
    assert!(losses >= 200);
}

#[test]
fn a_subscription_whose_window_is_full_holds_up_no_other() {
    let broker = Broker::start("");
    let mut screen = screen(&broker, "window=2", 3);
    let mut feed = broker.client();
    (1..=50).for_each(|round| publish_round(&mut feed, 3, "INITIAL", round));
    let mut held = Vec::new();
    let mut received = [0; 3];
    let mut read_until = |screen: &mut Client, wanted: [u64; 3], held: &mut Vec<String>| {
        while received != wanted {
            let message = screen.message();
            let number: usize = message.sid.parse().unwrap();
            received[number] += 1;
            assert_eq!(message.json()["MdSeqNum"], received[number]);
            if number == 0 && wanted[0] == 2 {
                held.extend(message.reply);
            } else {
                screen.publish(&message.reply.unwrap(), "");
            }
        }
    };
    read_until(&mut screen, [2, 50, 50], &mut held);
    assert_eq!(screen.drain(), []);
    held.drain(..).for_each(|reply| screen.publish(&reply, ""));
    read_until(&mut screen, [50; 3], &mut held);
}

#[test]
fn watchlists_that_close_leave_nothing_behind() {
    let broker = Broker::start("");
    publish_round(&mut broker.client(), 500, "INITIAL", 1);
    let screens: Vec<_> = (0..8).map(|_| screen(&broker, "image", 500)).collect();
    assert_eq!(broker.metric("tickwell_subscriptions"), 4000.0);
    drop(screens);
    for gauge in ["tickwell_subscriptions", "tickwell_sessions", "tickwell_buffer_memory_bytes"] {
        wait_until(gauge, || broker.metric(gauge) == 0.0);
    }
}
