//! `tickwell usage`: who got what on which day, from audit files.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};

use super::recording::unzipped;
use super::text::{self, Output};
use crate::broker::audit::FORMAT;

/// Far above the longest line that the broker writes.
const MAX_LINE: u64 = 1 << 20;
const MAX_WARNINGS: u64 = 10;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 done, 1 failure or a line that could not be read, 2 usage.")]
pub struct Usage {
    /// Audit files, plain or gzipped, in any order
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The time zone whose days count, such as America/New_York
    #[arg(long, default_value = "UTC", value_parser = TimeZone::get)]
    zone: TimeZone,
    #[command(flatten)]
    output: Output,
    /// Print CSV
    #[arg(long, conflicts_with_all = ["json", "text"])]
    csv: bool,
}

#[derive(Deserialize)]
struct Line {
    time: String,
    event: String,
    user: String,
    subject: Option<String>,
    #[serde(default)]
    delivered: u64,
    /// The part of `delivered` that earlier tallies have told.
    #[serde(default)]
    counted: u64,
    /// The end of the hour that a tally is of.
    until: Option<String>,
    #[serde(default)]
    node: String,
    connection: Option<u64>,
    subscription: Option<u64>,
    format: Option<u64>,
}

#[derive(Default, Serialize)]
struct Row {
    user: String,
    day: String,
    subject: String,
    subscriptions: u64,
    requests: u64,
    delivered: u64,
    /// The subscriptions that have been counted.
    #[serde(skip)]
    seen: HashSet<(String, Option<u64>, Option<u64>)>,
}

/// By user, day and subject.
#[derive(Default)]
struct Report(BTreeMap<[String; 3], Row>);

impl Report {
    fn add(&mut self, line: &[u8], zone: &TimeZone) -> Result<()> {
        let text =
            str::from_utf8(line).context("not UTF-8 text")?.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Ok(());
        }
        let line: Line = serde_json::from_str(text)
            .map_err(|error| anyhow!("{}", error.to_string().replace("line 1 ", "")))?;
        ensure!(
            line.format.is_none_or(|format| format == FORMAT),
            "it is from a newer version of Tickwell"
        );
        let time = match &line.until {
            Some(until) => until.parse::<Timestamp>()?.checked_sub(1.microsecond())?,
            None => line.time.parse()?,
        };
        let delivered = line.delivered.saturating_sub(line.counted);
        let is_use = match &*line.event {
            "subscribe" | "request" => true,
            "tally" | "unsubscribe" => delivered > 0,
            _ => false,
        };
        // Every request has an inbox of its own, which holds no market data of itself.
        let Some(subject) =
            line.subject.filter(|subject| is_use && !subject.starts_with("_INBOX."))
        else {
            return Ok(());
        };
        let key = [line.user, zone.to_datetime(time).date().to_string(), subject];
        let row = self.0.entry(key).or_insert_with_key(|key| {
            let [user, day, subject] = key.clone();
            Row { user, day, subject, ..Row::default() }
        });
        row.delivered = row.delivered.saturating_add(delivered);
        if line.event == "request" {
            row.requests += 1;
        } else {
            let is_unnumbered = line.subscription.is_none() && line.event == "subscribe";
            row.subscriptions += u64::from(
                row.seen.insert((line.node, line.connection, line.subscription)) || is_unnumbered,
            );
        }
        Ok(())
    }
}

impl Usage {
    pub fn run(self) -> Result<ExitCode> {
        let mut report = Report::default();
        let mut unreadable = 0;
        let mut first_lines = HashMap::new();
        for path in &self.files {
            let name = || path.display().to_string();
            let mut input = File::open(path).and_then(unzipped).with_context(name)?;
            for number in 1_u64.. {
                let mut line = Vec::new();
                match input
                    .by_ref()
                    .take(MAX_LINE)
                    .read_until(b'\n', &mut line)
                    .with_context(name)? as u64
                {
                    0 => break,
                    MAX_LINE => bail!("{}, line {number}: too long for an audit file", name()),
                    _ if line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff") => {
                        bail!("{}: it is UTF-16; save it as UTF-8", name())
                    }
                    _ if memchr::memmem::find(&line, b"}\r{").is_some() => {
                        bail!("{}: the lines end in CR alone; save it with LF or CRLF", name())
                    }
                    _ => {}
                }
                // A line has its time and its node, so only a copy of a file begins as that does.
                if number == 1
                    && line.contains(&b'{')
                    && let Some(other) = first_lines.insert(line.trim_ascii().to_vec(), path)
                {
                    bail!(
                        "{} begins as {} does, and would be counted twice; leave one out",
                        name(),
                        other.display()
                    );
                }
                if let Err(error) = report.add(&line, &self.zone) {
                    unreadable += 1;
                    if unreadable <= MAX_WARNINGS {
                        text::note(format_args!("warning: {}, line {number}: {error:#}", name()));
                    }
                }
            }
        }
        self.print(&Vec::from_iter(report.0.into_values()))?;
        if unreadable > 0 {
            text::note(format_args!(
                "lines that could not be read, and are not counted: {unreadable}"
            ));
        }
        Ok(if unreadable == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn print(&self, rows: &[Row]) -> Result<()> {
        let header = ["user", "day", "subject", "subscriptions", "requests", "delivered"];
        let cells = rows.iter().map(|row| {
            let numbers =
                [row.subscriptions, row.requests, row.delivered].map(|number| number.to_string());
            [[row.user.clone(), row.day.clone(), row.subject.clone()], numbers].concat()
        });
        if !self.csv {
            let header = header.map(str::to_uppercase);
            return self
                .output
                .print(&rows, || text::table(&header.each_ref().map(|it| &**it), 3, cells));
        }
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(header)?;
        for row in cells {
            csv.write_record(row.iter().map(|cell| inert(cell)))?;
        }
        Ok(io::Write::write_all(&mut io::stdout(), &csv.into_inner()?)?)
    }
}

/// A cell that neither a spreadsheet nor a terminal acts on.
fn inert(cell: &str) -> String {
    let cell = text::printable(cell);
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{cell}", if is_formula { "'" } else { "" })
}

/// No line panics.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    let mut report = Report::default();
    bytes.split(|&byte| byte == b'\n').for_each(|line| _ = report.add(line, &TimeZone::UTC));
}
