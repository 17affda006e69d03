//! What nodes say to each other on the bus. `<space>` is a checksum of the VPN's name.
//!
//! ```text
//! header Tickwell-Bus                 <space> <origin> <lane>=<number>...   all in hexadecimal
//! header Tickwell-Headers             the published header block in base64, if the client library
//!                                     would not keep it byte for byte
//! _TICKWELL.<space>.beat              a Beat as JSON
//! _TICKWELL.<space>.to.<origin>.copy  a PageRequest as JSON
//! _TICKWELL.<space>.to.<origin>.page  serial: u64 | last: u8 | a piece of: Page as JSON, LF, records
//! _TICKWELL.<space>.ask.<cluster or node>.<name>.<request's subject>    a forwarded request
//! ```

use async_nats::{HeaderMap, HeaderName, HeaderValue};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::broker::headers;
use crate::broker::report::Health;
use crate::clock::Millis;

/// Rises when a page or its records can no longer be read as before.
pub const FORMAT: u32 = 1;
pub const STAMP: HeaderName = HeaderName::from_static("Tickwell-Bus");
const EXACT_HEADERS: HeaderName = HeaderName::from_static("Tickwell-Headers");
/// Names the node that answered a request on the bus.
pub const NODE: HeaderName = HeaderName::from_static("Tickwell-Node");

/// One run of one node. Images remember it as their publisher, so it is above every connection's id.
pub type OriginId = u64;
/// Stands for the publishers that are attached straight to a nats-server.
pub const DIRECT: OriginId = 1 << 63;
/// A checksum of a lane's pattern.
pub type LaneId = u32;
/// How far a node has come in what an origin sent in a lane.
pub type Progress = (LaneId, OriginId, u64);

pub fn checksum(text: &str) -> u32 {
    crc32fast::hash(text.as_bytes())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub space: u32,
    pub origin: OriginId,
    /// In the reader's lane, if the origin knows of that lane.
    pub number: Option<u64>,
}

impl Stamp {
    pub fn read(text: &str, lane: LaneId) -> Option<Self> {
        let mut words = text.split(' ');
        let space = u32::from_str_radix(words.next()?, 16).ok()?;
        let origin = u64::from_str_radix(words.next()?, 16).ok().filter(|&id| id > DIRECT)?;
        let mut numbers = words.filter_map(|word| word.split_once('='));
        let ours = numbers.find(|(id, _)| u32::from_str_radix(id, 16) == Ok(lane));
        let number = ours.map(|(_, number)| u64::from_str_radix(number, 16)).transpose().ok()?;
        Some(Self { space, origin, number })
    }
}

/// A node's regular word on itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Beat {
    pub origin: OriginId,
    pub node: String,
    /// Rises with each reconnect.
    pub connection: u64,
    pub number: u64,
    /// The lanes that it reads.
    pub lanes: Vec<String>,
    /// The last number that it gave in each lane that it knows of.
    pub sent: Vec<(LaneId, u64)>,
    /// It is still sending what was published while it was cut off.
    pub backlog: bool,
    /// It is shutting down, and has sent everything.
    pub leaving: bool,
    /// One of its clients has listened for recap requests.
    pub publishers_listen: bool,
    pub instances: Vec<Standing>,
}

