//! Durables and queues that outlive a node, in two streams of the bus's JetStream.
//!
//! One stream has each message once. The other has two values for each durable: what it is, and how
//! far its members have come. A node hands a message to a member only after it has written that
//! there, and a write counts only on top of the value that the node had read. So JetStream does all
//! the agreeing, and any node can serve any durable.
//!
//! | Files | Job |
//! |---|---|
//! | `jetstream`, `values`, `kept`, `catalog`, `progress` | The streams, and what is in them |
//! | `bank` | Checking the streams, news between nodes, making and deleting durables |
//! | `storing`, `sifting`, `repeats` | Publishing, each id once |
//! | `seat`, `turn`, `serving`, `browsing` | Delivering |
//! | `trimming`, `transfer` | Freeing space; moving messages between stores |

mod bank;
mod browsing;
mod catalog;
mod jetstream;
mod kept;
mod progress;
mod repeats;
mod seat;
mod serving;
mod sifting;
mod storing;
mod transfer;
mod trimming;
mod turn;
mod values;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::bank::{Bank, RETRY, Standing};
use self::catalog::Entry;
use self::jetstream::Failure;
use self::seat::{Seat, SeatFeed};
use self::storing::{Parcel, Sender, Storing};
use super::nats::Side;
use super::shared::Shared;
use crate::broker::durable::{Answer, Joining, Plan, Replicas};
use crate::broker::feed::Feed;
use crate::broker::headers::Keeping;
use crate::broker::parcel::{self, ItemKind};
use crate::broker::report::Retried;
use crate::broker::{DEAD_QUEUE, Message, Record, Refusal, Vpn, is_queue, is_temporary_queue};
use crate::clock::Millis;
use crate::store::journal::{
    AppendError, Definition, DurableId, DurableInfo, MessageId, Role, Stats,
};
use crate::{settings, subject};

/// What a message may grow by: its head, JetStream's header, and the labels of a dead letter.
const HEADROOM: usize = 5 << 10;
/// A subscription waits for this many of `bus.timeout`, since the choice of a leader takes several.
const JOINING_PATIENCE: u32 = 10;
/// Durables that a report asks about at once.
const ASKED_AT_ONCE: usize = 32;

struct Replicated {
    patterns: Vec<String>,
    bank: Arc<Bank>,
    storing: Arc<Storing>,
    runtime: Handle,
    last_report: Mutex<Vec<DurableInfo>>,
}

/// Has the bus keep the VPN's replicated subjects. What this returns must be run, and ends soon after `stop`.
pub fn start(
    vpn: &Arc<Vpn>,
    shared: &Arc<Shared>,
    side: Arc<Side>,
    (settings, durables): (&settings::Bus, &settings::Durables),
    stop: CancellationToken,
) -> impl Future<Output = ()> + use<> {
    let replicated = Arc::new(Replicated {
        patterns: settings.replicated.clone(),
        bank: Arc::new(Bank::new(vpn, shared, side, settings.replicas, durables)),
        storing: Arc::default(),
        runtime: Handle::current(),
        last_report: Mutex::default(),
    });
    _ = vpn.durables.replicas.set(replicated.clone());
    async move {
        let Replicated { bank, storing, .. } = &*replicated;
        let forwarding = transfer::forward_queues(bank, |name| replicated.covers(name));
        let working =
            async { tokio::join!(bank.run(), storing.run(bank), trimming::run(bank), forwarding) };
        let finishing = async {
            stop.cancelled().await;
            let deadline = Instant::now() + bank.timeout() / 3;
            while Instant::now() < deadline && !(storing.is_idle() && bank.bells.lock().is_empty())
            {
                sleep(RETRY / 10).await;
            }
        };
        tokio::select! {
            _ = working => {}
            () = finishing => {}
        }
        // The tasks of durables that could not finish end at this.
        bank.standing
            .send_replace(Standing::Failing(Failure::Unfit("the node has stopped".into())));
    }
}

impl Replicated {
    /// The patterns that can be about `pattern`. One for queues names `$QUEUE`, and is for nothing else.
    fn patterns_like(&self, pattern: &[u8]) -> impl Iterator<Item = &[u8]> {
        let wants_queue = is_queue(pattern);
        self.patterns.iter().map(String::as_bytes).filter(move |own| is_queue(own) == wants_queue)
    }
}

impl Replicas for Replicated {
    fn covers(&self, pattern: &[u8]) -> bool {
        pattern == DEAD_QUEUE.as_bytes()
            || self.patterns_like(pattern).any(|own| subject::covers(own, pattern))
    }

