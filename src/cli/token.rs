//! `tickwell token`.

use anyhow::{Result, anyhow};

use super::text;
use crate::broker::token_digest;

pub fn run() -> Result<()> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("no random numbers: {error}"))?;
    // Hexadecimal, so that it goes unchanged into a URL, a header or a command line.
    let token: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    text::line(&token)?;
    Ok(text::line(format_args!("sha256:{}", token_digest(&token)))?)
}
