//! The threads and tasks that a node cannot do without.
//!
//! A node that ran on without its tick or its spill thread would look healthy, while images aged
//! unmarked and queues grew. So the first of them to panic stops the whole node.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::thread::{self, JoinHandle};

use futures_util::FutureExt;
use tokio::sync::SetOnce;

/// Lines that did not fit the log's queue, or that its output refused. A process has one log,
/// however many servers it embeds.
pub static LOG_LINES_LOST: AtomicU64 = AtomicU64::new(0);

/// Which vital part of the node died, and of what.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{part} died: {cause}")]
pub struct Failure {
    part: String,
    cause: String,
}

#[derive(Clone, Default)]
pub struct Vitals(Arc<SetOnce<Failure>>);

impl Vitals {
    /// Starts a vital thread.
    pub fn spawn_thread(
        &self,
        name: &'static str,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let vitals = self.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
                vitals.fail(format!("the {name} thread"), &*panic);
            }
        })
    }

    /// Makes `task` vital. `part` names it in the failure, such as "the tick".
    pub async fn watch(self, part: &'static str, task: impl Future<Output = ()>) {
        if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
            self.fail(part.into(), &*panic);
        }
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.0.get()
    }

    pub async fn failed(&self) -> &Failure {
        self.0.wait().await
    }

    fn fail(&self, part: String, panic: &(dyn Any + Send)) {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let cause = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        // Later failures are likely to follow from the first.
        _ = self.0.set(Failure { part, cause: cause.into() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_first_panic_is_the_failure_and_an_orderly_end_is_none() {
        let vitals = Vitals::default();
        vitals.spawn_thread("spill", || {}).unwrap().join().unwrap();
        vitals.clone().watch("the tick", async {}).await;
        assert!(vitals.failure().is_none());

        let block = 7;
        vitals.spawn_thread("spill", move || panic!("no block {block}")).unwrap();
        assert_eq!(vitals.failed().await.to_string(), "the spill thread died: no block 7");
        vitals.clone().watch("the tick", async { panic!("later") }).await;
        assert_eq!(vitals.failed().await.to_string(), "the spill thread died: no block 7");
    }
}