    fn overlaps(&self, pattern: &[u8]) -> bool {
        self.patterns_like(pattern).any(|own| subject::overlap(own, pattern))
    }

    fn problem(&self) -> Option<String> {
        self.bank.extent().err().map(|failure| failure.to_string())
    }

    fn admit(&self, message: &Message<'_>) -> Result<(), Refusal> {
        Keeping::read(message.headers)?;
        if is_temporary_queue(message.subject) && self.has_gone(&subject::text(message.subject)) {
            return Err(AppendError::NoQueue.into());
        } else if let Standing::Failing(failure) = &*self.bank.standing.borrow() {
            return Err(failure.clone().into());
        } else if message.record_len() + HEADROOM > self.bank.shared.admission.load().max_payload {
            return Err(Refusal::Limit("bus_max_payload"));
        }
        self.storing.admit()
    }

    fn store(&self, message: Message<'_>, answer: Arc<Answer>, now: Millis) {
        let keeping = Keeping::read(message.headers).unwrap_or_default();
        let mut payload = kept::head(keeping.expiry(now), None, message.record_len());
        Record::live(message).put(&mut payload);
        let id = keeping.id.filter(|_| !self.bank.duplicate_window.is_zero());
        let id = id.map(|id| MessageId::new(message.subject, id.as_bytes()));
        // Any other message crosses the bus too, and its inbox is listened on for that.
        if is_queue(message.subject)
            && let Some(reply) = self.bank.shared.uncarried_reply(&message)
            && let Some(vpn) = self.bank.vpn.upgrade()
        {
            let listen =
                parcel::Parcel::of(ItemKind::Listen, Message { reply, ..Message::default() });
            self.bank.shared.send(listen, vpn.monitor());
        }
        self.storing.push(Parcel { payload, id, sender: Sender::Publisher(answer) });
    }

    fn is_behind(&self) -> bool {
        self.storing.is_behind()
    }

    fn attach(&self, joining: Joining) -> Box<dyn Feed> {
        let seat = Seat::new(
            joining.terms.clone(),
            Some(joining.account.clone()),
            joining.subscriber.clone(),
        );
        self.runtime.spawn(join(self.bank.clone(), joining, seat.clone()));
        let (storing, bank) = (self.storing.clone(), self.bank.clone());
        let store_passing = Box::new(move |payload: Vec<u8>, seat: Arc<Seat>| {
            let fits = payload.len() + HEADROOM <= bank.shared.admission.load().max_payload;
            if fits && storing.admit().is_ok() {
                storing.push(Parcel { payload, id: None, sender: Sender::Member(seat) });
            } else {
                seat.drop_passing();
            }
            storing.is_behind()
        });
        Box::new(SeatFeed { seat, store_passing })
    }

    fn find(&self, name: &str) -> Option<Definition> {
        self.bank.catalog.living(name).map(|entry| entry.definition.clone())
    }

    fn make_temporary_queue(&self, subject: &str) {
        let (bank, name) = (self.bank.clone(), subject.to_owned());
        // Should this fail, its first consumer makes it.
        self.runtime.spawn(async move { _ = bank.make_queue(&name).await });
    }

    fn delete_soon(&self, name: &str) {
        let (bank, name) = (self.bank.clone(), name.to_owned());
        bank.being_deleted.lock().insert(name.clone());
        self.runtime.spawn(async move {
            // Its making may still be under way. Should this fail, it goes with this node.
            if let Ok(entry) = bank.make_queue(&name).await {
                _ = bank.delete(&entry, false).await;
            }
            bank.being_deleted.lock().remove(&name);
        });
    }

    fn has_gone(&self, name: &str) -> bool {
        self.bank.being_deleted.lock().contains(name)
            || self.bank.catalog.entry(name).is_some_and(|entry| entry.deleted_ms.is_some())
    }

    fn delete(&self, name: &str, unless_in_use: bool) -> Result<(), Refusal> {
        let entry = self.bank.catalog.living(name).ok_or(Refusal::NotFound("durable"))?;
        self.runtime.block_on(self.bank.delete(&entry, unless_in_use))
    }

    fn describe_all(&self) -> Vec<DurableInfo> {
        let bank = &*self.bank;
        let described = self.runtime.block_on(async {
            bank.extent()?;
            bank.catalog.refresh(false).await?;
            let mut entries = bank.catalog.all();
            entries.retain(|entry| entry.deleted_ms.is_none());
            entries.sort_by_key(|entry| entry.version);
            stream::iter(&entries)
                .map(|entry| describe(bank, entry))
                .buffered(ASKED_AT_ONCE)
                .try_collect()
                .await
        });
        let mut last = self.last_report.lock();
        if let Ok::<_, Failure>(described) = described {
            *last = described;
        }
        last.clone()
    }

