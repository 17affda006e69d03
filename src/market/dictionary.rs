//! Which fid goes with which name, and the keys that stand for both.
//!
//! A dictionary starts from a file in OpenMAMA's format and then learns each spelling that a
//! publisher uses. It only grows, so looking a spelling up takes no lock.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::field::{Key, Type};
use super::json::MemberName;
use super::{DecodeError, known};
use crate::short;

/// Distinct spellings (a fid, a name, or a pair of them) in one dictionary.
pub const MAX_NAMES: usize = 60_000;
pub const MAX_NAME_LEN: usize = 255;
/// Over twice [`MAX_NAMES`], so that probes stay short and always end at an empty slot.
const SLOTS: usize = 1 << 17;
/// OpenMAMA's fids and types for the reserved, quote, trade and book fields.
const STANDARD: &str = include_str!("standard.dict");

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DictionaryError {
    #[error("line {line}: expected fid|name|type, with a fid up to 65535 and a type number")]
    BadLine { line: usize },
    #[error("no line has the form fid|name|type")]
    Empty,
    #[error(transparent)]
    Limit(#[from] DecodeError),
}

/// One line of a dictionary file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declared {
    pub fid: u16,
    pub name: String,
    pub kind: Type,
}

struct Spelling {
    fid: u16,
    name: Box<[u8]>,
    /// [`short::ends`] of the name, which is all that a short one is compared by.
    ends: [u64; 2],
    key: Key,
    json_name: MemberName,
    /// The fid and type of the field itself, kept with its first spelling.
    field_fid: AtomicU16,
    declared: Option<Type>,
}

/// Field ids by fid and by name.
#[derive(Default)]
struct Identities {
    by_fid: HashMap<u16, u16>,
    by_name: HashMap<Box<[u8]>, u16>,
}

pub struct Dictionary {
    serial: u64,
    spellings: boxcar::Vec<Spelling>,
    /// An open-addressed index of `spellings`: a position plus one, or zero when empty.
    slots: Box<[AtomicU16]>,
    /// By fid, the keys of fields sent without a name, as binary feeds send them. Zero is none.
    nameless: Box<[AtomicU32]>,
    hasher: foldhash::fast::RandomState,
    identities: Mutex<Identities>,
    declared: Vec<Declared>,
}

impl Dictionary {
    pub fn standard() -> Self {
        Self::declaring(Vec::new()).expect("the standard fields are within the limits")
    }

    /// Reads a dictionary file. Standard fields fill in where it uses neither their fid nor name.
    pub fn parse(text: &str) -> Result<Self, DictionaryError> {
        let declared = parse_lines(text)?;
        if declared.is_empty() {
            return Err(DictionaryError::Empty);
        }
        Self::declaring(declared)
    }

    fn declaring(from_file: Vec<Declared>) -> Result<Self, DictionaryError> {
        let numbered = known::names().skip(known::NUMBERED_LEVELS.start.into()).zip(701..);
        let numbered = numbered.map(|(name, fid)| Declared { fid, name, kind: Type::MSG });
        // A repeated fid replaces the earlier one, so the file is read backwards.
        let candidates = from_file.into_iter().rev().chain(parse_lines(STANDARD)?).chain(numbered);
        let (mut by_fid, mut by_name) = (HashMap::new(), HashMap::new());
        for field in candidates {
            if !by_fid.contains_key(&field.fid) && !by_name.contains_key(&field.name) {
                by_name.insert(field.name.clone(), (field.fid, field.kind));
                by_fid.insert(field.fid, field);
            }
        }
        let mut declared: Vec<Declared> = by_fid.into_values().collect();
        declared.sort_by_key(|field| field.fid);

        static MADE: AtomicU64 = AtomicU64::new(0);
        let dictionary = Self {
            serial: MADE.fetch_add(1, Ordering::Relaxed) + 1,
            spellings: boxcar::Vec::new(),
            slots: (0..SLOTS).map(|_| AtomicU16::new(0)).collect(),
            nameless: bytemuck::zeroed_slice_box(1 << u16::BITS),
            hasher: Default::default(),
            identities: Mutex::default(),
            declared,
        };
        let others = dictionary.declared.iter().map(|field| field.name.clone());
        for name in known::names().chain(others) {
            dictionary.learn(0, name.as_bytes(), by_name.get(&name).copied())?;
        }
        Ok(dictionary)
    }

    /// Tells this dictionary from every other in the process. Never zero.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// The file's fields and the standard ones, by fid.
    pub fn declared(&self) -> &[Declared] {
        &self.declared
    }

