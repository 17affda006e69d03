//! `tickwell serve --demo`: a simulated feed and a slow subscriber, both ordinary NATS clients.

mod instrument;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::{Client, Subscriber};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, MissedTickBehavior};
use tracing::info;

use super::client::Connection;
use super::log::Queue;
use super::{subscribe, text};
use crate::settings::{Cache, DEFAULT_VPN, Settings};
use crate::subject;
use instrument::{Instrument, Topic};

const SUBJECTS: &str = "md.demo.>";
/// Made-up symbols, and their opening prices in cents.
const OPENS: [(&str, i64); 8] = [
    ("ALDER", 10_125),
    ("BIRCH", 4_710),
    ("CEDAR", 23_380),
    ("ELM", 1_892),
    ("HAZEL", 7_655),
    ("LARCH", 31_240),
    ("MAPLE", 5_903),
    ("ROWAN", 14_470),
];
/// Each instrument changes once a tick, which fills the default session buffer in under 10 s.
const TICK: Duration = Duration::from_millis(8);
const HISTORY: Duration = Duration::from_secs(3600);
/// The story repeats: the subscriber stalls, the feed drops a message and recaps late, and the
/// subscriber catches up.
const STORY: Duration = Duration::from_secs(45);
const STALL_AT: Duration = Duration::from_secs(2);
const GAP_AT: Duration = Duration::from_secs(10);
const RECAP_DELAY: Duration = Duration::from_secs(10);
const STALL: Duration = Duration::from_secs(25);

/// Keeps simulated prices out of the real data directory, off a bus and away from real users.
pub fn confine(settings: &mut Settings, scratch: &Path) -> Result<()> {
    let shared = !settings.users.is_empty() || settings.vpns.values().any(|vpn| vpn.bus.is_some());
    ensure!(!shared && settings.tls.is_none(), "--demo runs without [users], [tls] and [bus]");
    ensure!(settings.listen.nats.is_some(), "--demo needs listen.nats");
    settings.data_dir = scratch.to_owned();
    let caches = &mut settings.vpns.entry(DEFAULT_VPN.into()).or_default().caches;
    let mut cached = caches.values().flat_map(|cache| &cache.subjects);
    if !cached.any(|pattern| subject::overlap(pattern.as_bytes(), SUBJECTS.as_bytes())) {
        let empty = Cache { subjects: Vec::new(), ..Cache::default() };
        caches.entry("demo".into()).or_insert(empty).subjects.push(SUBJECTS.into());
    }
    for cache in caches.values_mut().filter(|cache| cache.history.is_zero()) {
        cache.history = HISTORY;
    }
    Ok(())
}

/// The address at which this machine reaches a listener.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    address
}

fn guide(url: &str, http: Option<SocketAddr>) -> String {
    // As it was started, because `cargo run` puts it on no PATH.
    let program = std::env::args_os().next().unwrap_or("tickwell".into());
    let program = text::printable(&program.to_string_lossy()).into_owned();
    let server = if url == super::client::DEFAULT_SERVER { "" } else { &format!(" -s {url}") };
    let console = http.map(|address| format!("Open the console: http://{}/\n", reachable(address)));
    let tries = [
        ("get md.demo.ALDER.book", "an order book"),
        ("get md.demo.ALDER", "a quote"),
        ("sub --image --interval 1s md.demo.ALDER", "join late: the image, then updates"),
        ("get --at -5s md.demo.ALDER.book", "the book as it was"),
        ("history -n 5 md.demo.ALDER", "the last messages"),
        ("stats", "watch the slow subscriber spill"),
    ];
    let width = tries.iter().map(|(command, _)| command.len()).max().unwrap_or(0) + server.len();
    let tries = tries.map(|(command, what)| {
        format!("  {program} {:width$}  # {what}\n", format!("{command}{server}"))
    });
    format!(
        "\nThis is a SIMULATED market: the symbols and prices are made up, and nothing outlasts this run.\n\
         Every {} s a subscriber stalls, spills to disk and catches up, and the feed loses a\n\
         message, which makes md.demo.ALDER.book suspect until its recap.\n\n\
         {}Try, in another terminal:\n{}",
        STORY.as_secs(),
        console.unwrap_or_default(),
        tries.concat(),
    )
}

