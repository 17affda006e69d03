//! A message as the bus keeps it, and reading many of them.
//!
//! ```text
//! version: u8 | expiry in Unix ms, or 0: u64 | the only durable that it is for, or 0: u64 | record
//! ```

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::{Buf, BufMut, Bytes};
use futures_util::future::try_join_all;

use super::jetstream::{Failure, Found, Stream, unreadable};
use crate::broker::{Message, Records};
use crate::clock::Millis;

const VERSION: u8 = 1;
/// No durable has this id.
const NOBODY: u64 = 0;
pub const HEAD_LEN: usize = 17;
/// A read asks for this many messages at a time, each in its own stretch of the stream.
const STRETCHES: u64 = 32;
const MESSAGES_PER_READ: usize = 512;
const BYTES_PER_READ: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Kept {
    pub seq: u64,
    pub time_ms: Millis,
    expires_ms: Option<Millis>,
    only_for: Option<u64>,
    pub has_id: bool,
    pub record: Bytes,
}

pub fn head(expires_ms: Option<Millis>, only_for: Option<u64>, record_len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(HEAD_LEN + record_len);
    bytes.put_u8(VERSION);
    bytes.put_u64_le(expires_ms.unwrap_or(0));
    bytes.put_u64_le(only_for.unwrap_or(0));
    bytes
}

impl Kept {
    /// What no node wrote is for no durable. What a later version wrote is an error, lest it be lost.
    pub fn read(
        Found { seq, time_ms, has_headers: has_id, mut payload }: Found,
    ) -> Result<Self, Failure> {
        let is_whole =
            payload.get(HEAD_LEN..).is_some_and(|record| Records(record).next().is_some());
        match payload.try_get_u8() {
            Ok(VERSION) if is_whole => {
                let [expires_ms, only_for] =
                    [(); 2].map(|()| Some(payload.get_u64_le()).filter(|&n| n != 0));
                Ok(Self { seq, time_ms, expires_ms, only_for, has_id, record: payload })
            }
            Ok(version @ 2..b'\t') => {
                Err(unreadable("a message", format!("it has format version {version}")))
            }
            _ => Ok(Self {
                seq,
                time_ms,
                expires_ms: None,
                only_for: Some(NOBODY),
                has_id,
                record: Bytes::new(),
            }),
        }
    }

    pub fn message(&self) -> Message<'_> {
        Records(&self.record).next().map(|record| record.message).unwrap_or_default()
    }

    /// Makes it a message for no durable.
    pub fn disown(&mut self) {
        self.only_for = Some(NOBODY);
    }

    pub fn is_for(&self, durable: u64) -> bool {
        self.only_for.is_none_or(|only| only == durable)
    }

    pub fn is_only_for(&self, durable: u64) -> bool {
        self.only_for == Some(durable)
    }

    pub fn has_expired(&self, now: Millis) -> bool {
        self.expires_ms.is_some_and(|expiry| expiry <= now)
    }
}

/// Reads the messages of one pattern in order.
pub struct Reading {
    pattern: String,
    /// Every message before this has been read.
    pub next_seq: u64,
    /// The length of a stretch. It grows where the pattern's messages are few.
    stretch: u64,
}

impl Reading {
    pub fn new(pattern: &str, next_seq: u64) -> Self {
        Self { pattern: pattern.into(), next_seq, stretch: MESSAGES_PER_READ as u64 / STRETCHES }
    }

    /// Some of the next messages, or none if there are no more. `last_seq` says about where the stream ends.
    pub async fn more(&mut self, stream: &Stream, last_seq: u64) -> Result<Vec<Kept>, Failure> {
        let Some(first) = stream.next(&self.pattern, self.next_seq).await? else {
            return Ok(Vec::new());
        };
        let start = first.seq + 1;
        let span = (last_seq + 1).saturating_sub(start);
        let stretch = self.stretch.min(span.div_ceil(STRETCHES)).max(1);
        let bytes = AtomicUsize::new(first.payload.len());
        let stretches = span
            .div_ceil(stretch)
            .min(STRETCHES)
            .min((BYTES_PER_READ / first.payload.len().max(1)) as u64);
        let walks = (0..stretches).map(|n| self.walk(stream, start + n * stretch, stretch, &bytes));
        let mut all = vec![Kept::read(first)?];
        for (found, is_whole) in try_join_all(walks).await? {
            all.extend(found);
            // What lies behind a stretch that was cut short would come out of order.
            if !is_whole {
                break;
            }
        }
        self.stretch = match all.len() {
            few if few < MESSAGES_PER_READ / 2
                && stretches == STRETCHES
                && stretch == self.stretch =>
            {
                stretch * 2
            }
            many if many > MESSAGES_PER_READ => self.stretch.div_ceil(2),
            _ => self.stretch,
        };
        self.next_seq = all.last().map_or(self.next_seq, |last| last.seq + 1);
        Ok(all)
    }

    /// The messages of one stretch, and whether those are known to be all.
    async fn walk(
        &self,
        stream: &Stream,
        start: u64,
        len: u64,
        bytes: &AtomicUsize,
    ) -> Result<(Vec<Kept>, bool), Failure> {
        let mut found = Vec::new();
        let mut seq = start;
        while seq < start + len {
            let next = if bytes.load(Relaxed) < BYTES_PER_READ {
                stream.next(&self.pattern, seq).await?
            } else {
                None
            };
            let Some(next) = next else { return Ok((found, false)) };
            seq = next.seq + 1;
            if next.seq < start + len {
                bytes.fetch_add(next.payload.len() + size_of::<Kept>(), Relaxed);
                found.push(Kept::read(next)?);
            }
        }
        Ok((found, true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::Record;

    #[test]
    fn format_1_is_read_and_a_later_one_is_not_passed_over() {
        let read = |payload: Vec<u8>| {
            Kept::read(Found { seq: 1, time_ms: 0, has_headers: false, payload: payload.into() })
        };
        let mut saved = b"\x01\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0".to_vec();
        Record::live(Message::new(b"orders", b"buy")).put(&mut saved);
        let kept = read(saved.clone()).unwrap();
        assert_eq!(kept.message(), Message::new(b"orders", b"buy"));
        assert!(kept.is_only_for(7) && kept.has_expired(9) && !kept.has_expired(8));
        saved[0] = 2;
        assert!(read(saved).is_err());
        assert!(!read(b"a stray message".to_vec()).unwrap().is_for(7));
    }
}
