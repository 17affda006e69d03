//! Moving messages between stores: from the journal's queues to the bus's, and out of `dead` again.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::bank::{Bank, RETRY};
use super::kept;
use super::seat::{Seat, SeatFeed};
use super::serving;
use crate::broker::durable::Confirmation;
use crate::broker::feed::Feed;
use crate::broker::headers::Keeping;
use crate::broker::report::Retried;
use crate::broker::{DEAD_QUEUE, Records, Refusal, Vpn, dead_letter, is_queue};
use crate::clock;
use crate::store::journal::{
    Append, AppendError, DurableInfo, Ended, Filter, Membership, Next, Outcome, Role, Subscriber,
    WhenFull,
};

/// More than the header that carries a message's id.
const TAG_LEN: usize = 80;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Waker(Notify);

impl Subscriber for Waker {
    fn wake(&self) {
        self.0.notify_one();
    }

    fn end(&self, _: Ended) {
        self.wake();
    }
}

fn taking_all(filter: Option<Filter>) -> Membership {
    Membership { role: Role::Shares, filter, window: usize::MAX, ..Membership::default() }
}

/// Stores a record for whoever keeps its subject, or for one durable only.
async fn store(
    bank: &Arc<Bank>,
    record: &[u8],
    expires_ms: Option<u64>,
    only_for: Option<u64>,
    id: &str,
) -> Result<(), Refusal> {
    let Some(subject) = Records(record).next().map(|record| record.message.subject) else {
        return Ok(());
    };
    let payload = [&kept::head(expires_ms, only_for, 0), record].concat();
    if bank.side.server().is_some_and(|server| payload.len() + TAG_LEN > server.max_payload) {
        return Err(Refusal::Limit("bus_max_payload"));
    }
    bank.store(subject, id, &payload).await?;
    Ok(())
}

/// Empties into the bus the journal's queues whose names are replicated: those from before that was
/// so, and `dead`, which the node's own durables go on filling.
pub async fn forward_queues(bank: &Arc<Bank>, is_replicated: impl Fn(&[u8]) -> bool) {
    let Some(vpn) = bank.vpn.upgrade() else { return };
    let journal = &vpn.durables.journal;
    let names = journal.durables().into_iter().map(|durable| durable.definition.name);
    let mut names: Vec<_> =
        names.filter(|name| is_queue(name.as_bytes()) && is_replicated(name.as_bytes())).collect();
    names.push(DEAD_QUEUE.into());
    loop {
        sleep(CHECK_INTERVAL).await;
        for queue in
            names.iter().filter_map(|name| journal.describe(name)).filter(|queue| queue.backlog > 0)
        {
            if bank.extent().is_ok()
                && let Err(refusal) = forward(bank, &vpn, &queue).await
            {
                let (queue, error) = (&queue.definition.name, refusal.to_string());
                vpn.monitor().raise(
                    "replication",
                    || serde_json::json!({"state": "error", "queue": queue, "error": error}),
                );
                sleep(10 * bank.timeout()).await;
            }
        }
    }
}

async fn forward(bank: &Arc<Bank>, vpn: &Vpn, queue: &DurableInfo) -> Result<(), Refusal> {
    let name = &queue.definition.name;
    bank.make_queue(name).await?;
    let waker = Arc::new(Waker::default());
    let Ok(reader) = vpn.durables.journal.attach(queue.id, taking_all(None), waker.clone()) else {
        return Ok(());
    };
    let mut result = Ok(());
    loop {
        let taken = match reader.next(u64::MAX, clock::now()) {
            Next::Message(taken) => taken,
            Next::Lost(_) => continue,
            Next::Waiting => {
                waker.0.notified().await;
                continue;
            }
            Next::CaughtUp => return result,
        };
        let keeping = Records(&taken.body)
            .next()
            .and_then(|record| Keeping::read(record.message.headers).ok());
        let expires_ms = keeping
            .and_then(|keeping| keeping.expiry(taken.time_ms))
            .filter(|_| name != DEAD_QUEUE);
        let id = format!(
            "{}.{}.{}.{}",
            vpn.resources.node_name, queue.id.0, taken.receipt.number, taken.time_ms
        );
        match store(bank, &taken.body, expires_ms, None, &id).await {
            Ok(()) => reader.settle(taken.receipt, Outcome::Done, 0),
            Err(too_large @ Refusal::Limit(_)) => {
                reader.pass_over(taken.receipt);
                result = Err(too_large);
            }
            Err(refusal) => {
                reader.put_back(taken.receipt);
                return Err(refusal);
            }
        }
    }
}

/// Moves dead letters back to the bus's durables and to this node's. Those that die again meanwhile
/// are left for the next time.
pub async fn retry(bank: &Arc<Bank>, from: Option<&str>) -> Result<Retried, Refusal> {
    let mut retried = Retried::default();
    let last_seq = bank.messages.check().await?.last_seq;
    bank.catalog.refresh(false).await?;
    let Some(dead) = bank.catalog.living(DEAD_QUEUE) else { return Ok(retried) };
    let waker = Arc::new(Waker::default());
    let seat = Seat::new(taking_all(from.map(dead_letter::from_only)), None, waker.clone());
    let feed = SeatFeed { seat: seat.clone(), store_passing: Box::new(|_, _| false) };
    serving::seat(bank, dead, seat.clone());
    let mut mark = feed.mark();
    let result = loop {
        let is_loading = feed.is_loading(mark);
        match feed.next(0, clock::now()) {
            Next::Message(taken) if taken.receipt.number > last_seq => break Ok(()),
            Next::Message(taken) => {
                match move_back(bank, &taken.body, taken.receipt.number).await {
                    Ok(true) => {
                        feed.settle(taken.receipt, Outcome::Done, 0);
                        retried.moved += 1;
                    }
                    Ok(false) => retried.left += 1,
                    Err(refusal) => break Err(refusal),
                }
                mark = feed.mark();
            }
            Next::Lost(_) => {}
            _ if !is_loading => break bank.extent().map(drop).map_err(Refusal::from),
            _ => _ = timeout(RETRY, waker.0.notified()).await,
        }
    };
    feed.release_all(false);
    // So that a report after this one counts none that has moved.
    let has_left = async {
        while seat
            .bell
            .get()
            .is_some_and(|bell| bell.seats.lock().iter().any(|other| other.id == seat.id))
        {
            sleep(RETRY / 10).await;
        }
    };
    _ = timeout(bank.timeout(), has_left).await;
    result.map(|()| retried)
}

/// Returns false if it has nowhere to go.
async fn move_back(bank: &Arc<Bank>, letter: &[u8], seq: u64) -> Result<bool, Refusal> {
    let (Some((name, record)), Some(vpn)) = (dead_letter::unlabel(letter), bank.vpn.upgrade())
    else {
        return Ok(false);
    };
    if let Some(home) = bank.catalog.living(&name) {
        store(bank, &record, None, Some(home.id), &format!("retry.{seq}")).await?;
        return Ok(true);
    }
    let Some(home) = vpn.durables.journal.id_of(&name) else { return Ok(false) };
    let (done, synced) = oneshot::channel();
    let appends = [Append { durables: &[home], body: &record, ..Append::default() }];
    vpn.durables.journal.commit(
        &appends,
        &mut Vec::new(),
        WhenFull::Refuse,
        clock::now(),
        Confirmation::Caller(done),
        drop,
    )?;
    synced.await.unwrap_or(Err(AppendError::Closed))?;
    Ok(true)
}
