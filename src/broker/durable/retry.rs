//! Moving dead letters back to the durables and queues that they left.

use std::sync::{Arc, mpsc};

use tokio::sync::oneshot;

use super::answer::Confirmation;
use crate::broker::dead_letter;
use crate::broker::refusal::Refusal;
use crate::broker::report::Retried;
use crate::clock;
use crate::store::journal::{
    Append, AppendError, DEAD_QUEUE, DurableId, Ended, Held, Journal, Membership, Next, Role,
    Subscriber, WhenFull,
};

/// The dead letters that share one sync.
const BYTES_AT_ONCE: usize = 1 << 20;

struct Bell(mpsc::SyncSender<()>);

impl Subscriber for Bell {
    fn wake(&self) {
        _ = self.0.try_send(());
    }

    fn end(&self, _: Ended) {
        self.wake();
    }
}

/// Dead letters on their way back, each with its place and its body there.
#[derive(Default)]
struct Moving {
    messages: Vec<([DurableId; 1], Vec<u8>)>,
    held: Vec<Held>,
    bytes: usize,
}

/// Those that die again meanwhile are left for the next time.
pub fn move_back(journal: &Journal<Confirmation>, from: Option<&str>) -> Result<Retried, Refusal> {
    let mut retried = Retried::default();
    let filter = from.map(dead_letter::from_only);
    let terms =
        Membership { role: Role::Shares, filter, window: usize::MAX, ..Membership::default() };
    let (bell, rung) = mpsc::sync_channel(1);
    let dead = journal.id_of(DEAD_QUEUE);
    let Some(reader) = dead.and_then(|id| journal.attach(id, terms, Arc::new(Bell(bell))).ok())
    else {
        return Ok(retried);
    };
    let last = reader.mark();
    let mut moving = Moving::default();
    loop {
        let taken = match reader.next(last, clock::now()) {
            Next::Message(taken) => taken,
            Next::Lost(_) => continue,
            Next::Waiting if rung.recv().is_ok() => continue,
            Next::Waiting | Next::CaughtUp => break,
        };
        let home = dead_letter::unlabel(&taken.body);
        let Some((id, body)) = home.and_then(|(name, body)| Some((journal.id_of(&name)?, body)))
        else {
            reader.pass_over(taken.receipt);
            retried.left += 1;
            continue;
        };
        let Some(held) = reader.hold(taken.receipt) else { continue };
        moving.bytes += body.len();
        moving.messages.push(([id], body));
        moving.held.push(held);
        if moving.bytes >= BYTES_AT_ONCE {
            retried.moved += std::mem::take(&mut moving).commit(journal)?;
        }
    }
    retried.moved += moving.commit(journal)?;
    Ok(retried)
}

impl Moving {
    /// Returns how many have moved, once that is on disk.
    fn commit(mut self, journal: &Journal<Confirmation>) -> Result<u64, AppendError> {
        let appends: Vec<_> = (self.messages.iter())
            .map(|(durables, body)| Append { durables, body, ..Append::default() })
            .collect();
        let (done, synced) = oneshot::channel();
        let token = Confirmation::Caller(done);
        journal.commit(&appends, &mut self.held, WhenFull::Exceed, clock::now(), token, drop)?;
        synced.blocking_recv().unwrap_or(Err(AppendError::Closed))?;
        Ok(appends.len() as u64)
    }
}
