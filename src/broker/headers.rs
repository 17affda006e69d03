//! Message headers, which are held as a NATS header block whatever listener they came through.

use std::time::Duration;

use super::refusal::Refusal;
use crate::cache::Image;
use crate::clock::{Millis, millis};

/// Bytes in a published header block. The broker's own lines must still fit a record's 16 bits.
pub const MAX_LEN: usize = 60 * 1024;
const FIRST_LINE: &[u8] = b"NATS/1.0";
const RESERVED_PREFIX: &str = "Tickwell-";

/// The names and values in a block.
pub fn lines(block: &[u8]) -> impl Iterator<Item = (&str, &str)> {
    let lines = str::from_utf8(block).unwrap_or_default().lines().skip(1);
    lines.filter_map(|line| line.split_once(':')).map(|(name, value)| (name.trim(), value.trim()))
}

/// The first value of a header, whatever the case of its name.
pub fn get<'a>(block: &'a [u8], name: &str) -> Option<&'a str> {
    lines(block).find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

/// [`get`] for a name in an expression, which has `_` for `-`.
pub fn get_by_identifier<'a>(block: &'a [u8], identifier: &str) -> Option<&'a str> {
    let plain = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    let is_it = |name: &str| name.bytes().map(plain).eq(identifier.bytes().map(plain));
    lines(block).find(|(name, _)| is_it(name)).map(|(_, value)| value)
}

/// Adds a line to a block, which may be empty. Neither part may hold a line break.
pub fn append(block: &mut Vec<u8>, name: &str, value: &[u8]) {
    if block.is_empty() {
        block.extend_from_slice(FIRST_LINE);
        block.extend_from_slice(b"\r\n");
    } else {
        block.truncate(block.len() - 2);
    }
    for part in [name.as_bytes(), b": ", value, b"\r\n\r\n"] {
        block.extend_from_slice(part);
    }
}

/// Adds the lines that every served image carries.
pub fn describe(block: &mut Vec<u8>, image: &Image) {
    match image.suspicion() {
        None => append(block, "Tickwell-Cache", b"ok"),
        Some(reason) => {
            append(block, "Tickwell-Cache", b"suspect");
            append(block, "Tickwell-Reason", reason.name().as_bytes());
        }
    }
    if image.version() == 1 {
        append(block, "Payload-Version", b"1");
    }
}

/// What the headers of a published message ask of the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instructions {
    /// Anything but 1 and 2 is unknown.
    pub payload_version: u8,
    pub persistent: bool,
}

impl Instructions {
    /// Those of a message without headers.
    pub const NONE: Self = Self { payload_version: 2, persistent: false };

    /// Also refuses a block that would break a subscriber's client, or that speaks for the broker.
    #[inline]
    pub fn read(block: &[u8], trusted: bool) -> Result<Self, Refusal> {
        let mut found = Self::NONE;
        if block.is_empty() {
            return Ok(found);
        }
        check_form(block)?;
        for (name, value) in lines(block) {
            let prefix = name.get(..RESERVED_PREFIX.len());
            if name.eq_ignore_ascii_case("Payload-Version") {
                found.payload_version = value.parse().unwrap_or(u8::MAX);
            } else if name.eq_ignore_ascii_case("Delivery-Mode") {
                found.persistent = value.eq_ignore_ascii_case("persistent");
            } else if !trusted && prefix.is_some_and(|p| p.eq_ignore_ascii_case(RESERVED_PREFIX)) {
                return Err(Refusal::ReservedHeader);
            }
        }
        Ok(found)
    }
}

/// What the headers of a message ask of a durable or a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keeping<'a> {
    pub persistent: bool,
    /// Only a persistent message has one.
    pub id: Option<&'a str>,
    time_to_live: Option<Duration>,
}

