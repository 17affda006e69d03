//! The messages that arrive while an instance copies, and where a peer's image stands among them.

use std::collections::VecDeque;

use super::wire::{OriginId, Progress};
use crate::broker::Message;

/// Past this many bytes a subject's new message pushes out its oldest.
const KEPT_BYTES: usize = 128 << 20;
/// Past this many, which takes ever more subjects, the copy is given up.
const MAX_BYTES: usize = 256 << 20;

pub struct Entry {
    pub publisher: OriginId,
    /// Its number, if it came through a node.
    pub place: Option<Progress>,
    headers_len: usize,
    bytes: Box<[u8]>,
}

impl Entry {
    pub fn message<'a>(&'a self, subject: &'a [u8]) -> Message<'a> {
        let (headers, payload) = self.bytes.split_at(self.headers_len);
        Message { headers, ..Message::new(subject, payload) }
    }

    fn footprint(&self) -> usize {
        size_of::<Self>() + self.bytes.len()
    }
}

/// One subject's messages, oldest first.
#[derive(Default)]
pub struct Trail {
    pub entries: VecDeque<Entry>,
    shortened: bool,
}

#[derive(Default)]
pub struct History {
    trails: hashbrown::HashMap<Vec<u8>, Trail>,
    bytes: usize,
}

impl History {
    pub fn add(&mut self, message: Message<'_>, publisher: OriginId, place: Option<Progress>) {
        if self.has_overflowed() {
            return;
        }
        let trail = self.trails.entry_ref(message.subject).or_default();
        if trail.entries.is_empty() {
            self.bytes += message.subject.len() + 4 * size_of::<Entry>();
        } else if let Some(oldest) = trail.entries.pop_front_if(|_| self.bytes > KEPT_BYTES) {
            (self.bytes, trail.shortened) = (self.bytes - oldest.footprint(), true);
        }
        let bytes = [message.headers, message.payload].concat().into();
        let entry = Entry { publisher, place, headers_len: message.headers.len(), bytes };
        self.bytes += entry.footprint();
        trail.entries.push_back(entry);
    }

    pub fn has_overflowed(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    pub fn trail(&self, subject: &[u8]) -> Option<&Trail> {
        self.trails.get(subject)
    }
}

impl Trail {
    /// How many entries an image holds that was taken at `progress`, if their numbers prove it.
    pub fn held_at(&self, progress: &[Progress]) -> Option<usize> {
        let mut held = 0;
        for (index, entry) in self.entries.iter().enumerate() {
            let (lane, origin, number) = entry.place?;
            let (.., reached) = progress.iter().find(|&&(l, o, _)| (l, o) == (lane, origin))?;
            if number <= *reached {
                held = (held == index).then_some(held + 1)?;
            }
        }
        (held > 0 || !self.shortened).then_some(held)
    }
}

/// How many of the messages numbered `seqs` an image numbered `last` holds, if that is certain.
/// A message with no number or a repeated one could lie on either side of the image.
pub fn held_by_sequence(last: Option<u64>, seqs: &[Option<u64>]) -> Option<usize> {
    let last = last.filter(|&last| last != 0)?;
    let Some(at) = seqs.iter().position(|&seq| seq == Some(last)) else {
        return (*seqs.first()? == Some(last.wrapping_add(1))).then_some(0);
    };
    let rest = &seqs[at + 1..];
    let moves_on = rest.first().is_none_or(|next| next.is_some_and(|next| next != 0));
    (moves_on && !rest.contains(&Some(last))).then_some(at + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_feeds_numbers_place_an_image_only_where_there_is_no_doubt() {
        let held = |last, seqs: &[u64]| {
            held_by_sequence(Some(last), &Vec::from_iter(seqs.iter().copied().map(Some)))
        };
        assert_eq!(held(4, &[5, 6]), Some(0));
        assert_eq!(held(5, &[5, 6]), Some(1));
        assert_eq!(held(6, &[5, 6]), Some(2));
        for (last, seqs) in [(3, &[5, 6]), (7, &[5, 6]), (5, &[5, 5]), (5, &[5, 0]), (0, &[0, 1])] {
            assert_eq!(held(last, seqs), None, "{last} {seqs:?}");
        }
    }

    #[test]
    fn the_nodes_numbers_place_an_image_unless_two_origins_crossed() {
        let mut history = History::default();
        for place in [(0, 1, 10), (0, 2, 7), (0, 1, 12)] {
            history.add(Message::new(b"a", b""), place.1, Some(place));
        }
        let held = |one, two| history.trail(b"a").unwrap().held_at(&[(0, 1, one), (0, 2, two)]);
        assert_eq!([held(9, 6), held(11, 7), held(12, 9)], [Some(0), Some(2), Some(3)]);
        assert_eq!(held(12, 6), None);
    }
}
