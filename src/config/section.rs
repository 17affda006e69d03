//! Reading one table's keys, while noting what is in force and which keys exist.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::given::{Given, Givens, KeyPath, dotted, stored_path};
use super::values::Kind;
use super::{ConfigError, Effective, Source};

/// What the reading of all tables has met so far.
#[derive(Default)]
pub struct Record {
    effective: Vec<Effective>,
    /// Each key that was asked for, with its name in the manual.
    keys: BTreeMap<KeyPath, String>,
    tables: BTreeSet<KeyPath>,
    /// Reading goes on past an error, so that a misspelt key is reported as such and not as the
    /// absence of the right one.
    first_error: Option<ConfigError>,
}

#[derive(Clone)]
pub struct Section<'a> {
    givens: &'a Givens,
    record: &'a RefCell<Record>,
    path: KeyPath,
    /// Where a key that this table lacks is looked for.
    fallback: Option<(&'a BTreeMap<KeyPath, Given>, KeyPath)>,
}

impl<'a> Section<'a> {
    pub fn root(givens: &'a Givens, record: &'a RefCell<Record>) -> Self {
        Self { givens, record, path: Vec::new(), fallback: None }
    }

    pub fn table(&self, name: &str) -> Self {
        let path = stored_path(&self.path, name);
        self.record.borrow_mut().tables.insert(path.clone());
        let fallback = self.fallback.as_ref().map(|(map, at)| (*map, stored_path(at, name)));
        Self { path, fallback, ..*self }
    }

    pub fn inheriting(self, other: &Self) -> Self {
        Self { fallback: Some((&self.givens.by_key, other.path.clone())), ..self }
    }

    pub fn inheriting_mama_properties(self) -> Self {
        Self { fallback: Some((&self.givens.for_every_cache, Vec::new())), ..self }
    }

    pub fn is_present(&self) -> bool {
        self.givens.by_key.contains_key(&self.path)
    }

    /// The keys and tables directly under this table.
    pub fn names(&self) -> BTreeSet<String> {
        let under = |map: &'a BTreeMap<KeyPath, Given>, at: &KeyPath| -> Vec<String> {
            let rests = map.range(at.clone()..).map_while(|(path, _)| path.strip_prefix(&at[..]));
            rests.filter_map(|rest| rest.first().cloned()).collect()
        };
        let inherited = self.fallback.iter().flat_map(|(map, at)| under(map, at));
        inherited.chain(under(&self.givens.by_key, &self.path)).collect()
    }

    pub fn given(&self, key: &str) -> Option<&'a Given> {
        self.givens.by_key.get(&stored_path(&self.path, key)).or_else(|| {
            let (map, at) = self.fallback.as_ref()?;
            map.get(&stored_path(at, key))
        })
    }

    /// The value of `key`, or `default` when nobody gave one.
    pub fn or<K: Kind>(&self, key: &str, kind: K, default: K::Value) -> K::Value {
        self.optional(key, &kind).unwrap_or_else(|| {
            self.note_effective(key, &kind.show(&default), Source::Default);
            default
        })
    }

    pub fn required<K: Kind<Value: Default>>(&self, key: &str, kind: K) -> K::Value {
        if self.given(key).is_none() {
            self.refuse(key, "is missing");
        }
        self.optional(key, &kind).unwrap_or_default()
    }

    pub fn optional<K: Kind>(&self, key: &str, kind: &K) -> Option<K::Value> {
        self.record.borrow_mut().keys.insert(stored_path(&self.path, key), self.name_of(key));
        let given = self.given(key)?;
        let value = kind.parse_given(given).map_err(|problem| self.refuse(key, problem)).ok()?;
        self.note_effective(key, &kind.show(&value), given.source.clone());
        Some(value)
    }

    /// Makes the reading fail, naming `key`.
    pub fn refuse(&self, key: &str, problem: impl Display) {
        let error = match self.given(key) {
            Some(given) => ConfigError::at(&given.source, &given.spelling, problem),
            None => ConfigError::at(&Source::Default, self.name_of(key), problem),
        };
        self.record.borrow_mut().first_error.get_or_insert(error);
    }

    pub fn name_of(&self, key: &str) -> String {
        dotted(&[&self.path[..], &[key.to_owned()]].concat())
    }

    fn note_effective(&self, key: &str, value: &toml::Value, source: Source) {
        let effective = Effective { key: self.name_of(key), value: value.to_string(), source };
        self.record.borrow_mut().effective.push(effective);
    }
}

impl Record {
    /// What is in force, unless a key was unknown or a value refused.
    pub fn finish(self, givens: &Givens) -> Result<Vec<Effective>, ConfigError> {
        for (path, given) in givens.by_key.iter().filter(|(path, _)| !self.keys.contains_key(*path))
        {
            let problem = match (self.tables.contains(path), given.value.is_table()) {
                (true, true) => continue,
                (true, false) => "is a table of keys, not a value".to_owned(),
                (false, true) if has_children(givens, path) => continue,
                (false, _) => match self.closest(path) {
                    Some(known) => format!("unknown key; did you mean {known}?"),
                    None => "unknown key".to_owned(),
                },
            };
            return Err(ConfigError::at(&given.source, &given.spelling, problem));
        }
        self.first_error.map_or(Ok(self.effective), Err)
    }

    /// A known key that is spelt much the same, or else the same key in another table.
    fn closest(&self, unknown: &KeyPath) -> Option<&String> {
        let plain = |keys: &[String]| keys.concat().replace('_', "").to_lowercase();
        let (whole, last) = (plain(unknown), plain(&unknown[unknown.len() - 1..]));
        let distance = |path: &KeyPath| strsim::damerau_levenshtein(&plain(path), &whole);
        let near =
            self.keys.iter().filter(|(path, _)| plain(path).len().abs_diff(whole.len()) <= 2);
        let misspelt = near.min_by_key(|(path, _)| distance(path));
        let misplaced =
            || self.keys.iter().find(|(path, _)| plain(&path[path.len() - 1..]) == last);
        misspelt.filter(|(path, _)| distance(path) <= 2).or_else(misplaced).map(|(_, name)| name)
    }
}

fn has_children(givens: &Givens, table: &KeyPath) -> bool {
    givens.by_key.range(table.clone()..).nth(1).is_some_and(|(path, _)| path.starts_with(table))
}
