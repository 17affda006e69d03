//! `tickwell get`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::{Client, Message, Request};
use console::style;
use futures_util::StreamExt;
use serde_json::json;

use super::client::{self, Connection};
use super::text::{self, Output, printable};
use super::view::{self, View};
use super::{ladder, subscribe};
use crate::broker::history::TIME_HEADER;
use crate::subject;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 good, 1 failure, 2 usage, 3 no data, 4 printed but suspect."
)]
pub struct Get {
    /// A subject, or a pattern for all the images that match
    #[arg(value_parser = client::pattern)]
    subject: String,
    /// An image whose last message is older than this counts as no data
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    max_age: Option<Duration>,
    /// As it was then: RFC 3339, Unix milliseconds, a time ago such as -5m, or earliest
    #[arg(long, value_name = "TIME", value_parser = client::time, allow_hyphen_values = true)]
    #[arg(conflicts_with = "max_age")]
    at: Option<String>,
    /// Price levels shown on each side of a ladder; JSON always has them all
    #[arg(long, value_name = "N", default_value_t = 10)]
    depth: usize,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    view: View,
    /// Fetch only a book's best N levels on each side, as `sub --depth` does
    #[arg(long, value_name = "N", help_heading = "View")]
    levels: Option<u32>,
    #[command(flatten)]
    connection: Connection,
}

/// What was found, as the exit status. Of several images the worst counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Found {
    Good = 0,
    NoData = 3,
    Suspect = 4,
}

impl Get {
    pub async fn run(self) -> Result<ExitCode> {
        let (client, mut watch) = self.connection.open("tickwell get").await?;
        let is_one = subject::is_literal(self.subject.as_bytes()) && self.view.filter.is_none();
        let found = match is_one {
            true => watch.guard(self.one(&client)).await?,
            false => watch.guard(self.all(&client)).await?,
        };
        if found == Found::NoData {
            text::note(format_args!("no data for {}", self.subject));
        }
        Ok(ExitCode::from(found as u8))
    }

    async fn one(&self, client: &Client) -> Result<Found> {
        let mut body = json!({"format": "json"});
        if let Some(age) = self.max_age {
            body["max_age"] = format!("{}ms", age.as_millis()).into();
        }
        if let Some(at) = &self.at {
            body["at"] = at.as_str().into();
        }
        self.view.add_to(self.levels, &mut body);
        let request = Request::new().payload(body.to_string().into());
        let reply = client::ask(client, format!("$GET.{}", self.subject), request).await?;
        match client::header(&reply, "Tickwell-Cache") {
            Some("no-data") => return Ok(Found::NoData),
            Some(_) => {}
            None => anyhow::bail!("the reply is no image: {}", client::answer(&reply)?),
        }
        self.show(&self.subject, &reply, || subscribe::body(&reply.payload).1)
    }

    async fn all(&self, client: &Client) -> Result<Found> {
        ensure!(
            self.max_age.is_none(),
            "--max-age needs a subject without wildcards, and no --where"
        );
        let from = self.at.as_deref().map(|at| format!("from={}", view::encoded(at)));
        let view: String =
            self.view.options(self.levels).chain(from).map(|one| format!(",{one}")).collect();
        let subject = format!("$SUB.snapshot,format=json,ack=dups_ok{view}.{}", self.subject);
        let mut messages = client.subscribe(subject).await?;
        let mut worst = None;
        loop {
            let next = tokio::time::timeout(self.connection.timeout, messages.next()).await;
            let message = next.ok().flatten().context("no images came within --timeout")?;
            if let Some(event) = subscribe::event(&message)? {
                ensure!(event["event"] != "loss", "the broker dropped images; ask again");
                if event["event"] == "suspect" && self.view.filter.is_some() {
                    let subject = text::cell(&event["subject"]);
                    text::note(format_args!("{subject} is suspect, so it may be filtered wrongly"));
                    worst = Some(Found::Suspect);
                }
                if event["event"] == "end-of-images" {
                    return Ok(worst.unwrap_or(Found::NoData));
                }
                continue;
            }
            let found =
                self.show(&message.subject, &message, || subscribe::json_line(&message, None))?;
            worst = worst.max(Some(found));
            if let Some(reply) = message.reply {
                client.publish(reply, "".into()).await?;
            }
        }
    }

    fn show(&self, subject: &str, image: &Message, json: impl Fn() -> String) -> Result<Found> {
        let good = client::header(image, "Tickwell-Cache") == Some("ok");
        let reason = client::header(image, "Tickwell-Reason").unwrap_or("no reason given");
        if self.output.is_json() {
            text::line(printable(&json()))?;
            if !good {
                text::note(format_args!("{subject} is suspect: {reason}"));
            }
        } else {
            let state = match good {
                true => style("ok".to_owned()).green(),
                false => style(format!("SUSPECT: {}", printable(reason))).red().bold(),
            };
            let time =
                client::header(image, TIME_HEADER).map(|time| format!("  at {}", printable(time)));
            let state = format!("{state}{}", time.unwrap_or_default());
            let drawn = ladder::draw(&image.payload, self.depth)
                .unwrap_or_else(|| printable(&subscribe::body(&image.payload).1).into_owned());
            text::line(format_args!("{}  {state}\n{drawn}\n", style(printable(subject)).bold()))?;
        }
        Ok(if good { Found::Good } else { Found::Suspect })
    }
}