    /// The key of a field as published. A fid of 0 or an empty name stands for none.
    #[inline(always)]
    pub fn key(&self, fid: u16, name: &[u8]) -> Result<Key, DecodeError> {
        if name.is_empty() {
            let known = self.nameless[usize::from(fid)].load(Ordering::Acquire);
            if known != 0 {
                return Ok(Key { id: known as u16, spelling: (known >> u16::BITS) as u16 });
            }
        }
        match self.find(fid, name) {
            Ok(key) => Ok(key),
            Err(_) => self.learn(fid, name, None),
        }
    }

    /// The id of the field with this name, if one has been seen.
    pub fn id_of(&self, name: &str) -> Option<u16> {
        let spelt = self.find(0, name.as_bytes()).ok().map(|key| key.id);
        spelt.or_else(|| self.identities.lock().by_name.get(name.as_bytes()).copied())
    }

    /// The key, or else the empty slot where the spelling belongs.
    #[inline(always)]
    fn find(&self, fid: u16, name: &[u8]) -> Result<Key, usize> {
        let (ends, is_short) = (short::ends(name), name.len() <= 16);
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
            let spelling = &self.spellings[position.into()];
            let alike =
                (spelling.ends, spelling.fid, spelling.name.len()) == (ends, fid, name.len());
            if alike && (is_short || *spelling.name == *name) {
                return Ok(spelling.key);
            }
            slot += 1;
        }
    }

    #[cold]
    fn learn(
        &self,
        fid: u16,
        name: &[u8],
        declared: Option<(u16, Type)>,
    ) -> Result<Key, DecodeError> {
        let mut identities = self.identities.lock();
        let slot = match self.find(fid, name) {
            Ok(key) => return Ok(key),
            Err(slot) => slot,
        };
        if name.len() > MAX_NAME_LEN {
            return Err(DecodeError::NameTooLong);
        }
        if self.spellings.count() >= MAX_NAMES {
            return Err(DecodeError::TooManyNames);
        }
        let position = self.spellings.count() as u16;
        let field_fid = declared.map_or(fid, |(fid, _)| fid);
        let id = self.identify(&mut identities, field_fid, name, position);
        let key = Key { id, spelling: position };
        let shown = if name.is_empty() { self.spelling(Key::known(id)).1 } else { name };
        self.spellings.push(Spelling {
            json_name: MemberName::new(shown, field_fid),
            fid,
            name: name.into(),
            ends: short::ends(name),
            key,
            field_fid: AtomicU16::new(field_fid),
            declared: declared.map(|(_, kind)| kind),
        });
        self.slots[slot].store(position + 1, Ordering::Release);
        if name.is_empty() {
            let known = u32::from(id) | u32::from(position) << u16::BITS;
            self.nameless[usize::from(fid)].store(known, Ordering::Release);
        }
        Ok(key)
    }

    /// The field that a new spelling means: the one with its fid, else the one with its name
    /// unless that has another fid, else a new one.
    fn identify(&self, identities: &mut Identities, fid: u16, name: &[u8], new_id: u16) -> u16 {
        if let Some(&id) = identities.by_fid.get(&fid) {
            return id;
        }
        let mut id = new_id;
        if let Some(&named) = identities.by_name.get(name) {
            let its_fid = &self.spellings[named.into()].field_fid;
            if fid == 0 || its_fid.load(Ordering::Relaxed) == 0 {
                its_fid.fetch_max(fid, Ordering::Relaxed);
                id = named;
            }
        } else if !name.is_empty() {
            identities.by_name.insert(name.into(), id);
        }
        if fid != 0 {
            identities.by_fid.insert(fid, id);
        }
        id
    }

    /// The fid and name exactly as published.
    pub fn spelling(&self, key: Key) -> (u16, &[u8]) {
        let spelling = self.spellings.get(key.spelling.into());
        spelling.map_or((0, &[]), |spelling| (spelling.fid, &spelling.name))
    }

    #[inline(always)]
    pub fn json_name(&self, key: Key) -> &MemberName {
        static NONE: LazyLock<MemberName> = LazyLock::new(|| MemberName::new(b"", 0));
        self.spellings.get(key.spelling.into()).map_or_else(|| &*NONE, |found| &found.json_name)
    }

    /// The published fid, else the dictionary's, else 0.
    pub fn fid(&self, key: Key) -> u16 {
        let field = self.spellings.get(key.id.into());
        field.map_or(0, |field| field.field_fid.load(Ordering::Relaxed))
    }

    pub fn declared_type(&self, key: Key) -> Option<Type> {
        self.spellings.get(key.id.into())?.declared
    }
}

