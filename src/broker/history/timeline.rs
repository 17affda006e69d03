//! The entries of one history or several, in the order of their times.

use std::sync::Arc;

use super::span::Span;
use crate::clock::{self, Micros};
use crate::store::history::{Cursor, Entries, Entry, Found, History, Hole, Snapshot, Wanted};

/// A buffer that one large message has grown past this is not kept.
const KEPT_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    More,
    /// The record lacks changes, so the images that were made from it are no good any more.
    Hole(Hole),
    /// The node may have missed messages of its bus. The record has the marks that came of that.
    Missed(Hole),
    End,
    /// It has read all that there was a moment ago.
    CaughtUp,
}

struct Source {
    history: Arc<History>,
    snapshot: Snapshot,
    cursor: Cursor,
    buffer: Vec<u8>,
    taken: usize,
    /// What comes after the buffer's entries, unless that is more of them.
    stop: Option<Next>,
    /// The last span of missed messages that was told began then.
    missed_from: Option<Micros>,
}

impl Source {
    fn peek(&self) -> Option<(Entry<'_>, usize)> {
        let mut entries = Entries(&self.buffer[self.taken..]);
        Some((entries.next()?, self.buffer.len() - entries.0.len()))
    }

    /// The time of what comes next. One that has nothing more for now comes last.
    fn next_time(&self) -> Micros {
        match (self.peek(), self.stop) {
            (Some((entry, _)), _) => entry.time,
            (None, Some(Next::Hole(hole))) => hole.from,
            (None, _) => Micros::MAX,
        }
    }

    fn fill(&mut self) {
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BYTES);
        self.taken = 0;
        self.stop = match self.cursor.read(&self.snapshot, &mut self.buffer) {
            Found::Entries => None,
            Found::Hole(hole) => Some(Next::Hole(hole)),
            Found::End => Some(Next::End),
            Found::CaughtUp => Some(Next::CaughtUp),
        };
    }

    /// The next span of missed messages that reaches past `time`, and has not been told.
    fn missed(&self, time: Micros) -> Option<Hole> {
        self.snapshot.missed_after(time).find(|span| Some(span.from) > self.missed_from)
    }
}

pub struct Timeline {
    sources: Vec<Source>,
    from: Micros,
    to: Micros,
}

impl Timeline {
    fn new(span: &Span, to: Micros, cursor: impl Fn(&Snapshot) -> Cursor) -> Self {
        let sources =
            span.histories.iter().zip(span.snapshots()).map(|((_, history), snapshot)| Source {
                history: history.clone(),
                cursor: cursor(&snapshot),
                snapshot,
                buffer: Vec::new(),
                taken: 0,
                stop: None,
                missed_from: None,
            });
        Self { sources: sources.collect(), from: span.from, to }
    }

    /// The entries that give the images as they were when `span` begins.
    pub fn of_images(span: &Span, wanted: &Wanted) -> Self {
        Self::new(span, span.from, |snapshot| Cursor::images(snapshot, wanted.clone(), span.from))
    }

    /// The changes after `span` has begun, to its end.
    pub fn of_changes(span: &Span, wanted: &Wanted) -> Self {
        let to = span.to.unwrap_or(Micros::MAX);
        Self::new(span, to, |snapshot| Cursor::changes(snapshot, wanted.clone(), span.from, to))
    }

    /// Takes in what has been recorded since it began, or since this was last called.
    pub fn refresh(&mut self) {
        let now = clock::micros();
        for source in &mut self.sources {
            source.snapshot = source.history.snapshot(now);
            source.stop.take_if(|stop| *stop == Next::CaughtUp);
        }
    }

    /// About the bytes that are left to look at, if none of them is on disk.
    pub fn bytes_left_in_memory(&self) -> Option<usize> {
        self.sources.iter().map(|source| source.cursor.bytes_left_in_memory(&source.snapshot)).sum()
    }

    /// The memory that it holds, about.
    pub fn bytes(&self) -> usize {
        self.sources.iter().map(|source| source.buffer.capacity() + source.cursor.bytes()).sum()
    }

    /// Reads a block, or passes entries to `take` with the number of their history, until that
    /// returns false or a block is used up.
    pub fn read(&mut self, mut take: impl FnMut(usize, Entry<'_>) -> bool) -> Next {
        let is_empty =
            |source: &&mut Source| source.stop.is_none() && source.taken == source.buffer.len();
        if let Some(source) = self.sources.iter_mut().find(is_empty) {
            source.fill();
            return Next::More;
        }
        let times = Vec::from_iter(self.sources.iter().map(Source::next_time));
        let first = (0..times.len()).min_by_key(|&number| times[number]).unwrap_or(0);
        let others = (0..times.len()).filter(|&number| number != first).map(|number| times[number]);
        let mut until = others.min().unwrap_or(Micros::MAX);
        for source in &mut self.sources {
            match source.missed(self.from).filter(|missed| missed.from <= self.to) {
                Some(missed) if missed.from <= times[first] => {
                    source.missed_from = Some(missed.from);
                    return Next::Missed(missed);
                }
                Some(missed) => until = until.min(missed.from - 1),
                None => {}
            }
        }
        let source = &mut self.sources[first];
        if source.peek().is_none() {
            return match source.stop.take_if(|stop| matches!(stop, Next::Hole(_))) {
                Some(hole) => hole,
                None if self.sources.iter().all(|source| source.stop == Some(Next::End)) => {
                    Next::End
                }
                None => Next::CaughtUp,
            };
        }
        while let Some((entry, end)) = source.peek().filter(|(entry, _)| entry.time <= until) {
            let wants_more = take(first, entry);
            source.taken = end;
            if !wants_more {
                break;
            }
        }
        Next::More
    }
}
