//! The files of a PubSub+ Cache installation: `mama.properties` and a cache instance's file.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use toml::Value;

use super::given::{Given, Givens, KeyPath, key_path};
use super::{ConfigError, Source, properties, read_file};
use crate::settings::Settings;

const DICTIONARY_KEY: &str = "mama.solace.cacheplugin.dictionary.filename";
const BUFFER_SIZE_KEY: &str = "GLOBAL_DBQUANTA_SIZE_";

/// These files predate UTF-8, and a byte of another encoding in a comment must not matter.
fn read_text(path: &Path) -> Result<String, ConfigError> {
    Ok(String::from_utf8_lossy(&read_file(path)?).trim_start_matches('\u{feff}').to_owned())
}

fn find(directories: &[PathBuf], name: &str) -> Option<PathBuf> {
    directories.iter().map(|directory| directory.join(name)).find(|path| path.is_file())
}

pub fn read_mama_properties(
    wombat_path: &OsStr,
    givens: &mut Givens,
    notes: &mut Vec<String>,
) -> Result<(), ConfigError> {
    let directories: Vec<_> =
        std::env::split_paths(wombat_path).filter(|path| !path.as_os_str().is_empty()).collect();
    if let Some(path) = find(&directories, "dictionary") {
        let (value, source) = (path.display().to_string().into(), Source::Flag("WOMBAT_PATH"));
        let given = Given { value, source, spelling: DICTIONARY_KEY.to_owned() };
        givens.for_every_cache.insert(key_path(&["dictionary"]), given);
    }
    match find(&directories, "mama.properties") {
        Some(path) => {
            add_properties(&read_text(&path)?, &directories, &Source::File(path), givens, notes);
        }
        None => notes.push("no directory of WOMBAT_PATH holds a mama.properties".to_owned()),
    }
    Ok(())
}

pub fn add_properties(
    text: &str,
    directories: &[PathBuf],
    source: &Source,
    givens: &mut Givens,
    notes: &mut Vec<String>,
) {
    for (key, mut value) in properties::parse(text, &|name| std::env::var(name).ok()) {
        let path = match key.strip_prefix("mama.solace.cacheplugin.") {
            Some("update.update_before_initial") => key_path(&["update_before_initial"]),
            Some("submsg_field_alg") => key_path(&["submsg_field_alg"]),
            _ => {
                let Some(path) = dictionary_path(&key) else {
                    // The rest of the file is for the OpenMAMA programs, and may hold passwords.
                    if key.to_lowercase().contains("cacheplugin") {
                        notes.push(format!("{source}: ignored {}", key.escape_debug()));
                    }
                    continue;
                };
                if let Some(found) = find(directories, &value) {
                    value = found.display().to_string();
                }
                path
            }
        };
        let given = Given { value: value.into(), source: source.clone(), spelling: key };
        givens.for_every_cache.insert(path, given);
    }
}

/// Our key for the dictionary's property, which may have a source's name as one more element.
fn dictionary_path(key: &str) -> Option<KeyPath> {
    if key == DICTIONARY_KEY {
        return Some(key_path(&["dictionary"]));
    }
    let elements: [&str; 6] = key.split('.').collect::<Vec<_>>().try_into().ok()?;
    let without = |at: usize| [&elements[..at], &elements[at + 1..]].concat().join(".");
    let source = (1..elements.len()).find(|&at| without(at) == DICTIONARY_KEY)?;
    Some(key_path(&["source_dictionaries", elements[source]]))
}

pub fn read_solcache_config(
    path: &Path,
    givens: &mut Givens,
    notes: &mut Vec<String>,
) -> Result<(), ConfigError> {
    add_solcache(&read_text(path)?, &Source::File(path.to_owned()), givens, notes)
}

pub fn add_solcache(
    text: &str,
    source: &Source,
    givens: &mut Givens,
    notes: &mut Vec<String>,
) -> Result<(), ConfigError> {
    let mut give = |path: &[&str], spelling: String, value: Value| {
        givens.by_key.insert(key_path(path), Given { value, source: source.clone(), spelling });
    };
    let mut sizes = Settings::default().buffer_sizes.map(|size| Value::Integer(size as i64));
    let mut size_keys = Vec::new();
    let mut ignored = Vec::new();
    for (key, value) in text.split(['\n', '\r']).filter_map(key_and_value) {
        let index = key.strip_prefix(BUFFER_SIZE_KEY).and_then(|index| index.parse::<usize>().ok());
        match (key.as_str(), index.and_then(|index| sizes.get_mut(index))) {
            ("CACHE_INSTANCE_NAME", _) => give(&["name"], key, value.into()),
            ("CACHE_LOG_LEVEL", _) => give(&["log", "level"], key, value.into()),
            (_, Some(size)) => {
                let not_a_size = |_| ConfigError::at(source, &key, "expected a count of bytes");
                *size = value.parse::<u32>().map_err(not_a_size)?.into();
                size_keys.push(key);
            }
            _ => ignored.push(key.escape_debug().to_string()),
        }
    }
    if !size_keys.is_empty() {
        let spelling = format!("{} (pools.buffer_sizes)", size_keys.join(", "));
        give(&["pools", "buffer_sizes"], spelling, sizes.to_vec().into());
    }
    if !ignored.is_empty() {
        notes.push(format!("{source}: ignored {}", ignored.join(", ")));
    }
    Ok(())
}

/// `KEY value`, also as people vary it: lower case, `=`, quotes, or a comment at the end.
fn key_and_value(line: &str) -> Option<(String, &str)> {
    let is_separator = |c: char| c.is_whitespace() || c == '=';
    let line = line.split('#').next()?.trim();
    let (key, value) = line.split_once(is_separator).unwrap_or((line, ""));
    let value = value.trim_start_matches(is_separator).trim_matches('"');
    (!key.is_empty()).then(|| (key.to_uppercase(), value))
}
