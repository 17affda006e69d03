//! `tickwell drain`.

use anyhow::Result;
use serde_json::Value;

use super::Admin;
use crate::cli::client::Connection;
use crate::cli::text::{self, Output};

#[derive(clap::Args)]
pub struct Drain {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

impl Drain {
    pub async fn run(self) -> Result<()> {
        let done: Value = Admin::connect(&self.connection).await?.ask("drain", "").await?;
        self.output.print(&done, || {
            format!("{} is draining, and exits within 10 s.", text::cell(&done["draining"]))
        })
    }
}
