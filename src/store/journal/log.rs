//! The segment files: what each holds, appending to the newest, and reading one durable's share.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::feed::{Place, Stored};
use super::folder::{File, Folder};
use super::record::{self, Item, Record, Scanner};
use super::{Damage, DurableId, Position};
use crate::store::disk::{DiskBudget, Use};

/// How much of a segment one read may pass over before appends get their turn again.
const SCAN_LIMIT: u64 = 1 << 20;
const MAX_DAMAGE_REPORTS_PER_FILE: usize = 16;

/// A segment is named after the first position that it could hold.
pub fn file_name(key: Position) -> String {
    format!("{key:020}.journal")
}

pub fn key_of(name: &str) -> Option<Position> {
    name.strip_suffix(".journal")?.parse().ok().filter(|&key| file_name(key) == name)
}

/// One durable's messages in one segment. Memory goes by these, not by messages.
pub struct Share {
    pub numbers: Range<u64>,
    pub count: u64,
    /// A message for several durables is divided among them.
    pub bytes: u64,
}

#[derive(Default)]
pub struct Segment {
    /// The synced bytes, which are all that is ever read.
    pub size: u64,
    pub shares: HashMap<DurableId, Share>,
    pub damaged_at: Vec<u64>,
    /// Since when it has been mostly acknowledged, and not appended to.
    pub sparse_since: Option<Instant>,
}

impl Segment {
    pub fn note(&mut self, record: &Record) {
        for (durable, number) in record.addresses() {
            let empty = Share { numbers: number..number, count: 0, bytes: 0 };
            let share = self.shares.entry(durable).or_insert(empty);
            share.numbers.end = share.numbers.end.max(number.saturating_add(1));
            share.count += 1;
            share.bytes += record.size().div_ceil(record.addresses().len()) as u64;
        }
    }
}

/// The segment that is being appended to.
struct Tail {
    key: Position,
    file: Box<dyn File>,
    /// The size with the last seal, or `None` if a failure left unknown bytes after the synced ones.
    written: Option<u64>,
}

/// The result of [`Log::read`].
pub struct Reading {
    pub messages: Vec<Stored>,
    pub resume: Place,
    /// A number below this that has not been found by now never will be.
    pub complete_below: u64,
}

pub struct Log {
    pub folder: Box<dyn Folder>,
    pub salt: u32,
    pub segments: BTreeMap<Position, Segment>,
    pub segment_size: u64,
    pub budget: Arc<DiskBudget>,
    /// Found and not yet reported.
    pub damage: Vec<Damage>,
    tail: Option<Tail>,
}

impl Log {
    pub fn new(
        folder: Box<dyn Folder>,
        salt: u32,
        segment_size: u64,
        budget: Arc<DiskBudget>,
    ) -> Self {
        let segments = BTreeMap::new();
        Self { folder, salt, segments, segment_size, budget, damage: Vec::new(), tail: None }
    }

    pub fn size(&self) -> u64 {
        self.segments.values().map(|segment| segment.size).sum()
    }

    pub fn is_tail(&self, key: Position) -> bool {
        self.tail.as_ref().is_some_and(|tail| tail.key == key)
    }

    /// Records that a segment's file now has `size` synced bytes.
    pub fn resize(&mut self, key: Position, size: u64) -> &mut Segment {
        let segment = self.segments.entry(key).or_default();
        self.budget.add(Use::Durable, size);
        self.budget.release(Use::Durable, segment.size);
        segment.size = size;
        segment
    }

    pub fn note_damage(&mut self, key: Position, offset: u64) {
        let known = &mut self.segments.entry(key).or_default().damaged_at;
        if known.len() < MAX_DAMAGE_REPORTS_PER_FILE && !known.contains(&offset) {
            known.push(offset);
            self.damage.push(Damage { file: self.folder.path(&file_name(key)), offset });
        }
    }

