//! Which fid goes with which name, and the keys that stand for both.
//!
//! What a dictionary *declares* comes from a file in OpenMAMA's format, and never changes. Any other
//! spelling means nothing beyond its own message or image, and reading it leaves no trace here: it
//! is spelt out in its packed field. A cache has the dictionary *learn* spellings that it stores,
//! which gives them keys. That saves memory and time, and changes no result.

mod file;
mod spellings;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::file::{Declared, DictionaryError, File};
use self::spellings::{CAPACITY, Spellings};
use super::field::{Field, Fields, Key, Type, label_head, put_label, put_with};
use super::json::MemberName;
use super::table::StoredFields;
use super::{DecodeError, known};

pub const MAX_NAME_LEN: usize = 255;
/// Fields that one dictionary may declare.
pub const MAX_DECLARED: usize = CAPACITY;
/// OpenMAMA's fids and types for the reserved, quote, trade and book fields.
const STANDARD: &str = include_str!("../standard.dict");

pub struct Dictionary {
    serial: u64,
    /// The first are the declared names, in the order of their ids.
    spellings: Spellings,
    /// By id. One of [`known`]'s fields has none if the file gave its fid to another.
    fids_and_types: Vec<Option<(u16, Type)>>,
    ids_by_fid: foldhash::HashMap<u16, u16>,
    declared: Vec<Declared>,
}

impl Dictionary {
    pub fn standard() -> Self {
        Self::declaring(Vec::new()).expect("the standard fields are within the limits")
    }

    #[cfg(any(test, fuzzing))]
    pub fn parse(text: &str) -> Result<Self, DictionaryError> {
        Self::declaring(File::read(text)?.declared)
    }

    /// Standard fields fill in where a file uses neither their fid nor their name.
    pub fn declaring(from_file: Vec<Declared>) -> Result<Self, DictionaryError> {
        let numbered = known::names().skip(known::NUMBERED_LEVELS.start.into()).zip(701..);
        let numbered = numbered.map(|(name, fid)| Declared { fid, name, kind: Type::MSG });
        // A repeated fid replaces the earlier one, so the file is read backwards.
        let candidates =
            from_file.into_iter().rev().chain(File::read(STANDARD)?.declared).chain(numbered);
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
        let mut dictionary = Self {
            serial: MADE.fetch_add(1, Ordering::Relaxed) + 1,
            spellings: Spellings::default(),
            fids_and_types: Vec::new(),
            ids_by_fid: Default::default(),
            declared: Vec::new(),
        };
        for name in known::names().chain(declared.iter().map(|field| field.name.clone())) {
            let id = dictionary.key(0, name.as_bytes())?.id;
            if usize::from(id) == dictionary.fids_and_types.len() {
                let fid_and_type = by_name.get(&name).copied();
                dictionary.fids_and_types.push(fid_and_type);
                let fid = fid_and_type.map(|(fid, _)| fid).filter(|&fid| fid != 0);
                dictionary.ids_by_fid.extend(fid.map(|fid| (fid, id)));
            }
        }
        // Binary feeds send a declared field by its fid, with or without its name.
        for with_name in [false, true] {
            for field in &declared {
                let name = if with_name { field.name.as_bytes() } else { b"" };
                dictionary.spellings.add(field.fid, name, dictionary.declared_id(field.fid, name));
            }
        }
        Ok(Self { declared, ..dictionary })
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
    pub fn find(&self, fid: u16, name: &[u8]) -> Result<Key, DecodeError> {
        self.spellings.find(fid, name).map_or_else(|| self.spelt_out(fid, name), Ok)
    }

    #[inline(never)]
    fn spelt_out(&self, fid: u16, name: &[u8]) -> Result<Key, DecodeError> {
        if name.len() > MAX_NAME_LEN {
            return Err(DecodeError::NameTooLong);
        }
        let id = self.declared_id(fid, name).unwrap_or(Key::UNLISTED);
        Ok(Key { id, spelling: Key::UNLISTED })
    }

    /// Appends the field's label if it needs one, and returns the key to put its value under.
    #[inline(always)]
    pub fn start_field(
        &self,
        fid: u16,
        name: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Key, DecodeError> {
        if let Some(key) = self.spellings.find(fid, name) {
            return Ok(key);
        }
        let key = self.spelt_out(fid, name)?;
        out.extend_from_slice(&label_head(key, fid, name));
        out.extend_from_slice(name);
        Ok(key)
    }

    /// Learns a spelling, and returns its key. It is not for what a client merely sent.
    pub fn key(&self, fid: u16, name: &[u8]) -> Result<Key, DecodeError> {
        match self.find(fid, name)? {
            key if !key.is_spelt_out() => Ok(key),
            _ => self
                .spellings
                .add(fid, name, self.declared_id(fid, name))
                .ok_or(DecodeError::TooManyNames),
        }
    }

    /// Whether [`Self::learn`] would learn anything from `fields`.
    pub fn can_learn_from<'a>(&self, mut fields: impl Iterator<Item = Field<'a>>) -> bool {
        let teaches = |field: Field<'_>| {
            field.key.is_spelt_out()
                || (is_searched(&field) && self.can_learn_from(Fields::new(field.bytes)))
        };
        self.spellings.count() < CAPACITY && fields.any(teaches)
    }

