//! `tickwell config`.

use std::path::PathBuf;

use anyhow::Result;

use super::text::{self, printable};
use crate::config::Sources;
use crate::server::Server;

/// A longer line pushes its own comment to the right, and not everybody's.
const COMMENT_COLUMN: usize = 56;

#[derive(clap::Args)]
pub struct ShowConfig {
    /// The same as --config FILE
    #[arg(conflicts_with = "config")]
    file: Option<PathBuf>,
    #[command(flatten)]
    sources: Sources,
    /// Only check the settings, and the dictionaries and certificate that they name
    #[arg(long)]
    check: bool,
}

impl ShowConfig {
    pub fn run(mut self) -> Result<()> {
        self.sources.config = self.sources.config.or(self.file);
        let loaded = self.sources.load()?;
        loaded.notes.iter().for_each(|note| text::note(format_args!("note: {note}")));
        if self.check {
            Server::check(&loaded.settings)?;
            return Ok(text::line("The settings are valid.")?);
        }
        for setting in loaded.effective {
            let assignment = format!("{} = {}", setting.key, setting.value);
            text::line(printable(&format!("{assignment:COMMENT_COLUMN$}  # {}", setting.source)))?;
        }
        Ok(())
    }
}
