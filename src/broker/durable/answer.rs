//! Telling a publisher what became of a persistent message, or of a transaction.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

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

/// The disk and the subscribers each have a say in it, in either order. The last to
/// [`Self::release`] it sends it.
pub struct Answer {
    pub reply: ReplyPath,
    stored: OnceLock<Result<Accepted, AppendError>>,
    is_turned_away: AtomicBool,
}

impl Answer {
    pub fn new(reply: ReplyPath) -> Arc<Self> {
        Arc::new(Self { reply, stored: OnceLock::new(), is_turned_away: AtomicBool::new(false) })
    }

    /// Notes that a session had no room for the message.
    pub fn turn_away(&self) {
        self.is_turned_away.store(true, Relaxed);
    }

    pub fn release(self: Arc<Self>, touched: &mut Touched) {
        let Some(Self { reply, stored, is_turned_away }) = Arc::into_inner(self) else { return };
        match stored.into_inner().unwrap_or(Err(AppendError::Closed)) {
            Err(error) => reply.send_error(error.code(), &error.to_string(), touched),
            Ok(_) if is_turned_away.into_inner() => {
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
                _ = answer.stored.set(result);
                answer.release(&mut touched);
            }
        }
    }
}
