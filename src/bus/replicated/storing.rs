//! Messages on their way to the bus's stream, in the order in which this node took them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::bank::Bank;
use super::jetstream::Failure;
use super::kept::HEAD_LEN;
use super::seat::Seat;
use super::sifting::Verdict;
use crate::broker::durable::Answer;
use crate::broker::{Message, Records, Refusal, is_queue, is_temporary_queue};
use crate::store::journal::{Accepted, AppendError, MessageId};
use crate::subject;

/// With this much unconfirmed, publishers wait. With the second, they are refused.
const BEHIND_BYTES: usize = 6 << 20;
const MAX_BYTES: usize = 64 << 20;
/// About what is kept for each message besides its bytes.
const OVERHEAD: usize = 256;
/// For this long after the bus had no room, messages are refused before any subscriber gets them.
const FULL_FOR: Duration = Duration::from_secs(1);

/// Who hears how it went.
pub enum Sender {
    Publisher(Arc<Answer>),
    /// The message is not persistent, and only for this member's durable.
    Member(Arc<Seat>),
}

pub struct Parcel {
    pub payload: Vec<u8>,
    pub id: Option<MessageId>,
    pub sender: Sender,
}

#[derive(Default)]
pub struct Storing {
    waiting: Mutex<Vec<Parcel>>,
    filled: Notify,
    bytes: AtomicUsize,
    last_full: Mutex<Option<(Instant, Failure)>>,
}

impl Storing {
    pub fn is_behind(&self) -> bool {
        self.bytes.load(Relaxed) > BEHIND_BYTES
    }

    pub fn is_idle(&self) -> bool {
        self.bytes.load(Relaxed) == 0
    }

    pub fn admit(&self) -> Result<(), Refusal> {
        match &*self.last_full.lock() {
            Some((at, failure)) if at.elapsed() < FULL_FOR => Err(failure.clone().into()),
            _ if self.bytes.load(Relaxed) > MAX_BYTES => Err(AppendError::Busy.into()),
            _ => Ok(()),
        }
    }

    pub fn push(&self, parcel: Parcel) {
        self.bytes.fetch_add(parcel.payload.len() + OVERHEAD, Relaxed);
        self.waiting.lock().push(parcel);
        self.filled.notify_one();
    }

    pub async fn run(self: &Arc<Self>, bank: &Arc<Bank>) {
        loop {
            self.filled.notified().await;
            let mut readiness = bank.started().await.map(drop).map_err(AppendError::from);
            // Only the count of durables depends on this.
            _ = bank.catalog.catch_up().await;
            let parcels = std::mem::take(&mut *self.waiting.lock());
            for Parcel { payload, id, sender } in parcels {
                let message =
                    Records(&payload[HEAD_LEN..]).next().expect("it was written whole").message;
                let durables = match &readiness {
                    Ok(()) if id.is_some_and(|id| !bank.sifter.has_room_for(id)) => {
                        Err(AppendError::TooManyIds)
                    }
                    Ok(()) => count_durables(bank, &message).await,
                    Err(error) => Err(error.clone()),
                };
                let bytes = payload.len() + OVERHEAD;
                let durables = match durables {
                    Ok(durables) => durables,
                    Err(error) => {
                        // The rest would each wait as long for the same answer.
                        if matches!(error, AppendError::Unavailable(_)) {
                            readiness = Err(error.clone());
                        }
                        self.finish(bank, bytes, sender, Err(error));
                        continue;
                    }
                };
                let storing = self.clone();
                bank.store_then(message.subject, id, &payload, move |bank, verdict| {
                    let result = storing.note(bank, verdict, durables);
                    storing.finish(bank, bytes, sender, result);
                });
            }
        }
    }

    fn note(
        &self,
        bank: &Bank,
        verdict: Result<Verdict, Failure>,
        durables: usize,
    ) -> Result<Accepted, AppendError> {
        match verdict {
            Ok(verdict) => Ok(Accepted { durables, is_duplicate: verdict == Verdict::Repeat }),
            Err(failure) => {
                if failure.is_lack_of_room() {
                    *self.last_full.lock() = Some((Instant::now(), failure.clone()));
                }
                bank.report(&failure);
                Err(failure.into())
            }
        }
    }

    fn finish(
        &self,
        bank: &Bank,
        bytes: usize,
        sender: Sender,
        result: Result<Accepted, AppendError>,
    ) {
        self.bytes.fetch_sub(bytes, Relaxed);
        let mut stats = bank.stats.lock();
        match result {
            Ok(Accepted { is_duplicate: false, durables }) => {
                stats.stored += u64::from(durables > 0)
            }
            Ok(_) => {}
            Err(_) => stats.refused += 1,
        }
        drop(stats);
        match sender {
            Sender::Publisher(answer) => {
                answer.note_replicated(result);
                answer.release();
            }
            Sender::Member(seat) if result.is_err() => seat.note_loss(),
            Sender::Member(_) => {}
        }
    }
}

/// A queue is made first, since it keeps only what comes after that.
async fn count_durables(bank: &Bank, message: &Message<'_>) -> Result<usize, AppendError> {
    if !is_queue(message.subject) {
        return Ok(bank.catalog.count_keepers(message));
    }
    let name = subject::text(message.subject);
    if bank.catalog.living(&name).is_some() {
        return Ok(1);
    }
    bank.catalog.refresh(false).await?;
    if is_temporary_queue(message.subject) {
        return bank.catalog.living(&name).map(|_| 1).ok_or(AppendError::NoQueue);
    }
    match bank.make_queue(&name).await {
        Ok(_) => Ok(1),
        Err(Refusal::Store(error)) => Err(error),
        Err(other) => Err(AppendError::BusFull(other.to_string())),
    }
}
