//! `tickwell replay`.

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_nats::Client;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::mpsc;

use super::client::Connection;
use super::pace::Pace;
use super::recording::{self, Record};
use super::text;

/// Messages read ahead of the publisher.
const READ_AHEAD: usize = 256;

#[derive(clap::Args)]
pub struct Replay {
    /// JSON lines {"subject":…,"fields":{…}} or an OpenMAMA capture, plain or gzipped; - is standard input
    file: PathBuf,
    /// Messages a second; without it, flat out
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU64>,
    /// Keep the pace of the lines' "time": 1 as recorded, 10 ten times as fast
    #[arg(long, value_name = "FACTOR", value_parser = speed, conflicts_with = "rate")]
    speed: Option<f64>,
    #[command(flatten)]
    connection: Connection,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor| (1e-3..=1e9).contains(factor));
    factor.ok_or("expected a factor from 0.001, such as 1 or 0.5")
}

impl Replay {
    pub async fn run(self) -> Result<()> {
        let name = self.file.display().to_string();
        let (input, bar) = self.open().with_context(|| name.clone())?;
        let (client, mut watch) = self.connection.open("tickwell replay").await?;
        let began = Instant::now();
        let (sender, mut records) = mpsc::channel(READ_AHEAD);
        let max_payload = client.max_payload();
        // On its own thread, so that the connection is looked after while a pipe is silent.
        let reader = std::thread::spawn(move || {
            recording::read(input, max_payload)?
                .try_for_each(|record| anyhow::Ok(sender.blocking_send(record?)?))
        });
        let sent = watch.guard(self.publish(&client, &mut records)).await?;
        watch.finish(&client).await?;
        bar.finish_and_clear();
        let sent = HumanCount(sent);
        let outcome = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        outcome.with_context(|| format!("stopped after {sent} messages: {name}"))?;
        text::note(format_args!("published {sent} messages in {:.2?}", began.elapsed()));
        Ok(())
    }

    /// The input, and a bar that follows it. The bar is drawn only on a terminal.
    fn open(&self) -> Result<(impl Read + Send + use<>, ProgressBar)> {
        let (input, bar, template): (Box<dyn Read + Send>, _, _) = if self.file.as_os_str() == "-" {
            (Box::new(io::stdin()), ProgressBar::no_length(), "{spinner} {bytes}")
        } else {
            let file = File::open(&self.file)?;
            let bar = ProgressBar::new(file.metadata()?.len());
            (Box::new(file), bar, "{wide_bar} {percent:>3}%  {eta} left")
        };
        let bar = bar.with_style(ProgressStyle::with_template(template)?);
        let bar = bar.with_finish(ProgressFinish::AndClear);
        Ok((bar.wrap_read(input), bar))
    }

    async fn publish(&self, client: &Client, records: &mut mpsc::Receiver<Record>) -> Result<u64> {
        let pace = Pace::start(self.rate);
        let mut first = None;
        let mut sent = 0;
        while let Some(Record { subject, payload, time }) = records.recv().await {
            pace.turn(sent).await;
            if let Some(speed) = self.speed {
                let lacking = || {
                    format!(
                        r#"message {} has no "time" in RFC 3339 or Unix milliseconds, which --speed needs"#,
                        sent + 1
                    )
                };
                let time = time.with_context(lacking)?;
                let (began, first_time) = *first.get_or_insert((Instant::now(), time));
                let due = Duration::from_micros(time.saturating_sub(first_time)).div_f64(speed);
                if let Some(wait) = due.checked_sub(began.elapsed()) {
                    tokio::time::sleep(wait).await;
                }
            }
            client.publish(subject, payload).await?;
            sent += 1;
        }
        Ok(sent)
    }
}
