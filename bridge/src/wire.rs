//! The NATS protocol as the bridge uses it. `docs/openmama.md`, "The bridge's protocol", has the
//! subjects that mean something to the broker.

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use serde::Deserialize;

/// The version of that protocol.
pub const VERSION: u32 = 1;
/// A message uses this much of its link's credit, besides the length of its payload.
pub const MESSAGE_COST: usize = 256;
/// OpenMAMA's own limit, which the broker's longest command line leaves room for.
pub const MAX_TOPIC_LEN: usize = 255;
const MAX_LINE_LEN: usize = 1 << 20;
/// NATS clients take no longer payload.
const MAX_PAYLOAD_LEN: usize = i32::MAX as usize;

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'$');

/// A topic or an inbox as it is written in a command line. The bridge keeps them in this form.
pub type Name = Box<[u8]>;

/// The name of the topic that these parts make, joined by dots.
pub fn name_of(parts: &[Option<&[u8]>]) -> Option<Name> {
    let topic = parts.iter().flatten().copied().collect::<Vec<_>>().join(&b'.');
    let name = || percent_encode(&topic, ESCAPED).flat_map(str::bytes).collect();
    (1..=MAX_TOPIC_LEN).contains(&topic.len()).then(name)
}

/// Writes a PUB whose subject is the parts of `subject` together.
pub fn put_publish(out: &mut Vec<u8>, subject: &[&[u8]], reply_to: &[u8], payload: &[u8]) {
    out.extend_from_slice(b"PUB ");
    for part in subject {
        out.extend_from_slice(part);
    }
    out.push(b' ');
    if !reply_to.is_empty() {
        out.extend_from_slice(reply_to);
        out.push(b' ');
    }
    out.extend_from_slice(itoa::Buffer::new().format(payload.len()).as_bytes());
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(payload);
    out.extend_from_slice(b"\r\n");
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Info {
    /// The version of the bridge's protocol that the server speaks. Other NATS servers have none.
    pub openmama: u32,
    pub max_payload: usize,
    pub tls_required: bool,
    pub connect_urls: Vec<String>,
    /// It will soon close its connections: NATS's "lame duck mode".
    #[serde(rename = "ldm")]
    pub is_draining: bool,
}

#[derive(Debug, PartialEq)]
pub struct Message<'a> {
    pub link: usize,
    pub subject: &'a [u8],
    pub reply_to: &'a [u8],
    pub payload: &'a [u8],
}

#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    Message(Message<'a>),
    Info(Info),
    Ping,
    Pong,
    Error(String),
}

/// Takes the first frame off `input`, or nothing if it has not all arrived.
pub fn take_frame<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>> {
    let Some(line_len) = memchr::memchr(b'\n', input) else {
        ensure!(input.len() <= MAX_LINE_LEN, "the server sent an endless line");
        return Ok(None);
    };
    let line = input[..line_len].trim_ascii_end();
    let mut rest = &input[line_len + 1..];
    let (verb, arguments) = line.split_at(memchr::memchr(b' ', line).unwrap_or(line.len()));
    let frame = match verb {
        b"MSG" => match take_message(arguments, &mut rest).context("the server sent a bad MSG")? {
            Some(message) => Frame::Message(message),
            None => return Ok(None),
        },
        b"INFO" => Frame::Info(serde_json::from_slice(arguments).context("a bad INFO")?),
        b"PING" => Frame::Ping,
        b"PONG" => Frame::Pong,
        b"-ERR" => {
            Frame::Error(String::from_utf8_lossy(arguments).trim().trim_matches('\'').into())
        }
        _ => bail!("the server does not speak the NATS protocol"),
    };
    *input = rest;
    Ok(Some(frame))
}

/// The outer `None` is a bad line, and the inner one a payload that has not all arrived.
fn take_message<'a>(arguments: &'a [u8], rest: &mut &'a [u8]) -> Option<Option<Message<'a>>> {
    let number = |word: &[u8]| str::from_utf8(word).ok()?.parse::<usize>().ok();
    let mut words = arguments.split(|&byte| byte == b' ').filter(|word| !word.is_empty());
    let subject = words.next()?;
    let link = number(words.next()?)?;
    let len = number(words.next_back()?).filter(|&len| len <= MAX_PAYLOAD_LEN)?;
    let reply_to = words.next().unwrap_or_default();
    let Some(body) = rest.split_off(..len + 2) else { return Some(None) };
    Some(Some(Message { link, subject, reply_to, payload: body.strip_suffix(b"\r\n")? }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_frame_is_taken_only_when_it_is_whole() {
        let whole = b"MSG a.b 7 _INBOX.1 4\r\nQ\r\nx\r\n";
        for len in 0..whole.len() {
            let mut input = &whole[..len];
            assert_eq!((take_frame(&mut input).unwrap(), input.len()), (None, len));
        }
        let message =
            Message { link: 7, subject: b"a.b", reply_to: b"_INBOX.1", payload: b"Q\r\nx" };
        assert_eq!(take_frame(&mut &whole[..]).unwrap(), Some(Frame::Message(message)));
    }

    #[test]
    fn a_topic_cannot_break_a_command_line_or_pass_for_a_command() {
        let name = name_of(&[None, Some(b"$MAMA"), Some(b"BRK B\r\n%\xe9")]).unwrap();
        assert_eq!(&*name, b"%24MAMA.BRK%20B%0D%0A%25%E9");
        assert_eq!((name_of(&[None]), name_of(&[Some(&[b'x'; 256])])), (None, None));
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(0x71c4),
            failure_persistence: None,
            ..Config::default()
        })]
        #[test]
        fn any_input_is_refused_awaited_or_used(
            text in "(MSG|INFO|PING|-ERR|.)( ([0-9]{1,21}|a|\\{\\})){0,5}\r\n.{0,3}(\r\n)?",
        ) {
            let mut input = text.as_bytes();
            let is_taken = matches!(take_frame(&mut input), Ok(Some(_)));
            prop_assert_eq!(is_taken, input.len() < text.len());
        }
    }
}
