//! Finding one durable's messages in the log.
//!
//! A durable with a good share of a segment scans it. For the others, and for single messages, the
//! segment is scanned once into an index, and the indexes that were used last are kept.

use std::io;
use std::ops::Range;

use foldhash::HashMap;

use super::log::{Log, Place};
use super::record::Record;
use super::types::{DurableId, Position};

/// How much of a segment one read may pass over before appends get their turn again.
const SCAN_LIMIT: u64 = 1 << 20;
/// Reading one record by its place costs about as much as scanning this many.
const RECORDS_PER_SEEK: u64 = 16;
/// In all indexes together, at 16 bytes each.
const MAX_SPOTS: usize = 1 << 19;

/// Where a message lies in its segment.
#[derive(Clone, Copy)]
struct Spot {
    number: u64,
    offset: u32,
    size: u32,
}

impl Spot {
    fn bytes(self) -> Range<u64> {
        self.offset.into()..u64::from(self.offset) + u64::from(self.size)
    }
}

#[derive(Default)]
struct Index {
    spots: HashMap<DurableId, Vec<Spot>>,
    count: usize,
    /// The segment has been scanned up to here.
    size: u64,
    last_use: u64,
}

/// How far [`Lookup::read`] came.
pub struct Reading {
    pub resume: Place,
    /// A number below this that has not been found by now never will be.
    pub complete_below: u64,
}

#[derive(Default)]
pub struct Lookup {
    indexes: HashMap<Position, Index>,
    uses: u64,
}

/// The first segment from `from` on with a message of `durable` numbered `wanted` or higher.
fn segment_of(log: &Log, durable: DurableId, wanted: u64, from: Position) -> Option<Position> {
    let mut segments = log.segments.range(from..);
    let found = segments.find(|(_, segment)| {
        segment.shares.get(&durable).is_some_and(|share| share.numbers.end > wanted)
    });
    found.map(|(&key, _)| key)
}

impl Lookup {
    /// Forgets the indexes of segments that are gone, or with `has_moved` all of them.
    pub fn forget(&mut self, log: &Log, has_moved: bool) {
        self.indexes.retain(|key, _| !has_moved && log.segments.contains_key(key));
    }

    fn spots(&mut self, log: &mut Log, key: Position, durable: DurableId) -> io::Result<&[Spot]> {
        let mut index = self.indexes.remove(&key).unwrap_or_default();
        if index.size < log.segments[&key].size {
            index.size = log.scan(Place { segment: key, offset: index.size }, |record, end| {
                let size = record.size() as u32;
                for (id, number) in record.addresses() {
                    let spot = Spot { number, offset: end as u32 - size, size };
                    index.spots.entry(id).or_default().push(spot);
                    index.count += 1;
                }
                true
            })?;
            self.make_room(index.count);
        }
        self.uses += 1;
        index.last_use = self.uses;
        let index = self.indexes.entry(key).insert_entry(index).into_mut();
        Ok(index.spots.get(&durable).map_or(&[], Vec::as_slice))
    }

    fn make_room(&mut self, wanted: usize) {
        while self.indexes.values().map(|index| index.count).sum::<usize>() + wanted > MAX_SPOTS
            && let Some((&key, _)) = self.indexes.iter().min_by_key(|(_, index)| index.last_use)
        {
            self.indexes.remove(&key);
        }
    }

    /// Passes some of a durable's messages from number `wanted` on to `visit`, until that returns
    /// false. None of them lies before `from`.
    pub fn read(
        &mut self,
        log: &mut Log,
        durable: DurableId,
        wanted: u64,
        from: Place,
        mut visit: impl FnMut(u64, &Record) -> bool,
    ) -> io::Result<Reading> {
        let Some(key) = segment_of(log, durable, wanted, from.segment) else {
            return Ok(Reading { resume: from, complete_below: u64::MAX });
        };
        let segment = &log.segments[&key];
        let share = &segment.shares[&durable];
        let size = segment.size;
        let end = share.numbers.end;
        let is_sparse = share.count * RECORDS_PER_SEEK < segment.records;
        let start = match key == from.segment {
            true => Some(from.offset),
            false => (wanted <= share.numbers.start).then_some(0),
        };
        let mut passed = 0;
        let mut goes_on = true;
        let mut visit_own = |record: &Record, _| {
            let address = record.addresses().find(|address| address.0 == durable);
            if let Some((_, number)) = address.filter(|address| address.1 >= wanted) {
                goes_on = visit(number, record) && number < end - 1;
            }
            passed += record.size() as u64;
            goes_on && passed < SCAN_LIMIT
        };
        let offset = match start.filter(|_| !is_sparse) {
            Some(offset) => log.scan(Place { segment: key, offset }, visit_own)?,
            None => {
                let spots = self.spots(log, key, durable)?;
                let spots = &spots[spots.partition_point(|spot| spot.number < wanted)..];
                match spots.first() {
                    Some(first) if !is_sparse => {
                        log.scan(Place { segment: key, offset: first.offset.into() }, visit_own)?
                    }
                    _ => visit_spots(log, key, spots, &mut visit_own)?.unwrap_or(size),
                }
            }
        };
        let complete_below = if offset >= size { end } else { 0 };
        Ok(Reading { resume: Place { segment: key, offset }, complete_below })
    }

    /// Passes the messages with these ascending `numbers` to `visit`, until that returns false.
    /// Says how many of the numbers it dealt with. Those of them that it did not pass are lost.
    pub fn fetch(
        &mut self,
        log: &mut Log,
        durable: DurableId,
        numbers: &[u64],
        mut visit: impl FnMut(u64, &Record) -> bool,
    ) -> io::Result<usize> {
        let Some(key) = numbers.first().and_then(|&first| segment_of(log, durable, first, 0))
        else {
            return Ok(numbers.len());
        };
        let end = log.segments[&key].shares[&durable].numbers.end;
        let numbers = &numbers[..numbers.partition_point(|&number| number < end)];
        let all = self.spots(log, key, durable)?;
        let find = |number| Some(all[all.binary_search_by_key(number, |spot| spot.number).ok()?]);
        let spots: Vec<_> = numbers.iter().filter_map(find).collect();
        let mut last = 0;
        let stopped = visit_spots(log, key, &spots, &mut |record, _| {
            let address = record.addresses().find(|address| address.0 == durable);
            address.is_none_or(|(_, number)| {
                last = number;
                visit(number, record)
            })
        })?;
        Ok(stopped.map_or(numbers.len(), |_| numbers.partition_point(|&number| number <= last)))
    }
}

/// Reads each spot until `visit` returns false, and then says where that record ends.
fn visit_spots(
    log: &mut Log,
    key: Position,
    spots: &[Spot],
    visit: &mut impl FnMut(&Record, u64) -> bool,
) -> io::Result<Option<u64>> {
    let Some(opened) = log.open(key)? else { return Ok(None) };
    for neighbours in spots.chunk_by(|spot, next| spot.bytes().end == next.bytes().start) {
        let part = neighbours[0].bytes().start..neighbours[neighbours.len() - 1].bytes().end;
        let mut goes_on = true;
        let end = log.scan_part(&opened, part, |record, end| {
            goes_on = visit(record, end);
            goes_on
        })?;
        if !goes_on {
            return Ok(Some(end));
        }
    }
    Ok(None)
}
