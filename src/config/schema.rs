//! Every key, with the kind and range of its value, and the rules that join several keys.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use tracing::Level;

use super::given::Givens;
use super::section::{Record, Section};
use super::values::{self, Choice, FlowTime, List, Time, count, file, pattern, size, switch};
use super::{ConfigError, Effective, users};
use crate::settings::{
    Bus, Cache, DEFAULT_VPN, Durables, Flow, GIB, Limits, Listen, Log, MIB, Settings, Tls,
    USUAL_TIMEOUT, Vpn,
};
use crate::subject;

// The upper bounds leave room for sums and doublings, so no later arithmetic overflows.
const ANY_SIZE: RangeInclusive<u64> = 1..=GIB * MIB;
const ANY_COUNT: RangeInclusive<u32> = 1..=1_000_000_000;
const TEN_YEARS: Duration = Duration::from_secs(10 * 31_557_600);
const ANY_TIME: Time = Time(Duration::ZERO..=TEN_YEARS);
const SHORT_TIME: Time = Time(Duration::from_micros(1)..=Duration::from_secs(24 * 3600));
const BUS_TIME: Time = Time(Duration::from_secs(1)..=Duration::from_secs(300));
const BUFFER_SIZE: RangeInclusive<u64> = 16..=64 * MIB;

const DEFAULT_CACHE: &str = "md";

/// PubSub+ Cache has the levels of syslog. Each stands for the nearest of ours, which comes first.
const LOG_LEVELS: Choice<Level> = Choice(&[
    ("error", Level::ERROR),
    ("critical", Level::ERROR),
    ("alert", Level::ERROR),
    ("emergency", Level::ERROR),
    ("warn", Level::WARN),
    ("warning", Level::WARN),
    ("info", Level::INFO),
    ("notice", Level::INFO),
    ("debug", Level::DEBUG),
    ("trace", Level::TRACE),
]);

pub fn read(givens: &Givens) -> Result<(Settings, Vec<Effective>), ConfigError> {
    let record = RefCell::new(Record::default());
    let settings = settings(&Section::root(givens, &record));
    Ok((settings, record.into_inner().finish(givens)?))
}

fn settings(root: &Section) -> Settings {
    let default = Settings::default();
    let buffer_sizes = values::five_ascending_sizes(BUFFER_SIZE);
    let no_auth_user = root.optional("no_auth_user", &values::text());
    let settings = Settings {
        name: root.or("name", values::node_name(), default.name),
        advertise: root.optional("advertise", &values::reachable_address()),
        data_dir: root.or("data_dir", values::directory(), default.data_dir),
        allow_anonymous: root.or("allow_anonymous", switch(), default.allow_anonymous),
        save_interval: root.or("save_interval", ANY_TIME, default.save_interval),
        listen: listen(&root.table("listen"), default.listen),
        log: log(&root.table("log"), default.log),
        limits: limits(&root.table("limits"), default.limits),
        buffer_sizes: root.table("pools").or("buffer_sizes", buffer_sizes, default.buffer_sizes),
        audit_file: root.table("audit").optional("file", &values::new_file()),
        vpns: vpns(root),
        tls: Some(root.table("tls")).filter(Section::is_present).map(|tls| Tls {
            cert: tls.required("cert", file()),
            key: tls.required("key", file()),
            handshake_first: tls.or("handshake_first", switch(), false),
        }),
        users: users::read(root, no_auth_user.as_deref()),
        no_auth_user,
    };
    if settings.users.is_empty() && !settings.allow_anonymous {
        refuse_open_listeners(&root.table("listen"), &settings.listen);
    }
    settings
}

fn listen(table: &Section, default: Listen) -> Listen {
    Listen {
        nats: table.or("nats", values::listen_address(), default.nats),
        amqp: table.or("amqp", values::listen_address(), default.amqp),
        http: table.or("http", values::listen_address(), default.http),
        http_hosts: table.or("http_hosts", List(values::host_name()), default.http_hosts),
        http_origins: table.or("http_origins", List(values::origin()), default.http_origins),
    }
}

fn refuse_open_listeners(table: &Section, listen: &Listen) {
    let is_loopback = |address: &str| match address.parse::<SocketAddr>() {
        Ok(address) => address.ip().to_canonical().is_loopback(),
        Err(_) => address.to_lowercase().starts_with("localhost:"),
    };
    for (key, address) in [("nats", &listen.nats), ("amqp", &listen.amqp), ("http", &listen.http)] {
        if let Some(address) = address.as_deref().filter(|address| !is_loopback(address)) {
            let cause = "is beyond loopback, and with no users anyone who connects is an admin";
            table.refuse(
                key,
                format!("{address} {cause}; add users, or set allow_anonymous = true"),
            );
        }
    }
}

fn log(table: &Section, default: Log) -> Log {
    Log {
        level: table.or("level", LOG_LEVELS, default.level),
        json: table.or("format", Choice(&[("text", false), ("json", true)]), default.json),
    }
}

