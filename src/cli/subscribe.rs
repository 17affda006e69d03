//! `tickwell sub`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_nats::{Client, Event, Message, Subscriber};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{FutureExt, StreamExt};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::client::{self, Connection, Watch};
use super::text::{self, Output, printable};
use super::view::{self, View};
use crate::broker::history::TIME_HEADER;
use crate::broker::is_queue;
use crate::broker::options::EVENT_SUBJECT;
use crate::{clock, moment};

/// The most messages printed between two flushes.
const BATCH: usize = 1024;

#[derive(clap::Args)]
pub struct Subscribe {
    /// A subject or a pattern, such as 'md.>'; or a queue, as '$QUEUE.jobs'
    #[arg(value_parser = client::pattern)]
    pattern: String,
    /// Exit after this many messages
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Subscription")]
struct Options {
    /// Live messages, and an event where any were dropped
    #[arg(long, group = "mode")]
    live: bool,
    /// Each subject's image, then every later message
    #[arg(long, group = "mode")]
    image: bool,
    /// The images only
    #[arg(long, group = "mode")]
    snapshot: bool,
    /// As --image, with each update as the whole merged image
    #[arg(long, group = "mode")]
    full: bool,
    /// Begin with the images as they were then: RFC 3339, Unix milliseconds, a time ago such as -5m, or earliest
    #[arg(long, value_name = "TIME", value_parser = client::time, allow_hyphen_values = true)]
    #[arg(conflicts_with = "live")]
    from: Option<String>,
    /// Merge a subject's updates while this subscriber is behind
    #[arg(long)]
    conflate: bool,
    /// At most one merged update per subject in this time, such as 250ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    interval: Option<Duration>,
    /// With --conflate or --interval, merge trades too
    #[arg(long)]
    latest: bool,
    /// Convert messages to this encoding
    #[arg(long, value_parser = ["json", "qpidmsg", "omnm"])]
    format: Option<String>,
    /// Acknowledge messages once they are printed
    #[arg(long, value_name = "MODE", value_parser = ["each", "dups_ok"])]
    ack: Option<String>,
    /// The most unacknowledged messages
    #[arg(long, value_name = "N")]
    window: Option<u32>,
    /// Resume or make this durable subscription, and acknowledge what is printed
    #[arg(long, value_name = "NAME", value_parser = durable_name)]
    durable: Option<String>,
    /// Take turns at the durable subscription with other subscribers
    #[arg(long, requires = "durable")]
    shared: bool,
    /// Fail unless the durable subscription or the queue exists
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    view: View,
    /// Only a book's best N levels on each side
    #[arg(long, value_name = "N", help_heading = "View")]
    depth: Option<u32>,
}

/// A dot or a comma would end the option and subscribe to something else.
fn durable_name(text: &str) -> Result<String, &'static str> {
    let valid = !text.is_empty() && !text.contains(|c: char| c <= ' ' || c == '.' || c == ',');
    valid.then(|| text.to_owned()).ok_or("a durable's name has no space, dot or comma")
}

impl Options {
    /// The subject to subscribe to: the pattern itself when no option is given.
    fn subject(&self, pattern: &str) -> String {
        let flags = [
            (self.live, "live"),
            (self.image || (self.from.is_some() && !self.full && !self.snapshot), "image"),
            (self.snapshot, "snapshot"),
            (self.full, "full"),
            (self.conflate, "conflate"),
            (self.latest, "latest"),
            (self.shared, "shared"),
            (self.resume, "resume"),
            (self.ack.is_none() && is_queue(pattern.as_bytes()), "ack=each"),
        ];
        let values = [
            self.interval.map(|time| format!("interval={}ms", time.as_micros().div_ceil(1000))),
            self.from.as_deref().map(|time| format!("from={}", view::encoded(time))),
            self.format.as_ref().map(|format| format!("format={format}")),
            self.ack.as_ref().map(|mode| format!("ack={mode}")),
            self.window.map(|window| format!("window={window}")),
            self.durable.as_ref().map(|name| format!("durable={name}")),
        ];
        let flags = flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1.to_owned());
        let values = values.into_iter().flatten().chain(self.view.options(self.depth));
        let options: Vec<_> = flags.chain(values).collect();
        match pattern.strip_prefix("$SUB.") {
            _ if options.is_empty() => pattern.to_owned(),
            Some(with_options) => format!("$SUB.{},{with_options}", options.join(",")),
            None => format!("$SUB.{}.{pattern}", options.join(",")),
        }
    }
}

/// The options of a `$SUB` subject, by name.
fn option_names(subject: &str) -> impl Iterator<Item = &str> {
    let options = subject.strip_prefix("$SUB.").and_then(|rest| rest.split('.').next());
    options.into_iter().flat_map(|list| list.split(',')).filter_map(|one| one.split('=').next())
}

/// The event that `message` is, if it is one. Those that end the subscription are errors.
pub fn event(message: &Message) -> Result<Option<Value>> {
    if message.subject.as_bytes() != EVENT_SUBJECT {
        return Ok(None);
    }
    let event: Value = serde_json::from_slice(&message.payload).context("an event is not JSON")?;
    match event["event"].as_str() {
        Some("refused") => bail!("the broker refused: {}", text::cell(&event["reason"])),
        Some("replaced") => bail!("another subscriber took over the durable subscription"),
        _ => Ok(Some(event)),
    }
}

