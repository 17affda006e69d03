use proptest::prelude::*;
use serde_json::{Value, json};

use super::belief::{Belief, Stamps};
use super::fields::{self, FieldList, type_of};
use crate::market::Encoding;
use crate::market::binary::amqp::Put;
use crate::market::binary::qpidmsg;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::MsgType;
use crate::market::testing::pack;

fn encoded(json: &Value, encoding: Encoding) -> Vec<u8> {
    static DICTIONARY: std::sync::LazyLock<Dictionary> =
        std::sync::LazyLock::new(Dictionary::standard);
    let mut payload = Vec::new();
    encoding.encode(Fields::new(&pack(json, &DICTIONARY)), &DICTIONARY, &mut payload);
    payload
}

/// The type, status, number and sender that the client gets for `json`.
fn seen(json: Value, stamp: impl FnOnce(&FieldList) -> Stamps) -> [Option<u64>; 4] {
    let (published, mut sent) = (encoded(&json, Encoding::Qpidmsg), qpidmsg::PREFIX.to_vec());
    let list = FieldList::check(&published).unwrap();
    list.write(&stamp(&list), &mut sent);
    let sent = FieldList::check(&sent).unwrap();
    [fields::MSG_TYPE, fields::MSG_STATUS, fields::SEQ_NUM, fields::SENDER_ID]
        .map(|fid| sent.number(fid))
}

fn with_image(seq: u32) -> Belief {
    let mut belief = Belief::default();
    let image = json!({"MdMsgType": "SNAPSHOT", "MdSeqNum": seq, "MamaSenderId": 7});
    assert_eq!(
        seen(image, |list| belief.image(list, false, false)),
        [1, 0, seq.into(), 7].map(Some)
    );
    belief
}

#[test]
fn the_client_sees_no_gap_where_the_broker_saw_none() {
    let mut belief = with_image(u32::MAX - 1);
    for (update, number) in [
        (json!({"MdMsgType": "QUOTE", "MdSeqNum": u32::MAX}), u32::MAX),
        (json!({"MdMsgType": "QUOTE", "MdSeqNum": 2, "wConflateCount": 3}), 2),
        (json!({"MdMsgType": "QUOTE", "MdSeqNum": 2}), 2),
        (json!({"MdMsgType": "QUOTE", "MdSeqNum": 4}), 3),
        (json!({"MdMsgType": "QUOTE"}), 4),
        (json!({"MdMsgType": "BOOK_UPDATE", "MdSeqNum": 9, "wConflateCount": 4}), 5),
    ] {
        assert_eq!(seen(update, |list| belief.update(list))[1..3], [Some(0), Some(number.into())]);
    }
}

#[test]
fn nothing_but_a_good_image_restores_a_doubted_picture() {
    let mut belief = with_image(1);
    assert!(belief.doubt().is_some() && belief.doubt().is_none());
    let takeover =
        json!({"MdMsgType": "QUOTE", "MdMsgStatus": "OK", "MdSeqNum": 2, "MamaSenderId": 8});
    assert_eq!(seen(takeover.clone(), |list| belief.update(list)), [13, 7, 2, 7].map(Some));
    let recap = json!({"MdMsgType": "BOOK_RECAP", "MdSeqNum": 1, "MamaSenderId": 8});
    assert_eq!(
        seen(recap.clone(), |list| belief.image(list, true, true)),
        [16, 11, 1, 0].map(Some)
    );
    assert_eq!(seen(takeover.clone(), |list| belief.update(list))[1], Some(7));
    assert_eq!(seen(recap, |list| belief.image(list, false, true)), [19, 0, 1, 8].map(Some));
    assert_eq!(seen(takeover, |list| belief.update(list)), [13, 0, 2, 8].map(Some));
}

#[test]
fn a_program_that_has_reconnected_stays_stale_until_a_good_image() {
    let mut belief = Belief::after_disconnection();
    let update = json!({"MdMsgType": "QUOTE", "MdSeqNum": 2, "MamaSenderId": 8});
    assert_eq!(seen(update.clone(), |list| belief.update(list)), [13, 7, 2, 0].map(Some));
    let image = json!({"MdMsgType": "INITIAL", "MdSeqNum": 1, "MamaSenderId": 8});
    assert_eq!(seen(image.clone(), |list| belief.image(list, true, true)), [1, 11, 1, 0].map(Some));
    assert_eq!(seen(image, |list| belief.image(list, false, true)), [6, 0, 1, 8].map(Some));
    assert_eq!(seen(update, |list| belief.update(list)), [13, 0, 2, 8].map(Some));
}

#[test]
fn the_type_is_found_in_every_encoding() {
    for encoding in Encoding::ALL {
        let payload = encoded(&json!({"wSymbol": "A", "MdMsgType": "RECAP"}), encoding);
        assert_eq!(type_of(&payload, &Dictionary::standard()), Some(MsgType::RECAP));
    }
}

#[test]
fn a_list_whose_size_and_count_disagree_is_not_for_a_stock_client() {
    let mut payload = qpidmsg::PREFIX.to_vec();
    FieldList::EMPTY.write(&[(1, Put::Ubyte(1)), (2, Put::Ubyte(0))], &mut payload);
    assert!(FieldList::check(&payload).is_some());
    payload[qpidmsg::PREFIX.len() + 8] = 1;
    assert!(FieldList::check(&payload).is_none());
}

fn recorded(lines: &str) -> Vec<Vec<u8>> {
    let bytes = |hex: &str| {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    };
    lines
        .lines()
        .map(|line| bytes(serde_json::from_str::<Value>(line).unwrap()["hex"].as_str().unwrap()))
        .collect()
}

fn payloads() -> Vec<Vec<u8>> {
    let mut payloads = recorded(include_str!("../../../tests/cases/openmama/payloads.jsonl"));
    payloads.retain(|payload| payload[0] == b'Q');
    payloads
}

#[test]
fn all_that_the_library_writes_passes_the_check() {
    assert_eq!(payloads().iter().filter_map(|payload| FieldList::check(payload)).count(), 50);
}

/// Payloads, and the messages in the recorded clients' transfers.
fn samples() -> Vec<Vec<u8>> {
    let frames = recorded(include_str!("../../../tests/cases/openmama/clients.jsonl"));
    let messages = frames.iter().filter_map(|frame| {
        Some(frame[memchr::memmem::find(frame, b"\0\x53\x70\x45")?..].to_vec())
    });
    messages.chain(payloads()).collect()
}

proptest! {
    #![proptest_config(crate::seeded(2048))]
    #[test]
    fn damaged_messages_do_not_panic(
        mut bytes in prop::sample::select(samples()),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
    ) {
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        crate::listen::amqp::fuzz(&bytes);
    }
}
