//! What the broker says about itself, the same over HTTP and on `$TICKWELL` subjects.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::reserved::is_queue;
use crate::clock::Millis;
use crate::store::journal::{Definition, DurableInfo};

/// Items on one page of a list.
pub const DEFAULT_PAGE: usize = 100;
pub const MAX_PAGE: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Serving,
    /// Copying a peer's images, and not answering yet.
    Copying,
    /// May have lost messages on the bus, and not answering until it has copied again.
    Stopped,
    /// Sending its clients to other nodes, and about to exit.
    Draining,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BusState {
    Connected,
    /// This node reaches no nats-server, and so knows nothing of the other nodes.
    CutOff,
}

/// One VPN's totals. Memory and disk are the whole node's.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Stats {
    pub node: String,
    pub vpn: String,
    pub version: String,
    /// The time by the node's clock.
    #[serde(default)]
    pub unix_ms: u64,
    pub uptime_seconds: u64,
    pub health: Health,
    /// Null if the VPN has no bus.
    pub bus: Option<BusState>,
    /// Null if nothing is replicated. Otherwise `ready`, or what is wrong.
    pub replication: Option<String>,
    /// Null with no audit file. While it is false, logins and subscriptions are refused.
    #[serde(default)]
    pub audit_writable: Option<bool>,
    pub connections: u64,
    pub subscriptions: u64,
    pub sessions: u64,
    /// Sessions with a disk queue, or with over half a buffer waiting in memory or in their durable.
    pub slow_sessions: u64,
    pub waiting_publishers: u64,
    pub buffer_bytes: u64,
    pub max_buffer_memory: u64,
    pub spill_bytes: u64,
    pub durable_bytes: u64,
    pub max_disk: Option<u64>,
    pub caches: Vec<CacheReport>,
    /// Counts since the start, by name.
    pub counters: BTreeMap<String, u64>,
    /// Occurrences by kind of event, also those that the rate limit kept quiet.
    pub events: BTreeMap<String, u64>,
    /// Refusals by limit.
    pub limits: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CacheReport {
    pub name: String,
    pub patterns: Vec<String>,
    pub subjects: u64,
    pub suspect: u64,
    pub bytes: u64,
    pub max_subjects: u64,
    pub max_memory: u64,
    /// Absent while `history` is off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<HistoryReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HistoryReport {
    /// The earliest time that can be asked about, in RFC 3339.
    pub from: Option<String>,
    pub bytes: u64,
    pub max_disk: u64,
    /// False while it has a hole, for want of room or because the disk is too slow.
    pub recording: bool,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ConnectionReport {
    pub id: u64,
    /// The client's own name for itself.
    pub name: String,
    pub user: String,
    pub address: String,
    pub protocol: String,
    pub since_unix_ms: u64,
    pub subscriptions: u64,
    /// The slow sessions that it is waiting for, as a publisher.
    pub waiting_for: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SessionOrder {
    #[default]
    Slowest,
    Queued,
    Dropped,
    Client,
    User,
    Newest,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SessionReport {
    pub id: u64,
    pub connection: u64,
    /// The client's own name for itself.
    pub client: String,
    pub user: String,
    pub address: String,
    pub protocol: String,
    /// A `$SUB` string or a link's address; for plain subscriptions, the first few patterns.
    pub subscription: String,
    /// How many patterns it follows.
    #[serde(default)]
    pub patterns: u64,
    /// Not yet sent, with those that wait in its durable.
    pub queued_messages: u64,
    pub buffer_bytes: u64,
    pub buffer_limit: u64,
    pub disk_bytes: u64,
    pub disk_limit: Option<u64>,
    /// Of the disk queue, from 0 to 1.
    pub fill: f64,
    /// What each publish to it waits just now.
    pub wait_ms: u64,
    pub blocked: bool,
    pub slow: bool,
    pub unacknowledged: u64,
    pub dropped: u64,
    /// The publishers that are waiting for it, by name or else by address.
    pub holding_up: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ImageReport {
    pub subject: String,
    pub cache: String,
    /// Why it is suspect, if it is.
    pub suspect: Option<String>,
    pub seq: Option<u64>,
    pub age_ms: u64,
    pub bytes: u64,
    pub book: bool,
}

/// Which images to list, in the order of their subjects.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ImageSearch {
    pub pattern: Option<String>,
    /// Text that the subject contains, in either case.
    pub contains: Option<String>,
    pub suspect: bool,
    /// An expression that the image matches.
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// The last subject of the page before.
    pub after: Option<String>,
    /// Default 100, at most 10,000.
    pub limit: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ImagePage {
    pub images: Vec<ImageReport>,
    /// Matches on all pages.
    pub total: u64,
    /// The `after` of the next page, if there is one.
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DurableReport {
    /// A queue's is its subject.
    pub name: String,
    pub owner: String,
    pub pattern: String,
    pub backlog: u64,
    pub oldest_age_ms: Option<u64>,
    pub connected: bool,
    #[serde(default)]
    pub queue: bool,
    /// The bus's JetStream keeps it, for all nodes.
    #[serde(default)]
    pub replicated: bool,
    /// A JMS selector that its messages match.
    pub selector: Option<String>,
    #[serde(default)]
    pub subscribers: u64,
    /// The part of the backlog that subscribers hold.
    #[serde(default)]
    pub unacknowledged: u64,
    /// How many of its messages have ever moved to the queue `dead`.
    #[serde(default)]
    pub dead_letters: u64,
}

impl DurableReport {
    pub(super) fn new(durable: DurableInfo, replicated: bool, now: Millis) -> Self {
        let Definition { name, owner, pattern, selector, .. } = durable.definition;
        Self {
            queue: is_queue(name.as_bytes()),
            replicated,
            name,
            owner,
            pattern,
            selector,
            backlog: durable.backlog,
            oldest_age_ms: durable.oldest_unix_ms.map(|oldest| now.saturating_sub(oldest)),
            connected: durable.members > 0,
            subscribers: durable.members as u64,
            unacknowledged: durable.unacknowledged as u64,
            dead_letters: durable.dead_letters,
        }
    }
}

/// What became of the dead letters that were to be moved back.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Retried {
    pub moved: u64,
    /// They came from no durable or queue, or from one that has been deleted.
    pub left: u64,
}

/// One node's part of one cache cluster.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct InstanceReport {
    pub node: String,
    pub cluster: String,
    pub distributed_cache: String,
    /// `serving`, `copying`, `stopped`, `silent` when it has not been heard from, or `unknown`
    /// while the node that reports is itself cut off.
    pub state: String,
    pub subjects: u64,
    pub suspect: u64,
    pub last_loss_unix_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EventReport {
    #[serde(rename = "event")]
    pub kind: String,
    pub node: String,
    /// Rises by one with each event of the node's VPN.
    pub number: u64,
    pub unix_ms: u64,
    /// Occurrences of this kind so far.
    pub total: u64,
    #[serde(flatten)]
    #[schema(value_type = Object)]
    pub detail: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PoolsReport {
    pub pools: Vec<PoolReport>,
    /// Images larger than every pool, each allocated alone.
    pub larger: PoolReport,
    /// Pairs of a size in bytes, rounded up, and the number of images of that size.
    pub histogram: Vec<[u64; 2]>,
    /// The `buffer_sizes` that would waste least.
    pub best_sizes: Option<[u64; 5]>,
    /// About what all buffers would take with those.
    pub best_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct PoolReport {
    pub size: u64,
    pub images: u64,
    pub used_bytes: u64,
    /// What their buffers take.
    #[serde(default)]
    pub held_bytes: u64,
}

/// A page of a backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exported {
    /// Image records in base64.
    pub records: String,
    pub images: u64,
    /// The `from` of the next page, if there is one.
    pub next: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Restored {
    pub restored: u64,
    /// Their subjects have an image already, or are not cached here.
    pub skipped: u64,
}
