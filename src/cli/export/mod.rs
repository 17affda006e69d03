//! `tickwell export`.

mod columns;
mod table;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use async_nats::{Client, Message};
use futures_util::StreamExt;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use self::table::Table;
use super::client::{self, Connection};
use super::{subscribe, text, view};
use crate::broker::history::TIME_HEADER;
use crate::clock::{self, Micros};
use crate::moment::{self, Moment};

#[derive(clap::Args)]
#[command(
    after_help = "A TIME is RFC 3339, Unix milliseconds, a time ago such as -5m, or earliest.\n\
    Exit status: 0 complete, 1 failure or written with a gap, 2 usage."
)]
pub struct Export {
    /// A subject or a pattern, such as 'md.>'
    #[arg(value_parser = client::pattern)]
    pattern: String,
    /// NAME.parquet for a table, or NAME.jsonl for lines that `replay` reads
    #[arg(value_parser = destination)]
    file: (PathBuf, Format),
    /// From this time on; by default, all that is kept
    #[arg(long, value_name = "TIME", value_parser = client::time, allow_hyphen_values = true)]
    from: Option<String>,
    /// Up to this time; by default, now
    #[arg(long, value_name = "TIME", value_parser = client::time, allow_hyphen_values = true)]
    to: Option<String>,
    /// Begin a Parquet file with the images as they were, as JSON lines always do
    #[arg(long)]
    images: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy)]
enum Format {
    Lines,
    Parquet,
}

fn destination(text: &str) -> Result<(PathBuf, Format), &'static str> {
    let path = PathBuf::from(text);
    match path.extension().map(|extension| extension.to_ascii_lowercase()) {
        Some(extension) if extension == "jsonl" => Ok((path, Format::Lines)),
        Some(extension) if extension == "parquet" => Ok((path, Format::Parquet)),
        _ => Err("the name must end in .parquet or .jsonl"),
    }
}

enum Sink<'a> {
    Lines(BufWriter<&'a File>),
    Table(Box<Table>),
}

#[derive(Default)]
struct Totals {
    messages: u64,
    gaps: u64,
}

impl Export {
    pub async fn run(self) -> Result<ExitCode> {
        let (path, format) = &self.file;
        let name = || path.display().to_string();
        let folder =
            path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        // A file of that name stays as it is until the new one is whole.
        let file = tempfile::Builder::new()
            .prefix(".tickwell-export")
            .make_in(folder, |path| File::create_new(path))
            .with_context(name)?;
        let mut sink = match format {
            Format::Lines => Sink::Lines(BufWriter::new(file.as_file())),
            Format::Parquet => Sink::Table(Box::new(Table::new(folder).with_context(name)?)),
        };
        let (client, mut watch) = self.connection.open("tickwell export").await?;
        let totals = tokio::select! {
            totals = watch.guard(self.receive(&client, &mut sink)) => totals?,
            _ = tokio::signal::ctrl_c() => bail!("interrupted; nothing was written"),
        };
        match &mut sink {
            Sink::Lines(lines) => lines.flush().with_context(name)?,
            Sink::Table(table) => {
                table.write(file.as_file(), &bar("writing")?).with_context(name)?
            }
        }
        drop(sink);
        file.persist(path).with_context(name)?;
        text::note(format_args!("wrote {} messages to {}", HumanCount(totals.messages), name()));
        Ok(if totals.gaps == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    async fn receive(&self, client: &Client, sink: &mut Sink<'_>) -> Result<Totals> {
        let (from, to) =
            (self.from.as_deref().unwrap_or("earliest"), self.to.as_deref().unwrap_or("-0s"));
        let end = to.parse::<Moment>()?.resolve(0, clock::micros()).min(clock::micros());
        let [from, to] = [from, to].map(view::encoded);
        let subject =
            format!("$SUB.image,from={from},to={to},format=json,ack=dups_ok.{}", self.pattern);
        let mut messages = client.subscribe(subject).await?;
        let bar = bar("reading")?;
        let mut totals = Totals::default();
        let mut start = None;
        let mut is_among_images = true;
        let mut patience = self.connection.timeout;
        loop {
            let next = tokio::time::timeout(patience, messages.next()).await;
            let message = next.ok().flatten().context("no answer came within --timeout")?;
            // A long stretch may have nothing on the pattern. A broker that has gone is noticed apart.
            patience = std::time::Duration::MAX;
            if let Some(event) = subscribe::event(&message)? {
                match event["event"].as_str().unwrap_or_default() {
                    "end-of-history" => return Ok(totals),
                    "start" => is_among_images = true,
                    "end-of-images" => is_among_images = false,
                    "loss" => bail!("the broker dropped messages; export again"),
                    "history-gap" => {
                        let [from, to] = ["from", "to"].map(|key| text::cell(&event[key]));
                        bar.suspend(|| {
                            text::note(format_args!(
                                "warning: history has a gap from {from} to {to}"
                            ))
                        });
                        totals.gaps += 1;
                    }
                    _ => {}
                }
                sink.take_event(&event)?;
                continue;
            }
            let time = client::header(&message, TIME_HEADER)
                .and_then(moment::read)
                .context("a message has no time")?;
            totals.messages +=
                u64::from(sink.take(&message, time, is_among_images && !self.images)?);
            if let Some(reply) = message.reply {
                let start = *start.get_or_insert(time);
                bar.set_length(end.saturating_sub(start));
                bar.set_position(time.saturating_sub(start));
                client.publish(reply, "".into()).await?;
            }
        }
    }
}

impl Sink<'_> {
    fn take_event(&mut self, event: &Value) -> Result<()> {
        match self {
            Self::Lines(lines)
                if matches!(event["event"].as_str(), Some("suspect" | "ok" | "history-gap")) =>
            {
                writeln!(lines, "{event}")?
            }
            Self::Lines(_) => {}
            Self::Table(table) => table.note_event(event),
        }
        Ok(())
    }

    /// Returns whether the file will have it. A table has no row for what is `only_for_lines`.
    fn take(&mut self, message: &Message, time: Micros, only_for_lines: bool) -> Result<bool> {
        match self {
            Self::Lines(lines) => writeln!(lines, "{}", subscribe::json_line(message, None))?,
            Self::Table(table) => {
                table.note_mark(message);
                if only_for_lines {
                    return Ok(false);
                }
                table.add(message, time)?;
            }
        }
        Ok(true)
    }
}

/// It is drawn only on a terminal.
fn bar(doing: &'static str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}%  {eta} left")?;
    Ok(ProgressBar::new(1)
        .with_style(style)
        .with_prefix(doing)
        .with_finish(ProgressFinish::AndClear))
}
