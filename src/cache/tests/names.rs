//! What one subject's messages hold never limits or changes another's.

use super::*;
use crate::market::field::{Fields, Type, put};

fn with_names(msg_type: &str, stem: &str, count: usize) -> Vec<u8> {
    let mut message = json!({"MdMsgType": msg_type});
    (0..count).for_each(|number| message[format!("{stem}{number}")] = 1.into());
    message.to_string().into_bytes()
}

fn has_key(cache: &Fixture, name: &str) -> bool {
    !cache.cache.dictionary(SUBJECT).find(0, name.as_bytes()).unwrap().is_spelt_out()
}

#[test]
fn names_are_learnt_only_from_what_is_stored_and_few_from_one_subject() {
    let cache = Fixture::with(|settings| settings.max_subjects = 2);
    for msg_type in ["MISC", "QUOTE", "INITIAL"] {
        let outcome = cache.send_bytes(b"md.A", &with_names(msg_type, "a", 60_000), 2);
        assert_eq!((outcome.effect, has_key(&cache, "a0")), (Effect::Withheld, false));
    }
    for stem in ["b", "c"] {
        let outcome = cache.send_bytes(b"md.A", &with_names("INITIAL", stem, 1000), 2);
        assert_eq!(outcome.effect, Effect::Stored);
    }
    cache.send(json!({"MdMsgType": "INITIAL", "mine": {"inner": 1}}));
    cache.send(json!({"MdMsgType": "QUOTE", "later": 1}));
    cache.send_bytes(b"md.Refused", &with_names("INITIAL", "d", 1), 2);
    let names = ["b0", "mine", "inner", "later", "b999", "c0", "d0"];
    let expected = [true, true, true, true, false, false, false];
    assert_eq!(names.map(|name| has_key(&cache, name)), expected);
}

#[test]
fn new_names_are_cached_when_other_subjects_have_filled_the_table() {
    let cache = Fixture::new();
    for subject in 0..240 {
        let image = with_names("INITIAL", &format!("s{subject}-"), 255);
        let outcome = cache.send_bytes(format!("md.{subject}").as_bytes(), &image, 2);
        assert_eq!(outcome.effect, Effect::Stored);
    }
    cache.send(json!({"MdMsgType": "INITIAL", "x": 1, "y": 2, "wBidSize": 3}));
    cache.send(json!({"MdMsgType": "QUOTE", "z": 4, "y": 55, "wBidSize": 6}));
    assert!(!has_key(&cache, "x"));
    let expected = json!({"MdMsgType": "INITIAL", "x": 1, "y": 55, "wBidSize": 6, "z": 4});
    assert_eq!((cache.served().unwrap(), cache.reason()), (expected.clone(), None));
    assert_eq!(cache.restarted().served().unwrap()["y"], expected["y"]);
}

#[test]
fn a_fid_stays_with_the_subject_that_sent_it() {
    for encoding in [Encoding::Qpidmsg, Encoding::Omnm] {
        let cache = Fixture::new();
        let theirs = Dictionary::standard();
        let image = |subject: &[u8], fid, name: &[u8]| {
            let (mut packed, mut payload) = (Vec::new(), Vec::new());
            put(&mut packed, theirs.find(1, b"").unwrap(), Type::U8, &[1]);
            let key = theirs.start_field(fid, name, &mut packed).unwrap();
            put(&mut packed, key, Type::U8, &[7]);
            encoding.encode(Fields::new(&packed), &theirs, &mut payload);
            cache.send_bytes(subject, &payload, 2);
        };
        image(b"md.Other", 9000, b"desk");
        for (fid, name, in_json) in
            [(0, &b"desk"[..], "desk"), (9000, b"", "9000"), (9001, b"desk", "desk")]
        {
            image(SUBJECT, fid, name);
            let mut packed = Vec::new();
            crate::market::decode(&cache.payload(encoding).unwrap(), &theirs, &mut packed).unwrap();
            assert_eq!(theirs.spelling(&Fields::new(&packed).nth(1).unwrap()), (fid, name));
            assert_eq!(cache.served().unwrap()[in_json], 7);
        }
    }
}
