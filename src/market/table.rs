//! Fields laid out so that an update finds each at once, and overwrites it where it lies.
//!
//! ```text
//! table   tag: u8 for each field | start: u16 for each cell | end: u16 | padding | cells
//! cell    a packed field | room that a longer value left
//! ```
//!
//! A tag is the low byte of a field's id, and 64 are compared together. Cells keep the order of
//! publication. A cell keeps its size when its value shrinks a little, so the cells of a live image
//! soon stop moving. The number of fields is kept by the table's owner.

use std::num::NonZeroU8;

use super::field::{Field, Fields, Key, Type};
use super::merge::Rules;
use crate::short::{self, Block};

/// Tags that are compared together. The cells start no earlier than a multiple of this.
const GROUP: usize = 4 * Block::LEN;
/// The most unused bytes in a cell.
const MAX_ROOM: usize = 32;
const MAX_LEN: usize = u16::MAX as usize;

/// The number of fields in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape(NonZeroU8);

/// Why an update was not finished. Some of its fields may have been written, which changes
/// neither a second try nor a general merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stopped {
    /// The buffer must have at least this many bytes.
    NeedsBytes(usize),
    /// It takes [`super::merge::merge`].
    NeedsMerge,
}

impl Shape {
    /// The shape for a list of `len` bytes that has no id twice, if it can be a table.
    pub fn of(fields: usize, len: usize) -> Option<Self> {
        let shape = Self(NonZeroU8::new(fields.try_into().ok()?)?);
        (shape.index_len() + len <= MAX_LEN).then_some(shape)
    }

    #[inline(always)]
    fn count(self) -> usize {
        self.0.get().into()
    }

    /// The bytes that a table has more than its list.
    #[inline(always)]
    pub fn index_len(self) -> usize {
        (3 * self.count() + 2).max(GROUP)
    }

    /// Lays `list` out in `table`, which is [`Self::index_len`] longer.
    pub fn build(self, list: &[u8], table: &mut [u8]) {
        let mut start = self.index_len();
        table[start..].copy_from_slice(list);
        for (cell, field) in Fields::new(list).enumerate() {
            table[cell] = field.key.id as u8;
            self.set_start(table, cell, start);
            start += field.packed.len();
        }
        self.set_start(table, self.count(), start);
    }

    /// Where a cell starts and ends.
    #[inline(always)]
    fn bounds(self, table: &[u8], cell: usize) -> (usize, usize) {
        let at = self.count() + 2 * cell;
        let both = u32::from_le_bytes(*table[at..at + 4].as_array().expect("the length is right"));
        (usize::from(both as u16), (both >> u16::BITS) as usize)
    }

    fn set_start(self, table: &mut [u8], cell: usize, start: usize) {
        table[self.count() + 2 * cell..][..2].copy_from_slice(&(start as u16).to_le_bytes());
    }

    /// The field in a cell, or `None` after the last.
    #[inline(always)]
    fn field(self, table: &[u8], cell: usize) -> Option<Field<'_>> {
        if cell >= self.count() {
            return None;
        }
        Fields::new(&table[self.bounds(table, cell).0..]).next()
    }

    /// The cell of the field with this id, and its bounds.
    #[inline(always)]
    fn find(self, table: &[u8], id: u16) -> Option<(usize, usize, usize)> {
        let tag = Block::splat(id as u8);
        let mut first = 0;
        while first < self.count() {
            let (blocks, _) = table[first..first + GROUP].as_chunks();
            let same = |block: usize| u64::from(Block::new(&blocks[block]).same_as(tag));
            let mut candidates = same(0) | same(1) << 16 | same(2) << 32 | same(3) << 48;
            while candidates != 0 {
                let cell = first + candidates.trailing_zeros() as usize;
                if cell >= self.count() {
                    return None;
                }
                let (start, end) = self.bounds(table, cell);
                if table[start..start + 2] == id.to_le_bytes() {
                    return Some((cell, start, end));
                }
                candidates &= candidates - 1;
            }
            first += GROUP;
        }
        None
    }

    /// Replaces fields of the table `buffer[..*len]` by those of `delta`.
    #[inline(always)]
    pub fn overwrite(
        self,
        buffer: &mut [u8],
        len: &mut u32,
        delta: Fields<'_>,
        rules: &Rules,
    ) -> Result<(), Stopped> {
        for field in delta {
            if !rules.takes(field.key.id) {
                continue;
            }
            if field.key.id == Key::UNLISTED || (rules.recursive && field.kind == Type::MSG) {
                return Err(Stopped::NeedsMerge);
            }
            let (cell, start, end) = self.find(buffer, field.key.id).ok_or(Stopped::NeedsMerge)?;
            let new_end = start + field.packed.len();
            if end.wrapping_sub(new_end) > MAX_ROOM {
                *len = self.move_end(buffer, *len as usize, cell, new_end)? as u32;
            }
            short::copy(&mut buffer[start..new_end], field.packed);
        }
        Ok(())
    }

    /// Has a cell end at `new_end` by moving those after it. Returns the table's new length.
    #[inline(never)]
    fn move_end(
        self,
        buffer: &mut [u8],
        len: usize,
        cell: usize,
        new_end: usize,
    ) -> Result<usize, Stopped> {
        let (_, end) = self.bounds(buffer, cell);
        let new_len = len - end + new_end;
        if new_len > MAX_LEN {
            return Err(Stopped::NeedsMerge);
        }
        if new_len > buffer.len() {
            return Err(Stopped::NeedsBytes(new_len));
        }
        buffer.copy_within(end..len, new_end);
        let moved_by = new_end.wrapping_sub(end) as u16;
        let (starts, _) = buffer[self.count()..3 * self.count() + 2].as_chunks_mut();
        for start in &mut starts[cell + 1..] {
            *start = u16::from_le_bytes(*start).wrapping_add(moved_by).to_le_bytes();
        }
        Ok(new_len)
    }
}

