//! `tickwell bench`: one publisher and some subscribers, with every delivery checked.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::{Client, Subject, Subscriber};
use bytes::Bytes;
use clap::value_parser;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use indicatif::HumanCount;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;

use super::client::{self, Connection};
use super::pace::Pace;
use super::text::{self, Output};

/// A payload starts with its number and the nanosecond at which it was due.
const STAMP_LEN: usize = 16;
/// The publisher stays within this many messages, and bytes, of the slowest subscriber.
const WINDOW_MESSAGES: u64 = 8192;
const WINDOW_BYTES: u64 = 1 << 20;
/// Latencies kept, over all subscribers.
const SAMPLES: u64 = 1_000_000;

#[derive(clap::Args)]
pub struct Bench {
    /// Messages to publish
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1_000_000)]
    #[arg(value_parser = value_parser!(u64).range(1..=10_000_000_000))]
    count: u64,
    /// Subscribers, each on its own connection
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=1000))]
    subs: u64,
    /// Bytes in a message
    #[arg(long, value_name = "BYTES", default_value_t = 128)]
    #[arg(value_parser = value_parser!(u64).range(STAMP_LEN as u64..=1 << 30))]
    size: u64,
    /// Subjects to use in turn
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u64).range(1..=1_000_000))]
    subjects: u64,
    /// The start of every subject; choose one that no cache holds
    #[arg(long, value_name = "SUBJECT", default_value = "bench", value_parser = client::literal)]
    prefix: String,
    /// Messages a second; without it, flat out
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

/// What is sent, which every subscriber can work out for itself.
struct Load {
    subjects: Vec<Subject>,
    filler: Vec<u8>,
    began: Instant,
}

impl Load {
    fn subject(&self, number: u64) -> &Subject {
        &self.subjects[(number % self.subjects.len() as u64) as usize]
    }

    fn payload(&self, number: u64, due: Instant) -> Bytes {
        let due = (due - self.began).as_nanos() as u64;
        [&number.to_le_bytes()[..], &due.to_le_bytes(), &self.filler].concat().into()
    }

    /// When the message was due, if it is message `number` and whole.
    fn check(&self, number: u64, subject: &Subject, payload: &[u8]) -> Option<Instant> {
        let (due, filler) = payload.strip_prefix(&number.to_le_bytes())?.split_first_chunk()?;
        let intact = filler == self.filler && subject == self.subject(number);
        intact.then(|| self.began + Duration::from_nanos(u64::from_le_bytes(*due)))
    }
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        // Two runs at once must not hear each other.
        let prefix = format!("{}.{:08x}", self.prefix, fastrand::u32(..));
        let (publisher, mut watch) = self.connection.open("tickwell bench").await?;
        let max_payload = publisher.max_payload() as u64;
        ensure!(self.size <= max_payload, "--size is above the broker's {max_payload} bytes");
        let mut subscribers = Vec::new();
        for _ in 0..self.subs {
            let (client, mut watch) = self.connection.open("tickwell bench").await?;
            let messages = client.subscribe(format!("{prefix}.*")).await?;
            watch.guard(client::round_trip(&client, &client.new_inbox())).await?;
            subscribers.push((messages, watch, watch::Sender::new(0)));
        }
        let load = &Load {
            subjects: (0..self.subjects).map(|n| format!("{prefix}.{n}").into()).collect(),
            filler: (STAMP_LEN as u64..self.size).map(|_| fastrand::u8(..)).collect(),
            began: Instant::now(),
        };
        let progress = subscribers.iter().map(|subscriber| subscriber.2.subscribe()).collect();
        let readers = subscribers
            .iter_mut()
            .map(|(messages, watch, progress)| watch.guard(self.read(load, messages, progress)));
        let publishing = watch.guard(self.publish(load, &publisher, progress));
        let ((), latencies) = tokio::try_join!(publishing, try_join_all(readers))?;
        self.report(load.began.elapsed(), latencies.concat())
    }

    /// Messages between two looks at the subscribers' progress: a quarter of the window.
    fn stride(&self) -> u64 {
        (WINDOW_MESSAGES.min(WINDOW_BYTES / self.size) / 4).max(1)
    }

    async fn publish(
        &self,
        load: &Load,
        client: &Client,
        mut progress: Vec<watch::Receiver<u64>>,
    ) -> Result<()> {
        let (pace, stride) = (Pace::start(self.rate), self.stride());
        for number in 0..self.count {
            if number % stride == 0 {
                for subscriber in &mut progress {
                    subscriber.wait_for(|read| number < read + 4 * stride).await?;
                }
            }
            let payload = load.payload(number, pace.turn(number).await);
            client.publish(load.subject(number).clone(), payload).await?;
        }
        Ok(())
    }

    /// Returns a sample of the latencies.
    async fn read(
        &self,
        load: &Load,
        messages: &mut Subscriber,
        progress: &watch::Sender<u64>,
    ) -> Result<Vec<Duration>> {
        let (stride, sample_every) = (self.stride(), (self.count * self.subs).div_ceil(SAMPLES));
        let mut latencies = Vec::new();
        for number in 0..self.count {
            let next = tokio::time::timeout(self.connection.timeout, messages.next()).await;
            let message = next.ok().flatten().with_context(|| format!("lost message {number}"))?;
            let due = load.check(number, &message.subject, &message.payload);
            let due = due.with_context(|| format!("message {number} is missing or damaged"))?;
            if number % sample_every == 0 {
                latencies.push(due.elapsed());
            }
            if (number + 1) % stride == 0 {
                progress.send_replace(number + 1);
            }
        }
        Ok(latencies)
    }

    fn report(&self, took: Duration, mut latencies: Vec<Duration>) -> Result<()> {
        latencies.sort_unstable();
        let [median, p99] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100]);
        let delivered = self.count * self.subs;
        let rate = (delivered as f64 / took.as_secs_f64()) as u64;
        if self.output.is_json() {
            return Ok(text::json_line(&json!({
                "published": self.count,
                "delivered": delivered,
                "seconds": took.as_secs_f64(),
                "delivered_per_second": rate,
                "p50_us": median.as_micros() as u64,
                "p99_us": p99.as_micros() as u64,
            }))?);
        }
        let (delivered, rate) = (HumanCount(delivered), HumanCount(rate));
        text::line(format_args!("{delivered} deliveries in {took:.2?}, all whole and in order"))?;
        text::line(format_args!("{rate} a second; latency {median:.2?} median, {p99:.2?} p99"))?;
        if self.rate.is_none() {
            text::line("Flat out, latency is mostly queueing: measure it with --rate.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_expected_message_passes() {
        let subjects = vec![Subject::from("a"), Subject::from("b")];
        let load = Load { subjects, filler: b"abc".into(), began: Instant::now() };
        let due = load.began + Duration::from_millis(5);
        let payload = load.payload(3, due);
        assert_eq!(load.check(3, &"b".into(), &payload), Some(due));
        assert_eq!(load.check(1, &"b".into(), &payload), None);
        assert_eq!(load.check(3, &"a".into(), &payload), None);
        assert_eq!(load.check(3, &"b".into(), &payload[..payload.len() - 1]), None);
    }
}