    /// Learns up to `allowance` spellings from `fields`, and appends those with their new keys.
    pub fn learn<'a>(
        &self,
        fields: impl Iterator<Item = Field<'a>>,
        allowance: &mut u8,
        out: &mut Vec<u8>,
    ) {
        for field in fields {
            let learnt = field.spelt_out().and_then(|(fid, name)| {
                self.spellings.find(fid, name).or_else(|| {
                    *allowance = allowance.checked_sub(1)?;
                    self.key(fid, name).ok()
                })
            });
            let key = learnt.unwrap_or_else(|| put_label(out, &field));
            if is_searched(&field) {
                let inner = Fields::new(field.bytes);
                put_with(out, key, field.kind, |out| self.learn(inner, allowance, out));
            } else {
                super::field::put(out, key, field.kind, field.bytes);
            }
        }
    }

    /// The declared field with this fid, else the one with this name unless that has another fid.
    fn declared_id(&self, fid: u16, name: &[u8]) -> Option<u16> {
        let by_name = || {
            let key = self.spellings.find(0, name).filter(|&key| self.declares(key))?;
            (fid == 0 || self.declared_fid(key) == 0).then_some(key.id)
        };
        self.ids_by_fid.get(&fid).copied().or_else(by_name)
    }

    #[inline(always)]
    pub fn declares(&self, key: Key) -> bool {
        usize::from(key.id) < self.fids_and_types.len()
    }

    /// The id of the declared field with this name. Others are found by [`Self::name_of`].
    pub fn id_of(&self, name: &str) -> Option<u16> {
        self.declared_id(0, name.as_bytes())
    }

    /// The published name, else the dictionary's, else nothing.
    pub fn name_of<'a>(&'a self, field: &Field<'a>) -> &'a [u8] {
        match self.spelling(field).1 {
            [] => self.spellings.get(field.key.id).map_or(&[], |declared| &declared.name),
            name => name,
        }
    }

    /// The last of `fields` with this name.
    pub fn field_named<'a>(
        &'a self,
        fields: impl Into<StoredFields<'a>>,
        name: &str,
    ) -> Option<Field<'a>> {
        let fields = fields.into();
        match self.id_of(name) {
            Some(id) => fields.get(id),
            None => fields.filter(|field| self.name_of(field) == name.as_bytes()).last(),
        }
    }

    /// The fid and name exactly as published.
    #[inline(always)]
    pub fn spelling<'a>(&'a self, field: &Field<'a>) -> (u16, &'a [u8]) {
        match self.spellings.get(field.key.spelling) {
            Some(spelling) => (spelling.fid, &spelling.name),
            None => field.spelt_out().unwrap_or_default(),
        }
    }

    /// The fid and name to write in a binary encoding. A declared field that came by name gains its
    /// fid, since OpenMAMDA goes by fid alone.
    #[inline(always)]
    pub fn label<'a>(&'a self, field: &Field<'a>) -> (u16, &'a [u8]) {
        match self.spelling(field) {
            (0, name) => (self.declared_fid(field.key), name),
            spelling => spelling,
        }
    }

    /// Appends what stands before the field's value in JSON.
    #[inline(always)]
    pub fn put_json_name(&self, field: &Field<'_>, out: &mut Vec<u8>) {
        match self.spellings.get(field.key.spelling) {
            Some(spelling) => spelling.json_name.put(out),
            None => MemberName::write(self.name_of(field), self.spelling(field).0, out),
        }
    }

    /// The dictionary's fid for the field, else 0.
    #[inline(always)]
    fn declared_fid(&self, key: Key) -> u16 {
        self.fids_and_types.get(usize::from(key.id)).copied().flatten().map_or(0, |(fid, _)| fid)
    }

    /// The dictionary's fid for the field, else that of its learnt spelling, else 0.
    pub fn fid(&self, key: Key) -> u16 {
        match self.declared_fid(key) {
            0 => self.spellings.get(key.spelling).map_or(0, |spelling| spelling.fid),
            fid => fid,
        }
    }

    pub fn declared_type(&self, key: Key) -> Option<Type> {
        Some((*self.fids_and_types.get(usize::from(key.id))?)?.1)
    }
}