/// The fields of a table or of a plain list, which it iterates over.
#[derive(Clone, Debug)]
pub struct StoredFields<'a> {
    /// The whole table, or the rest of the list.
    bytes: &'a [u8],
    shape: Option<Shape>,
    next_cell: usize,
}

impl<'a> From<Fields<'a>> for StoredFields<'a> {
    fn from(list: Fields<'a>) -> Self {
        Self { bytes: list.as_bytes(), shape: None, next_cell: 0 }
    }
}

impl<'a> StoredFields<'a> {
    pub fn in_table(shape: Shape, table: &'a [u8]) -> Self {
        Self { bytes: table, shape: Some(shape), next_cell: 0 }
    }

    /// The last field with this declared id.
    #[inline]
    pub fn get(&self, id: u16) -> Option<Field<'a>> {
        match self.shape {
            Some(shape) => Fields::new(&self.bytes[shape.find(self.bytes, id)?.1..]).next(),
            None => Fields::new(self.bytes).get(id),
        }
    }
}

/// A copy of an image's fields, in a buffer that is used again.
#[derive(Default)]
pub struct SavedFields {
    bytes: Vec<u8>,
    shape: Option<Shape>,
}

impl SavedFields {
    /// Keeps at least the `wanted` fields. A table is small, and quickest to copy whole.
    pub fn save(&mut self, fields: StoredFields<'_>, wanted: impl Fn(&Field<'_>) -> bool) {
        self.bytes.clear();
        self.shape = fields.shape;
        if fields.shape.is_some() {
            return self.bytes.extend_from_slice(fields.bytes);
        }
        fields.filter(wanted).for_each(|field| self.bytes.extend_from_slice(field.packed));
    }

    pub fn fields(&self) -> StoredFields<'_> {
        StoredFields { bytes: &self.bytes, shape: self.shape, next_cell: 0 }
    }
}

impl<'a> Iterator for StoredFields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        if let Some(shape) = self.shape {
            self.next_cell += 1;
            return shape.field(self.bytes, self.next_cell - 1);
        }
        let field = Fields::new(self.bytes).next()?;
        self.bytes = &self.bytes[field.packed.len()..];
        Some(field)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::market::field::put;

    #[test]
    fn it_agrees_with_a_plain_list_at_every_size() {
        let mut random = fastrand::Rng::with_seed(3);
        let rules = Rules { skipped: 0..0, recursive: false };
        // Every third id has the same tag.
        let key = |cell: usize| Key::known((1000 + cell / 3 + cell % 3 * 256) as u16);
        for count in [1, 2, 20, 21, 38, 64, 65, 128, 129, 255] {
            let mut values = vec![vec![0; 3]; count];
            let mut list = Vec::new();
            (0..count).for_each(|cell| put(&mut list, key(cell), Type::STRING, &values[cell]));
            let shape = Shape::of(count, list.len()).unwrap();
            let mut buffer = vec![0; shape.index_len() + list.len()];
            let mut len = buffer.len() as u32;
            shape.build(&list, &mut buffer);
            for step in 0..200 {
                let cell = random.usize(..count);
                let longest = if random.u8(..10) == 0 { 300 } else { 12 };
                values[cell] = vec![step; random.usize(..longest)];
                let mut delta = Vec::new();
                put(&mut delta, key(cell), Type::STRING, &values[cell]);
                while let Err(stopped) =
                    shape.overwrite(&mut buffer, &mut len, Fields::new(&delta), &rules)
                {
                    let Stopped::NeedsBytes(bytes) = stopped else { panic!("the field is there") };
                    buffer.resize(bytes, 0);
                }
                let held = (0..).map_while(|cell| shape.field(&buffer[..len as usize], cell));
                assert!(held.map(|field| field.bytes).eq(&values), "{count} fields, step {step}");
            }
            assert_eq!(shape.find(&buffer, key(count).id), None);
        }
    }
}
