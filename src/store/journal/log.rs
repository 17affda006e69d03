//! The segment files: what each holds, appending to the newest, and scanning.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::folder::{File, Folder};
use super::record::{self, Item, Record, Scanner};
use super::types::{Damage, DurableId, Position};
use crate::clock::Millis;
use crate::store::disk::{DiskBudget, Use};

const MAX_DAMAGE_REPORTS_PER_FILE: usize = 16;

/// A segment is named after the first position that it could hold.
pub fn file_name(key: Position) -> String {
    format!("{key:020}.journal")
}

pub fn key_of(name: &str) -> Option<Position> {
    name.strip_suffix(".journal")?.parse().ok().filter(|&key| file_name(key) == name)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub segment: Position,
    pub offset: u64,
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
    pub sparse_since: Option<Millis>,
    pub records: u64,
    /// When it is next worth searching for expired messages.
    pub expires_ms: Option<Millis>,
    /// How many of its records have an id, and the time of the newest of those.
    pub ids: u64,
    pub last_id_ms: Millis,
    /// Its last record of a transaction's acknowledgements, which the catalog must get first.
    pub last_settling: Position,
}

impl Segment {
    pub fn note(&mut self, record: &Record) {
        let head = &record.head;
        self.records += 1;
        if let Some(expiry) = head.expires_ms {
            self.expires_ms = Some(self.expires_ms.map_or(expiry, |earlier| earlier.min(expiry)));
        }
        if head.id.is_some() {
            self.ids += 1;
            self.last_id_ms = self.last_id_ms.max(head.time_ms);
        }
        if head.settles {
            self.last_settling = head.position;
        }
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

/// A segment that is open for reading.
pub struct Opened {
    key: Position,
    file: Box<dyn File>,
    size: u64,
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

    /// Opens a segment to read it. One that is gone is noted as damage.
    pub fn open(&mut self, key: Position) -> io::Result<Option<Opened>> {
        let file = match self.folder.open(&file_name(key)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.note_damage(key, 0);
                return Ok(None);
            }
            other => other?,
        };
        Ok(Some(Opened { key, size: file.size()?, file }))
    }

    /// Passes a segment's records from `from` on to `visit`, each with the offset of its end, until
    /// that returns false. Says where it stopped.
    pub fn scan(
        &mut self,
        from: Place,
        visit: impl FnMut(&Record, u64) -> bool,
    ) -> io::Result<u64> {
        let size = self.segments[&from.segment].size;
        match self.open(from.segment)? {
            Some(opened) => self.scan_part(&opened, from.offset..size, visit),
            None => Ok(size),
        }
    }

    /// As [`Self::scan`]. Damage is noted and passed over, and a short file is damage too.
    pub fn scan_part(
        &mut self,
        opened: &Opened,
        part: Range<u64>,
        mut visit: impl FnMut(&Record, u64) -> bool,
    ) -> io::Result<u64> {
        let present = opened.size.min(part.end);
        let mut scanner = Scanner::new(&*opened.file, self.salt, part.start, present);
        loop {
            let start = scanner.offset();
            match scanner.next()? {
                Some(Item::Record(record)) => {
                    let end = start.max(record::HEADER_SIZE as u64) + record.size() as u64;
                    if !visit(&record, end) {
                        return Ok(end);
                    }
                }
                Some(Item::Bad(offset)) => self.note_damage(opened.key, offset),
                None => break,
            }
        }
        if present < part.end {
            self.note_damage(opened.key, present);
        }
        Ok(part.end)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.budget.release(Use::Durable, self.size());
    }
}