    fn retry(&self, from: Option<&str>) -> Result<Retried, Refusal> {
        self.runtime.block_on(transfer::retry(&self.bank, from))
    }

    fn stats(&self) -> Stats {
        *self.bank.stats.lock()
    }
}

/// Finds or makes a new member's durable, and seats it there.
async fn join(bank: Arc<Bank>, joining: Joining, seat: Arc<Seat>) {
    let new_id = fastrand::u64(1..);
    let mut last_error = AppendError::from(Failure::Silence).into();
    let finding = async {
        loop {
            match find_or_make(&bank, &joining, new_id).await {
                Err(refusal @ Refusal::Store(AppendError::Unavailable(_))) => last_error = refusal,
                found => return found,
            }
            if matches!(bank.extent(), Err(Failure::Unfit(_))) || seat.state.lock().is_leaving {
                return Err(last_error.clone());
            }
            sleep(RETRY).await;
        }
    };
    let found = timeout(JOINING_PATIENCE * bank.timeout(), finding).await;
    let served = match found.unwrap_or(Err(last_error)) {
        Ok(entry) => {
            seat.state.lock().made_the_durable = entry.id == new_id;
            if joining.terms.role != Role::Browses {
                return serving::seat(&bank, entry, seat);
            }
            browsing::browse(&bank, entry, &seat).await.map_err(Refusal::from)
        }
        Err(refusal) => Err(refusal),
    };
    if let Err(refusal) = served {
        if let Some((limit, vpn)) = refusal.limit().zip(bank.vpn.upgrade()) {
            vpn.monitor().limit(limit, || serde_json::json!({"durable": joining.wanted.name}));
        }
        seat.end(refusal.into());
    }
}

async fn find_or_make(bank: &Bank, joining: &Joining, new_id: u64) -> Result<Arc<Entry>, Refusal> {
    bank.started().await?;
    bank.catalog.refresh(false).await?;
    // The broker has checked that it is this connection's.
    if is_temporary_queue(joining.wanted.name.as_bytes()) {
        return bank.make(new_id, &joining.wanted).await;
    }
    loop {
        let known = bank.catalog.living(&joining.wanted.name);
        match (joining.plan(known.as_ref().map(|entry| &entry.definition))?, known) {
            (Plan::Join, Some(entry)) => return Ok(entry),
            (Plan::Replace, Some(entry)) => bank.delete(&entry, true).await?,
            _ => _ = bank.make(new_id, &joining.wanted).await?,
        }
    }
}

async fn describe(bank: &Bank, entry: &Entry) -> Result<DurableInfo, Failure> {
    let pattern = &entry.definition.pattern;
    let (progress, _) = bank.catalog.progress_of(entry).await?;
    let next = bank.messages.next(pattern, progress.cursor).await?;
    let waiting = match &next {
        Some(next) => bank.messages.count(pattern, next.seq).await?,
        None => 0,
    };
    let oldest = match progress.out.keys().next() {
        Some(&seq) => bank.messages.next(pattern, seq).await?,
        None => next,
    };
    let members: Vec<_> = progress
        .members
        .iter()
        .filter(|member| !bank.is_lost(member.node))
        .map(|member| member.id)
        .collect();
    let backlog = waiting + progress.out.len() as u64;
    if let Some(bell) = bank.bells.lock().get(&entry.id) {
        bell.backlog.store(backlog, std::sync::atomic::Ordering::Relaxed);
    }
    Ok(DurableInfo {
        id: DurableId(entry.id),
        definition: entry.definition.clone(),
        backlog,
        oldest_unix_ms: oldest.map(|found| found.time_ms),
        unacknowledged: progress
            .out
            .values()
            .filter(|out| out.holder.is_some_and(|id| members.contains(&id)))
            .count(),
        members: members.len(),
        dead_letters: progress.dead_letters,
    })
}

/// Every reader of what the streams hold.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    let found =
        jetstream::Found { seq: 1, time_ms: 0, has_headers: false, payload: bytes.to_vec().into() };
    _ = kept::Kept::read(found).map(|kept| kept.message().record_len());
    _ = Entry::read(bytes);
    _ = str::from_utf8(bytes).map(repeats::Tag::read);
    if let Ok(progress) = progress::Progress::read(bytes) {
        assert_eq!(progress::Progress::read(&progress.write()), Ok(progress));
    }
}
