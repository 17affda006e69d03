//! Reading a history forwards. Nothing is passed over in silence: what is missing comes as a hole.

use std::sync::Arc;

use foldhash::HashMap;

use super::entry::{Entries, Entry, Kind};
use super::frame::ReadError;
use super::index::{Name, Place};
use super::segment::Segment;
use super::snapshot::{Hole, Snapshot};
use crate::clock::Micros;

type Test = dyn Fn(&[u8]) -> bool + Send + Sync;

/// The subjects that a cursor reads.
#[derive(Clone)]
pub enum Wanted {
    One(Name),
    Those(Arc<Test>),
}

impl Wanted {
    pub fn one(subject: &[u8]) -> Self {
        Self::One(Name::from_slice(subject))
    }

    pub fn has(&self, subject: &[u8]) -> bool {
        match self {
            Self::One(only) => only[..] == *subject,
            Self::Those(test) => test(subject),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    /// It has moved on, and appended the entries that it passed, if there were any.
    Entries,
    Hole(Hole),
    /// It has reached its last time.
    End,
    /// It has read all of the snapshot. A later one may have more.
    CaughtUp,
}

pub struct Cursor {
    wanted: Wanted,
    /// It gives the entries that are later than `after`, and no later than `to`.
    after: Micros,
    to: Micros,
    /// It gives checkpoints too, and leaves out what the last before `to` makes needless.
    builds_images: bool,
    next: u64,
    /// It has passed every change before this time.
    reached: Micros,
    plan: Option<Plan>,
}

/// What is to be read of one segment.
struct Plan {
    segment: Arc<Segment>,
    /// By id: the subject, and the number of the first entry of it that is needed.
    subjects: HashMap<u32, (Name, u64)>,
    /// The last first.
    blocks: Vec<Place>,
}

/// The number of a cursor that has nothing more to give.
const ENDED: u64 = u64::MAX;

impl Cursor {
    /// For what subscribers were told later than `after`, up to `to`.
    pub fn changes(snapshot: &Snapshot, wanted: Wanted, after: Micros, to: Micros) -> Self {
        let base = snapshot.base(after);
        // Numbers start at 1, so without a base the cursor starts in a hole.
        let next = base.map_or(0, |segment| segment.first);
        let reached = base.map_or(after, |segment| segment.start);
        Self { wanted, after, to, builds_images: false, next, reached, plan: None }
    }

    /// For the entries that, applied in order, give the images as they were at `time`.
    /// A subject's first entries may lack the image that they changed. A checkpoint then follows.
    pub fn images(snapshot: &Snapshot, wanted: Wanted, time: Micros) -> Self {
        Self { after: 0, builds_images: true, ..Self::changes(snapshot, wanted, time, time) }
    }

    /// About the bytes of `snapshot` that it has yet to look at, if it needs no disk for them.
    pub fn bytes_left_in_memory(&self, snapshot: &Snapshot) -> Option<usize> {
        snapshot.bytes_in_memory(self.next)
    }

    /// The memory that it holds, about.
    pub fn bytes(&self) -> usize {
        self.plan.as_ref().map_or(0, |plan| {
            plan.subjects.capacity() * size_of::<(u32, (Name, u64))>()
                + plan.blocks.capacity() * size_of::<Place>()
        })
    }

    /// Reads one block at most.
    pub fn read(&mut self, snapshot: &Snapshot, out: &mut Vec<u8>) -> Found {
        if self.next == ENDED || self.reached > self.to {
            return Found::End;
        }
        let found = if self.next >= snapshot.tail.first {
            self.read_memory(snapshot, out)
        } else {
            self.read_disk(snapshot, out)
        };
        match found {
            Found::Hole(hole) if hole.from > self.to => {
                self.next = ENDED;
                Found::End
            }
            Found::Hole(hole) if hole.to < self.after => Found::Entries,
            found => found,
        }
    }

    #[inline]
    fn gives(&self, entry: &Entry<'_>) -> bool {
        let is_for_images = entry.kind == Kind::Checkpoint;
        entry.number >= self.next
            && entry.time > self.after
            && entry.time <= self.to
            && entry.kind != Kind::Whole
            && (self.builds_images || !is_for_images)
    }

    fn read_memory(&mut self, snapshot: &Snapshot, out: &mut Vec<u8>) -> Found {
        let tail = &snapshot.tail;
        self.plan = None;
        let Some(chunk) =
            tail.chunks.get(tail.chunks.partition_point(|chunk| chunk.end <= self.next))
        else {
            if let Some(from) = tail.stopped_at {
                self.next = ENDED;
                return Found::Hole(Hole { from, to: tail.now });
            }
            self.reached = self.reached.max(tail.now);
            return if self.reached > self.to { Found::End } else { Found::CaughtUp };
        };
        for entry in Entries(&chunk.bytes) {
            self.reached = self.reached.max(entry.time);
            if self.gives(&entry) && self.wanted.has(entry.subject) {
                entry.put(out);
            }
        }
        self.next = chunk.end;
        Found::Entries
    }

    fn read_disk(&mut self, snapshot: &Snapshot, out: &mut Vec<u8>) -> Found {
        let holds_next =
            |segment: &Segment| (segment.first..segment.end.number).contains(&self.next);
        let Some(current) = snapshot.segments.iter().rfind(|segment| holds_next(segment)) else {
            return self.jump(snapshot);
        };
        let known = self.plan.take().filter(|plan| holds_next(&plan.segment));
        let Ok(mut plan) = known.map_or_else(|| self.make_plan(current), Ok) else {
            let hole = Hole { from: self.reached.max(current.start), to: current.end.time };
            self.pass(current);
            return Found::Hole(hole);
        };
        while plan.blocks.pop_if(|place| place.extent.end <= self.next).is_some() {}
        let Some(place) = plan.blocks.pop() else {
            self.pass(&plan.segment);
            return Found::Entries;
        };
        let start = out.len();
        let name_of = |id| {
            let (name, needed_from) = plan.subjects.get(&id)?;
            (place.extent.first >= *needed_from).then_some(&name[..])
        };
        let read = plan.segment.block(&place).ok().and_then(|block| {
            block.for_each(name_of, |entry| {
                if self.gives(&entry) {
                    entry.put(out);
                }
            })
        });
        self.next = place.extent.end;
        self.reached = self.reached.max(place.extent.last_time);
        self.plan = Some(plan);
        if read.is_none() {
            out.truncate(start);
            return Found::Hole(Hole { from: place.extent.first_time, to: place.extent.last_time });
        }
        Found::Entries
    }

    fn pass(&mut self, segment: &Segment) {
        self.next = segment.end.number;
        self.reached = self.reached.max(segment.end.time);
    }

    /// The next entry is in no segment, so the cursor goes on where all images are known again.
    fn jump(&mut self, snapshot: &Snapshot) -> Found {
        let last = snapshot.segments.iter().rfind(|segment| segment.end.number == self.next);
        let from = self.reached.max(last.map_or(0, |segment| segment.end.time));
        let mut later = snapshot.segments.iter().filter(|segment| segment.first > self.next);
        let Some((segment, whole)) = later.find_map(|segment| Some((segment, segment.whole?)))
        else {
            self.next = ENDED;
            return Found::Hole(Hole { from, to: snapshot.tail.now.max(from) });
        };
        self.next = segment.first;
        self.after = self.after.max(whole);
        self.reached = whole;
        Found::Hole(Hole { from: from.min(whole), to: whole })
    }

    fn make_plan(&self, segment: &Arc<Segment>) -> Result<Plan, ReadError> {
        let only = match &self.wanted {
            Wanted::One(subject) => Some(&subject[..]),
            Wanted::Those(_) => None,
        };
        let table = segment.table()?;
        let mut subjects = HashMap::default();
        let mut is_needed = vec![false; table.len()];
        segment.listings(only, |listing| {
            if listing.name.is_empty() || !self.wanted.has(listing.name) {
                return;
            }
            let is_usable = |&block: &usize| {
                self.builds_images
                    && table.get(block).is_some_and(|place| place.extent.last_time <= self.to)
            };
            let first = listing.checkpoints().take_while(is_usable).last();
            let needed_from = first.map_or(0, |block| table[block].extent.first);
            subjects.insert(listing.id, (Name::from_slice(listing.name), needed_from));
            for block in
                listing.blocks().filter(|&block| Some(block) >= first && block < table.len())
            {
                is_needed[block] = true;
            }
        })?;
        let needed = table.into_iter().zip(is_needed).filter_map(|(place, is_needed)| {
            let is_in_time =
                place.extent.last_time > self.after && place.extent.first_time <= self.to;
            (is_needed && is_in_time).then_some(place)
        });
        Ok(Plan { segment: segment.clone(), subjects, blocks: needed.rev().collect() })
    }
}
