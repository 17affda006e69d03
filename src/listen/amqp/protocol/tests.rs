use proptest::prelude::*;

use super::frame::{self, Frame, Open, Performative, put_frame, put_performative};
use super::types::descriptor;
use super::*;
use crate::market::binary::amqp::Put;
use crate::market::binary::amqp::Put::{Bool, Composite, Null, Uint};

const MAX_MESSAGE_SIZE: usize = 3000;

fn performative(descriptor: u8, fields: &[Put]) -> Vec<u8> {
    let mut out = Vec::new();
    put_performative(&mut out, 0, descriptor, fields);
    out
}

fn begin(window: u32) -> Vec<u8> {
    performative(frame::BEGIN, &[Null, Uint(0), Uint(window), Uint(window)])
}

fn attach(handle: u32, receives: bool) -> Vec<u8> {
    let source = Composite(descriptor::SOURCE, &[Put::String(b"md.IBM")]);
    performative(
        frame::ATTACH,
        &[Put::String(b"same-name"), Uint(handle), Bool(receives), Null, Null, source],
    )
}

fn flow(frames_seen: u32, window: u32, deliveries_seen: u32, credit: u32, drain: bool) -> Vec<u8> {
    let numbers = [frames_seen, window, 0, 0, 0, deliveries_seen, credit].map(Uint);
    performative(frame::FLOW, &[&numbers[..], &[Null, Bool(drain)]].concat())
}

fn transfer(handle: u32, more: bool, payload: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    put_frame(&mut out, frame::TYPE_AMQP, 0, |out| {
        Composite(
            frame::TRANSFER,
            &[Uint(handle), Uint(handle), Null, Null, Bool(false), Bool(more)],
        )
        .write(out);
        out.extend(payload);
    });
    out
}

fn disposition(first: u32, last: u32, outcome: u8) -> Vec<u8> {
    performative(
        frame::DISPOSITION,
        &[Bool(true), Uint(first), Uint(last), Bool(true), Composite(outcome, &[])],
    )
}

/// An engine whose every link is accepted, and what its events amounted to.
struct Broker {
    engine: Engine,
    links: Vec<LinkId>,
    messages: Vec<Vec<u8>>,
    receipts: Vec<(u64, Outcome)>,
    faults: Vec<Condition>,
}

impl Broker {
    fn after(frames: &[Vec<u8>]) -> Self {
        let open = Open {
            container: b"",
            hostname: b"",
            max_frame_size: 512,
            idle_timeout_ms: 0,
            is_sole: false,
        };
        let engine = Engine::new(Vec::new(), "test", &open, MAX_MESSAGE_SIZE);
        let mut broker =
            Self { engine, links: vec![], messages: vec![], receipts: vec![], faults: vec![] };
        broker.feed(&frames.concat()).unwrap();
        broker.engine.out.clear();
        broker
    }

    fn feed(&mut self, mut input: &[u8]) -> Result<(), Fault> {
        let mut events = Vec::new();
        while self.engine.receive(&mut input, &mut events)? {
            for event in events.drain(..) {
                match event {
                    Event::Attach(link, attach) => {
                        self.engine.accept(link, &attach, None);
                        self.links.push(link);
                    }
                    Event::Message(message) => self.messages.push(message.bytes.into()),
                    Event::Settled { receipt, outcome, .. } => {
                        self.receipts.push((receipt, outcome))
                    }
                    Event::Detached { link, closed } => {
                        self.engine.confirm_detach(link, closed, None)
                    }
                    Event::Oversize(_, fault) => self.faults.push(fault.condition),
                    Event::Ended(_) | Event::Credit(_) | Event::Closed => {}
                }
            }
        }
        Ok(())
    }
}

fn sent(mut bytes: &[u8]) -> Vec<Performative<'_>> {
    std::iter::from_fn(|| Frame::take(&mut bytes, 512).unwrap())
        .map(|frame| Performative::read(frame.body).unwrap())
        .collect()
}

#[test]
fn credit_counts_messages_that_the_client_has_not_seen_yet() {
    let mut broker = Broker::after(&[begin(100), attach(0, true), flow(0, 100, 0, 3, false)]);
    let link = broker.links[0];
    (0..3).for_each(|_| broker.engine.send(link, Settlement::Settled, b"x"));
    assert_eq!(broker.engine.credit(link), 0);
    broker.feed(&flow(1, 100, 1, 3, false)).unwrap();
    assert_eq!(broker.engine.credit(link), 1);
    broker.feed(&flow(1, 100, 1, 1, false)).unwrap();
    assert_eq!(broker.engine.credit(link), 0);
}

#[test]
fn a_drain_uses_up_the_credit_and_is_answered_once() {
    let mut broker = Broker::after(&[begin(100), attach(0, true), flow(0, 100, 0, 10, true)]);
    let link = broker.links[0];
    broker.engine.send(link, Settlement::Settled, b"x");
    broker.engine.ran_dry(link);
    broker.engine.ran_dry(link);
    let [Performative::Transfer(_), Performative::Flow(answer)] = &sent(&broker.engine.out)[..]
    else {
        panic!()
    };
    assert_eq!((answer.delivery_count, answer.link_credit, answer.drain), (10, Some(0), true));
}

#[test]
fn split_messages_of_links_with_one_name_stay_apart() {
    let frames = [
        transfer(0, true, b"a"),
        transfer(1, true, b"x"),
        transfer(0, false, b"b"),
        transfer(1, false, b"y"),
    ];
    let broker = Broker::after(&[begin(9), attach(0, false), attach(1, false), frames.concat()]);
    assert_eq!(broker.messages, [b"ab", b"xy"]);
}