/// Lines with fewer than two bars are skipped, as OpenMAMA skips them.
fn parse_lines(text: &str) -> Result<Vec<Declared>, DictionaryError> {
    let mut declared = Vec::new();
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    for (line, number) in lines.zip(1..) {
        let mut parts = line.split('|').map(str::trim);
        let (Some(fid), Some(name), Some(kind)) = (parts.next(), parts.next(), parts.next()) else {
            continue;
        };
        let (Ok(fid), Ok(kind), false) = (fid.parse(), kind.parse(), name.is_empty()) else {
            return Err(DictionaryError::BadLine { line: number });
        };
        declared.push(Declared { fid, name: name.to_owned(), kind: Type(kind) });
    }
    Ok(declared)
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    if let Ok(dictionary) = Dictionary::parse(&String::from_utf8_lossy(bytes)) {
        for field in dictionary.declared() {
            let key = dictionary.key(0, field.name.as_bytes()).unwrap();
            assert_eq!(dictionary.fid(key), field.fid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(dictionary: &Dictionary, fid: u16, name: &str) -> u16 {
        dictionary.key(fid, name.as_bytes()).unwrap().id
    }

    #[test]
    fn a_field_is_the_same_by_fid_and_by_name() {
        let dictionary = Dictionary::standard();
        assert_eq!(id(&dictionary, 237, ""), id(&dictionary, 0, "wBidPrice"));
        assert_eq!(id(&dictionary, 237, "other"), id(&dictionary, 0, "wBidPrice"));
        assert_ne!(id(&dictionary, 0, "other"), id(&dictionary, 0, "wBidPrice"));
        assert_eq!(id(&dictionary, 653, ""), known::PL_PRICE);
        assert_eq!(id(&dictionary, 801, ""), known::NUMBERED_ENTRIES.start);
        let mut json = Vec::new();
        dictionary.json_name(dictionary.key(237, b"").unwrap()).put(&mut json);
        assert_eq!(json, br#","wBidPrice":"#);
    }

    #[test]
    fn a_bare_fid_has_the_key_that_the_general_lookup_finds() {
        let dictionary = Dictionary::standard();
        for fid in [0, 1, 237, 9000, u16::MAX] {
            let named = dictionary.key(fid, b"named").unwrap();
            let bare = dictionary.key(fid, b"").unwrap();
            assert_eq!(dictionary.key(fid, b""), Ok(bare));
            assert_eq!(dictionary.find(fid, b""), Ok(bare));
            assert_eq!(dictionary.key(fid, b"named"), Ok(named));
            assert_eq!(dictionary.spelling(bare), (fid, &b""[..]));
        }
    }

    #[test]
    fn pairs_outside_the_dictionary_are_learnt_in_either_order() {
        let dictionary = Dictionary::standard();
        assert_eq!(id(&dictionary, 9000, "first"), id(&dictionary, 0, "first"));
        assert_eq!(id(&dictionary, 0, "second"), id(&dictionary, 9001, "second"));
        assert_eq!(dictionary.fid(dictionary.key(0, b"second").unwrap()), 9001);
        assert_ne!(id(&dictionary, 9002, "second"), id(&dictionary, 9001, "second"));
    }

    #[test]
    fn a_site_may_move_the_book_fields() {
        let text = "\u{feff}9653|wPlPrice|25 \r\n\r\nno bars\r\n653|old|8\r653|wMine|8\r\n";
        let dictionary = Dictionary::parse(text).unwrap();
        assert_eq!(id(&dictionary, 9653, ""), known::PL_PRICE);
        assert_eq!(id(&dictionary, 653, ""), id(&dictionary, 0, "wMine"));
        assert_eq!(id(&dictionary, 10, ""), known::SEQ_NUM);
    }

    #[test]
    fn bad_files_name_their_fault() {
        let error = |text| Dictionary::parse(text).err();
        assert_eq!(error("1|a|8\n70000|b|8"), Some(DictionaryError::BadLine { line: 2 }));
        assert_eq!(error("1,a,8\n"), Some(DictionaryError::Empty));
    }

    #[test]
    fn known_names_still_work_once_the_table_is_full() {
        let dictionary = Dictionary::standard();
        let mut keys = (0..).map(|n| dictionary.key(0, format!("f{n}").as_bytes()));
        assert_eq!(keys.find_map(Result::err), Some(DecodeError::TooManyNames));
        assert!(dictionary.key(0, b"f7").is_ok());
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(32))]
        #[test]
        fn any_file_is_read_or_refused(text in r"([0-9]{1,3}\|[a-c ]{0,3}\|[0-9]{1,2}\r?\n|.{0,4}\n){0,8}") {
            fuzz(text.as_bytes());
        }
    }
}
