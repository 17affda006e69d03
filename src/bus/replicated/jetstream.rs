//! The little of JetStream that is used: two streams, written and read a message at a time.
//!
//! Its durable consumers and its purge are left alone on purpose. In nats-server 2.9.10, a purge makes a
//! consumer forget what is unacknowledged, and empties the replica of a server that restarts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};

use crate::broker::{Message, headers};
use crate::bus::nats::Side;
use crate::clock::Millis;
use crate::store::journal::AppendError;

/// A stream counts as full with this part of its `max_bytes` still free, which is for what other nodes
/// have stored since it was last checked. JetStream's own refusal would harm it (see `sifting`).
const SPARE_PART: u64 = 8;
/// About what JetStream stores with each message.
const RECORD_OVERHEAD: usize = 40;
/// A stream that does not fit is made with half the size, down to this.
const MIN_BYTES: u64 = 512 << 10;

/// JetStream's own codes.
mod code {
    pub const NO_MESSAGE: u32 = 10_037;
    pub const NO_STREAM: u32 = 10_059;
    pub const WRONG_LAST_SEQUENCE: u32 = 10_071;
    pub const STREAM_FULL: u32 = 10_077;
    /// The account's limits, the server's, a stream's, and a stream that does not fit.
    pub const NO_ROOM: [u32; 4] = [10_002, 10_023, STREAM_FULL, 10_047];
    /// Too few servers, and a server that is in no cluster.
    pub const NO_REPLICAS: [u32; 2] = [10_005, 10_074];
    pub const NOT_FOR_ACCOUNT: u32 = 10_039;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("no answer came; a quorum of its servers may be down, or choosing a leader")]
    Silence,
    #[error("nothing on the bus answers for its streams")]
    NoResponders,
    #[error("it lacks a message")]
    Missing,
    #[error("{description}")]
    Refused { code: u32, description: String },
    /// Trying again will not help.
    #[error("{0}")]
    Unfit(String),
}

impl Failure {
    fn is(&self, wanted: &[u32]) -> bool {
        matches!(self, Self::Refused { code, .. } if wanted.contains(code))
    }

    /// The subject's last message was not the one that the write expected.
    pub fn is_overtaken(&self) -> bool {
        self.is(&[code::WRONG_LAST_SEQUENCE])
    }

    pub fn is_lack_of_room(&self) -> bool {
        self.is(&code::NO_ROOM)
            || (self.is(&code::NO_REPLICAS) && self.to_string().contains("insufficient storage"))
    }
}

impl From<Failure> for AppendError {
    fn from(failure: Failure) -> Self {
        match failure.is_lack_of_room() {
            true => Self::BusFull(failure.to_string()),
            false => Self::Unavailable(failure.to_string()),
        }
    }
}

/// One message of a stream.
pub struct Found {
    pub seq: u64,
    pub time_ms: Millis,
    pub has_headers: bool,
    pub payload: Bytes,
}

/// Where a reading begins.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    Seq(u64),
    Time(Millis),
}

/// Running totals of the bytes that this node writes to a stream.
struct Traffic {
    sent: AtomicU64,
    answered: AtomicU64,
    /// The stream is full when `sent` reaches this.
    allowed: AtomicU64,
}

/// A stream as it is now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// Random, so that a stream that was deleted and made again is known for another.
    pub id: u64,
    pub last_seq: u64,
    pub last_time_ms: Millis,
}

pub struct Stream {
    side: Arc<Side>,
    name: String,
    /// All its subjects start with this, which ends in a dot.
    prefix: String,
    /// The settings that it must have.
    config: Value,
    traffic: Arc<Traffic>,
}

