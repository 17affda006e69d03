//! An image's fields in their pooled buffer, and merging into them.

use super::pool::{Buffer, Pools};
use super::{Cache, Problem};
use crate::market::MAX_PACKED_LEN;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::merge::{self, Rules};
use crate::market::table::{Shape, Stopped, StoredFields};

/// Top-level fields in one image.
pub const MAX_FIELDS: usize = 16_384;

pub(super) struct Content {
    buffer: Buffer,
}

/// A list of fields, and the form in which it will be held.
struct Plan<'a> {
    list: &'a [u8],
    shape: Option<Shape>,
}

impl<'a> Plan<'a> {
    fn new(list: &'a [u8]) -> Result<Self, Problem> {
        let (count, has_duplicates) = merge::count(Fields::new(list));
        if count > MAX_FIELDS || list.len() > MAX_PACKED_LEN {
            return Err(Problem::MaxFields);
        }
        Ok(Self { list, shape: Shape::of(count, list.len()).filter(|_| !has_duplicates) })
    }

    fn len(&self) -> usize {
        self.list.len() + self.shape.map_or(0, Shape::index_len)
    }

    fn write(&self, buffer: &mut Buffer) {
        buffer.shape = self.shape;
        let bytes = buffer.bytes_mut();
        match self.shape {
            Some(shape) => shape.build(self.list, bytes),
            None => bytes.copy_from_slice(self.list),
        }
    }
}

impl Content {
    pub fn unread(payload: &[u8], pools: &Pools) -> Result<Self, Problem> {
        let mut buffer = pools.take(payload.len())?;
        buffer.bytes_mut().copy_from_slice(payload);
        Ok(Self { buffer })
    }

    pub fn of_fields(list: &[u8], pools: &Pools) -> Result<Self, Problem> {
        let plan = Plan::new(list)?;
        let mut buffer = pools.take(plan.len())?;
        plan.write(&mut buffer);
        Ok(Self { buffer })
    }

    /// The payload, if it was not read.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.bytes()
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    #[inline]
    pub fn fields(&self) -> StoredFields<'_> {
        match self.buffer.shape {
            Some(shape) => StoredFields::in_table(shape, self.buffer.bytes()),
            None => Fields::new(self.buffer.bytes()).into(),
        }
    }

    pub fn release(self, pools: &Pools) {
        pools.release(self.buffer);
    }

    /// Holds the fields of `list` instead.
    pub fn replace(&mut self, list: &[u8], cache: &Cache) -> Result<(), Problem> {
        let plan = Plan::new(list)?;
        self.resize(plan.len(), cache)?;
        plan.write(&mut self.buffer);
        Ok(())
    }

    fn resize(&mut self, len: usize, cache: &Cache) -> Result<(), Problem> {
        let capacity = self.capacity();
        if len > capacity && !cache.has_room_for(cache.pools.capacity_for(len) - capacity) {
            return Err(Problem::MaxMemory);
        }
        cache.pools.resize(&mut self.buffer, len)
    }

    /// The usual merge, which needs no more memory. After an error, [`Self::merge`] finishes it.
    #[inline(always)]
    pub fn overwrite(&mut self, delta: Fields<'_>, rules: &Rules) -> Result<(), Stopped> {
        let shape = self.buffer.shape.ok_or(Stopped::NeedsMerge)?;
        let (buffer, len) = self.buffer.parts_mut();
        shape.overwrite(buffer, len, delta, rules)
    }

    /// Merges any delta. `spare` is scratch space.
    #[inline(never)]
    pub fn merge(
        &mut self,
        delta: Fields<'_>,
        rules: &Rules,
        dictionary: &Dictionary,
        cache: &Cache,
        spare: &mut Vec<u8>,
    ) -> Result<(), Problem> {
        loop {
            match self.overwrite(delta.clone(), rules) {
                Ok(()) => return Ok(()),
                Err(Stopped::NeedsMerge) => break,
                Err(Stopped::NeedsBytes(needed)) => {
                    let len = *self.buffer.parts_mut().1;
                    self.resize(needed, cache)?;
                    *self.buffer.parts_mut().1 = len;
                }
            }
        }
        spare.clear();
        merge::merge(self.fields(), delta, rules, dictionary, spare);
        self.replace(spare, cache)
    }

    /// Has the dictionary learn up to `allowance` of the spellings here, and uses their keys.
    pub fn teach(&mut self, dictionary: &Dictionary, allowance: &mut u8, cache: &Cache) {
        if *allowance > 0 && dictionary.can_learn_from(self.fields()) {
            let mut list = Vec::new();
            dictionary.learn(self.fields(), allowance, &mut list);
            // If that does not fit, the fields stay spelt out, which means the same.
            _ = self.replace(&list, cache);
        }
    }
}
