//! `tickwell history`.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use async_nats::Client;
use futures_util::StreamExt;
use serde_json::json;

use super::client::{self, Connection};
use super::subscribe;
use super::text::{Output, printable};
use crate::broker::history::TIME_HEADER;

const DEFAULT_LAST: u32 = 100;

#[derive(clap::Args)]
#[command(
    after_help = "A TIME is RFC 3339, Unix milliseconds, a time ago such as -5m, or earliest."
)]
pub struct History {
    /// A subject; for a pattern, use `sub --from` or `export`
    #[arg(value_parser = client::literal)]
    subject: String,
    /// Only the last N messages that match; 100 unless --from is given
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<u32>,
    /// Only from this time on
    #[arg(long, value_name = "TIME", value_parser = client::time, allow_hyphen_values = true)]
    from: Option<String>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = client::time, allow_hyphen_values = true)]
    to: Option<String>,
    /// Only the messages that match this expression, such as "MdMsgType = 'TRADE'"
    #[arg(long = "where", value_name = "EXPRESSION", allow_hyphen_values = true)]
    filter: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

impl History {
    pub async fn run(self) -> Result<()> {
        let (client, mut watch) = self.connection.open("tickwell history").await?;
        watch.guard(self.print(&client)).await
    }

    async fn print(&self, client: &Client) -> Result<()> {
        let last = self.last.or(self.from.is_none().then_some(DEFAULT_LAST));
        let question = json!({"last": last, "from": self.from, "to": self.to, "where": self.filter, "format": "json"});
        let inbox = client.new_inbox();
        let mut answers = client.subscribe(inbox.clone()).await?;
        client
            .publish_with_reply(
                format!("$HISTORY.{}", self.subject),
                inbox,
                question.to_string().into(),
            )
            .await?;
        let mut out = BufWriter::new(io::stdout());
        let is_json = self.output.is_json();
        loop {
            let next = tokio::time::timeout(self.connection.timeout, answers.next()).await;
            let mut message = next.ok().flatten().context("no answer came within --timeout")?;
            anyhow::ensure!(
                message.status.is_none(),
                "nothing answers $HISTORY; is the server a Tickwell broker with history?"
            );
            let line = if client::header(&message, TIME_HEADER).is_some() {
                message.subject = self.subject.as_str().into();
                if is_json {
                    subscribe::json_line(&message, None)
                } else {
                    subscribe::text_line(&message)
                }
            } else {
                let event = client::answer(&message)?;
                if event["event"] == "end-of-history" {
                    return Ok(out.flush()?);
                }
                event.to_string()
            };
            writeln!(out, "{}", printable(&line))?;
        }
    }
}
