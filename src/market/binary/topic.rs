//! OpenMAMA topics as subjects. A topic, such as a source and a symbol joined by a dot, may hold
//! any byte. Those that a subject cannot hold are percent-encoded, and so is `%` itself.

use std::borrow::Cow;

use percent_encoding::{percent_decode, percent_encode_byte};

use crate::subject;

pub fn to_subject(topic: &[u8]) -> Cow<'_, [u8]> {
    let is_text = str::from_utf8(topic).is_ok();
    if is_text && subject::is_literal(topic) && !topic.contains(&b'%') {
        return Cow::Borrowed(topic);
    }
    let mut subject = Vec::with_capacity(topic.len() + 8);
    for (index, &byte) in topic.iter().enumerate() {
        let starts_token = matches!(subject.last(), None | Some(b'.'));
        let rest = &topic[index + 1..];
        let encoded = match byte {
            b'.' => starts_token || rest.is_empty(),
            b'*' | b'>' => starts_token && matches!(rest, [] | [b'.', _, ..]),
            0x80.. => !is_text,
            _ => byte == b'%' || !byte.is_ascii_graphic(),
        };
        if encoded {
            subject.extend_from_slice(percent_encode_byte(byte).as_bytes());
        } else {
            subject.push(byte);
        }
    }
    Cow::Owned(subject)
}

pub fn from_subject(subject: &[u8]) -> Cow<'_, [u8]> {
    percent_decode(subject).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_what_a_subject_cannot_hold_is_encoded() {
        for (topic, subject) in [
            ("LSE.VOD.L", "LSE.VOD.L"),
            ("FX.EUR/USD", "FX.EUR/USD"),
            ("NYSE.BRK B", "NYSE.BRK%20B"),
            ("CBOE..SPX", "CBOE.%2ESPX"),
            ("LSE.BP.", "LSE.BP%2E"),
            ("A.*.B*.>", "A.%2A.B*.%3E"),
            ("BOND.5% é", "BOND.5%25%20é"),
        ] {
            assert_eq!(to_subject(topic.as_bytes()), subject.as_bytes());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(1024))]
        #[test]
        fn every_topic_has_its_own_literal_subject(
            topic in prop::collection::vec(prop::sample::select(&b"..*>%2E a\n\x7f\xc3\xa9"[..]), 1..8),
        ) {
            let subject = to_subject(&topic);
            prop_assert!(subject::is_literal(&subject) && str::from_utf8(&subject).is_ok());
            prop_assert_eq!(from_subject(&subject), &topic[..]);
        }
    }
}
