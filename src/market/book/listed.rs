//! The entries of a level that has few, one after another in a single buffer.
//!
//! A change to a book spends its time waiting for memory. Reading through a short buffer takes less
//! than following an index to an entry, and the entries take a quarter of the room.
//!
//! ```text
//! record   its length: u8 | id's length: u8 | kind of size: u8 | size: 8 bytes | id | details
//! ```

use std::ops::Range;

use smallvec::SmallVec;

use super::entries::Entry;
use super::level::SizeKind;
use crate::market::value::Number;
use crate::short;

const HEAD_LEN: usize = 11;
/// About 100 entries without details. With more, an index is quicker.
const MAX_BYTES: usize = 2048;

#[derive(Debug, Default)]
pub struct Listed {
    records: SmallVec<[u8; 48]>,
    count: usize,
}

/// The change needs an index or a blank. Nothing has been changed.
pub struct Outgrown;

#[inline(always)]
fn read(record: &[u8]) -> Entry<'_> {
    let (&[_, id_len, kind, size @ ..], text) =
        record.split_first_chunk::<HEAD_LEN>().expect("a record has a head");
    let (id, details) = text.split_at(id_len.into());
    Entry { id, size: SizeKind::ALL[usize::from(kind)].join(u64::from_le_bytes(size)), details }
}

#[inline(always)]
fn write(Entry { id, size, details }: Entry<'_>, record: &mut [u8]) {
    let (kind, bits) = SizeKind::split(size);
    let head = [record.len() as u8, id.len() as u8, kind as u8];
    record[..3].copy_from_slice(&head);
    record[3..HEAD_LEN].copy_from_slice(&bits.to_le_bytes());
    let id_end = short::copy_at(record, HEAD_LEN, id);
    if !details.is_empty() {
        short::copy_at(record, id_end, details);
    }
}

impl Listed {
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        if self.records.spilled() { self.records.capacity() } else { 0 }
    }

    /// Where each record lies.
    #[inline(always)]
    fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let (records, mut end) = (&self.records[..], 0);
        std::iter::from_fn(move || {
            let start = end;
            end += usize::from(*records.get(start)?);
            Some(start..end)
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.spans().map(|span| read(&self.records[span]))
    }

    #[inline(always)]
    fn find(&self, id: &[u8]) -> Option<Range<usize>> {
        let records = &self.records[..];
        self.spans().find(|span| {
            let id_len = usize::from(records[span.start + 1]);
            id_len == id.len() && short::equal(&records[span.start + HEAD_LEN..][..id_len], id)
        })
    }

    /// See [`super::entries::Entries::set`].
    #[inline(always)]
    pub fn set(
        &mut self,
        entry: Entry<'_>,
        at: Option<usize>,
        moves: bool,
    ) -> Result<Option<Number>, Outgrown> {
        let len = HEAD_LEN + entry.id.len() + entry.details.len();
        let old = self.find(entry.id);
        let needs_blanks = old.is_none() && at.is_some_and(|at| at > self.count);
        if len > u8::MAX.into() || self.records.len() + len > MAX_BYTES || needs_blanks {
            return Err(Outgrown);
        }
        let previous = old.clone().map(|old| read(&self.records[old]).size);
        let span = match (old, at) {
            (Some(old), Some(at)) if moves => {
                self.resize(old, 0);
                self.place_before(at)
            }
            (Some(old), _) => old,
            (None, Some(at)) => self.place_before(at),
            (None, None) => self.records.len()..self.records.len(),
        };
        write(entry, self.resize(span, len));
        self.count += usize::from(previous.is_none());
        Ok(previous)
    }

    /// Removes an entry, and returns the size that it had.
    #[inline(always)]
    pub fn remove(&mut self, id: &[u8]) -> Option<Number> {
        let span = self.find(id)?;
        let size = read(&self.records[span.clone()]).size;
        self.resize(span, 0);
        self.count -= 1;
        Some(size)
    }

    /// The empty span before the record at position `at`, or at the end if that is nearer.
    fn place_before(&self, at: usize) -> Range<usize> {
        let start = self.spans().nth(at).map_or(self.records.len(), |span| span.start);
        start..start
    }

    /// Gives a span `len` bytes by moving the records after it, and returns them.
    #[inline(always)]
    fn resize(&mut self, span: Range<usize>, len: usize) -> &mut [u8] {
        let old_total = self.records.len();
        let new_end = span.start + len;
        if new_end != span.end {
            self.records
                .extend_from_slice(&[0; u8::MAX as usize][..len.saturating_sub(span.len())]);
            self.records.copy_within(span.end..old_total, new_end);
            self.records.truncate(old_total - span.len() + len);
        }
        &mut self.records[span.start..new_end]
    }
}
