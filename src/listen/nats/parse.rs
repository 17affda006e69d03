//! Commands of the NATS client protocol, read in place.

use smallvec::SmallVec;

use crate::broker::Message;
use crate::short::Block;

/// Bytes in a command's first line.
pub const MAX_CONTROL_LINE: usize = 4096;
const MAX_SID_LEN: usize = 256;
/// Two words this long still fit a control line.
const MAX_PLAIN_WORD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    Publish(Message<'a>),
    Subscribe {
        subject: &'a [u8],
        group: Option<&'a [u8]>,
        sid: &'a [u8],
    },
    Unsubscribe {
        sid: &'a [u8],
        after: Option<u64>,
    },
    Connect(&'a [u8]),
    Ping,
    /// A PONG, an empty line, or a `+OK` or INFO, which nats-server too takes from a client.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed<'a> {
    /// A command and its length.
    Command(Command<'a>, usize),
    /// The command is at least this long.
    Incomplete(usize),
}

/// The texts are nats-server's, which clients recognise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("Unknown Protocol Operation")]
    UnknownOperation,
    #[error("Parser Error")]
    Malformed,
    #[error("Maximum Control Line Exceeded")]
    ControlLineTooLong,
    #[error("Maximum Payload Violation")]
    PayloadTooLarge,
}

pub fn parse(input: &[u8], max_payload: usize) -> Result<Parsed<'_>, ParseError> {
    match plain_publish(input, max_payload) {
        Some((message, len)) => Ok(Parsed::Command(Command::Publish(message), len)),
        None => parse_any(input, max_payload),
    }
}

/// A whole `PUB` as every client writes it, and its length.
#[inline(always)]
pub fn plain_publish(input: &[u8], max_payload: usize) -> Option<(Message<'_>, usize)> {
    let (subject, rest) = plain_word(input.strip_prefix(b"PUB ")?)?;
    let (reply, (size, rest)) = match plain_size(rest) {
        Some(size) => (&[][..], size),
        None => plain_word(rest).and_then(|(reply, rest)| Some((reply, plain_size(rest)?)))?,
    };
    let (payload, rest) = rest.split_at_checked(size).filter(|_| size <= max_payload)?;
    let len = input.len() - rest.strip_prefix(b"\r\n")?.len();
    Some((Message { reply, ..Message::new(subject, payload) }, len))
}

/// The subject of the `PUB` that `input` probably starts with.
#[inline(always)]
pub fn likely_subject(input: &[u8]) -> Option<&[u8]> {
    Some(plain_word(input.get("PUB ".len()..)?)?.0)
}

/// A word of ASCII, and what follows the one space after it.
#[inline(always)]
fn plain_word(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut len = 0;
    while len < MAX_PLAIN_WORD {
        let blanks = Block::new(text[len..].first_chunk()?).below(b'!');
        if blanks != 0 {
            let (word, rest) = text.split_at(len + blanks.trailing_zeros() as usize);
            return Some((word, rest.strip_prefix(b" ")?)).filter(|_| !word.is_empty());
        }
        len += Block::LEN;
    }
    None
}

/// A number that ends its line, and what follows the line.
#[inline(always)]
fn plain_size(text: &[u8]) -> Option<(usize, &[u8])> {
    let mut size = 0;
    for (digits, &byte) in text.first_chunk::<9>()?.iter().enumerate() {
        if !byte.is_ascii_digit() {
            return Some((size, text[digits..].strip_prefix(b"\r\n")?)).filter(|_| digits > 0);
        }
        size = size * 10 + usize::from(byte - b'0');
    }
    None
}

fn parse_any(input: &[u8], max_payload: usize) -> Result<Parsed<'_>, ParseError> {
    let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(MAX_CONTROL_LINE)]) else {
        let too_long = input.len() >= MAX_CONTROL_LINE;
        return if too_long {
            Err(ParseError::ControlLineTooLong)
        } else {
            Ok(Parsed::Incomplete(input.len() + 1))
        };
    };
    let (line, start) = (input[..end].trim_ascii(), end + 1);
    if line.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(b"+OK")) {
        return Ok(Parsed::Command(Command::Nothing, start));
    }
    let name_len = line.iter().position(|byte| !byte.is_ascii_alphabetic()).unwrap_or(line.len());
    let (name, rest) = line.split_at(name_len);
    let mut upper = [0; 7];
    let upper = upper.get_mut(..name.len()).ok_or(ParseError::UnknownOperation)?;
    upper.copy_from_slice(name);
    upper.make_ascii_uppercase();
    if upper == b"CONNECT" {
        return Ok(Parsed::Command(Command::Connect(rest), start));
    } else if upper == b"INFO" {
        return Ok(Parsed::Command(Command::Nothing, start));
    } else if !matches!(rest.first(), None | Some(b' ' | b'\t')) {
        return Err(ParseError::UnknownOperation);
    }
    let words = rest.split(|byte| matches!(byte, b' ' | b'\t')).filter(|word| !word.is_empty());
    let words: SmallVec<[&[u8]; 5]> = words.take(5).collect();
    let publish = |subject, reply, sizes| {
        body(input, start, Message { reply, ..Message::new(subject, &[]) }, sizes, max_payload)
    };
    let command = match (&*upper, &*words) {
        (b"PUB", &[subject, size]) => return publish(subject, &[], (0, number(size)?)),
        (b"PUB", &[subject, reply, size]) => return publish(subject, reply, (0, number(size)?)),
        (b"HPUB", &[subject, headers, size]) => {
            return publish(subject, &[], (number(headers)?, number(size)?));
        }
        (b"HPUB", &[subject, reply, headers, size]) => {
            return publish(subject, reply, (number(headers)?, number(size)?));
        }
        (b"SUB", &[subject, id]) => Command::Subscribe { subject, group: None, sid: sid(id)? },
        (b"SUB", &[subject, group, id]) => {
            Command::Subscribe { subject, group: Some(group), sid: sid(id)? }
        }
        (b"UNSUB", &[sid]) => Command::Unsubscribe { sid, after: None },
        // As for nats-server, whatever is not a count above 0 means at once. Clients send -1.
        (b"UNSUB", &[sid, count]) => Command::Unsubscribe {
            sid,
            after: number(count).ok().filter(|&count| count > 0).map(|count| count as u64),
        },
        (b"PING", _) => Command::Ping,
        (b"PONG", _) | (b"", []) => Command::Nothing,
        (b"PUB" | b"HPUB" | b"SUB" | b"UNSUB", _) => return Err(ParseError::Malformed),
        _ => return Err(ParseError::UnknownOperation),
    };
    Ok(Parsed::Command(command, start))
}

