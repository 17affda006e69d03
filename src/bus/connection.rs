//! The connection to a nats-server, and the queue of what is to be sent on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use async_nats::connection::State;
use async_nats::message::OutboundMessage;
use async_nats::{Client, ConnectOptions, Event, HeaderMap, ServerAddr, Subject};
use bytes::Bytes;
use futures_util::SinkExt;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokio::sync::Notify;

use super::patterns::INTERNAL;
use crate::broker::{Counter, Vpn};
use crate::settings;

/// Messages that wait for one subscription. The client library drops the next, and says so.
pub const CAPACITY: usize = 1 << 17;
/// The library gives a connection up after three of these without a word from the server.
const PING_INTERVAL: Duration = Duration::from_millis(750);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_STEP: Duration = Duration::from_millis(50);
/// With this many bytes queued, sessions keep the rest, where their limits and counters apply.
const ENOUGH_QUEUED: usize = 256 << 10;

/// What the client library has reported.
#[derive(Default)]
pub struct Reports {
    pub dropped: AtomicBool,
    pub failed_to_connect: AtomicBool,
    last_error: Mutex<String>,
}

impl Reports {
    fn note(&self, event: Event, vpn: &Vpn) {
        let error = match event {
            Event::SlowConsumer(_) => return self.dropped.store(true, Relaxed),
            Event::Connected => return self.last_error.lock().clear(),
            Event::ServerError(error) => error.to_string(),
            Event::ClientError(error) => {
                self.failed_to_connect.store(true, Relaxed);
                error.to_string()
            }
            _ => return,
        };
        if std::mem::replace(&mut *self.last_error.lock(), error.clone()) != error {
            vpn.monitor().raise("bus", || json!({"state": "error", "error": error}));
        }
    }
}

pub struct Connection {
    pub client: Client,
    pub reports: Arc<Reports>,
    queue: Mutex<Vec<OutboundMessage>>,
    queued_bytes: AtomicUsize,
    filled: Notify,
    /// Some of the queue has been sent.
    pub drained: Notify,
}

impl Connection {
    /// Returns at once. The library connects, and reconnects, by itself.
    pub async fn open(vpn: &Arc<Vpn>, settings: &settings::Bus) -> anyhow::Result<Self> {
        let servers = settings.servers.iter().map(|url| url.0.parse().ok());
        let servers: Vec<ServerAddr> =
            servers.collect::<Option<_>>().context("bus.servers: expected URLs")?;
        let reports = Arc::new(Reports::default());
        let (noted, weak) = (reports.clone(), Arc::downgrade(vpn));
        let options = credentials(settings, &servers)
            .await?
            .name(format!("tickwell {}", vpn.resources.node_name))
            .no_echo()
            .retry_on_initial_connect()
            .ignore_discovered_servers()
            .ping_interval(PING_INTERVAL)
            .connection_timeout(CONNECT_TIMEOUT)
            .reconnect_delay_callback(|tries| RETRY_STEP * tries.saturating_sub(1).min(10) as u32)
            .subscription_capacity(CAPACITY)
            .custom_inbox_prefix(format!("{INTERNAL}.inbox"))
            .event_callback(move |event| {
                weak.upgrade().inspect(|vpn| noted.note(event, vpn));
                std::future::ready(())
            });
        Ok(Self {
            client: options.connect(servers).await.context("bus")?,
            reports,
            queue: Mutex::default(),
            queued_bytes: AtomicUsize::new(0),
            filled: Notify::new(),
            drained: Notify::new(),
        })
    }

    /// Which connection is up, counted from 1.
    pub fn current(&self) -> Option<u64> {
        let is_up = self.client.connection_state() == State::Connected;
        is_up.then(|| self.client.statistics().connects.load(Relaxed))
    }

    /// Messages that have come so far, for any subscription.
    pub fn received(&self) -> u64 {
        self.client.statistics().in_messages.load(Relaxed)
    }

    pub fn has_room(&self) -> bool {
        self.queued_bytes.load(Relaxed) < ENOUGH_QUEUED
    }

    pub fn send(&self, subject: impl Into<Subject>, headers: Option<HeaderMap>, payload: Bytes) {
        self.send_all([OutboundMessage { subject: subject.into(), reply: None, payload, headers }]);
    }

    /// Everything goes through one queue, so that a beat follows the messages that it counts.
    pub fn send_all(&self, messages: impl IntoIterator<Item = OutboundMessage>) {
        let mut queue = self.queue.lock();
        let before = queue.len();
        queue.extend(messages);
        if queue.len() > before {
            self.queued_bytes.fetch_add(queue[before..].iter().map(footprint).sum(), Relaxed);
            self.filled.notify_one();
        }
    }

    /// Hands the queue to the library. Runs until it is dropped.
    pub async fn write(&self, vpn: &Vpn) {
        let mut client = self.client.clone();
        loop {
            self.filled.notified().await;
            let messages = std::mem::take(&mut *self.queue.lock());
            let bytes = messages.iter().map(footprint).sum();
            for message in messages {
                let subject = message.subject.clone();
                if let Err(error) = client.feed(message).await {
                    let detail = || json!({"subject": *subject, "error": error.to_string()});
                    vpn.monitor().add(Counter::BusUnsent, 1);
                    vpn.monitor().limit("bus_max_payload", detail);
                }
            }
            self.queued_bytes.fetch_sub(bytes, Relaxed);
            self.drained.notify_one();
        }
    }

    /// Returns once all that is queued has been written to the socket.
    pub async fn flush(&self) {
        while self.queued_bytes.load(Relaxed) > 0 {
            self.drained.notified().await;
        }
        _ = self.client.flush().await;
    }
}

pub fn footprint(message: &OutboundMessage) -> usize {
    size_of::<OutboundMessage>() + message.subject.len() + message.payload.len()
}

async fn credentials(
    settings: &settings::Bus,
    servers: &[ServerAddr],
) -> anyhow::Result<ConnectOptions> {
    let mut options = ConnectOptions::new();
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let in_url = servers.iter().find_map(|url| Some((url.username()?, url.password())));
    options = match (&settings.user, &settings.password, in_url) {
        (Some(user), Some(password), _) => {
            options.user_and_password(user.clone(), password.0.clone())
        }
        (.., Some((user, Some(password)))) => {
            options.user_and_password(decode(user), decode(password))
        }
        (.., Some((token, None))) => options.token(decode(token)),
        _ => options,
    };
    if let Some(token) = &settings.token {
        options = options.token(token.0.clone());
    }
    if let Some(path) = &settings.credentials {
        let read = options.credentials_file(path).await;
        options = read.with_context(|| format!("bus.credentials: cannot use {path:?}"))?;
    }
    if let Some(authority) = &settings.tls_ca {
        options = options.add_root_certificates(authority.clone()).require_tls(true);
    }
    if let (Some(cert), Some(key)) = (&settings.tls_cert, &settings.tls_key) {
        options = options.add_client_certificate(cert.clone(), key.clone()).require_tls(true);
    }
    Ok(options)
}