#[test]
fn an_oversize_message_costs_only_its_link() {
    let half = [0; MAX_MESSAGE_SIZE / 2];
    let frames = [
        transfer(0, true, &half),
        transfer(0, true, &half),
        transfer(0, true, b"!"),
        transfer(0, false, b"!"),
    ];
    let broker = Broker::after(&[
        begin(9),
        attach(0, false),
        attach(1, false),
        frames.concat(),
        transfer(1, false, b"y"),
    ]);
    assert_eq!(
        (broker.faults, broker.messages),
        (vec![Condition::MessageSize], vec![b"y".to_vec()])
    );
}

#[test]
fn unfinished_messages_are_limited_over_all_links() {
    let frames = (0..3)
        .flat_map(|handle| [attach(handle, false), transfer(handle, true, &[0; MAX_MESSAGE_SIZE])]);
    let broker = Broker::after(&[begin(9), frames.flatten().collect()]);
    assert_eq!(broker.faults, [Condition::MessageSize]);
}

#[test]
fn each_receipt_comes_back_once_with_its_outcome() {
    let mut broker = Broker::after(&[begin(100), attach(0, true), flow(0, 100, 0, 10, false)]);
    (10..15).for_each(|receipt| {
        broker.engine.send(broker.links[0], Settlement::Receipt(receipt), b"x")
    });
    let frames = [
        disposition(3, 3, descriptor::RELEASED),
        disposition(1, 2, descriptor::ACCEPTED),
        disposition(0, 4, descriptor::ACCEPTED),
    ];
    broker.feed(&frames.concat()).unwrap();
    let accepted = [11, 12, 10, 14].map(|receipt| (receipt, Outcome::Accepted));
    assert_eq!(broker.receipts, [&[(13, Outcome::Released)], &accepted[..]].concat());
}

#[test]
fn a_bad_frame_names_its_fault() {
    let too_many_links =
        (0..=engine::MAX_LINKS as u32).flat_map(|handle| attach(handle, true)).collect();
    for (bytes, condition) in [
        (b"\xff\xff\xff\xff\x02\0\0\0".to_vec(), Condition::Framing),
        (b"\0\0\0\x04\x02\0\0\0".to_vec(), Condition::Framing),
        (b"\0\0\0\x10\x02\0\0\0\0\x53\x12\xd0\xff\xff\xff\xff".to_vec(), Condition::Decode),
        (transfer(7, false, b""), Condition::IllegalState),
        (begin(1), Condition::IllegalState),
        (too_many_links, Condition::ResourceLimit),
    ] {
        assert_eq!(Broker::after(&[begin(9)]).feed(&bytes).unwrap_err().condition, condition);
    }
}

fn sasl_plain(response: &[u8]) -> Vec<u8> {
    let init = performative(frame::SASL_INIT, &[Put::Symbol("PLAIN"), Put::Binary(response)]);
    [b"AMQP\x03\x01\0\0", &init[..]].concat()
}

#[test]
fn plain_gives_the_user_and_the_password() {
    let bytes = sasl_plain(b"\0feed\0secret");
    let step = Handshake::default().step(&mut &bytes[..], &mut Vec::new());
    assert!(matches!(step, Ok(Step::Login(Some(("feed", "secret"))))));
    let fault =
        Handshake::default().step(&mut &sasl_plain(b"secret")[..], &mut Vec::new()).err().unwrap();
    assert_eq!(fault.condition, Condition::Unauthorized);
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn messages_arrive_whole_within_any_window(
        sizes in prop::collection::vec(1..2000_usize, 1..8),
        windows in prop::collection::vec(1..4_u32, 1..5),
    ) {
        let mut broker = Broker::after(&[begin(0), attach(0, true)]);
        let link = broker.links[0];
        let messages: Vec<Vec<u8>> = sizes.iter().map(|&size| (0..size).map(|n| (n + size) as u8).collect()).collect();
        let (mut unsent, mut received, mut frames_seen) = (messages.iter(), vec![Vec::<u8>::new()], 0);
        for &window in windows.iter().cycle().take(50) {
            broker.feed(&flow(frames_seen, window, 0, 100, false)).unwrap();
            while broker.engine.credit(link) > 0 && let Some(message) = unsent.next() {
                broker.engine.send(link, Settlement::Settled, message);
            }
            let out = std::mem::take(&mut broker.engine.out);
            prop_assert!(sent(&out).len() <= window as usize);
            for frame in sent(&out) {
                let Performative::Transfer(transfer) = frame else { panic!() };
                received.last_mut().unwrap().extend(transfer.payload);
                received.extend((!transfer.more).then(Vec::new));
                frames_seen += 1;
            }
        }
        prop_assert_eq!(&received[..received.len() - 1], &messages[..]);
    }

    #[test]
    fn a_damaged_conversation_does_not_panic(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4)) {
        let mut bytes = [
            sasl_plain(b"\0a\0b"),
            b"AMQP\0\x01\0\0".to_vec(),
            performative(frame::OPEN, &[Put::String(b"client"), Null, Uint(512)]),
            begin(2),
            attach(0, true),
            attach(1, false),
            flow(0, 2, 0, 5, true),
            transfer(1, true, b"a"),
            flow(2, 9, 1, 5, true),
            transfer(1, false, b"b"),
            disposition(0, 1, descriptor::ACCEPTED),
            performative(frame::DETACH, &[Uint(0)]),
            performative(frame::END, &[]),
        ]
        .concat();
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        fuzz(&bytes);
    }
}
