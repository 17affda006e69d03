//! Which messages of the stream repeat the id of an earlier one. It does no I/O.
//!
//! Every node takes the stream's ids in the stream's order, so all come to the same verdicts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clock::Millis;
use crate::store::journal::{IdLimits, Ids, MessageId};

/// Messages that are held while an earlier one is unheard of. The rest are read from the stream.
const MAX_AHEAD: usize = 1 << 18;
/// A server that is catching up may show a deleted message for this long.
const DELETED_KEPT: Millis = 60_000;

/// A message's id, and when its node wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Tag {
    pub id: MessageId,
    pub time_ms: Millis,
}

impl From<Tag> for String {
    fn from(Tag { id, time_ms }: Tag) -> Self {
        format!("{} {time_ms}", super::catalog::hex(id))
    }
}

impl TryFrom<String> for Tag {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::read(&text).ok_or("it is no id and time")
    }
}

impl Tag {
    pub fn read(text: &str) -> Option<Self> {
        let (id, time_ms) = text.split_once(' ')?;
        let id = u128::from_str_radix(id, 16).ok()?.to_be_bytes();
        Some(Self { id: MessageId(*id.last_chunk()?), time_ms: time_ms.parse().ok()? })
    }
}

pub struct Repeats {
    pub ids: Ids,
    /// Every message up to this one has its verdict.
    known_to: u64,
    ahead: BTreeMap<u64, Option<Tag>>,
    /// The repeats, each with the time at which it was deleted from the stream.
    found: BTreeMap<u64, Option<Millis>>,
}

impl Repeats {
    pub fn new(limits: IdLimits) -> Self {
        Self { ids: Ids::new(limits), known_to: 0, ahead: BTreeMap::new(), found: BTreeMap::new() }
    }

    pub fn known_to(&self) -> u64 {
        self.known_to
    }

    /// The last message that has been heard of and has no verdict yet.
    pub fn last_ahead(&self) -> Option<u64> {
        self.ahead.keys().next_back().copied()
    }

    /// Forgets that these were heard of. Reading the stream finds them again.
    pub fn forget_ahead(&mut self, last_seq: u64) {
        self.ahead.retain(|&seq, _| seq > last_seq);
    }

    /// Takes a node's word that it has stored a message. Such words may come in any order, or never.
    pub fn hear(&mut self, seq: u64, tag: Option<Tag>, now: Millis) {
        if seq == self.known_to + 1 {
            self.read_next(seq, tag, now);
        } else if seq > self.known_to && self.ahead.len() < MAX_AHEAD {
            self.ahead.insert(seq, tag);
        }
    }

    /// Takes a message from a reading of the stream, which has shown all before it that are left.
    pub fn read_next(&mut self, seq: u64, tag: Option<Tag>, now: Millis) {
        self.judge_ahead(seq.saturating_sub(1), now);
        if seq > self.known_to {
            self.ahead.remove(&seq);
            self.judge(seq, tag, now);
            self.judge_ahead(seq, now);
        }
    }

    /// Judges those heard of up to `last_seq`, and any that follow them without a gap.
    fn judge_ahead(&mut self, last_seq: u64, now: Millis) {
        while let Some(first) = self.ahead.first_entry()
            && *first.key() <= last_seq.max(self.known_to + 1)
        {
            let (seq, tag) = first.remove_entry();
            self.judge(seq, tag, now);
        }
    }

    fn judge(&mut self, seq: u64, tag: Option<Tag>, now: Millis) {
        debug_assert!(seq > self.known_to);
        self.known_to = seq;
        let Some(Tag { id, time_ms }) = tag else { return };
        // A clock that is ahead must not make every other id expire.
        let time_ms = time_ms.min(now);
        if self.ids.contains(id, time_ms) {
            self.found.insert(seq, None);
        } else {
            self.ids.insert(id, time_ms, time_ms);
        }
    }

    pub fn is_repeat(&self, seq: u64) -> bool {
        self.found.contains_key(&seq)
    }

    /// The repeats that are still in the stream, as far as this node knows.
    pub fn undeleted(&self) -> impl Iterator<Item = u64> {
        self.found.iter().filter(|(_, deleted)| deleted.is_none()).map(|(&seq, _)| seq)
    }

    pub fn note_deleted(&mut self, seq: u64, now: Millis) {
        self.found.entry(seq).and_modify(|deleted| *deleted = Some(now));
    }

    pub fn tidy(&mut self, now: Millis) {
        self.found.retain(|_, deleted| deleted.is_none_or(|at| now < at + DELETED_KEPT));
        self.ids.tidy(now.saturating_sub(DELETED_KEPT));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WINDOW: Millis = 10;

    fn tag(id: u8, time_ms: Millis) -> Tag {
        Tag { id: MessageId::new(b"orders", &[id]), time_ms }
    }

    #[test]
    fn a_tag_of_format_1_is_read() {
        let tag = Tag::read("1ff 1700000000000").unwrap();
        assert_eq!(
            (tag.id.0, tag.time_ms),
            ([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 255], 1_700_000_000_000)
        );
        assert_eq!(String::from(tag), "1ff 1700000000000");
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn verdicts_do_not_depend_on_what_is_heard_or_in_which_order(
            ids in prop::collection::vec(prop::option::of(0..5u8), 1..40),
            steps in prop::collection::vec(prop::option::weighted(0.8, 0..40usize), 0..60),
        ) {
            let stream = Vec::from_iter((1..).zip(&ids).map(|(seq, id)| (seq, id.map(|id| tag(id, seq)))));
            let mut repeats = Repeats::new(IdLimits { window_ms: WINDOW, max_ids: 1000 });
            let mut reading = stream.iter();
            for step in steps {
                if let Some(&(seq, tag)) = step.and_then(|index| stream.get(index)) {
                    repeats.hear(seq, tag, 100);
                } else if let Some(&(seq, tag)) = reading.next() {
                    repeats.read_next(seq, tag, 100);
                }
            }
            reading.for_each(|&(seq, tag)| repeats.read_next(seq, tag, 100));

            let mut firsts = BTreeMap::new();
            for (seq, id) in (1..).zip(&ids) {
                let is_repeat = id.is_some() && firsts.get(id).is_some_and(|first| seq < first + WINDOW);
                if !is_repeat {
                    firsts.insert(*id, seq);
                }
                prop_assert_eq!(repeats.is_repeat(seq), is_repeat, "message {}", seq);
            }
            prop_assert_eq!((repeats.known_to(), repeats.last_ahead()), (ids.len() as u64, None));
        }
    }
}