impl<'a> Keeping<'a> {
    pub fn read(block: &'a [u8]) -> Result<Self, Refusal> {
        let mut found = Self::default();
        for (name, value) in lines(block) {
            if name.eq_ignore_ascii_case("Delivery-Mode") {
                found.persistent = value.eq_ignore_ascii_case("persistent");
            } else if name.eq_ignore_ascii_case("Nats-Msg-Id") {
                found.id = found.id.or(Some(value).filter(|id| !id.is_empty()));
            } else if name.eq_ignore_ascii_case("Nats-TTL") {
                found.time_to_live = time_to_live(value)?;
            }
        }
        Ok(Self { id: found.id.filter(|_| found.persistent), ..found })
    }

    /// When a message that comes `now` is no longer to be delivered.
    pub fn expiry(&self, now: Millis) -> Option<Millis> {
        self.time_to_live.map(|time| now.saturating_add(millis(time)))
    }
}

/// As nats-server reads it: a bare number is seconds, and zero is no limit.
fn time_to_live(text: &str) -> Result<Option<Duration>, Refusal> {
    if text.eq_ignore_ascii_case("never") {
        return Ok(None);
    }
    let time = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    let expected = |_| Refusal::BadRequest("Nats-TTL must be a time such as 30s".into());
    Ok(Some(time.map_err(expected)?).filter(|time| !time.is_zero()))
}

fn check_form(block: &[u8]) -> Result<(), Refusal> {
    if block.len() > MAX_LEN {
        return Err(Refusal::Limit("header_size"));
    }
    let text = block.strip_prefix(FIRST_LINE).and_then(|rest| str::from_utf8(rest).ok());
    let text = text.and_then(|text| text.strip_suffix("\r\n\r\n")).ok_or(Refusal::BadHeaders)?;
    let mut lines = text.split('\n').map(|line| line.strip_suffix('\r').unwrap_or(line));
    let is_status = |line: &str| {
        let code = line.split_ascii_whitespace().next();
        code.is_none_or(|code| code.parse().is_ok_and(|code: u16| (100..1000).contains(&code)))
    };
    let is_header = |line: &str| {
        let name = line.split_once(':').map(|(name, _)| name);
        name.is_some_and(|name| !name.is_empty() && name.bytes().all(|b| b.is_ascii_graphic()))
    };
    // Clients differ on whether a lone CR or LF ends a line, so one could hide a header.
    let bytes = text.as_bytes();
    let line_ends = memchr::memchr_iter(b'\n', bytes).map(|at| at.checked_sub(1));
    let well_formed = memchr::memchr_iter(b'\r', bytes).map(Some).eq(line_ends)
        && lines.next().is_some_and(is_status)
        && lines.all(is_header);
    if well_formed { Ok(()) } else { Err(Refusal::BadHeaders) }
}

/// A client's block that is accepted has none of the broker's headers, and can be given one.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    if Instructions::read(bytes, false).is_ok() {
        _ = Keeping::read(bytes).map(|keeping| keeping.expiry(Millis::MAX));
        let mut block = bytes.to_vec();
        assert_eq!(get(&block, "Tickwell-Cache"), None);
        append(&mut block, "Tickwell-Cache", b"ok");
        assert_eq!(get(&block, "tickwell-cache"), Some("ok"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_brokers_headers_cannot_be_set_or_smuggled() {
        let read =
            |lines: &str| Instructions::read(format!("NATS/1.0{lines}\r\n\r\n").as_bytes(), false);
        let persistent = Instructions { payload_version: 1, persistent: true };
        assert_eq!(read("\r\ndelivery-mode:Persistent\r\nPayload-Version: 1"), Ok(persistent));
        assert!(read("").is_ok() && read(" 503 No Responders").is_ok());
        assert_eq!(read("\r\nTICKWELL-cache: ok"), Err(Refusal::ReservedHeader));
        for bad in ["\r\nA: b\nTickwell-Cache: ok", "\r\n Tickwell-Cache: ok", "\r\nno colon", "x"]
        {
            assert_eq!(read(bad), Err(Refusal::BadHeaders), "{bad:?}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn an_accepted_block_can_be_added_to(block in "NATS/1.0(\r\n|\n|a|:| |é|Tickwell-Cache){0,8}\r\n\r\n") {
            fuzz(block.as_bytes());
        }
    }
}
