//! The subjects that mean something between the broker and Tickwell's own bridge. `docs/openmama.md`
//! lists them.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::market::binary::topic::{from_subject, to_subject};

/// The version of this protocol, which INFO announces.
pub const VERSION: u32 = 1;
/// A message uses this much of its link's credit, besides the length of its payload.
pub const MESSAGE_COST: usize = 256;

const PREFIX: &[u8] = b"$MAMA.";
/// The bytes that are percent-encoded in a topic or an inbox, besides those that are not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'$');

/// What a PUB's subject says. Names are decoded.
#[derive(Debug, PartialEq)]
pub enum Subject<'a> {
    Topic(Cow<'a, [u8]>),
    Reply { inbox: Cow<'a, [u8]> },
    Link { number: u64, verb: Verb, name: Cow<'a, [u8]> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Open,
    Close,
    Credit(u32),
    Follow,
    Match,
    Leave,
    Request,
    Resume,
}

impl<'a> Subject<'a> {
    #[inline]
    pub fn read(subject: &'a [u8]) -> Option<Self> {
        let Some(command) = subject.strip_prefix(PREFIX) else {
            return Some(Self::Topic(from_subject(subject)));
        };
        if let Some(inbox) = command.strip_prefix(b"reply.") {
            return Some(Self::Reply { inbox: from_subject(inbox) });
        }
        let mut words = command.splitn(3, |&byte| byte == b'.');
        let verb = words.next()?;
        let number = str::from_utf8(words.next()?).ok()?.parse().ok()?;
        let name = words.next()?;
        let verb = match verb {
            b"open" => Verb::Open,
            b"close" => Verb::Close,
            b"credit" => Verb::Credit(str::from_utf8(name).ok()?.parse().ok()?),
            b"follow" => Verb::Follow,
            b"match" => Verb::Match,
            b"leave" => Verb::Leave,
            b"request" => Verb::Request,
            b"resume" => Verb::Resume,
            _ => return None,
        };
        Some(Self::Link { number, verb, name: from_subject(name) })
    }
}

/// The pattern for a wildcard topic, whose other tokens are encoded as a topic's are.
pub fn pattern_of(topic: &[u8]) -> Vec<u8> {
    let tokens = topic.split(|&byte| byte == b'.').map(|token| match token {
        b"*" | b">" => Cow::Borrowed(token),
        _ => to_subject(token),
    });
    tokens.collect::<Vec<_>>().join(&b'.')
}

/// Writes a MSG whose subject is `prefix` and `name`.
#[inline]
pub fn put_message(
    out: &mut Vec<u8>,
    prefix: &str,
    name: &[u8],
    link: u64,
    inbox: &[u8],
    payload: &[u8],
) {
    let mut digits = itoa::Buffer::new();
    out.extend_from_slice(b"MSG ");
    out.extend_from_slice(prefix.as_bytes());
    put_name(out, name);
    out.extend_from_slice(digits.format(link).as_bytes());
    out.push(b' ');
    if !inbox.is_empty() {
        put_name(out, inbox);
    }
    out.extend_from_slice(digits.format(payload.len()).as_bytes());
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(payload);
    out.extend_from_slice(b"\r\n");
}

fn put_name(out: &mut Vec<u8>, name: &[u8]) {
    for part in percent_encode(name, ESCAPED) {
        out.extend_from_slice(part.as_bytes());
    }
    out.push(b' ');
}

/// Any name comes through a MSG's line unchanged, and any subject is read or refused.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    _ = Subject::read(bytes);
    _ = pattern_of(bytes);
    let mut line = Vec::new();
    put_name(&mut line, bytes);
    let written = line.trim_ascii_end();
    assert!(written.iter().all(u8::is_ascii_graphic));
    assert_eq!(Subject::read(written), Some(Subject::Topic(bytes.into())));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn any_name_survives_the_wire(name in r"(\$MAMA\.)?(reply|credit|\.|%|2|E| |\r\n|.){0,8}") {
            fuzz(name.as_bytes());
        }
    }

    #[test]
    fn a_subject_is_a_topic_a_reply_or_a_links_command() {
        let link =
            |verb, name: &'static [u8]| Some(Subject::Link { number: 7, verb, name: name.into() });
        for (subject, expected) in [
            ("%24MAMA.BRK%20B", Some(Subject::Topic(b"$MAMA.BRK B".into()))),
            ("$MAMA.reply._INBOX.%2520", Some(Subject::Reply { inbox: b"_INBOX.%20".into() })),
            ("$MAMA.follow.7.CBOE..SPX", link(Verb::Follow, b"CBOE..SPX")),
            ("$MAMA.credit.7.512", link(Verb::Credit(512), b"512")),
            ("$MAMA.credit.7.-1", None),
            ("$MAMA.follow.7", None),
            ("$MAMA.unknown.7.a", None),
        ] {
            assert_eq!(Subject::read(subject.as_bytes()), expected, "{subject}");
        }
        assert_eq!(pattern_of(b"FX.*.EUR USD.>"), b"FX.*.EUR%20USD.>");
    }
}
