//! What a nats-server sends to a client, read in place, and the client's `PUB` and `HPUB`.

use crate::broker::Message;

/// Far above an `INFO` that names a large cluster.
const MAX_LINE: usize = 64 << 10;
/// No nats-server can be set to accept more.
const MAX_BODY: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation<'a> {
    /// Its parts are any bytes: a server checks neither subjects nor headers.
    Message {
        sid: usize,
        message: Message<'a>,
    },
    Info(&'a [u8]),
    Error(&'a [u8]),
    Ping,
    Pong,
    Ok,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed<'a> {
    /// An operation and its length.
    Whole(Operation<'a>, usize),
    /// The operation is at least this long.
    Incomplete(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the server does not speak the NATS protocol")]
pub struct Malformed;

#[inline]
pub fn parse(input: &[u8]) -> Result<Parsed<'_>, Malformed> {
    let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(MAX_LINE)]) else {
        let may_go_on = input.len() < MAX_LINE;
        return if may_go_on { Ok(Parsed::Incomplete(input.len() + 1)) } else { Err(Malformed) };
    };
    let line = input[..end].strip_suffix(b"\r").ok_or(Malformed)?;
    let operation = match line {
        [b'H', b'M', b'S', b'G', b' ', words @ ..] => return message(input, end + 1, words, true),
        [b'M', b'S', b'G', b' ', words @ ..] => return message(input, end + 1, words, false),
        [b'I', b'N', b'F', b'O', b' ', json @ ..] => Operation::Info(json),
        [b'-', b'E', b'R', b'R', text @ ..] => Operation::Error(text.trim_ascii()),
        b"PING" => Operation::Ping,
        b"PONG" => Operation::Pong,
        b"+OK" => Operation::Ok,
        _ => return Err(Malformed),
    };
    Ok(Parsed::Whole(operation, end + 1))
}

/// `words` are `subject sid [reply] [header length] length`, and the body begins at `start`.
#[inline]
fn message<'a>(
    input: &'a [u8],
    start: usize,
    words: &'a [u8],
    has_headers: bool,
) -> Result<Parsed<'a>, Malformed> {
    let (words, len) = last_number(words)?;
    let (words, headers_len) = if has_headers { last_number(words)? } else { (words, 0) };
    let (subject, words) = first_word(words);
    let (sid, reply) = first_word(words);
    let end = start + len + 2;
    let Some(body) = input.get(start..end) else { return Ok(Parsed::Incomplete(end)) };
    let body = body.strip_suffix(b"\r\n").ok_or(Malformed)?;
    let (headers, payload) = body.split_at_checked(headers_len).ok_or(Malformed)?;
    let message = Message { subject, reply: reply.trim_ascii_end(), headers, payload };
    Ok(Parsed::Whole(Operation::Message { sid: number(sid)?, message }, end))
}

/// Only the ASCII space parts words. Any other white space belongs to a subject.
#[inline]
fn first_word(words: &[u8]) -> (&[u8], &[u8]) {
    match words.iter().position(|&byte| byte == b' ') {
        Some(at) => (&words[..at], &words[at + 1..]),
        None => (words, &[]),
    }
}

#[inline]
fn last_number(words: &[u8]) -> Result<(&[u8], usize), Malformed> {
    let at = words.iter().rposition(|&byte| byte == b' ').ok_or(Malformed)?;
    Ok((&words[..at], number(&words[at + 1..])?))
}

#[inline]
fn number(word: &[u8]) -> Result<usize, Malformed> {
    let mut value = 0;
    for byte in word {
        if !byte.is_ascii_digit() || value > MAX_BODY {
            return Err(Malformed);
        }
        value = value * 10 + usize::from(byte - b'0');
    }
    if word.is_empty() || value > MAX_BODY { Err(Malformed) } else { Ok(value) }
}

/// Appends the command that publishes `message`.
#[inline]
pub fn publish(message: Message<'_>, out: &mut Vec<u8>) {
    let Message { subject, reply, headers, payload } = message;
    let mut digits = itoa::Buffer::new();
    out.extend_from_slice(if headers.is_empty() { b"PUB " } else { b"HPUB " });
    out.extend_from_slice(subject);
    out.push(b' ');
    if !reply.is_empty() {
        out.extend_from_slice(reply);
        out.push(b' ');
    }
    if !headers.is_empty() {
        out.extend_from_slice(digits.format(headers.len()).as_bytes());
        out.push(b' ');
    }
    out.extend_from_slice(digits.format(headers.len() + payload.len()).as_bytes());
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(headers);
    out.extend_from_slice(payload);
    out.extend_from_slice(b"\r\n");
}

/// No prefix of an operation is taken for another.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    if let Ok(Parsed::Whole(_, len)) = parse(bytes) {
        for cut in 0..len {
            let early = parse(&bytes[..cut]);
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
    fn subjects_and_headers_are_bytes() {
        let input = b"HMSG md.S1\xc2\xa0 7 r\xe2\x80\x83 1 3\r\n\xe9ab\r\nPING\r\n";
        let message = Message {
            subject: "md.S1\u{a0}".as_bytes(),
            reply: "r\u{2003}".as_bytes(),
            headers: b"\xe9",
            payload: b"ab",
        };
        let operation = Operation::Message { sid: 7, message };
        assert_eq!(parse(input), Ok(Parsed::Whole(operation, input.len() - 6)));
    }

    #[test]
    fn a_no_responders_status_has_two_spaces_where_its_reply_would_be() {
        let message = Message { headers: b"h", ..Message::new(b"a", b"") };
        let operation = Operation::Message { sid: 1, message };
        assert_eq!(parse(b"HMSG a 1  1 1\r\nh\r\n"), Ok(Parsed::Whole(operation, 18)));
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(1024))]
        #[test]
        fn any_input_is_read_or_refused(
            input in "(MSG|HMSG|PING|INFO|-ERR)( (a|[0-3]|99999999999999999999|)){0,5}\r?\n(x{0,3}\r\n)?",
        ) {
            fuzz(input.as_bytes());
        }
    }
}