/// One cache instance, as its node describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub cluster: String,
    pub distributed_cache: String,
    /// The cache's subjects that the bus carries.
    pub patterns: Vec<String>,
    pub health: Health,
    pub subjects: u64,
    pub suspect: u64,
    pub last_loss: Option<Millis>,
    /// Its images lack no message since then, as far as it can tell.
    pub whole_since: Millis,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PageRequest {
    pub format: u32,
    pub origin: OriginId,
    pub serial: u64,
    pub cluster: String,
    pub from: u64,
    /// The peer must read these lanes, and have come this far in them.
    pub lanes: Vec<LaneId>,
    pub floor: Vec<Progress>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Page(Page),
    /// It has not come as far as it was asked to yet.
    Behind,
    Refused(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub next: Option<u64>,
    /// The images hold just the numbered messages up to here.
    pub progress: Vec<Progress>,
    /// Of each image's last message.
    pub publishers: Vec<OriginId>,
    pub checksum: u32,
}

impl Answer {
    pub fn write(&self, records: &[u8]) -> Vec<u8> {
        let head = serde_json::json!({"format": FORMAT, "answer": self}).to_string();
        [head.as_bytes(), b"\n", records].concat()
    }

    /// Returns the records too.
    pub fn read(bytes: &[u8]) -> Result<(Self, &[u8]), String> {
        let end = memchr::memchr(b'\n', bytes).ok_or("the page is malformed")?;
        let malformed = |error| format!("the page is malformed: {error}");
        let mut head: serde_json::Map<_, _> =
            serde_json::from_slice(&bytes[..end]).map_err(malformed)?;
        if head.get("format") != Some(&FORMAT.into()) {
            return Err(format!("the page is not in format {FORMAT}"));
        }
        let answer = head.remove("answer").unwrap_or_default();
        match (serde_json::from_value(answer).map_err(malformed)?, &bytes[end + 1..]) {
            (Self::Page(page), records) if page.checksum != crc32fast::hash(records) => {
                Err("the page is malformed: its checksum is wrong".into())
            }
            read => Ok(read),
        }
    }
}

/// A header block for the client library, which keeps neither the order of lines nor a status.
pub fn header_map(block: &[u8]) -> HeaderMap {
    let mut map = HeaderMap::new();
    for (name, value) in headers::lines(block) {
        if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse::<HeaderValue>()) {
            map.append(name, value);
        }
    }
    map
}

/// As [`header_map`], in such a way that [`published_block`] gives `block` back.
pub fn exact_header_map(block: &[u8]) -> HeaderMap {
    let mut map = header_map(block);
    if !block.is_empty() && (map.len() > 1 || header_block(&map) != block) {
        map.insert(EXACT_HEADERS, BASE64_STANDARD.encode(block));
    }
    map
}

/// The block for `map`, without the headers that only nodes read.
pub fn header_block(map: &HeaderMap) -> Vec<u8> {
    let mut block = Vec::new();
    for (name, values) in map.iter().filter(|(name, _)| **name != STAMP) {
        for value in values {
            headers::append(&mut block, name.as_ref(), value.as_ref());
        }
    }
    block
}

/// The header block that a message was published with.
pub fn published_block(map: &HeaderMap) -> Option<Vec<u8>> {
    match map.get(EXACT_HEADERS).filter(|_| map.len() > 1) {
        Some(exact) => BASE64_STANDARD.decode(exact.as_str()).ok(),
        None => Some(header_block(map)),
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    if let Some(stamp) = Stamp::read(&String::from_utf8_lossy(bytes), 1) {
        assert!(stamp.origin > DIRECT);
    }
    if let Ok((answer, records)) = Answer::read(bytes) {
        assert_eq!(Answer::read(&answer.write(records)).unwrap().1, records);
    }
    if headers::Instructions::read(bytes, false).is_ok() {
        let mut map = exact_header_map(bytes);
        map.insert(STAMP, "0 1");
        assert_eq!(published_block(&map).unwrap(), bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_gives_the_number_in_the_readers_lane() {
        let number = |lane| Stamp::read("7 8000000000000001 a=10 b=2", lane).unwrap().number;
        assert_eq!([number(10), number(11), number(12)], [Some(16), Some(2), None]);
        assert_eq!(Stamp::read("7 1 a=10", 10), None);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn any_input_is_read_or_refused(
            block in "NATS/1.0( 503 x)?(\r\n[aB]: ?[xé ]{0,2}){0,3}\r\n\r\n",
            stamp in "(7|8000000000000001|1=|f| ){0,8}",
            page in r#"\{"format":[12],"answer":("behind"|\{"refused":"x"\}|7)\}\n?x?"#,
        ) {
            [block, stamp, page].iter().for_each(|text| fuzz(text.as_bytes()));
        }
    }
}
