//! Every setting with its default, as plain data. `config` fills these from files and flags.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::daily::Daily;

pub const KIB: u64 = 1024;
pub const MIB: u64 = 1024 * KIB;
pub const GIB: u64 = 1024 * MIB;

/// The VPN that the top-level settings describe.
pub const DEFAULT_VPN: &str = "default";

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// This node, and its cache instance. One subject token.
    pub name: String,
    /// `HOST:PORT` at which clients reach the NATS listener, for the other nodes to tell theirs.
    pub advertise: Option<String>,
    pub data_dir: PathBuf,
    /// Permits listening beyond loopback with no users.
    pub allow_anonymous: bool,
    /// Time between saves of the images. Zero saves only at shutdown.
    pub save_interval: Duration,
    pub listen: Listen,
    pub limits: Limits,
    /// Five ascending sizes, in bytes, of the pooled buffers that hold images.
    pub buffer_sizes: [u64; 5],
    pub log: Log,
    pub audit_file: Option<PathBuf>,
    pub tls: Option<Tls>,
    pub users: BTreeMap<String, User>,
    /// The user that a client with no login is.
    pub no_auth_user: Option<String>,
    /// Always holds [`DEFAULT_VPN`].
    pub vpns: BTreeMap<String, Vpn>,
}

impl Default for Settings {
    fn default() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().replace('.', "-");
        Self {
            name: host,
            advertise: None,
            data_dir: "tickwell-data".into(),
            allow_anonymous: false,
            save_interval: Duration::from_secs(60),
            listen: Listen::default(),
            limits: Limits::default(),
            buffer_sizes: [256, 640, 1024, 4 * KIB, 16 * KIB],
            log: Log::default(),
            audit_file: None,
            tls: None,
            users: BTreeMap::new(),
            no_auth_user: None,
            vpns: BTreeMap::from([(DEFAULT_VPN.to_owned(), Vpn::default())]),
        }
    }
}

/// `HOST:PORT` of each listener, or `None` for one that is off. Port 0 takes any free port.
#[derive(Clone, Debug, PartialEq)]
pub struct Listen {
    pub nats: Option<String>,
    pub amqp: Option<String>,
    pub http: Option<String>,
    /// Host names by which the HTTP listener may be reached, besides `localhost` and IP addresses.
    pub http_hosts: Vec<String>,
    /// Other sites whose pages may use the WebSocket and the API, spelt as a browser's `Origin` is.
    pub http_origins: Vec<String>,
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            nats: Some("127.0.0.1:4222".into()),
            amqp: Some("127.0.0.1:5672".into()),
            http: Some("127.0.0.1:8222".into()),
            http_hosts: Vec::new(),
            http_origins: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// Bytes of headers and payload in one message, at most 1 GiB. A connection may buffer this much.
    pub max_payload: u64,
    pub max_connections: u64,
    /// Per connection.
    pub max_subscriptions: u64,
    /// Bytes in all session buffers together.
    pub max_buffer_memory: u64,
    /// Bytes of spill and durable data. `None` allows them until the disk is nearly full.
    pub max_disk: Option<u64>,
    /// Time from accepting a connection to the end of its TLS handshake and login.
    pub login_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_payload: 8 * MIB,
            max_connections: 65_536,
            max_subscriptions: 100_000,
            max_buffer_memory: 512 * MIB,
            max_disk: None,
            login_timeout: Duration::from_secs(5),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    pub level: tracing::Level,
    /// JSON lines in place of text.
    pub json: bool,
}

impl Default for Log {
    fn default() -> Self {
        Self { level: tracing::Level::INFO, json: false }
    }
}

/// PEM files for every listener.
#[derive(Clone, Debug, PartialEq)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// The NATS listener starts TLS before it sends INFO.
    pub handshake_first: bool,
}

