//! A node's hold on the two streams: whether they work, what other nodes say of them, and the
//! making and deleting of durables.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Notify, oneshot, watch};

use super::catalog::{Catalog, Entry};
use super::jetstream::{Extent, Failure, Stream};
use super::kept::{Kept, Reading};
use super::seat::Bell;
use super::sifting::{Sifter, Verdict};
use super::values;
use crate::broker::order::OriginId;
use crate::broker::{Refusal, Vpn, is_temporary_queue};
use crate::bus::ledger::BEAT_INTERVAL;
use crate::bus::nats::Side;
use crate::bus::patterns::covers;
use crate::bus::shared::Shared;
use crate::clock::{self, Nanos};
use crate::store::journal::{Definition, IdLimits, Lifetime, MAX_DURABLES, MessageId, Stats};
use crate::{settings, subject};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
pub const RETRY: Duration = Duration::from_millis(100);
const NEWS_INTERVAL: Duration = Duration::from_millis(1);
/// News of more subjects than this wakes every durable.
const MAX_NEWS_SUBJECTS: usize = 64;
/// The stream of messages must fill before its servers do, since a full server records no
/// acknowledgement either. This is no round figure, lest it be all that a server has.
const MAX_BYTES: u64 = 6_500_000_000;

/// In earlier ones, a leader that is deposed while it runs may store its own uncommitted writes in the
/// place of the next leader's.
const FIRST_SOUND_SERVER: [u32; 3] = [2, 10, 26];

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Store(failure.into())
    }
}

/// What a node tells the others, so that they need not wait for their next check.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct News {
    /// Messages have been stored, up to here.
    last_seq: u64,
    /// Theirs. With none, they may be any.
    subjects: BTreeSet<String>,
    /// Durables whose members have changed, or whose messages have come back.
    durables: BTreeSet<u64>,
    catalog: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Starting,
    Ready(Extent),
    Failing(Failure),
}

pub struct Bank {
    pub vpn: Weak<Vpn>,
    pub shared: Arc<Shared>,
    pub side: Arc<Side>,
    pub messages: Stream,
    pub sifter: Arc<Sifter>,
    pub catalog: Catalog,
    pub duplicate_window: Duration,
    replicas: u64,
    pub standing: watch::Sender<Standing>,
    /// The durables that have members on this node, by their ids.
    pub bells: Mutex<HashMap<u64, Arc<Bell>>>,
    /// The names of this node's temporary queues that have ended, until the bus knows that.
    pub being_deleted: Mutex<BTreeSet<String>>,
    pub stats: Mutex<Stats>,
    news: Mutex<News>,
    has_news: Notify,
    catalog_changed: Notify,
    /// When this node last came onto the bus.
    on_the_bus_since: Mutex<Option<Nanos>>,
}

impl Bank {
    pub fn new(
        vpn: &Arc<Vpn>,
        shared: &Arc<Shared>,
        side: Arc<Side>,
        replicas: u64,
        durables: &settings::Durables,
    ) -> Self {
        let stream = |name: &str, token: &str, more| {
            let name = format!("TICKWELL_{name}_{:X}", shared.space);
            Stream::new(&side, name, shared.internal(format_args!("{token}.")), replicas, more)
        };
        // The ids that this node gives to dead letters must outlast a turn.
        let window_ms = clock::millis(durables.duplicate_window).max(100);
        Self {
            vpn: Arc::downgrade(vpn),
            shared: shared.clone(),
            messages: stream(
                "MESSAGES",
                "kept",
                json!({"max_msgs_per_subject": -1, "max_bytes": MAX_BYTES}),
            ),
            catalog: Catalog::new(stream(
                "DURABLES",
                "catalog",
                json!({"max_msgs_per_subject": values::KEPT_WRITES}),
            )),
            sifter: Sifter::new(IdLimits { window_ms, max_ids: durables.max_ids as usize }),
            side,
            replicas,
            duplicate_window: durables.duplicate_window,
            standing: watch::Sender::new(Standing::Starting),
            bells: Mutex::default(),
            being_deleted: Mutex::default(),
            stats: Mutex::default(),
            news: Mutex::default(),
            has_news: Notify::new(),
            catalog_changed: Notify::new(),
            on_the_bus_since: Mutex::default(),
        }
    }

