//! Settings from files and flags.
//!
//! Each source is turned into values under the TOML file's keys (`given`), later sources
//! overwriting earlier ones. `schema` then reads every key once, so a value is checked by the same
//! rule wherever it came from, and whatever it did not read is an unknown key.

pub mod doubts;
mod given;
mod legacy;
mod properties;
mod schema;
mod section;
#[cfg(test)]
mod tests;
mod users;
mod values;

use std::ffi::OsStr;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::settings::{MIB, Settings};
use given::Givens;

/// The largest settings file, in bytes.
const MAX_FILE_SIZE: u64 = 16 * MIB;

/// Where settings come from, besides the defaults and `mama.properties`.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
pub struct Sources {
    /// Read settings from this TOML file
    #[cfg_attr(feature = "cli", arg(long, value_name = "FILE"))]
    pub config: Option<PathBuf>,
    /// Set one key, such as flow.publish_wait=100ms; may be repeated
    #[cfg_attr(feature = "cli", arg(long = "set", value_name = "KEY=VALUE"))]
    pub sets: Vec<String>,
    /// Cache these subjects in place of md.>; may be repeated
    #[cfg_attr(feature = "cli", arg(long = "cache", value_name = "PATTERN"))]
    pub caches: Vec<String>,
    /// Read a PubSub+ Cache instance's configuration file
    #[cfg_attr(feature = "cli", arg(long, value_name = "FILE"))]
    pub solcache_config: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    /// What was read but has no effect, or looks like a mistake, for the log.
    pub notes: Vec<String>,
    /// Every setting in force, in the manual's order.
    pub effective: Vec<Effective>,
}

/// One setting in force. `{key} = {value}` is a line of TOML.
#[derive(Clone, Debug, PartialEq)]
pub struct Effective {
    pub key: String,
    /// Secrets are hidden.
    pub value: String,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Default,
    File(PathBuf),
    Flag(&'static str),
    /// TOML that an embedding program passed in.
    Text,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File(path) => path.display().fmt(f),
            Self::Flag(flag) => f.write_str(flag),
            Self::Text => f.write_str("settings"),
        }
    }
}

/// Why settings were refused. It names the file or flag and the key, and never shows a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    fn at(source: &Source, key: impl fmt::Display, problem: impl fmt::Display) -> Self {
        match source {
            Source::Default => Self(format!("{key}: {problem}")),
            source => Self(format!("{source}: {key}: {problem}")),
        }
    }
}

impl Sources {
    /// Reads the files afresh, so it also serves a reload.
    pub fn load(&self) -> Result<Loaded, ConfigError> {
        self.load_with(std::env::var_os("WOMBAT_PATH").as_deref())
    }

    fn load_with(&self, wombat_path: Option<&OsStr>) -> Result<Loaded, ConfigError> {
        let mut givens = Givens::default();
        let mut notes = Vec::new();
        if let Some(wombat_path) = wombat_path {
            legacy::read_mama_properties(wombat_path, &mut givens, &mut notes)?;
        }
        if let Some(path) = &self.solcache_config {
            legacy::read_solcache_config(path, &mut givens, &mut notes)?;
        }
        if let Some(path) = &self.config {
            let text = String::from_utf8(read_file(path)?)
                .map_err(|_| ConfigError(format!("{}: is not UTF-8 text", path.display())))?;
            givens.add_toml(&text, &Source::File(path.clone()))?;
        }
        for assignment in &self.sets {
            givens.add_set_flag(assignment)?;
        }
        if !self.caches.is_empty() {
            givens.add_cache_flags(&self.caches);
        }
        let (settings, effective) = schema::read(&givens)?;
        notes.extend(doubts::about(&settings));
        Ok(Loaded { settings, notes, effective })
    }
}

/// The defaults with this TOML on top. No legacy file is read.
pub fn from_toml(text: &str) -> Result<Settings, ConfigError> {
    let mut givens = Givens::default();
    givens.add_toml(text, &Source::Text)?;
    Ok(schema::read(&givens)?.0)
}

fn read_file(path: &Path) -> Result<Vec<u8>, ConfigError> {
    let refuse = |problem: &dyn fmt::Display| ConfigError(format!("{}: {problem}", path.display()));
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&error))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(refuse(&format_args!("is larger than {} MiB", MAX_FILE_SIZE / MIB)));
    }
    if bytes.contains(&0) {
        return Err(refuse(&"is not UTF-8 text"));
    }
    Ok(bytes)
}

/// Reads `bytes` as each kind of settings file, and as a `--set` flag.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (mut givens, mut notes) = (Givens::default(), Vec::new());
    legacy::add_properties(&text, &[], &Source::Text, &mut givens, &mut notes);
    let _ = legacy::add_solcache(&text, &Source::Text, &mut givens, &mut notes);
    let _ = givens.add_set_flag(&text);
    let _ = schema::read(&givens);
    let _ = from_toml(&text);
}