    /// Writes and syncs finished records, and says where they start.
    pub fn append(&mut self, records: &[u8], first: Position, last: Position) -> io::Result<Place> {
        // Refused records carry numbers that are about to be given out again, so they go first.
        if self
            .tail
            .as_ref()
            .is_some_and(|tail| tail.written.is_none_or(|size| size >= self.segment_size))
        {
            self.close_tail()?;
        }
        let mut tail = match self.tail.take() {
            Some(tail) => tail,
            None => self.start_segment(first)?,
        };
        let start = Place { segment: tail.key, offset: tail.written.take().unwrap_or_default() };
        let end = start.offset + records.len() as u64;
        let result = tail.file.write(records, start.offset).and_then(|()| tail.file.sync());
        if result.is_ok() {
            self.resize(tail.key, end).sparse_since = None;
            let mut seal = Vec::new();
            record::put_seal(&mut seal, last, self.salt);
            tail.written = tail.file.write(&seal, end).ok().map(|()| end + seal.len() as u64);
        }
        self.tail = Some(tail);
        if result.is_err() {
            // If this fails as well, the next append tries again.
            self.close_tail().ok();
        }
        result.map(|()| start)
    }

    fn start_segment(&mut self, key: Position) -> io::Result<Tail> {
        let name = file_name(key);
        let file = self.folder.create(&name)?;
        let mut header = Vec::new();
        record::put_header(&mut header, record::MAGIC);
        self.segments.entry(key).or_default();
        match file.write(&header, 0).and_then(|()| self.folder.sync()) {
            Ok(()) => Ok(Tail { key, file, written: Some(header.len() as u64) }),
            Err(error) => {
                self.tail = Some(Tail { key, file, written: None });
                Err(error)
            }
        }
    }

    /// Leaves the newest segment whole and synced, so that only one file can ever be torn.
    pub fn close_tail(&mut self) -> io::Result<()> {
        let Some(tail) = &mut self.tail else { return Ok(()) };
        let key = tail.key;
        let size = tail.written.take().unwrap_or(self.segments[&key].size);
        tail.file.truncate(size)?;
        tail.file.sync()?;
        self.resize(key, size);
        self.tail = None;
        // A full disk must not collect an empty file for each refusal.
        if size == 0 && self.folder.remove(&file_name(key)).is_ok() {
            self.segments.remove(&key);
        }
        Ok(())
    }

    /// Passes a segment's records from `from` on to `visit` until it returns false, and says where
    /// it stopped. Damage is noted and passed over; a file that is short or gone is damage too.
    pub fn scan(&mut self, from: Place, mut visit: impl FnMut(&Record) -> bool) -> io::Result<u64> {
        let (key, size) = (from.segment, self.segments[&from.segment].size);
        let file = match self.folder.open(&file_name(key)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.note_damage(key, 0);
                return Ok(size);
            }
            other => other?,
        };
        let present = file.size()?.min(size);
        let mut scanner = Scanner::new(&*file, self.salt, from.offset, present);
        while let Some(item) = scanner.next()? {
            match item {
                Item::Record(record) if !visit(&record) => return Ok(scanner.offset()),
                Item::Record(_) => {}
                Item::Bad(offset) => self.note_damage(key, offset),
            }
        }
        if present < size {
            self.note_damage(key, present);
        }
        Ok(size)
    }

    /// Reads about `room` bytes of a durable's messages from number `wanted` on. None of them lies
    /// before `from`.
    pub fn read(
        &mut self,
        durable: DurableId,
        wanted: u64,
        from: Place,
        room: usize,
    ) -> io::Result<Reading> {
        let mut reading = Reading { messages: Vec::new(), resume: from, complete_below: u64::MAX };
        let found = self.segments.range(from.segment..).find_map(|(&key, segment)| {
            let end = segment.shares.get(&durable)?.numbers.end;
            (end > wanted).then_some((key, segment.size, end))
        });
        let Some((segment, size, end)) = found else { return Ok(reading) };
        let from = if segment == from.segment { from } else { Place { segment, offset: 0 } };
        let (mut scanned, mut held, mut is_last) = (0, 0, false);
        let offset = self.scan(from, |record| {
            let address = record.addresses().find(|address| address.0 == durable);
            if let Some((_, number)) = address.filter(|address| address.1 >= wanted) {
                let message = Stored::new(number, record);
                held += message.cost();
                is_last = number >= end - 1;
                reading.messages.push(message);
            }
            scanned += record.size() as u64;
            !is_last && held < room && scanned < SCAN_LIMIT
        })?;
        reading.resume = Place { segment, offset };
        reading.complete_below = if offset >= size { end } else { 0 };
        Ok(reading)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.budget.release(Use::Durable, self.size());
    }
}
