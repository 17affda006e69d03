//! `tickwell durable`.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Admin, age, count};
use crate::broker::report::{DurableReport, Retried};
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
        /// The durable subscription's name, or $QUEUE.NAME
        name: String,
    },
    /// Move dead letters back to the durables and queues that they left
    Retry {
        /// Only those of this durable subscription, or of $QUEUE.NAME
        name: Option<String>,
    },
}

impl Durable {
    pub async fn run(self) -> Result<()> {
        let mut admin = Admin::connect(&self.connection).await?;
        match self.action.unwrap_or(Action::List) {
            Action::List => {
                let durables: Vec<DurableReport> = admin.ask("durables", "").await?;
                self.output.print(&durables, || list(&durables))
            }
            Action::Delete { name } => {
                let done: Value =
                    admin.ask("durables.delete", json!({"name": name}).to_string()).await?;
                self.output.print(&done, || format!("Deleted {}.", text::printable(&name)))
            }
            Action::Retry { name } => {
                let body = json!({"name": name.unwrap_or_default()}).to_string();
                let retried: Retried = admin.ask("durables.retry", body).await?;
                self.output.print(&retried, || match (count(retried.moved), retried.left) {
                    (moved, 0) => format!("Moved {moved} back."),
                    (moved, left) => {
                        format!("Moved {moved} back. {} have nowhere to go back to.", count(left))
                    }
                })
            }
        }
    }
}

fn list(durables: &[DurableReport]) -> String {
    let rows = durables.iter().map(|durable| {
        let subscribers = match durable.subscribers {
            several @ 2.. => format!("{several} connected"),
            _ if durable.connected => "connected".into(),
            _ => "away".into(),
        };
        vec![
            durable.name.clone(),
            [
                if durable.queue { "(queue)" } else { &durable.pattern },
                if durable.replicated { " (replicated)" } else { "" },
            ]
            .concat(),
            durable.owner.clone(),
            subscribers,
            count(durable.backlog),
            durable.oldest_age_ms.map_or("-".into(), age),
            count(durable.dead_letters),
        ]
    });
    table(&["DURABLE", "PATTERN", "OWNER", "SUBSCRIBER", "BACKLOG", "OLDEST", "DEAD"], 4, rows)
}
