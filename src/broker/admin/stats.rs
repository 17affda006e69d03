//! A VPN's totals and counters.

use super::Admin;
use crate::broker::monitor::Counter;
use crate::broker::report::{CacheReport, HistoryReport, Stats};
use crate::cache::Cache;
use crate::store::disk::Use;
use crate::store::journal;
use crate::{clock, moment};

type Pick = fn(&journal::Stats) -> u64;

/// Counters that the journal keeps itself, with their meanings.
pub const JOURNAL_COUNTERS: [(&str, &str, Pick); 11] = [
    ("persistent_stored", "Persistent messages synced for a durable.", |stats| stats.stored),
    ("persistent_refused", "Persistent messages that could not be stored.", |stats| stats.refused),
    ("journal_syncs", "Syncs of the journal.", |stats| stats.syncs),
    ("journal_errors", "Failed writes, syncs and reads of the journal.", |stats| stats.disk_errors),
    ("journal_damage", "Damaged places found in the journal.", |stats| stats.damaged),
    ("durable_acknowledged", "Messages acknowledged by durable subscribers.", |stats| {
        stats.acknowledged
    }),
    ("durable_redelivered", "Messages delivered as possible repeats.", |stats| stats.redelivered),
    ("persistent_duplicates", "Persistent messages that repeated a known id.", |stats| {
        stats.duplicates
    }),
    ("durable_expired", "Messages that outlived their time in a durable or a queue.", |stats| {
        stats.expired
    }),
    ("dead_letters", "Messages moved to the queue dead.", |stats| stats.dead_letters),
    ("durable_lost", "Messages that durable subscribers were told are lost.", |stats| stats.lost),
];

impl Admin {
    pub fn stats(&self) -> Stats {
        let vpn = &*self.vpn;
        let resources = &vpn.resources;
        let now = clock::now();
        let connections = vpn.connections();
        let (mut sessions, mut slow_sessions) = (0, 0);
        for connection in &connections {
            connection.survey(now, |_, gauges| {
                sessions += 1;
                slow_sessions += u64::from(gauges.is_slow);
            });
        }
        let journal = vpn.durables.journal.stats();
        let replicas = vpn.durables.replicas.get();
        let replicated = replicas.map(|replicas| replicas.stats()).unwrap_or_default();
        let journal = JOURNAL_COUNTERS
            .map(|(name, _, pick)| (name.to_owned(), pick(&journal) + pick(&replicated)));
        let own = Counter::ALL
            .iter()
            .map(|&(counter, name, _)| (name.into(), vpn.monitor().count(counter)));
        let cache = |(number, cache): (usize, &Cache)| CacheReport {
            name: cache.name.clone(),
            patterns: vpn.caches().patterns_of(number),
            subjects: cache.subjects(),
            suspect: cache.suspects(),
            bytes: cache.bytes(),
            max_subjects: cache.settings.max_subjects,
            max_memory: cache.settings.max_memory,
            history: vpn.history_of(number).map(|history| {
                let snapshot = history.snapshot(clock::micros());
                HistoryReport {
                    from: snapshot.kept_from().map(moment::text),
                    bytes: history.disk_bytes(),
                    max_disk: cache.settings.history_max_disk,
                    recording: !snapshot.is_stopped(),
                }
            }),
        };
        Stats {
            node: resources.node_name.clone(),
            vpn: vpn.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            unix_ms: now,
            uptime_seconds: (now - resources.started) / 1000,
            health: vpn.health(),
            bus: vpn.remote.get().map(|remote| remote.state()),
            replication: replicas
                .map(|replicas| replicas.problem().unwrap_or_else(|| "ready".into())),
            audit_writable: resources.audit_file.as_ref().map(|file| !file.is_failing()),
            connections: connections.len() as u64,
            subscriptions: connections
                .iter()
                .map(|each| each.subscriptions.lock().count() as u64)
                .sum(),
            sessions,
            slow_sessions,
            waiting_publishers: connections
                .iter()
                .filter(|each| !each.waiting_for.lock().is_empty())
                .count() as u64,
            buffer_bytes: resources.memory.used(),
            max_buffer_memory: resources.memory.limit,
            spill_bytes: resources.disk.used(Use::Spill),
            durable_bytes: resources.disk.used(Use::Durable),
            max_disk: resources.limits.max_disk,
            caches: vpn.caches().all.iter().enumerate().map(cache).collect(),
            counters: own.chain(journal).collect(),
            events: vpn.monitor().event_totals(),
            limits: vpn.monitor().limit_totals(),
        }
    }
}