impl Subscribe {
    pub async fn run(self) -> Result<()> {
        let subject = self.options.subject(&self.pattern);
        // In any other subscription a reply subject is the publisher's, and not ours to answer.
        let acknowledges =
            option_names(&subject).any(|name| matches!(name, "ack" | "window" | "durable"));
        let snapshot = option_names(&subject).any(|name| name == "snapshot");
        let json = self.output.is_json();
        let (client, mut watch) = self.connection.open("tickwell sub").await?;
        let mut messages = client.subscribe(subject).await?;
        let mut out = BufWriter::new(io::stdout());
        let mut left = self.count.unwrap_or(u64::MAX);
        while left > 0 {
            let mut printed = Vec::new();
            let batch = next_batch(&mut messages, &mut watch).await?;
            let now = moment::text(clock::micros());
            for message in batch {
                if let Some(event) = event(&message)? {
                    writeln!(out, "{}", printable(&event.to_string()))?;
                    if snapshot && event["event"] == "end-of-images" {
                        left = 0;
                    }
                } else {
                    let line =
                        if json { json_line(&message, Some(&now)) } else { text_line(&message) };
                    writeln!(out, "{}", printable(&line))?;
                    printed.extend(message.reply.filter(|_| acknowledges));
                    left -= 1;
                }
                if left == 0 {
                    break;
                }
            }
            out.flush()?;
            acknowledge(&client, printed).await?;
        }
        if acknowledges { watch.finish(&client).await } else { Ok(()) }
    }
}

async fn acknowledge(client: &Client, replies: Vec<async_nats::Subject>) -> Result<()> {
    for reply in replies {
        client.publish(reply, "".into()).await?;
    }
    Ok(())
}

/// Waits for a message, across reconnections, and takes those that are ready behind it.
async fn next_batch(messages: &mut Subscriber, watch: &mut Watch) -> Result<Vec<Message>> {
    let first = loop {
        tokio::select! {
            biased;
            event = watch.event() => match event {
                Event::Disconnected => text::note("lost the connection; trying again"),
                // Only a refused right or login is final; other errors come before a disconnection.
                Event::ServerError(error) if !error.to_string().to_lowercase().contains("violation") => {
                    text::note(error)
                }
                other => client::check(other)?,
            },
            message = messages.next() => break message.context("the subscription ended")?,
        }
    };
    // Without yielding, so that the library reads no more while there is this much to print.
    let mut ready = || tokio::task::unconstrained(messages.next()).now_or_never().flatten();
    Ok(std::iter::once(first).chain(std::iter::from_fn(&mut ready)).take(BATCH).collect())
}

/// The payload on one line, if it is a JSON object. Numbers keep their spelling.
fn fields(payload: &[u8]) -> Option<String> {
    let raw: &RawValue = serde_json::from_slice(payload).ok()?;
    raw.get().starts_with('{').then(|| raw.get().replace(['\n', '\r', '\t'], " "))
}

fn headers(message: &Message) -> Map<String, Value> {
    let all = message.headers.iter().flat_map(|headers| headers.iter());
    let mut joined: Map<_, _> = all
        .filter(|(name, _)| name.to_string() != TIME_HEADER)
        .map(|(name, values)| {
            let values: Vec<_> = values.iter().map(|value| value.as_str()).collect();
            (name.to_string(), values.join(", ").into())
        })
        .collect();
    joined.sort_keys();
    joined
}

/// The payload as JSON, with the key that says how it was spelled.
pub fn body(payload: &[u8]) -> (&'static str, String) {
    match (fields(payload), str::from_utf8(payload)) {
        (Some(fields), _) => ("fields", fields),
        (None, Ok(text)) => ("text", json!(text).to_string()),
        (None, Err(_)) => ("base64", json!(BASE64_STANDARD.encode(payload)).to_string()),
    }
}

/// A line that `tickwell replay` reads. Its time is that of a message from history, or else `now`.
pub fn json_line(message: &Message, now: Option<&str>) -> String {
    let (key, value) = body(&message.payload);
    let subject = json!(message.subject.as_str());
    let time = client::header(message, TIME_HEADER)
        .or(now)
        .map(|time| format!(r#","time":{}"#, json!(time)));
    let headers = Some(headers(message)).filter(|headers| !headers.is_empty());
    let headers = headers.map(|headers| format!(r#","headers":{}"#, json!(headers)));
    let [time, headers] = [time, headers].map(Option::unwrap_or_default);
    format!(r#"{{"subject":{subject}{headers},"{key}":{value}{time}}}"#)
}

pub fn text_line(message: &Message) -> String {
    let payload = &message.payload;
    let body = fields(payload).or_else(|| str::from_utf8(payload).ok().map(str::to_owned));
    let body = body.unwrap_or_else(|| format!("({} bytes; try --format json)", payload.len()));
    let headers: String = headers(message)
        .iter()
        .map(|(name, value)| format!("[{name}: {}] ", text::cell(value)))
        .collect();
    let time = client::header(message, TIME_HEADER).map(|time| format!("{time}  "));
    format!("{}{}  {headers}{body}", time.unwrap_or_default(), message.subject)
}