fn number(word: &[u8]) -> Result<usize, ParseError> {
    let add = |sum: usize, &byte: &u8| {
        byte.is_ascii_digit()
            .then(|| sum.saturating_mul(10).saturating_add(usize::from(byte - b'0')))
    };
    word.iter().try_fold(0, add).ok_or(ParseError::Malformed)
}

fn sid(word: &[u8]) -> Result<&[u8], ParseError> {
    if word.len() <= MAX_SID_LEN { Ok(word) } else { Err(ParseError::Malformed) }
}

fn body<'a>(
    input: &'a [u8],
    start: usize,
    message: Message<'a>,
    (headers_len, len): (usize, usize),
    max_payload: usize,
) -> Result<Parsed<'a>, ParseError> {
    if len > max_payload {
        return Err(ParseError::PayloadTooLarge);
    }
    let end = start + len + 2;
    let Some(body) = input.get(start..end) else { return Ok(Parsed::Incomplete(end)) };
    let body = body.strip_suffix(b"\r\n").and_then(|body| body.split_at_checked(headers_len));
    let (headers, payload) = body.ok_or(ParseError::Malformed)?;
    Ok(Parsed::Command(Command::Publish(Message { headers, payload, ..message }), end))
}

/// The quick path agrees with the general one, and no prefix of a command is taken for another.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let parsed = parse(bytes, 1000);
    assert_eq!(parsed, parse_any(bytes, 1000));
    if let Ok(Parsed::Command(_, len)) = parsed {
        for cut in 0..len {
            let early = parse(&bytes[..cut], 1000);
            assert!(
                matches!(early, Ok(Parsed::Incomplete(needed)) if needed > cut && needed <= len)
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_take_any_case_and_any_blanks() {
        let input = b"hpub  a.b\treply 2 5\r\nhhabc\r\nrest";
        let message = Message { subject: b"a.b", reply: b"reply", headers: b"hh", payload: b"abc" };
        assert_eq!(
            parse(input, 5),
            Ok(Parsed::Command(Command::Publish(message), input.len() - 4))
        );
        assert_eq!(parse(input, 4), Err(ParseError::PayloadTooLarge));
        let subscribe = Command::Subscribe { subject: b"a", group: None, sid: b"1" };
        assert_eq!(parse(b"SUB a  1\r\n", 0), Ok(Parsed::Command(subscribe, 10)));
    }

    #[test]
    fn lies_are_refused_before_anything_is_buffered() {
        let error = |input: &[u8]| parse(input, 100).unwrap_err();
        assert_eq!(error(b"PUB a 99999999999999999999999\r\n"), ParseError::PayloadTooLarge);
        assert_eq!(error(b"PUB a -1\r\n"), ParseError::Malformed);
        assert_eq!(error(b"PUB a 1\r\nxyz"), ParseError::Malformed);
        assert_eq!(error(b"HPUB a 2 1\r\nx\r\n"), ParseError::Malformed);
        assert_eq!(error(b"GET / HTTP/1.1\r\n"), ParseError::UnknownOperation);
        assert_eq!(error(&[b'a'; MAX_CONTROL_LINE]), ParseError::ControlLineTooLong);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(2048))]
        #[test]
        fn the_quick_path_equals_the_general_one(
            input in "(PUB|PUB|HPUB|pub|SUB|UNSUB|PING)([ \t]{1,2}(a|a\\.b|[0-3]|0[0-3]|\r|\u{c})){0,4}\r?\n(x{0,3}\r\n)?",
            plain in "PUB ([a.é]{1,20} ){1,2}[0-3]\r\nx{0,3}\r\n",
        ) {
            for text in [input, plain] {
                fuzz(text.as_bytes());
                fuzz(format!("{text}PING\r\nPING\r\nPING\r\n").as_bytes());
            }
        }
    }
}
