//! Telling a publisher what became of a persistent message, or of a transaction.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::oneshot;

use crate::broker::monitor::Monitor;
use crate::broker::outbox::Touched;
use crate::broker::router::ReplyPath;
use crate::store::journal::{Accepted, Answers, AppendError};

/// Who is waiting for a sync.
pub enum Confirmation {
    Publisher(Arc<Answer>),
    Caller(oneshot::Sender<Result<(), AppendError>>),
}

/// The journal, the subscribers and the bus may each have a say in it, in any order. The last to
/// [`Self::release`] it sends it.
pub struct Answer {
    pub reply: ReplyPath,
    says: Mutex<Says>,
}

#[derive(Default)]
struct Says {
    stored: Option<Result<Accepted, AppendError>>,
    replicated: Option<Result<Accepted, AppendError>>,
    /// Durables of other nodes that have it.
    elsewhere: usize,
    is_turned_away: bool,
}

impl Says {
    fn outcome(self) -> Result<Accepted, AppendError> {
        let stored = self.stored.transpose()?;
        let replicated = self.replicated.transpose()?;
        let is_duplicate = replicated.or(stored).ok_or(AppendError::Closed)?.is_duplicate;
        let durables = stored.into_iter().chain(replicated).map(|each| each.durables);
        Ok(Accepted { durables: durables.sum::<usize>() + self.elsewhere, is_duplicate })
    }
}

impl Answer {
    pub fn new(reply: ReplyPath) -> Arc<Self> {
        Arc::new(Self { reply, says: Mutex::default() })
    }

    /// Notes that a session had no room for the message.
    pub fn turn_away(&self) {
        self.says.lock().is_turned_away = true;
    }

    pub fn note_replicated(&self, result: Result<Accepted, AppendError>) {
        self.says.lock().replicated = Some(result);
    }

    pub fn note_elsewhere(&self, durables: usize) {
        self.says.lock().elsewhere += durables;
    }

    pub fn release(self: Arc<Self>) {
        self.release_in(&mut Touched::by_broker());
    }

    pub(in crate::broker) fn release_in(self: Arc<Self>, touched: &mut Touched) {
        let Some(Self { reply, says }) = Arc::into_inner(self) else { return };
        let says = says.into_inner();
        let is_turned_away = says.is_turned_away;
        match says.outcome() {
            Err(error) => reply.send_error(error.code(), &error.to_string(), touched),
            Ok(_) if is_turned_away => {
                reply.send_error("queue-full", "a subscriber's queue is full", touched);
            }
            Ok(Accepted { is_duplicate: true, .. }) => {
                reply.send_in(&[], br#"{"ok":true,"durables":0,"duplicate":true}"#, touched);
            }
            Ok(Accepted { durables, .. }) => {
                let body = format!(r#"{{"ok":true,"durables":{durables}}}"#);
                reply.send_in(&[], body.as_bytes(), touched);
            }
        }
    }
}

/// Passes on the results of one sync.
pub fn confirm(results: Answers<Confirmation>, monitor: &Monitor) {
    let mut touched = Touched::by_broker();
    for (confirmation, result) in results {
        match confirmation {
            Confirmation::Caller(done) => _ = done.send(result.map(drop)),
            Confirmation::Publisher(answer) => {
                if let Err(error) = &result {
                    monitor.raise("disk", || json!({"error": error.to_string()}));
                }
                answer.says.lock().stored = Some(result);
                answer.release_in(&mut touched);
            }
        }
    }
}
