//! `tickwell stats`.

use anyhow::Result;
use serde_json::json;

use super::{Admin, age, count, size};
use crate::broker::report::{self, PoolReport, PoolsReport, SessionReport};
use crate::cli::client::Connection;
use crate::cli::text::{self, Output, printable, table};

#[derive(clap::Args)]
pub struct Stats {
    /// Sessions shown, slowest first; JSON has all that the broker gives
    #[arg(long, value_name = "N", default_value_t = 20)]
    sessions: usize,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

impl Stats {
    pub async fn run(self) -> Result<()> {
        let mut admin = Admin::connect(&self.connection).await?;
        let stats: report::Stats = admin.ask("stats", "").await?;
        let sessions: Vec<SessionReport> = admin.ask("sessions", "").await?;
        let pools: PoolsReport = admin.ask("pools", "").await?;
        if self.output.is_json() {
            let all = json!({"stats": stats, "sessions": sessions, "pools": pools});
            return Ok(text::json_line(&all)?);
        }
        let parts = [
            summary(&stats),
            caches(&stats),
            session_table(&sessions, self.sessions),
            pool_table(&pools),
            counters(&stats),
        ];
        Ok(text::line(parts.join("\n\n"))?)
    }
}

fn summary(stats: &report::Stats) -> String {
    format!(
        "Tickwell {} on {}, VPN {}: {}{}, up {}\n\
         Connections {}, subscriptions {}, sessions {} ({} slow), publishers waiting {}\n\
         Buffers {} of {}, spilled {}, durables {}",
        printable(&stats.version),
        printable(&stats.node),
        printable(&stats.vpn),
        text::cell(&json!(stats.health)),
        if stats.bus == Some(report::BusState::CutOff) { ", cut off from the bus" } else { "" },
        age(stats.uptime_seconds * 1000),
        count(stats.connections),
        count(stats.subscriptions),
        count(stats.sessions),
        count(stats.slow_sessions),
        count(stats.waiting_publishers),
        size(stats.buffer_bytes),
        size(stats.max_buffer_memory),
        size(stats.spill_bytes),
        size(stats.durable_bytes),
    )
}

fn caches(stats: &report::Stats) -> String {
    let rows = stats.caches.iter().map(|cache| {
        let (name, patterns) = (cache.name.clone(), cache.patterns.join(" "));
        let history = cache.history.as_ref().map_or("off".into(), |history| {
            format!("{}{}", if history.recording { "" } else { "STOPPED at " }, size(history.bytes))
        });
        vec![
            name,
            patterns,
            count(cache.subjects),
            count(cache.suspect),
            size(cache.bytes),
            history,
        ]
    });
    table(&["CACHE", "PATTERNS", "SUBJECTS", "SUSPECT", "MEMORY", "HISTORY"], 2, rows)
}

fn session_table(sessions: &[SessionReport], shown: usize) -> String {
    let rows = sessions.iter().take(shown).map(|session| {
        vec![
            session.id.to_string(),
            if session.client.is_empty() { &session.address } else { &session.client }.clone(),
            session.subscription.clone(),
            count(session.queued_messages),
            size(session.buffer_bytes),
            size(session.disk_bytes),
            format!("{:.0}%", session.fill * 100.0),
            if session.blocked { "blocked".into() } else { format!("{} ms", session.wait_ms) },
            count(session.dropped),
        ]
    });
    let header = [
        "SESSION",
        "CLIENT",
        "SUBSCRIPTION",
        "QUEUED",
        "BUFFER",
        "DISK",
        "FILL",
        "WAIT",
        "DROPPED",
    ];
    let mut lines = vec![table(&header, 3, rows)];
    if sessions.len() > shown {
        lines.push(format!("{} more; see --sessions", sessions.len() - shown));
    }
    for session in sessions.iter().filter(|session| !session.holding_up.is_empty()) {
        let publishers = session.holding_up.join(", ");
        lines.push(format!("Session {} holds up {}", session.id, printable(&publishers)));
    }
    lines.join("\n")
}

fn pool_table(report: &PoolsReport) -> String {
    let row = |name: String, pool: &PoolReport| {
        let held = pool.held_bytes;
        let fit = (100 * pool.used_bytes).checked_div(held);
        let fit = fit.map_or("-".into(), |percent| format!("{percent}%"));
        vec![name, count(pool.images), size(pool.used_bytes), fit]
    };
    let pools = report.pools.iter().map(|pool| row(format!("{} B", pool.size), pool));
    let rows = pools.chain([row("larger".into(), &report.larger)]);
    let table = table(&["POOL", "IMAGES", "USED", "FIT"], 1, rows);
    match report.best_sizes {
        Some(sizes) => format!("{table}\nThese images would fit best in buffer_sizes = {sizes:?}"),
        None => table,
    }
}

/// Those that are not zero.
fn counters(stats: &report::Stats) -> String {
    let limits = stats.limits.iter().map(|(name, total)| (format!("refused at {name}"), *total));
    let all = stats.counters.clone().into_iter().chain(limits).filter(|counter| counter.1 > 0);
    table(&["COUNTER", "TOTAL"], 1, all.map(|(name, total)| vec![name, count(total)]))
}
