//! `tickwell durable`.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Admin, age, count};
use crate::broker::report::DurableReport;
use crate::cli::client::Connection;
use crate::cli::text::{self, Output, table};

#[derive(clap::Args)]
pub struct Durable {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List them with their backlogs (the default)
    List,
    /// Delete one, and the messages that wait for it
    Delete {
        /// The durable subscription's name
        name: String,
    },
}

impl Durable {
    pub async fn run(self) -> Result<()> {
        let mut admin = Admin::connect(&self.connection).await?;
        if let Some(Action::Delete { name }) = self.action {
            let done: Value =
                admin.ask("durables.delete", json!({"name": name}).to_string()).await?;
            return self.output.print(&done, || format!("Deleted {}.", text::printable(&name)));
        }
        let durables: Vec<DurableReport> = admin.ask("durables", "").await?;
        let rows = durables.iter().map(|durable| {
            vec![
                durable.name.clone(),
                durable.pattern.clone(),
                durable.owner.clone(),
                if durable.connected { "connected" } else { "away" }.into(),
                count(durable.backlog),
                durable.oldest_age_ms.map_or("-".into(), age),
            ]
        });
        let header = ["DURABLE", "PATTERN", "OWNER", "SUBSCRIBER", "BACKLOG", "OLDEST"];
        self.output.print(&durables, || table(&header, 4, rows))
    }
}
