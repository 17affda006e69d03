//! `max_buffer_memory` counts whatever is held for a client, and holds however it is asked for.

use std::io::Write;

use serde_json::json;

use super::publish_round;
use crate::support::{Broker, Client, Message, wait_until};

const LIMIT: f64 = (4 << 20) as f64;

fn small_broker() -> Broker {
    Broker::start(&format!("limits.max_buffer_memory = {LIMIT}"))
}

/// The gauge, which must be within the limit.
#[track_caller]
fn held(broker: &Broker) -> f64 {
    let bytes = broker.metric("tickwell_buffer_memory_bytes");
    assert!(bytes <= LIMIT, "{bytes} bytes are held");
    bytes
}

/// Publishes a book of about 45 bytes a level, and an update, after which it has to be encoded.
fn publish_book(broker: &Broker, levels: u32) {
    let level = |depth| json!({"wPlSide": "B", "wPlPrice": 200_000 - depth, "wPlSize": 1});
    let mut feed = broker.client();
    for (number, msg_type, levels) in [(1, "BOOK_INITIAL", levels), (2, "BOOK_UPDATE", 1)] {
        let levels: Vec<_> = (0..levels).map(level).collect();
        let fields = json!({"MdMsgType": msg_type, "MdSeqNum": number, "wPriceLevels": levels});
        feed.publish("md.BOOK", fields.to_string());
    }
    feed.flush();
}

/// Reads `count` whole books, and looks at the gauge after each.
fn read_books(broker: &Broker, client: &mut Client, count: usize, levels: usize) {
    let messages = std::iter::repeat_with(|| client.message());
    let mut books = messages.filter(|message| message.event().is_none()).take(count);
    let first = books.next().unwrap();
    assert_eq!(first.json()["wPriceLevels"].as_array().unwrap().len(), levels);
    for book in books {
        assert!(book.payload == first.payload);
        held(broker);
    }
}

#[test]
fn commands_whose_answers_are_never_read_stay_within_the_limit() {
    for commands in ["SUB $SUB.image.md.S0 1\r\nUNSUB 1\r\n", "SUB $SUB.wrong.md.S0 1\r\n"] {
        let broker = small_broker();
        let mut bystander = broker.client();
        publish_round(&mut bystander, 1, "INITIAL", 1);
        let careless = broker.client();
        let mut socket = careless.socket();
        // The broker may stop reading from a client that does not read.
        socket.set_nonblocking(true).unwrap();
        let commands = commands.repeat(100_000);
        let mut unsent = commands.as_bytes();
        wait_until("the broker has taken all, or holds what it answered", || {
            unsent = &unsent[socket.write(unsent).unwrap_or(0)..];
            held(&broker) > LIMIT / 8.0 || unsent.is_empty()
        });
        assert_eq!(bystander.request("$GET.md.S0", "").header("Tickwell-Cache"), Some("ok"));
        held(&broker);
        drop(careless);
        wait_until("nothing is held", || held(&broker) == 0.0);
    }
}

#[test]
fn stalled_conflating_subscribers_are_counted_and_end_with_every_last_quote() {
    let broker = small_broker();
    let mut feed = broker.client();
    publish_round(&mut feed, 2000, "INITIAL", 1);
    let mut stalled: Vec<_> = (0..10).map(|_| broker.client()).collect();
    stalled.iter_mut().for_each(|client| drop(client.subscribe("$SUB.conflate,window=1.md.*")));
    for round in 2..=4 {
        publish_round(&mut feed, 2000, "QUOTE", round);
        assert!(held(&broker) > LIMIT / 8.0);
    }
    let is_last = |message: &Message| message.json()["MdSeqNum"] == 4;
    for client in stalled.iter_mut().step_by(9) {
        let mut up_to_date = std::collections::HashSet::new();
        while up_to_date.len() < 2000 {
            let message = client.message();
            message.reply.iter().for_each(|reply| client.publish(reply, ""));
            up_to_date.extend(is_last(&message).then_some(message.subject));
        }
    }
}

#[test]
fn many_joins_of_a_large_book_go_at_the_readers_pace() {
    let broker = small_broker();
    publish_book(&broker, 15_000);
    let mut client = broker.client();
    client.send((0..24).map(|sid| format!("SUB $SUB.image.md.BOOK {sid}\r\n")).collect::<String>());
    wait_until("an image is held", || held(&broker) > 0.0);
    read_books(&broker, &mut client, 24, 15_000);
}

#[test]
fn pipelined_requests_for_a_book_are_each_answered_within_the_limit() {
    let broker = small_broker();
    publish_book(&broker, 2000);
    let mut client = broker.client();
    client.subscribe("answers");
    client.send("PUB $GET.md.BOOK answers 0\r\n\r\n".repeat(150));
    wait_until("an answer is held", || held(&broker) > 0.0);
    read_books(&broker, &mut client, 150, 2000);
}

#[test]
fn a_message_larger_than_the_limit_waits_on_disk_for_stalled_sockets() {
    let broker = small_broker();
    let mut stalled: Vec<_> = (0..3).map(|_| broker.client()).collect();
    stalled.iter_mut().for_each(|client| drop(client.subscribe("large")));
    let payload: Vec<u8> = (0..8_000_000_u32).map(|n| (n % 251) as u8).collect();
    let mut feed = broker.client();
    (0..2).for_each(|_| feed.publish("large", &payload));
    feed.flush();
    wait_until("memory is within its limit", || {
        broker.metric("tickwell_buffer_memory_bytes") <= LIMIT
    });
    for client in &mut stalled {
        (0..2).for_each(|_| assert!(client.message().payload == payload));
    }
}
