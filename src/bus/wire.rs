//! What nodes say to each other on the bus. `<space>` is a checksum of the VPN's name.
//!
//! ```text
//! _TICKWELL.<space>.beat              a Beat as JSON
//! _TICKWELL.<space>.refused           the subject of a message that could not cross, stamped
//! _TICKWELL.<space>.deletions         a DeletionList as JSON
//! _TICKWELL.<space>.to.<origin>.copy  a PageRequest as JSON
//! _TICKWELL.<space>.to.<origin>.page  serial: u64 | last: u8 | a piece of: Page as JSON, LF, records
//! _TICKWELL.<space>.ask.<cluster or node>.<name>.<request's subject>    a forwarded request
//! _TICKWELL.inbox.<origin>.<number>   its answers
//! _TICKWELL.inbox.<origin>.q<number>  the confirmations of a persistent message that was stamped so
//! ```
//!
//! Version 0.1.0 sends none of the fields that have a default, and ignores them.

use serde::{Deserialize, Serialize};

use super::stamp::LaneId;
use crate::broker::order::{Deletion, OriginId};
use crate::broker::report::Health;
use crate::clock::{Millis, Nanos};

/// Rises when a page or its records can no longer be read as before.
pub const FORMAT: u32 = 1;
/// The header that names the node that answered a request on the bus.
pub const NODE: &str = "Tickwell-Node";
/// The bytes of a piece of a page that are not the page's.
pub const PIECE_HEAD: usize = 9;

/// How far a node has come in what an origin sent in a lane.
pub type Progress = (LaneId, OriginId, u64);

pub fn checksum(text: &str) -> u32 {
    crc32fast::hash(text.as_bytes())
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
    /// When it was sent, on the sender's clock.
    #[serde(default)]
    pub time: Option<Nanos>,
    /// For each node that it hears, how far its own clock can be ahead of that node's.
    #[serde(default)]
    pub leads: Vec<(OriginId, i64)>,
    /// A digest of the deletions that it knows of.
    #[serde(default)]
    pub deletions: Option<u64>,
    /// The patterns that it takes from the bus, and answers questions about.
    #[serde(default)]
    pub carries: Vec<String>,
    #[serde(default)]
    pub replicates: bool,
    /// Where the other nodes' clients may move to. It is left out while the node drains.
    #[serde(default)]
    pub advertise: Option<String>,
}

/// Some of the deletions that a node knows of, with their spans on its clock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeletionList {
    pub origin: OriginId,
    pub deletions: Vec<Deletion>,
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
    /// Where each image stands in the order between nodes, as `Head::write` puts it, in base64.
    #[serde(default)]
    pub heads: Option<String>,
    /// The peer may have missed messages until then.
    #[serde(default)]
    pub blind_until: Nanos,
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

#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    if let Ok((answer, records)) = Answer::read(bytes) {
        assert_eq!(Answer::read(&answer.write(records)).unwrap().1, records);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn any_page_is_read_or_refused(
            page in r#"\{"format":[12],"answer":("behind"|\{"refused":"x"\}|7)\}\n?x?"#,
        ) {
            fuzz(page.as_bytes());
        }
    }
}