fn limits(table: &Section, default: Limits) -> Limits {
    Limits {
        max_payload: table.or("max_payload", size(1..=GIB), default.max_payload),
        max_connections: table.or("max_connections", count(ANY_COUNT), default.max_connections),
        max_subscriptions: table.or(
            "max_subscriptions",
            count(ANY_COUNT),
            default.max_subscriptions,
        ),
        max_buffer_memory: table.or("max_buffer_memory", size(ANY_SIZE), default.max_buffer_memory),
        max_disk: table.or("max_disk", values::size_or_unlimited(ANY_SIZE), default.max_disk),
        login_timeout: table.or("login_timeout", SHORT_TIME, default.login_timeout),
    }
}

fn vpns(root: &Section) -> BTreeMap<String, Vpn> {
    let mut vpns = BTreeMap::from([(DEFAULT_VPN.to_owned(), vpn(root, root))]);
    let tables = root.table("vpn");
    for name in checked_names(&tables) {
        if name == DEFAULT_VPN {
            tables.refuse(&name, "the default VPN's settings are the top-level ones");
        }
        vpns.insert(name.clone(), vpn(&tables.table(&name), root));
    }
    vpns
}

fn checked_names(tables: &Section) -> Vec<String> {
    let names = Vec::from_iter(tables.names());
    for name in names.iter().filter(|name| !values::is_name(name)) {
        tables.refuse(name, format!("expected {}", values::NAME_RULE));
    }
    names
}

fn vpn(table: &Section, root: &Section) -> Vpn {
    let flow = flow(&table.table("flow").inheriting(&root.table("flow")));
    let durables = durables(&table.table("durables").inheriting(&root.table("durables")));
    let tables = table.table("cache");
    let mut names = checked_names(&tables);
    if names.is_empty() {
        names.push(DEFAULT_CACHE.to_owned());
    }
    // Tuning the default cache is not choosing what to cache.
    let cache_named_sources =
        names == [DEFAULT_CACHE] && tables.table(DEFAULT_CACHE).given("subjects").is_none();
    let read = |name: &String| cache(&tables.table(name).inheriting_mama_properties());
    let caches = names.iter().map(|name| (name.clone(), read(name))).collect();
    refuse_overlaps(&tables, &caches);
    let bus = Some(table.table("bus")).filter(Section::is_present).map(|at| bus(&at, &caches));
    Vpn { flow, durables, caches, cache_named_sources, bus }
}

fn durables(table: &Section) -> Durables {
    const UP_TO_A_WEEK: Time = Time(Duration::ZERO..=Duration::from_secs(7 * 24 * 3600));
    let default = Durables::default();
    Durables {
        duplicate_window: table.or("duplicate_window", UP_TO_A_WEEK, default.duplicate_window),
        max_ids: table.or("max_ids", count(ANY_COUNT), default.max_ids),
    }
}

fn flow(table: &Section) -> Flow {
    let mut flow = Flow::default();
    for (key, on) in [
        ("store_message_to_disk", &mut flow.store_message_to_disk),
        ("drop_oldest_message", &mut flow.drop_oldest_message),
        (
            "ignore_psq_size_for_persistent_messages",
            &mut flow.ignore_psq_size_for_persistent_messages,
        ),
        ("enable_publisher_slowdown", &mut flow.enable_publisher_slowdown),
    ] {
        *on = table.or(key, switch(), *on);
    }
    let buffer = &mut flow.max_connection_buffer_size;
    *buffer = table.or("max_connection_buffer_size", size(ANY_SIZE), *buffer);
    let queue = &mut flow.max_persistent_store_size;
    *queue = table.or("max_persistent_store_size", values::size_or_unlimited(ANY_SIZE), *queue);
    let threshold = &mut flow.publish_backoff_threshold;
    *threshold = table.or("publish_backoff_threshold", values::fraction(), *threshold);
    for (key, range, time) in [
        ("publish_wait", SHORT_TIME, &mut flow.publish_wait),
        ("max_publisher_block_time", ANY_TIME, &mut flow.max_publisher_block_time),
        ("message_publish_timeout", SHORT_TIME, &mut flow.message_publish_timeout),
    ] {
        *time = table.or(key, FlowTime(range), *time);
    }
    for (key, number) in [
        ("publish_wait_time_chunks", &mut flow.publish_wait_time_chunks),
        ("dups_ok_batch_size", &mut flow.dups_ok_batch_size),
    ] {
        *number = table.or(key, count(ANY_COUNT), u64::from(*number)) as u32;
    }
    flow
}

