//! The file that holds the seed of a user's nkey.

use std::path::Path;

use anyhow::{Context, Result, ensure};

/// The errors quote neither the file nor its name, as either may be the seed.
pub fn read_seed(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file).context("expected a file that holds the seed")?;
    ensure!(!text.contains("NATS USER JWT"), "JWTs are not supported; give the seed alone");
    let mut words = text.trim_start_matches('\u{feff}').split_whitespace();
    let seed = words.find(|word| word.starts_with("SU") && nkeys::KeyPair::from_seed(word).is_ok());
    Ok(seed.context("the file holds no user's seed, which starts with SU")?.to_owned())
}
