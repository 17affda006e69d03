//! The link to a NATS cluster, which makes caches of the same name the instances of one cluster.
//!
//! One task, the [`link::Link`], owns all that changes: it carries messages both ways, keeps the
//! [`ledger`] by which loss is found, and has each [`instance`] copy from a peer when it must.
//! Requests that need another node run as tasks of their own, in [`requests`].

mod carry;
mod connection;
mod copy;
mod history;
mod instance;
mod ledger;
mod link;
mod patterns;
mod requests;
mod view;
pub mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use async_nats::Subscriber;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use self::connection::Connection;
use self::link::Link;
use self::patterns::{Carried, INTERNAL};
use self::requests::Request;
use self::view::{Handle, View};
use crate::broker::report::{EventReport, Health};
use crate::broker::{Counter, Vpn};
use crate::listen::socket::Context;
use crate::settings;

/// How long start-up waits for the bus and a short copy, before it goes on without them.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// Requests that wait for the link, and as many again that wait for other nodes.
const MAX_REQUESTS: usize = 16_384;
/// `$CACHE` requests that gather their images at one time.
const MAX_GATHERING: usize = 16;
/// One queue group for every subject, so that even overlapping patterns give one answer.
const GROUP: &str = "tickwell";

/// What the link's task is handed, besides carried messages.
enum Input {
    Control(async_nats::Message),
    Request(Request),
}

/// What the link shares with the broker's threads and with its other tasks.
struct Shared {
    vpn: Arc<Vpn>,
    context: Context,
    carried: Carried,
    /// Keeps VPNs of different names apart, should they meet in one NATS account.
    space: u32,
    connection: Connection,
    inbox: mpsc::Sender<Input>,
    view: ArcSwap<View>,
    /// The other nodes' latest.
    events: Mutex<VecDeque<EventReport>>,
    /// When the link last ran. A node that was frozen must not answer before it has noticed.
    last_tick: AtomicU64,
    publishers_listen: AtomicBool,
    pending: Arc<Semaphore>,
    gathering: Semaphore,
}

impl Shared {
    fn internal(&self, rest: std::fmt::Arguments<'_>) -> String {
        format!("{INTERNAL}.{:x}.{rest}", self.space)
    }

    fn refuse(&self, subject: &str, reason: &str) {
        self.vpn.monitor().add(Counter::BusRefused, 1);
        let detail = || json!({"state": "refused", "subject": subject, "reason": reason});
        self.vpn.monitor().raise("bus", detail);
    }

    async fn pass_on(&self, from: Vec<Subscriber>, wrap: fn(async_nats::Message) -> Option<Input>) {
        let mut messages = stream::select_all(from);
        while let Some(message) = messages.next().await {
            if let Some(input) = wrap(message) {
                _ = self.inbox.send(input).await;
            }
        }
    }

    /// Takes a share of the requests on `subjects`, until the result is dropped.
    fn take_requests(self: &Arc<Self>, subjects: Vec<String>) -> AbortOnDropHandle<()> {
        let shared = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            let (client, mut subscribers) = (&shared.connection.client, Vec::new());
            for subject in subjects {
                subscribers.extend(client.queue_subscribe(subject, GROUP.into()).await.ok());
            }
            shared.pass_on(subscribers, |m| Request::from_bus(m).map(Input::Request)).await;
        }))
    }
}

/// Joins `vpn` to its bus. A bus that is down is retried, and does not fail start-up.
pub async fn start(
    vpn: Arc<Vpn>,
    settings: &settings::Bus,
    context: &Context,
) -> anyhow::Result<()> {
    let (inbox, inputs) = mpsc::channel(MAX_REQUESTS);
    let shared = Arc::new(Shared {
        context: context.clone(),
        carried: Carried::new(&settings.subjects),
        space: wire::checksum(&vpn.name),
        connection: Connection::open(&vpn, settings).await?,
        inbox,
        view: ArcSwap::default(),
        events: Mutex::default(),
        last_tick: AtomicU64::new(crate::clock::now()),
        publishers_listen: AtomicBool::new(false),
        pending: Arc::new(Semaphore::new(MAX_REQUESTS)),
        gathering: Semaphore::new(MAX_GATHERING),
        vpn,
    });
    let link = Link::open(shared.clone(), inputs).await?;
    _ = shared.vpn.remote.set(Arc::new(Handle(Arc::downgrade(&shared))));
    // It outlives the stop by a moment, to send what is queued and take its leave.
    context.tasks.spawn(link.run());
    _ = tokio::time::timeout(START_PATIENCE, first_outcome(&shared)).await;
    Ok(())
}

/// Returns when the node serves on the bus, or has found no server.
async fn first_outcome(shared: &Shared) {
    loop {
        let view = shared.view.load_full();
        // The subscriptions of what the view shows reach the server meanwhile.
        tokio::time::sleep(link::TICK).await;
        let is_down = shared.connection.reports.failed_to_connect.load(Relaxed);
        if (view.connected && view.health() == Health::Serving) || (is_down && !view.connected) {
            return;
        }
    }
}
