//! `/metrics`: the caller's VPN in Prometheus's text format. No label names a subject or a client.

use std::collections::BTreeMap;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter as Total};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::api::Caller;
use super::error::ApiError;
use crate::broker::admin::JOURNAL_COUNTERS;
use crate::broker::report::{BusState, CacheReport, DurableReport, Health, Stats};
use crate::broker::{Counter, DEAD_QUEUE};

type Label = [(&'static str, String); 1];

pub async fn metrics(caller: Caller) -> Result<impl IntoResponse, ApiError> {
    // Describing replicated durables counts their backlogs, which `slow_sessions` goes by.
    let (durables, stats) = caller.ask(|admin| Ok((admin.durables(), admin.stats()))).await?;
    let mut registry = Registry::with_prefix("tickwell");
    add_node(&mut registry, &stats);
    let of_vpn = registry.sub_registry_with_label(("vpn".into(), stats.vpn.clone().into()));
    add_clients(of_vpn, &stats);
    if let Some(bus) = stats.bus {
        let help = "0 while this node is cut off from its bus";
        gauge(of_vpn, "bus_connected", help, (bus == BusState::Connected).into());
    }
    if let Some(replication) = &stats.replication {
        let help = "0 while the bus's JetStream cannot keep replicated messages";
        gauge(of_vpn, "replication_ready", help, (replication == "ready").into());
    }
    add_caches(of_vpn, &stats.caches);
    add_durables(of_vpn, &durables);
    add_counters(of_vpn, &stats);
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

fn gauge(registry: &mut Registry, name: &str, help: &str, value: u64) {
    registry.register(name, help, ConstGauge::new(value as i64));
}

fn gauges<'a>(
    registry: &mut Registry,
    (name, help, label): (&str, &str, &'static str),
    values: impl IntoIterator<Item = (&'a str, u64)>,
) {
    let family = Family::<Label, Gauge>::default();
    for (key, value) in values {
        family.get_or_create(&[(label, key.to_owned())]).set(value as i64);
    }
    registry.register(name, help, family);
}

fn totals(
    registry: &mut Registry,
    (name, help, label): (&str, &str, &'static str),
    values: &BTreeMap<String, u64>,
) {
    let family = Family::<Label, Total>::default();
    for (key, &value) in values {
        family.get_or_create(&[(label, key.clone())]).inc_by(value);
    }
    registry.register(name, help, family);
}

fn add_node(registry: &mut Registry, stats: &Stats) {
    gauges(registry, ("build_info", "Always 1", "version"), [(&*stats.version, 1)]);
    for (name, help, value) in [
        ("uptime_seconds", "Time since the start", stats.uptime_seconds),
        ("buffer_memory_bytes", "Memory that is held for clients", stats.buffer_bytes),
        ("buffer_memory_limit_bytes", "The setting max_buffer_memory", stats.max_buffer_memory),
        ("spill_bytes", "Disk in all disk queues", stats.spill_bytes),
        ("journal_bytes", "Disk in persistent messages", stats.durable_bytes),
    ] {
        gauge(registry, name, help, value);
    }
    let lost =
        ConstCounter::new(crate::vitals::LOG_LINES_LOST.load(std::sync::atomic::Ordering::Relaxed));
    registry.register("log_lines_lost", "Log lines that the output did not take", lost);
    if let Some(is_writable) = stats.audit_writable {
        gauge(
            registry,
            "audit_failing",
            "1 while the audit file cannot be written",
            (!is_writable).into(),
        );
    }
    if let Some(limit) = stats.max_disk {
        gauge(registry, "disk_limit_bytes", "The setting max_disk", limit);
    }
}

fn add_clients(registry: &mut Registry, stats: &Stats) {
    let serving = u64::from(stats.health == Health::Serving);
    for (name, help, value) in [
        ("serving", "1 while the caches answer, 0 while copying or stopped on a loss", serving),
        ("connections", "Connections that are logged in", stats.connections),
        ("subscriptions", "Subscriptions of all connections", stats.subscriptions),
        ("sessions", "Sessions of all connections", stats.sessions),
        ("slow_sessions", "Sessions that are behind", stats.slow_sessions),
        ("waiting_publishers", "Publishers that wait for a slow session", stats.waiting_publishers),
    ] {
        gauge(registry, name, help, value);
    }
}

fn add_caches(registry: &mut Registry, caches: &[CacheReport]) {
    let mut add = |name, help, pick: fn(&CacheReport) -> u64| {
        let values = caches.iter().map(|cache| (&*cache.name, pick(cache)));
        gauges(registry, (name, help, "cache"), values);
    };
    add("cache_subjects", "Subjects with an image", |cache| cache.subjects);
    add("cache_suspect_subjects", "Subjects whose image is suspect", |cache| cache.suspect);
    add("cache_subjects_limit", "The setting max_subjects", |cache| cache.max_subjects);
    add("cache_memory_bytes", "Memory in images and their index", |cache| cache.bytes);
    add("cache_memory_limit_bytes", "The setting max_memory", |cache| cache.max_memory);
    add("history_bytes", "Disk in history", |cache| {
        cache.history.as_ref().map_or(0, |it| it.bytes)
    });
    add("history_stopped", "1 while history has a gap", |cache| {
        cache.history.as_ref().is_some_and(|it| !it.recording).into()
    });
}

fn add_durables(registry: &mut Registry, all: &[DurableReport]) {
    let (dead, living): (Vec<_>, Vec<_>) = all.iter().partition(|each| each.name == DEAD_QUEUE);
    let (queues, durables): (Vec<_>, Vec<_>) = living.into_iter().partition(|each| each.queue);
    let backlog = |some: &[&DurableReport]| some.iter().map(|each| each.backlog).sum();
    let oldest = |some: &[&DurableReport]| {
        some.iter().filter_map(|each| each.oldest_age_ms).max().unwrap_or(0) / 1000
    };
    for (name, help, value) in [
        ("durables", "Durable subscriptions", durables.len() as u64),
        ("durable_backlog_messages", "Messages kept, summed over the durables", backlog(&durables)),
        ("durable_oldest_age_seconds", "Age of the oldest of them", oldest(&durables)),
        ("queues", "Queues, apart from dead", queues.len() as u64),
        ("queue_backlog_messages", "Messages in those queues", backlog(&queues)),
        ("queue_oldest_age_seconds", "Age of the oldest of them", oldest(&queues)),
        ("dead_letter_messages", "Messages in the queue dead", backlog(&dead)),
    ] {
        gauge(registry, name, help, value);
    }
}

fn add_counters(registry: &mut Registry, stats: &Stats) {
    let own = Counter::ALL.iter().map(|&(_, name, help)| (name, help));
    for (name, help) in own.chain(JOURNAL_COUNTERS.map(|(name, help, _)| (name, help))) {
        // The registry ends each description with a full stop of its own.
        let (value, help) = (stats.counters[name], help.trim_end_matches('.'));
        match name.strip_suffix("_milliseconds") {
            Some(stem) => {
                let seconds = ConstCounter::new(value as f64 / 1000.0);
                registry.register(format!("{stem}_seconds"), help, seconds);
            }
            None => registry.register(name, help, ConstCounter::new(value)),
        }
    }
    totals(registry, ("events", "Events, also those over the rate limit", "kind"), &stats.events);
    totals(registry, ("limit_refusals", "Refusals at a limit", "limit"), &stats.limits);
}