fn read_reply<T: DeserializeOwned>(reply: Option<Message<'_>>) -> Result<T, Failure> {
    #[derive(Deserialize)]
    struct Refusal {
        error: Cause,
    }
    #[derive(Deserialize)]
    struct Cause {
        #[serde(default)]
        err_code: u32,
        description: String,
    }
    let reply = reply.ok_or(Failure::Silence)?;
    if reply.headers.starts_with(b"NATS/1.0 503") {
        return Err(Failure::NoResponders);
    }
    let may_refuse = memchr::memmem::find(reply.payload, br#""error":"#).is_some();
    if may_refuse && let Ok(Refusal { error }) = serde_json::from_slice(reply.payload) {
        return Err(Failure::Refused { code: error.err_code, description: error.description });
    }
    serde_json::from_slice(reply.payload).map_err(|error| unreadable("its answer", error))
}

fn read_time(text: &str) -> Result<Millis, Failure> {
    let time: jiff::Timestamp = text.parse().map_err(|error| unreadable("a time", error))?;
    Ok(time.as_millisecond().max(0) as Millis)
}

/// From the reply subject of a consumer's message: its number in the stream, its number among the
/// consumer's, and how many are left.
fn read_position(reply: &[u8]) -> Option<[u64; 3]> {
    // The longer form has a domain and an account before the stream's name.
    let tokens: Vec<_> = str::from_utf8(reply).ok()?.split('.').collect();
    let numbers = tokens.get(if tokens.len() == 9 { 5.. } else { 7.. })?;
    let number = |index: usize| numbers.get(index)?.parse().ok();
    Some([number(0)?, number(1).filter(|&count| count > 0)?, number(3)?])
}

pub fn unreadable(what: &str, error: impl std::fmt::Display) -> Failure {
    Failure::Unfit(format!("{what} cannot be read: {error}"))
}

impl Stream {
    /// `more` has the settings that differ between the two streams.
    pub fn new(side: &Arc<Side>, name: String, prefix: String, replicas: u64, more: Value) -> Self {
        let mut config = json!({
            "name": name, "subjects": [format!("{prefix}>")], "num_replicas": replicas,
            "storage": "file", "retention": "limits", "discard": "new", "max_age": 0,
        });
        for (key, value) in more.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        let [sent, answered, allowed] = [0, 0, u64::MAX].map(AtomicU64::new);
        Self {
            side: side.clone(),
            name,
            prefix,
            config,
            traffic: Arc::new(Traffic { sent, answered, allowed }),
        }
    }

    async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        what: &str,
        body: &Value,
    ) -> Result<T, Failure> {
        let subject = format!("$JS.API.{what}.{}", self.name);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (done, reply) = oneshot::channel();
        let request = Message::new(subject.as_bytes(), body.as_bytes());
        self.side.request(request, |reply| _ = done.send(read_reply(reply)));
        reply.await.unwrap_or(Err(Failure::Silence))
    }

    /// Makes the stream if it is missing, and checks that it keeps what it is given.
    pub async fn check(&self) -> Result<Extent, Failure> {
        let answered = self.traffic.answered.load(Relaxed);
        let info: Value = match self.call("STREAM.INFO", &Value::Null).await {
            Err(failure) if failure.is(&[code::NO_STREAM]) => self.create().await?,
            Err(failure) if failure.is(&[code::NOT_FOR_ACCOUNT]) => {
                return Err(Failure::Unfit(failure.to_string()));
            }
            other => other?,
        };
        let (config, state) = (&info["config"], &info["state"]);
        for (key, wanted) in self.config.as_object().into_iter().flatten() {
            if key != "max_bytes" && config[key] != *wanted {
                let (name, found) = (&self.name, &config[key]);
                return Err(Failure::Unfit(format!(
                    "the stream {name} has {key} {found}, and must have {wanted}"
                )));
            }
        }
        if config["num_replicas"] != 1
            && info["cluster"]["leader"].as_str().is_none_or(str::is_empty)
        {
            return Err(Failure::Silence);
        }
        let room = config["max_bytes"].as_u64().map_or(u64::MAX, |most| most - most / SPARE_PART);
        let room = room.saturating_sub(state["bytes"].as_u64().unwrap_or(0));
        self.traffic.allowed.store(answered.saturating_add(room), Relaxed);
        let id =
            config["description"].as_str().and_then(|text| text.rsplit(' ').next()?.parse().ok());
        let last_seq = state["last_seq"].as_u64().unwrap_or(0);
        let last_time_ms = state["last_ts"].as_str().and_then(|time| read_time(time).ok());
        Ok(Extent { id: id.unwrap_or(0), last_seq, last_time_ms: last_time_ms.unwrap_or(0) })
    }

    async fn create(&self) -> Result<Value, Failure> {
        let mut config = self.config.clone();
        config["description"] =
            format!("Kept by Tickwell; do not purge. Id {}", fastrand::u64(1..)).into();
        loop {
            let half = config["max_bytes"].as_u64().unwrap_or(0) / 2;
            match self.call("STREAM.CREATE", &config).await {
                Err(failure) if failure.is_lack_of_room() && half < MIN_BYTES => {
                    return Err(failure);
                }
                Err(failure) if failure.is_lack_of_room() => config["max_bytes"] = half.into(),
                // Servers that are still finding each other say the same, so this is tried again.
                Err(Failure::Refused { code, description })
                    if code::NO_REPLICAS.contains(&code) =>
                {
                    let replicas = &config["num_replicas"];
                    let description =
                        format!("too few servers for bus.replicas = {replicas}: {description}");
                    return Err(Failure::Refused { code, description });
                }
                other => return other,
            }
        }
    }

    /// Stores a message on one of the stream's subjects, and passes its number to `then`.
    pub fn write_then(
        &self,
        subject: &[u8],
        headers: &[(&str, &str)],
        payload: &[u8],
        then: impl FnOnce(Result<u64, Failure>) + Send + 'static,
    ) {
        #[derive(Deserialize)]
        struct Written {
            seq: u64,
        }
        let mut block = Vec::new();
        headers
            .iter()
            .for_each(|(name, value)| headers::append(&mut block, name, value.as_bytes()));
        let subject = [self.prefix.as_bytes(), subject].concat();
        let message = Message { headers: &block, ..Message::new(&subject, payload) };
        let len = (subject.len() + block.len() + payload.len() + RECORD_OVERHEAD) as u64;
        let traffic = self.traffic.clone();
        if traffic.sent.load(Relaxed) + len > traffic.allowed.load(Relaxed) {
            let description = format!("the stream {} is full", self.name);
            return then(Err(Failure::Refused { code: code::STREAM_FULL, description }));
        }
        traffic.sent.fetch_add(len, Relaxed);
        self.side.request(message, move |reply| {
            traffic.answered.fetch_add(len, Relaxed);
            then(read_reply(reply).map(|Written { seq }| seq));
        });
    }

    pub async fn write(
        &self,
        subject: &[u8],
        headers: &[(&str, &str)],
        payload: &[u8],
    ) -> Result<u64, Failure> {
        let (done, reply) = oneshot::channel();
        self.write_then(subject, headers, payload, |written| _ = done.send(written));
        reply.await.unwrap_or(Err(Failure::Silence))
    }

    /// The first message of `pattern` from `seq` on. That there is none may only mean that a new
    /// leader is still catching up, but one that is found is the first.
    pub async fn next(&self, pattern: &str, seq: u64) -> Result<Option<Found>, Failure> {
        self.get(json!({"seq": seq.max(1), "next_by_subj": format!("{}{pattern}", self.prefix)}))
            .await
    }

    pub async fn at(&self, seq: u64) -> Result<Option<Found>, Failure> {
        self.get(json!({"seq": seq})).await
    }

    pub async fn last(&self, key: &str) -> Result<Option<Found>, Failure> {
        self.get(json!({"last_by_subj": format!("{}{key}", self.prefix)})).await
    }

    async fn get(&self, request: Value) -> Result<Option<Found>, Failure> {
        #[derive(Deserialize)]
        struct Reply {
            message: Encoded,
        }
        #[derive(Deserialize)]
        struct Encoded {
            seq: u64,
            time: String,
            #[serde(default)]
            data: String,
            hdrs: Option<IgnoredAny>,
        }
        let Encoded { seq, time, data, hdrs } = match self.call("STREAM.MSG.GET", &request).await {
            Ok(Reply { message }) => message,
            Err(failure) if failure.is(&[code::NO_MESSAGE]) => return Ok(None),
            Err(failure) => return Err(failure),
        };
        let payload =
            BASE64_STANDARD.decode(data).map_err(|error| unreadable("a message", error))?.into();
        Ok(Some(Found { seq, time_ms: read_time(&time)?, has_headers: hdrs.is_some(), payload }))
    }

    /// Passes the number and the headers of each message to `take`, in order, until that returns
    /// false or the stream ends. A consumer of the leader's own sends them.
    pub async fn read_headers(
        &self,
        start: Start,
        take: impl Fn(u64, &[u8]) -> bool + Send + Sync + 'static,
    ) -> Result<(), Failure> {
        let inbox = format!("{}_read.{:x}", self.prefix.trim_end_matches('.'), fastrand::u64(..));
        // How many have come, and whether those are enough.
        let (progress, mut progressed) = watch::channel((0, false));
        let _reading = self.side.subscribe(inbox.clone(), None, move |message| {
            let Some([seq, count, left]) = read_position(message.reply) else { return };
            // After one that went astray, all are ignored.
            if *progress.borrow() == (count - 1, false) {
                progress.send_replace((count, !take(seq, message.headers) || left == 0));
            }
        });
        let mut config = json!({"deliver_subject": inbox, "headers_only": true});
        config["inactive_threshold"] = (2 * self.side.timeout).into();
        let made = self.make_consumer(start, config).await?;
        if made["num_pending"] == 0 && made["delivered"]["consumer_seq"] == 0 {
            return Ok(());
        }
        while !progressed.borrow_and_update().1 {
            let patience = Duration::from_nanos(self.side.timeout);
            _ = tokio::time::timeout(patience, progressed.changed())
                .await
                .or(Err(Failure::Silence))?;
        }
        Ok(())
    }

    /// The consumer is not replicated, and goes by itself once nobody listens to it.
    async fn make_consumer(&self, start: Start, mut config: Value) -> Result<Value, Failure> {
        let (policy, key, from) = match start {
            Start::Seq(seq) => ("by_start_sequence", "opt_start_seq", json!(seq)),
            Start::Time(ms) => {
                let time = jiff::Timestamp::from_millisecond(ms as i64).unwrap_or_default();
                ("by_start_time", "opt_start_time", json!(time.to_string()))
            }
        };
        config["direct"] = true.into();
        config["ack_policy"] = "none".into();
        config["deliver_policy"] = policy.into();
        config[key] = from;
        self.call("CONSUMER.CREATE", &json!({"stream_name": self.name, "config": config})).await
    }

    /// How many messages of `pattern` there are from `seq` on.
    pub async fn count(&self, pattern: &str, seq: u64) -> Result<u64, Failure> {
        let config = json!({
            "inactive_threshold": 500_000_000,
            "deliver_subject": format!("_TICKWELL_NOWHERE.{:x}", fastrand::u64(..)),
            "filter_subject": format!("{}{pattern}", self.prefix),
        });
        Ok(self.make_consumer(Start::Seq(seq), config).await?["num_pending"].as_u64().unwrap_or(0))
    }

    pub async fn delete(&self, seq: u64) -> Result<(), Failure> {
        self.call::<Value>("STREAM.MSG.DELETE", &json!({"seq": seq, "no_erase": true}))
            .await
            .map(drop)
    }
}
