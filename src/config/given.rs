//! The values that files and flags gave, by key, before any is checked.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::{ConfigError, Source};

/// A key and the tables above it, outermost first.
pub type KeyPath = Vec<String>;

#[derive(Clone, Debug)]
pub struct Given {
    /// An empty table stands for a table's header.
    pub value: Value,
    pub source: Source,
    /// The key as its author wrote it, for errors.
    pub spelling: String,
}

#[derive(Default)]
pub struct Givens {
    pub by_key: BTreeMap<KeyPath, Given>,
    /// What `mama.properties` says of every cache, by key within a `[cache.NAME]`.
    pub for_every_cache: BTreeMap<KeyPath, Given>,
}

impl Givens {
    pub fn add_toml(&mut self, text: &str, source: &Source) -> Result<(), ConfigError> {
        let table = text.parse().map_err(|error| syntax_error(text, &error, source))?;
        self.add_table(&[], table, source)
    }

    /// `KEY=VALUE`. A quoted value, list or table is TOML; anything else is text.
    pub fn add_set_flag(&mut self, assignment: &str) -> Result<(), ConfigError> {
        let source = Source::Flag("--set");
        let (key, text) = assignment.split_once('=').unwrap_or((assignment, ""));
        let malformed = || ConfigError::at(&source, key.escape_debug(), "expected KEY=VALUE");
        let text = text.trim();
        let value = match text.parse() {
            Ok(value @ (Value::String(_) | Value::Array(_) | Value::Table(_))) => value,
            _ if text.is_empty() => return Err(malformed()),
            _ => Value::from(text),
        };
        let table = format!("{key} = {value}").parse().map_err(|_| malformed())?;
        self.add_table(&[], table, &source)
    }

    pub fn add_cache_flags(&mut self, patterns: &[String]) {
        let path = key_path(&["cache", "md", "subjects"]);
        let (source, spelling) = (Source::Flag("--cache"), dotted(&path));
        self.by_key.insert(path, Given { value: patterns.to_vec().into(), source, spelling });
    }

    fn add_table(
        &mut self,
        parent: &[String],
        table: Table,
        source: &Source,
    ) -> Result<(), ConfigError> {
        let mut spellings = BTreeMap::new();
        for (key, mut value) in table {
            let spelling = dotted(&[parent, std::slice::from_ref(&key)].concat());
            let path = stored_path(parent, &key);
            if let Some(other) = spellings.insert(path.clone(), spelling.clone()) {
                return Err(ConfigError::at(source, spelling, format!("is also set as {other}")));
            }
            if let Value::Table(inner) = &mut value {
                self.add_table(&path, std::mem::take(inner), source)?;
            }
            self.by_key.insert(path, Given { value, source: source.clone(), spelling });
        }
        Ok(())
    }
}

/// Where the value of `key` is kept. A flow key loses its case and underscores, so that ours and
/// FioranoMQ's spelling overwrite each other.
pub fn stored_path(parent: &[String], key: &str) -> KeyPath {
    let in_flow = match parent {
        [flow] => flow == "flow",
        [vpn, _, flow] => vpn == "vpn" && flow == "flow",
        _ => false,
    };
    let key = if in_flow { key.replace('_', "").to_lowercase() } else { key.to_owned() };
    [parent, &[key]].concat()
}

pub fn key_path(keys: &[&str]) -> KeyPath {
    keys.iter().map(|&key| key.to_owned()).collect()
}

/// The path as TOML writes it.
pub fn dotted(path: &[String]) -> String {
    let bare = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    let quote = |key: &String| match !key.is_empty() && key.chars().all(bare) {
        true => key.clone(),
        false => serde_json::Value::from(key.as_str()).to_string(),
    };
    path.iter().map(quote).collect::<Vec<_>>().join(".")
}

/// The parser's own report quotes the whole line, which may hold a password.
fn syntax_error(text: &str, error: &toml::de::Error, source: &Source) -> ConfigError {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or(text);
    let number = before.matches('\n').count() + 1;
    let line = text.split('\n').nth(number - 1).unwrap_or_default();
    let is_key = |key: &&str| key.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let place = match line.split_once('=').map(|(key, _)| key.trim()).filter(is_key) {
        Some(key) => format!("line {number}, {key}"),
        None => format!("line {number}"),
    };
    ConfigError::at(source, place, error.message())
}
