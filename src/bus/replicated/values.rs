//! Values that several nodes change, each under one subject of a stream.
//!
//! ```text
//! the sequence number of the write that it builds on, or 0: u64 | the value
//! ```
//!
//! Of the writes that build on the same one, the first in the stream counts. So whoever reads can tell
//! the winner, and JetStream has to refuse nothing as it stores. `sifting` says why that matters.

use bytes::{Buf, Bytes};

use super::jetstream::{Failure, Found, Stream, unreadable};

/// The writes that the stream keeps of each value. It must be more than can be under way at once.
pub const KEPT_WRITES: u64 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// Of the write that counts, or 0 if there is none.
    pub seq: u64,
    /// Of the last write, which may have lost.
    last_seq: u64,
}

pub struct Write {
    pub seq: u64,
    pub base: u64,
    pub value: Bytes,
}

impl Write {
    pub fn read(Found { seq, mut payload, .. }: Found) -> Result<Self, Failure> {
        let base = payload.try_get_u64_le().map_err(|error| unreadable("a value", error))?;
        Ok(Self { seq, base, value: payload })
    }

    /// Whether it counts, given the last before it that is known to. Writers build only on winners,
    /// so one that names a later write shows that this has counted too.
    pub fn follows(&self, winner: u64) -> bool {
        self.base >= winner
    }
}

/// The value of `key`, or `None` if it has none.
pub async fn read(stream: &Stream, key: &str) -> Result<Option<(Bytes, Version)>, Failure> {
    let Some(last) = stream.last(key).await? else { return Ok(None) };
    let last = Write::read(last)?;
    let mut winner = (last.value.clone(), last.base);
    let mut seq = last.base + 1;
    while seq < last.seq {
        let write = Write::read(stream.next(key, seq).await?.ok_or(Failure::Silence)?)?;
        if write.seq >= last.seq {
            break;
        }
        seq = write.seq + 1;
        if write.follows(winner.1) {
            winner = (write.value, write.seq);
        }
    }
    let (value, seq) = if last.follows(winner.1) { (last.value, last.seq) } else { winner };
    Ok(Some((value, Version { seq, last_seq: last.seq })))
}

/// Writes a value on top of the one at `base`. Reading shows whether it counts.
pub async fn propose(stream: &Stream, key: &str, base: u64, value: &[u8]) -> Result<(), Failure> {
    stream.write(key.as_bytes(), &[], &[&base.to_le_bytes(), value].concat()).await.map(drop)
}

/// As [`propose`], but gives the new version if that is known to count and to be the latest.
pub async fn replace(
    stream: &Stream,
    key: &str,
    known: Version,
    value: &[u8],
) -> Result<Option<Version>, Failure> {
    // With this the leader turns most losers away before it asks its replicas to store them.
    let expected = known.last_seq.to_string();
    let header = Some(("Nats-Expected-Last-Subject-Sequence", &*expected));
    let header = header.filter(|_| known.last_seq > 0);
    let payload = [&known.seq.to_le_bytes(), value].concat();
    let seq = match stream.write(key.as_bytes(), header.as_slice(), &payload).await {
        Err(failure) if failure.is_overtaken() => return Ok(None),
        written => written?,
    };
    let has_won = seq == known.last_seq + 1 || {
        let ends = tokio::try_join!(stream.next(key, known.last_seq + 1), stream.last(key))?;
        [ends.0, ends.1].iter().all(|end| end.as_ref().is_some_and(|end| end.seq == seq))
    };
    Ok(has_won.then_some(Version { seq, last_seq: seq }))
}

/// Deletes the writes of `key`, up to the one at `last_seq`.
pub async fn forget(stream: &Stream, key: &str, last_seq: u64) -> Result<(), Failure> {
    let mut seq = 0;
    while let Some(found) = stream.next(key, seq).await?.filter(|found| found.seq <= last_seq) {
        stream.delete(found.seq).await?;
        seq = found.seq + 1;
    }
    Ok(())
}
