//! The messages that arrive while an instance copies, and where a peer's image stands among them.

use std::collections::VecDeque;

use super::wire::Progress;
use crate::broker::Message;
use crate::broker::remote::Arrival;

/// One subject's messages are applied under one lock, so past this its oldest are pushed out.
const MAX_TRAIL_BYTES: usize = 4 << 20;

pub struct Entry {
    pub arrival: Arrival,
    /// Its number, if it came through a node.
    pub place: Option<Progress>,
    headers_len: usize,
    /// `None` for a message that could not be carried or read.
    bytes: Option<Box<[u8]>>,
}

impl Entry {
    pub fn message<'a>(&'a self, subject: &'a [u8]) -> Option<Message<'a>> {
        let (headers, payload) = self.bytes.as_ref()?.split_at(self.headers_len);
        Some(Message { headers, ..Message::new(subject, payload) })
    }

    /// Whether an image that was taken at `progress` holds it, if the numbers say.
    fn is_held_at(&self, progress: &[Progress]) -> Option<bool> {
        let (lane, origin, number) = self.place?;
        let (.., reached) = progress.iter().find(|&&(l, o, _)| (l, o) == (lane, origin))?;
        Some(number <= *reached)
    }

    /// A queue may have room for twice its entries.
    fn footprint(&self) -> usize {
        2 * size_of::<Self>() + self.bytes.as_ref().map_or(0, |bytes| bytes.len())
    }
}

/// One subject's messages, oldest first.
#[derive(Default)]
pub struct Trail {
    pub entries: VecDeque<Entry>,
    pub bytes: usize,
    shortened: bool,
}

pub struct History {
    trails: hashbrown::HashMap<Vec<u8>, Trail>,
    bytes: usize,
    max_bytes: usize,
}

impl History {
    /// Past half of `max_bytes`, a subject's new message pushes out its oldest. Past all of them,
    /// which takes ever more subjects, nothing more is kept.
    pub fn new(max_bytes: usize) -> Self {
        Self { trails: Default::default(), bytes: 0, max_bytes }
    }

    /// `message` is `None` if it could not be carried or read.
    pub fn add(
        &mut self,
        subject: &[u8],
        message: Option<Message<'_>>,
        arrival: Arrival,
        place: Option<Progress>,
    ) {
        if self.has_overflowed() {
            return;
        }
        let trail = self.trails.entry_ref(subject).or_default();
        if trail.entries.is_empty() {
            trail.entries.reserve_exact(1);
            self.bytes += subject.len() + 2 * size_of::<(Vec<u8>, Trail)>();
        }
        let entry = Entry {
            arrival,
            place,
            headers_len: message.map_or(0, |message| message.headers.len()),
            bytes: message.map(|message| [message.headers, message.payload].concat().into()),
        };
        let mut to_free = if self.bytes > self.max_bytes / 2 { entry.footprint() } else { 0 };
        while (to_free > 0 || trail.bytes > MAX_TRAIL_BYTES)
            && let Some(oldest) = trail.entries.pop_front()
        {
            to_free = to_free.saturating_sub(oldest.footprint());
            self.bytes -= oldest.footprint();
            trail.bytes -= oldest.footprint();
            trail.shortened = true;
        }
        self.bytes += entry.footprint();
        trail.bytes += entry.footprint();
        trail.entries.push_back(entry);
    }

    pub fn footprint(&self) -> usize {
        self.bytes
    }

    pub fn has_overflowed(&self) -> bool {
        self.bytes > self.max_bytes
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
            if entry.is_held_at(progress)? {
                held = (held == index).then_some(held + 1)?;
            }
        }
        (held > 0 || !self.shortened).then_some(held)
    }

    /// Whether the entries that have numbers allow that such an image holds just the first `held`.
    pub fn may_be_held(&self, held: usize, progress: &[Progress]) -> bool {
        self.entries.iter().enumerate().all(|(index, entry)| {
            entry.is_held_at(progress).is_none_or(|is_held| is_held == (index < held))
        })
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
    use crate::broker::order::{Evidence, Published};

    fn arrival() -> Arrival {
        let evidence = Evidence::Prompt;
        let published = Published { id: Default::default(), span: Default::default(), evidence };
        Arrival { publisher: 0, line: 0, published }
    }

    #[test]
    fn large_messages_push_out_small_ones_by_their_bytes() {
        let mut history = History::new(1 << 20);
        for payload in [vec![0; 10], vec![0; 50_000]] {
            for _ in 0..5000 {
                history.add(b"a", Some(Message::new(b"a", &payload)), arrival(), None);
            }
        }
        assert!(history.footprint() < 600_000, "{}", history.footprint());
    }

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
        let mut history = History::new(1 << 20);
        for place in [(0, 1, 10), (0, 2, 7), (0, 1, 12)] {
            history.add(b"a", None, arrival(), Some(place));
        }
        let held = |one, two| history.trail(b"a").unwrap().held_at(&[(0, 1, one), (0, 2, two)]);
        assert_eq!([held(9, 6), held(11, 7), held(12, 9)], [Some(0), Some(2), Some(3)]);
        assert_eq!(held(12, 6), None);
        let trail = history.trail(b"a").unwrap();
        assert!((0..=3).all(|held| !trail.may_be_held(held, &[(0, 1, 12), (0, 2, 6)])));
        assert!(trail.may_be_held(2, &[(0, 1, 11), (0, 2, 7)]));
    }
}