    pub fn origin(&self) -> OriginId {
        self.shared.order.own
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.shared.timeout)
    }

    /// The stream of messages, as last seen.
    pub fn extent(&self) -> Result<Extent, Failure> {
        match &*self.standing.borrow() {
            Standing::Ready(extent) => Ok(*extent),
            Standing::Failing(failure) => Err(failure.clone()),
            Standing::Starting => Err(Failure::Silence),
        }
    }

    /// As [`Self::extent`], but a node that has only just started waits a while for its first check.
    pub async fn started(&self) -> Result<Extent, Failure> {
        let mut standing = self.standing.subscribe();
        _ = tokio::time::timeout(self.timeout(), standing.wait_for(|it| *it != Standing::Starting))
            .await;
        self.extent()
    }

    /// Whether a node is known to be lost. One that is cut off, or has only just come back, cannot tell.
    pub fn is_lost(&self, node: OriginId) -> bool {
        let view = self.shared.view.load();
        let has_listened = self
            .on_the_bus_since
            .lock()
            .is_some_and(|since| clock::nanos() > since + 2 * BEAT_INTERVAL);
        node != self.origin()
            && has_listened
            && view.is_on_the_bus
            && !view.nodes.contains_key(&node)
    }

    /// Whether a node has been heard since `time`.
    pub fn is_heard_since(&self, node: OriginId, time: Nanos) -> bool {
        node == self.origin()
            || self.shared.view.load().nodes.get(&node).is_some_and(|node| node.heard > time)
    }

    pub fn report(&self, failure: &Failure) {
        if let Some(vpn) = self.vpn.upgrade() {
            vpn.monitor()
                .raise("replication", || json!({"state": "error", "error": failure.to_string()}));
        }
    }

    /// Keeps the standing and the catalog up to date, and passes news both ways.
    pub async fn run(self: &Arc<Self>) {
        let bank = Arc::downgrade(self);
        let _hearing = self.side.subscribe(self.shared.internal("news"), None, move |message| {
            if let (Some(bank), Ok(news)) =
                (bank.upgrade(), serde_json::from_slice(message.payload))
            {
                bank.hear(&news);
            }
        });
        let sifting = self.sifter.run(
            &self.messages,
            &self.side,
            self.shared.internal("stored"),
            self.origin(),
        );
        tokio::join!(self.keep_checking(), self.keep_telling(), self.keep_watching(), sifting);
    }

    async fn keep_checking(&self) {
        _ = tokio::time::timeout(self.timeout(), self.side.connected()).await;
        let mut catalog_id = None;
        loop {
            let standing =
                self.check(&mut catalog_id).await.map_or_else(Standing::Failing, Standing::Ready);
            let before = self.standing.send_replace(standing.clone());
            match (&before, &standing) {
                (Standing::Ready(before), Standing::Ready(now)) if before == now => {}
                (Standing::Ready(_), Standing::Ready(_)) => self.ring(|_| true),
                (_, Standing::Failing(failure)) if before != standing => self.report(failure),
                (_, Standing::Ready(_)) => {
                    self.vpn.upgrade().inspect(|vpn| {
                        vpn.monitor().raise("replication", || json!({"state": "ready"}))
                    });
                    self.warn_of_an_old_server();
                    self.ring(|_| true);
                }
                _ => {}
            }
            let pause = if matches!(standing, Standing::Ready(_)) { CHECK_INTERVAL } else { RETRY };
            tokio::time::sleep(pause).await;
        }
    }

    fn warn_of_an_old_server(&self) {
        let is_old = self.side.server().is_some_and(|server| server.version < FIRST_SOUND_SERVER);
        if let Some(vpn) = self.vpn.upgrade().filter(|_| is_old && self.replicas > 1) {
            let [major, minor, patch] = FIRST_SOUND_SERVER;
            let error = format!(
                "a nats-server before {major}.{minor}.{patch} can lose confirmed messages once its leader has been paused or cut off"
            );
            vpn.monitor().raise("replication", || json!({"state": "warning", "error": error}));
        }
    }

    /// `catalog_id` is that of the stream that the catalog's copy is whole for.
    async fn check(&self, catalog_id: &mut Option<u64>) -> Result<Extent, Failure> {
        let known = catalog_id.take();
        let server = self.side.server().ok_or(Failure::Refused {
            code: 0,
            description: "this node is cut off from the bus".into(),
        })?;
        let (messages, catalog) = tokio::try_join!(
            self.messages.check(),
            self.catalog.stream.check()
        )
        .map_err(|failure| {
            let is_absent = failure == Failure::NoResponders && !server.has_jetstream;
            if is_absent {
                Failure::Unfit("the bus has no JetStream; start its servers with -js".into())
            } else {
                failure
            }
        })?;
        self.sifter.load(&self.messages, messages).await?;
        self.catalog.refresh(known != Some(catalog.id)).await?;
        *catalog_id = Some(catalog.id);
        self.ring_for_deleted();
        Ok(messages)
    }

    /// Notes when the node comes onto the bus, and reads the catalog when another has changed it.
    async fn keep_watching(&self) {
        loop {
            if tokio::time::timeout(RETRY, self.catalog_changed.notified()).await.is_ok()
                && self.catalog.catch_up().await.is_ok()
            {
                self.ring_for_deleted();
            }
            let is_on_the_bus = self.shared.view.load().is_on_the_bus;
            let mut since = self.on_the_bus_since.lock();
            *since = since.or(Some(clock::nanos())).filter(|_| is_on_the_bus);
        }
    }

    async fn keep_telling(&self) {
        loop {
            self.has_news.notified().await;
            let mut news = std::mem::take(&mut *self.news.lock());
            if news.subjects.len() > MAX_NEWS_SUBJECTS {
                news.subjects.clear();
            }
            self.side.publish(&self.shared.internal("news"), json!(news).to_string().as_bytes());
            tokio::time::sleep(NEWS_INTERVAL).await;
        }
    }

    fn tell(&self, add: impl FnOnce(&mut News)) {
        add(&mut self.news.lock());
        self.has_news.notify_one();
    }

    /// Stores a message unless its id is known, tells all nodes, and passes the result to `then`.
    pub fn store_then(
        self: &Arc<Self>,
        subject: &[u8],
        id: Option<MessageId>,
        payload: &[u8],
        then: impl FnOnce(&Self, Result<Verdict, Failure>) + Send + 'static,
    ) {
        let (bank, name) = (self.clone(), subject::text(subject).into_owned());
        self.sifter.write_then(&self.messages, (subject, id), payload, move |verdict| {
            if let Ok(Verdict::Stored { seq }) = verdict {
                bank.tell_of_message(seq, &name);
            }
            then(&bank, verdict);
        });
    }

    pub async fn store(
        self: &Arc<Self>,
        subject: &[u8],
        id: &str,
        payload: &[u8],
    ) -> Result<Verdict, Failure> {
        let (done, verdict) = oneshot::channel();
        let id = MessageId::new(subject, id.as_bytes());
        self.store_then(subject, Some(id), payload, |_, verdict| _ = done.send(verdict));
        verdict.await.unwrap_or(Err(Failure::Silence))
    }

    /// The next messages of a reading. A repeat among them is for no durable.
    pub async fn read_more(
        &self,
        reading: &mut Reading,
        last_seq: u64,
    ) -> Result<Vec<Kept>, Failure> {
        let mut read = reading.more(&self.messages, last_seq).await?;
        self.sifter.sift(&mut read).await?;
        Ok(read)
    }

    /// This node hears its own news like any other's.
    fn tell_of_message(&self, seq: u64, subject: &str) {
        self.tell(|news| {
            news.last_seq = news.last_seq.max(seq);
            if news.subjects.len() <= MAX_NEWS_SUBJECTS && !news.subjects.contains(subject) {
                news.subjects.insert(subject.into());
            }
        });
    }

    pub fn tell_of_durable(&self, id: u64) {
        self.tell(|news| _ = news.durables.insert(id));
    }

    fn hear(&self, news: &News) {
        if news.catalog {
            self.catalog.is_stale.store(true, Relaxed);
            self.catalog_changed.notify_one();
        }
        self.standing.send_if_modified(|standing| {
            if let Standing::Ready(extent) = standing {
                extent.last_seq = extent.last_seq.max(news.last_seq);
            }
            false
        });
        self.ring(|entry| {
            let is_ours = |subject: &String| covers(&entry.definition.pattern, subject.as_bytes());
            news.durables.contains(&entry.id)
                || (news.last_seq > 0
                    && (news.subjects.is_empty() || news.subjects.iter().any(is_ours)))
        });
    }

    fn ring(&self, is_concerned: impl Fn(&Entry) -> bool) {
        self.bells
            .lock()
            .values()
            .filter(|bell| is_concerned(&bell.entry))
            .for_each(|bell| bell.ring_for_news());
    }

    fn ring_for_deleted(&self) {
        self.ring(|entry| self.is_deleted(entry));
    }

    pub fn is_deleted(&self, entry: &Entry) -> bool {
        self.catalog.living(&entry.definition.name).is_none_or(|living| living.id != entry.id)
    }

    /// Makes a durable with this id, unless there is one of that name. Returns whichever there then is.
    pub async fn make(&self, id: u64, definition: &Definition) -> Result<Arc<Entry>, Refusal> {
        loop {
            let known = self.catalog.entry(&definition.name);
            if let Some(known) = known.clone().filter(|known| known.deleted_ms.is_none()) {
                return Ok(known);
            } else if self.catalog.count_living() >= MAX_DURABLES {
                return Err(Refusal::Limit("durables"));
            }
            let now = self.messages.check().await?;
            let earlier = known.as_ref().filter(|known| known.is_queue() && known.stream == now.id);
            let mut entry = Entry::new(
                id,
                definition.clone(),
                now.id,
                earlier.map_or(now.last_seq + 1, |it| it.start),
            );
            entry.maker =
                Some(self.origin()).filter(|_| is_temporary_queue(definition.name.as_bytes()));
            self.catalog.replace(known.as_deref(), &entry).await?;
            self.tell(|news| news.catalog = true);
        }
    }

    pub async fn make_queue(&self, name: &str) -> Result<Arc<Entry>, Refusal> {
        self.make(fastrand::u64(1..), &Definition::queue(name, Lifetime::Unlimited)).await
    }

    /// With `unless_in_use`, it is refused while it has a member on a node that is not lost.
    pub async fn delete(&self, entry: &Entry, unless_in_use: bool) -> Result<(), Refusal> {
        // A member that has just left, here or on another node, may not have said so yet.
        let deadline = clock::nanos() + self.shared.timeout / 3;
        while unless_in_use
            && self
                .catalog
                .progress_of(entry)
                .await?
                .0
                .members
                .iter()
                .any(|it| !self.is_lost(it.node))
        {
            if clock::nanos() > deadline {
                return Err(Refusal::InUse);
            }
            tokio::time::sleep(RETRY / 4).await;
        }
        while !self.is_deleted(entry) {
            let now = self.messages.check().await?;
            let mut deleted = entry.clone();
            (deleted.stream, deleted.start, deleted.deleted_ms) =
                (now.id, now.last_seq + 1, Some(clock::now()));
            self.catalog.replace(Some(entry), &deleted).await?;
        }
        self.tell(|news| news.catalog = true);
        self.ring_for_deleted();
        // Nothing reads its progress any more, so a failure here costs only a little space.
        _ = values::forget(&self.catalog.stream, &entry.progress_key(), u64::MAX).await;
        Ok(())
    }
}