fn cache(table: &Section) -> Cache {
    const DISCARD_OR_CACHE: Choice<bool> = Choice(&[("discard", false), ("cache", true)]);
    const REPLACE_OR_MERGE: Choice<bool> = Choice(&[("replace", false), ("merge", true)]);
    const DISCARD_OR_MERGE: Choice<bool> = Choice(&[("discard", false), ("merge", true)]);
    const OFF_OR_SEQUENCE: Choice<bool> = Choice(&[("off", false), ("sequence", true)]);
    let default = Cache::default();
    let by_source = table.table("source_dictionaries");
    let with_file = |source: String| Some((source.clone(), by_source.optional(&source, &file())?));
    let cache = Cache {
        subjects: table.or("subjects", List(pattern()), default.subjects),
        distributed_cache: table.or("distributed_cache", values::name(), default.distributed_cache),
        plugin: table.or("plugin", values::text(), default.plugin),
        dictionary: table.optional("dictionary", &file()),
        source_dictionaries: by_source.names().into_iter().filter_map(with_file).collect(),
        cache_update_before_initial: table.or(
            "update_before_initial",
            DISCARD_OR_CACHE,
            default.cache_update_before_initial,
        ),
        merge_submessages: table.or(
            "submsg_field_alg",
            REPLACE_OR_MERGE,
            default.merge_submessages,
        ),
        merge_sec_status: table.or("sec_status", DISCARD_OR_MERGE, default.merge_sec_status),
        check_sequence: table.or("check_sequence", switch(), default.check_sequence),
        stale_after: table.or("stale_after", ANY_TIME, default.stale_after),
        publisher_timeout: table.or("publisher_timeout", ANY_TIME, default.publisher_timeout),
        price_decimals: table.or("price_decimals", count(0..=18), default.price_decimals.into())
            as u8,
        crossed_after: table.or("crossed_after", ANY_TIME, default.crossed_after),
        arbitrate: table.or("arbitrate", OFF_OR_SEQUENCE, default.arbitrate),
        arbitrate_wait: table.or("arbitrate_wait", ANY_TIME, default.arbitrate_wait),
        stop_on_lost_message: table.or(
            "stop_on_lost_message",
            switch(),
            default.stop_on_lost_message,
        ),
        max_subjects: table.or("max_subjects", count(ANY_COUNT), default.max_subjects),
        max_memory: table.or("max_memory", size(ANY_SIZE), default.max_memory),
        lifetime: table.or("lifetime", ANY_TIME, default.lifetime),
        clear_at: table.optional("clear_at", &values::daily()),
        history: table.or("history", ANY_TIME, default.history),
        history_max_disk: table.or("history_max_disk", size(ANY_SIZE), default.history_max_disk),
    };
    if cache.arbitrate && (!cache.check_sequence || cache.plugin == "raw") {
        let problem =
            "it goes by MdSeqNum, which check_sequence = false and the raw plug-in ignore";
        table.refuse("arbitrate", problem);
    }
    cache
}

fn refuse_overlaps(tables: &Section, caches: &BTreeMap<String, Cache>) {
    let mut earlier: Vec<(&String, &String)> = Vec::new();
    for (name, cache) in caches {
        for mine in &cache.subjects {
            let overlaps =
                |(_, theirs): &&(_, &String)| subject::overlap(mine.as_bytes(), theirs.as_bytes());
            if let Some((other, theirs)) = earlier.iter().find(overlaps) {
                let other = tables.table(other).name_of("subjects");
                let problem = format!("{mine:?} overlaps {theirs:?} of {other}");
                return tables.table(name).refuse("subjects", problem);
            }
        }
        earlier.extend(cache.subjects.iter().map(|pattern| (name, pattern)));
    }
}

fn bus(table: &Section, caches: &BTreeMap<String, Cache>) -> Bus {
    let cached = caches.values().flat_map(|cache| cache.subjects.clone()).collect();
    let bus = Bus {
        servers: table.required("servers", List(values::server_url())),
        subjects: table.or("subjects", List(pattern()), cached),
        replicated: table.or("replicated", List(pattern()), Vec::new()),
        replicas: table.or("replicas", count(1..=5), 3),
        timeout: table.or("timeout", BUS_TIME, USUAL_TIMEOUT),
        connect_timeout: table.or("connect_timeout", BUS_TIME, Duration::from_secs(2)),
        nkey: table.optional("nkey", &file()),
        user: table.optional("user", &values::text()),
        password: table.optional("password", &values::secret()),
        token: table.optional("token", &values::secret()),
        credentials: table.optional("credentials", &file()),
        tls_ca: table.optional("tls_ca", &file()),
        tls_cert: table.optional("tls_cert", &file()),
        tls_key: table.optional("tls_key", &file()),
    };
    if bus.servers.is_empty() {
        table.refuse("servers", "expected at least one server");
    }
    if bus.nkey.is_some() && bus.credentials.is_some() {
        table.refuse("nkey", "cannot go with credentials, which hold a key of their own");
    }
    for pair in [["user", "password"], ["tls_cert", "tls_key"]] {
        match pair.map(|key| table.given(key).is_some()) {
            [true, false] => table.refuse(pair[1], format!("is needed with {}", pair[0])),
            [false, true] => table.refuse(pair[0], format!("is needed with {}", pair[1])),
            _ => {}
        }
    }
    bus
}