/// Text that must reach no log, event or error.
#[derive(Clone, PartialEq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// How a user proves who it is.
#[derive(Clone, Debug, PartialEq)]
pub enum Proof {
    /// An argon2id hash in PHC form.
    Password(Secret),
    /// The token's SHA-256, in small hexadecimal digits.
    Token(Secret),
    /// A user's public nkey.
    Nkey(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    /// Only `no_auth_user` may have none.
    pub proof: Option<Proof>,
    pub vpn: String,
    /// Subject patterns. `[]` is nothing, and `[">"]` everything but the queues.
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
    /// Wins over both.
    pub deny: Vec<String>,
    pub admin: bool,
}

impl User {
    /// What a list of rights is when it is left out.
    pub fn all_subjects() -> Vec<String> {
        vec![">".into(), "$QUEUE.>".into()]
    }
}

/// One subject space.
#[derive(Clone, Debug, PartialEq)]
pub struct Vpn {
    pub flow: Flow,
    pub durables: Durables,
    /// Cache clusters by name. No two hold the same subject.
    pub caches: BTreeMap<String, Cache>,
    /// No cache was configured, so the sources that OpenMAMA programs name are cached too.
    pub cache_named_sources: bool,
    pub bus: Option<Bus>,
}

impl Default for Vpn {
    fn default() -> Self {
        Self {
            flow: Flow::default(),
            durables: Durables::default(),
            caches: BTreeMap::from([("md".to_owned(), Cache::default())]),
            cache_named_sources: true,
            bus: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Durables {
    /// How long a persistent message's `Nats-Msg-Id` is remembered. Zero is not at all.
    pub duplicate_window: Duration,
    /// The ids that are remembered at once, at about 30 bytes each.
    pub max_ids: u64,
}

impl Default for Durables {
    fn default() -> Self {
        Self { duplicate_window: Duration::from_secs(120), max_ids: 50_000_000 }
    }
}

/// What happens to a slow subscriber, and to those who publish to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Flow {
    /// Bytes that one session keeps in memory.
    pub max_connection_buffer_size: u64,
    pub store_message_to_disk: bool,
    /// Bytes in one session's disk queue. `None` is no limit.
    pub max_persistent_store_size: Option<u64>,
    pub drop_oldest_message: bool,
    pub ignore_psq_size_for_persistent_messages: bool,
    pub enable_publisher_slowdown: bool,
    /// The fill of a disk queue, from 0 to 1, at which publishers start to wait.
    pub publish_backoff_threshold: f64,
    /// Above zero.
    pub publish_wait: Duration,
    pub max_publisher_block_time: Duration,
    pub message_publish_timeout: Duration,
    /// Above zero.
    pub publish_wait_time_chunks: u32,
    /// Above zero.
    pub dups_ok_batch_size: u32,
}

impl Default for Flow {
    fn default() -> Self {
        Self {
            max_connection_buffer_size: 2 * MIB,
            store_message_to_disk: true,
            max_persistent_store_size: Some(GIB),
            drop_oldest_message: false,
            ignore_psq_size_for_persistent_messages: true,
            enable_publisher_slowdown: true,
            publish_backoff_threshold: 0.6,
            publish_wait: Duration::from_millis(50),
            max_publisher_block_time: Duration::from_secs(120),
            message_publish_timeout: Duration::from_secs(8),
            publish_wait_time_chunks: 8,
            dups_ok_batch_size: 20,
        }
    }
}

/// One cache cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Cache {
    pub subjects: Vec<String>,
    pub distributed_cache: String,
    /// `openmama`, `raw`, or a name that an embedding program registered.
    pub plugin: String,
    /// `None` is the built-in dictionary.
    pub dictionary: Option<PathBuf>,
    /// Dictionaries by source, which is the first token of a subject.
    pub source_dictionaries: BTreeMap<String, PathBuf>,
    /// `update_before_initial = "cache"`.
    pub cache_update_before_initial: bool,
    /// `submsg_field_alg = "merge"`.
    pub merge_submessages: bool,
    /// `sec_status = "merge"`.
    pub merge_sec_status: bool,
    pub check_sequence: bool,
    /// Zero is off.
    pub stale_after: Duration,
    /// How long a feed may send nothing and answer no PING before it is missed. Zero is off.
    pub publisher_timeout: Duration,
    /// The places to which a book's prices are rounded.
    pub price_decimals: u8,
    /// How long a book may be crossed before it is suspect. Zero is off.
    pub crossed_after: Duration,
    /// `arbitrate = "sequence"`.
    pub arbitrate: bool,
    /// How long a message that skips numbers waits for another line to supply them.
    pub arbitrate_wait: Duration,
    pub stop_on_lost_message: bool,
    pub max_subjects: u64,
    /// Bytes of images, books and their index.
    pub max_memory: u64,
    /// Zero keeps an image for ever.
    pub lifetime: Duration,
    /// When every image is removed.
    pub clear_at: Option<Daily>,
    /// How long changes are kept. Zero is off.
    pub history: Duration,
    /// Bytes of them on disk, past which the oldest go.
    pub history_max_disk: u64,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            subjects: vec!["md.>".into()],
            distributed_cache: "default".into(),
            plugin: "openmama".into(),
            dictionary: None,
            source_dictionaries: BTreeMap::new(),
            cache_update_before_initial: false,
            merge_submessages: false,
            merge_sec_status: true,
            check_sequence: true,
            stale_after: Duration::ZERO,
            publisher_timeout: Duration::from_secs(10),
            price_decimals: 8,
            crossed_after: Duration::ZERO,
            arbitrate: false,
            arbitrate_wait: Duration::from_millis(50),
            stop_on_lost_message: true,
            max_subjects: 2_000_000,
            max_memory: 2 * GIB,
            lifetime: Duration::ZERO,
            clear_at: None,
            history: Duration::ZERO,
            history_max_disk: 10 * GIB,
        }
    }
}

/// The default of [`Bus::timeout`].
pub const USUAL_TIMEOUT: Duration = Duration::from_secs(3);

/// The link to a NATS cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bus {
    /// URLs, which may hold a password.
    pub servers: Vec<Secret>,
    /// Carried both ways. `config` defaults it to the caches' subjects.
    pub subjects: Vec<String>,
    /// The bus's JetStream keeps their persistent messages, durables and queues.
    pub replicated: Vec<String>,
    pub replicas: u64,
    /// A node that is not heard for this long is taken for lost. The other waits go by it.
    pub timeout: Duration,
    /// For one address of one server, from the first packet to the accepted login.
    pub connect_timeout: Duration,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub token: Option<Secret>,
    /// A NATS `.creds` file.
    pub credentials: Option<PathBuf>,
    /// A file with the seed of a user's nkey.
    pub nkey: Option<PathBuf>,
    /// PEM files: the authority to trust, and this node's client certificate with its key.
    pub tls_ca: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}