/// Whether spellings are learnt from inside a field. A book keeps none of its levels' own.
fn is_searched(field: &Field<'_>) -> bool {
    field.kind.holds_fields() && !known::BOOK_CONTENT.contains(&field.key.id)
}

/// Each name of a dictionary that loads leads to its fid.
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
    use serde_json::json;

    use super::*;
    use crate::market::field::put;
    use crate::market::testing::{pack, unpack};

    fn id(dictionary: &Dictionary, fid: u16, name: &str) -> u16 {
        dictionary.find(fid, name.as_bytes()).unwrap().id
    }

    #[test]
    fn a_field_is_the_same_by_fid_and_by_name() {
        let dictionary = Dictionary::standard();
        assert_eq!(id(&dictionary, 237, ""), id(&dictionary, 0, "wBidPrice"));
        assert_eq!(id(&dictionary, 237, "other"), id(&dictionary, 0, "wBidPrice"));
        assert_ne!(id(&dictionary, 0, "other"), id(&dictionary, 0, "wBidPrice"));
        assert_eq!(id(&dictionary, 653, ""), known::PL_PRICE);
        assert_eq!(id(&dictionary, 801, ""), known::NUMBERED_ENTRIES.start);
        let mut packed = Vec::new();
        put(&mut packed, dictionary.find(237, b"").unwrap(), Type::U8, &[1]);
        assert_eq!(unpack(&packed, &dictionary), json!({"wBidPrice": 1}));
    }

    #[test]
    fn a_learnt_pair_says_nothing_of_its_fid_or_name_alone() {
        let dictionary = Dictionary::standard();
        assert_eq!(dictionary.key(9000, b"mine"), dictionary.find(9000, b"mine"));
        for (fid, name) in [(0, &b"mine"[..]), (9000, b"")] {
            for key in [dictionary.find(fid, name), dictionary.key(fid, name)] {
                let mut packed = Vec::new();
                let key = match key.unwrap() {
                    key if key.is_spelt_out() => {
                        packed.extend(label_head(key, fid, name).iter().chain(name));
                        key
                    }
                    key => key,
                };
                put(&mut packed, key, Type::U8, &[1]);
                assert_eq!(dictionary.label(&Fields::new(&packed).next().unwrap()), (fid, name));
            }
        }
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
    fn new_names_still_work_once_the_table_is_full() {
        let dictionary = Dictionary::standard();
        let mut keys = (0..).map(|n| dictionary.key(0, format!("f{n}").as_bytes()));
        assert_eq!(keys.find_map(Result::err), Some(DecodeError::TooManyNames));
        let message = json!({"f7": 1, "new": {"newer": [{"newest": "x".repeat(300)}]}});
        let packed = pack(&message, &dictionary);
        assert!(!dictionary.can_learn_from(Fields::new(&packed)));
        assert_eq!(unpack(&packed, &dictionary), message);
    }

    #[test]
    fn learning_stops_at_the_allowance_and_changes_nothing_that_is_served() {
        let dictionary = Dictionary::standard();
        let message = json!({"a": [{"b": 1}, {"b": 2}], "c": 3});
        let mut learnt = Vec::new();
        dictionary.learn(Fields::new(&pack(&message, &dictionary)), &mut 2, &mut learnt);
        assert_eq!(unpack(&learnt, &dictionary), message);
        let has_key = |name: &[u8; 1]| !dictionary.find(0, name).unwrap().is_spelt_out();
        assert_eq!([b"a", b"b", b"c"].map(has_key), [true, true, false]);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(32))]
        #[test]
        fn any_file_is_read_or_refused(text in r"([0-9]{1,3}\|[a-c ]{0,3}\|[0-9]{1,2}\r?\n|.{0,4}\n){0,8}") {
            fuzz(text.as_bytes());
        }
    }
}