/// Runs until it is dropped, or fails.
pub async fn run(nats: SocketAddr, http: Option<SocketAddr>, stdout: Arc<Queue>) -> Result<()> {
    let url = format!("nats://{}", reachable(nats));
    let connection = Connection::local(url.clone());
    let (client, _) = connection.open("demo feed").await?;
    let (screen, _) = connection.open("demo slow screen").await?;
    let mut messages = screen.subscribe(format!("$SUB.live,ack=dups_ok.{SUBJECTS}")).await?;
    subscribe::event(&messages.next().await.context("the subscription ended")?)?;
    let published = AtomicU64::new(0);
    let feed = Feed { client, published: &published };
    stdout.push(format!("{}\n", guide(&url, http)).as_bytes());
    tokio::select! {
        result = feed.run() => result,
        result = slow_screen(&screen, messages, &published) => result,
    }
}

struct Feed<'a> {
    client: Client,
    published: &'a AtomicU64,
}

impl Feed<'_> {
    async fn publish(&self, subject: String, message: Value) -> Result<()> {
        self.published.fetch_add(1, Relaxed);
        Ok(self.client.publish(subject, message.to_string().into()).await?)
    }

    async fn run(&self) -> Result<()> {
        let mut instruments = OPENS.map(|(symbol, open)| Instrument::new(symbol, open));
        let mut requests = self.client.subscribe(format!("$RECAP.{SUBJECTS}")).await?;
        let mut topics = Vec::new();
        for (index, instrument) in instruments.iter().enumerate() {
            for topic in [Topic::Quote, Topic::Book] {
                self.publish(instrument.subject(topic), instrument.image(topic, false)).await?;
                topics.push((instrument.subject(topic), index, topic));
            }
        }
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut gap_at = Instant::now() + GAP_AT;
        // The topic that was asked for, and when to answer.
        let mut recaps = std::collections::BTreeMap::new();
        loop {
            tokio::select! {
                Some(request) = requests.next() => {
                    let asked = request.subject.trim_start_matches("$RECAP.");
                    if let Some(topic) = topics.iter().position(|topic| topic.0 == asked) {
                        recaps.entry(topic).or_insert(Instant::now() + RECAP_DELAY);
                    }
                }
                now = ticks.tick() => {
                    let mut lose_one = now >= gap_at;
                    if lose_one {
                        gap_at = now + STORY;
                    }
                    for instrument in &mut instruments {
                        self.step(instrument, std::mem::take(&mut lose_one)).await?;
                    }
                    let due: Vec<_> = recaps.extract_if(.., |_, at| *at <= now).collect();
                    for (subject, index, topic) in due.into_iter().map(|due| &topics[due.0]) {
                        info!("demo: the feed answers the broker's request for a recap of {subject}");
                        self.publish(subject.clone(), instruments[*index].image(*topic, true)).await?;
                    }
                }
            }
        }
    }

    async fn step(&self, instrument: &mut Instrument, lose_book_update: bool) -> Result<()> {
        for (topic, message) in instrument.step() {
            let subject = instrument.subject(topic);
            if lose_book_update && topic == Topic::Book {
                info!("demo: the feed loses an update of {subject}, and will be slow to recap");
            } else {
                self.publish(subject, message).await?;
            }
        }
        Ok(())
    }
}

async fn slow_screen(
    client: &Client,
    mut messages: Subscriber,
    published: &AtomicU64,
) -> Result<()> {
    let mut stall_at = Instant::now() + STALL_AT;
    // Messages that arrived or that the broker said it dropped, and those of them that it dropped.
    let (mut accounted, mut dropped) = (0, 0);
    let mut catching_up = None;
    while let Some(message) = messages.next().await {
        match subscribe::event(&message)? {
            Some(event) => {
                let lost = event["dropped"].as_u64().unwrap_or(0);
                (accounted, dropped) = (accounted + lost, dropped + lost);
            }
            None => accounted += 1,
        }
        if let Some(reply) = message.reply {
            client.publish(reply, "".into()).await?;
        }
        if let Some((_, behind)) = catching_up.take_if(|(goal, _)| accounted >= *goal) {
            info!("demo: the slow subscriber caught up on {behind} messages, {dropped} dropped");
        }
        if Instant::now() >= stall_at {
            info!("demo: the slow subscriber stops reading for {STALL:?}");
            stall_at = Instant::now() + STORY;
            tokio::time::sleep(STALL).await;
            let goal = published.load(Relaxed);
            catching_up = Some((goal, goal.saturating_sub(accounted)));
        }
    }
    Ok(())
}
