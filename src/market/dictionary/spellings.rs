//! The spellings that have a key. The table only grows, so looking one up takes no lock.

use std::hash::{BuildHasher, Hasher};
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};

use parking_lot::Mutex;

use crate::market::field::Key;
use crate::market::json::MemberName;
use crate::short;

/// Spellings (a fid, a name, or a pair of them) that have a key. Further ones are spelt out.
pub const CAPACITY: usize = 60_000;
/// Over twice [`CAPACITY`], so that probes stay short and always end at an empty slot.
const SLOTS: usize = 1 << 17;

pub struct Spelling {
    pub fid: u16,
    pub name: Box<[u8]>,
    /// [`short::ends`] of the name, which is all that a short one is compared by.
    ends: [u64; 2],
    key: Key,
    pub json_name: MemberName,
}

pub struct Spellings {
    all: boxcar::Vec<Spelling>,
    /// An open-addressed index of `all`: a position plus one, or zero when empty.
    slots: Box<[AtomicU16]>,
    /// By fid, the keys of fields sent without a name, as binary feeds send them. Zero is none.
    nameless: Box<[AtomicU32]>,
    hasher: foldhash::fast::RandomState,
    adding: Mutex<()>,
}

impl Default for Spellings {
    fn default() -> Self {
        Self {
            all: boxcar::Vec::new(),
            slots: bytemuck::zeroed_slice_box(SLOTS),
            nameless: bytemuck::zeroed_slice_box(1 << u16::BITS),
            hasher: Default::default(),
            adding: Mutex::default(),
        }
    }
}

impl Spellings {
    pub fn count(&self) -> usize {
        self.all.count()
    }

    #[inline(always)]
    pub fn get(&self, position: u16) -> Option<&Spelling> {
        self.all.get(position.into())
    }

    #[inline(always)]
    pub fn find(&self, fid: u16, name: &[u8]) -> Option<Key> {
        if !name.is_empty() {
            return self.probe(fid, name).ok();
        }
        let key = self.nameless[usize::from(fid)].load(Ordering::Acquire);
        (key != 0).then_some(Key { id: key as u16, spelling: (key >> u16::BITS) as u16 })
    }

    /// The key, or else the empty slot where the spelling belongs.
    #[inline(always)]
    fn probe(&self, fid: u16, name: &[u8]) -> Result<Key, usize> {
        let ends = short::ends(name);
        let is_short = name.len() <= 16;
        let mut hasher = self.hasher.build_hasher();
        hasher.write_u64(ends[0]);
        hasher.write_u64(ends[1] ^ u64::from(fid) ^ (name.len() as u64) << 16);
        if !is_short {
            hasher.write(name);
        }
        let mut slot = hasher.finish() as usize;
        loop {
            slot %= SLOTS;
            let position = self.slots[slot].load(Ordering::Acquire).checked_sub(1).ok_or(slot)?;
            let spelling = &self.all[position.into()];
            let alike =
                (spelling.ends, spelling.fid, spelling.name.len()) == (ends, fid, name.len());
            if alike && (is_short || *spelling.name == *name) {
                return Ok(spelling.key);
            }
            slot += 1;
        }
    }

    /// Gives a spelling a key, unless the table is full. With no `id` it is a field of its own.
    pub fn add(&self, fid: u16, name: &[u8], id: Option<u16>) -> Option<Key> {
        let _adding = self.adding.lock();
        let slot = match self.probe(fid, name) {
            Ok(key) => return Some(key),
            Err(_) if self.count() >= CAPACITY => return None,
            Err(slot) => slot,
        };
        let position = self.count() as u16;
        let key = Key { id: id.unwrap_or(position), spelling: position };
        let shown = self.get(key.id).filter(|_| name.is_empty()).map_or(name, |field| &field.name);
        let json_name = MemberName::new(shown, fid);
        self.all.push(Spelling { fid, name: name.into(), ends: short::ends(name), key, json_name });
        self.slots[slot].store(position + 1, Ordering::Release);
        if name.is_empty() {
            let key = u32::from(key.id) | u32::from(position) << u16::BITS;
            self.nameless[usize::from(fid)].store(key, Ordering::Release);
        }
        Some(key)
    }
}
