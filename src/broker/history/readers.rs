//! Reading history off the routing threads, a few readers at a time and each in its turn.

use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use crate::broker::refusal::Refusal;

/// More would take the cores from publishers.
const AT_ONCE: usize = 2;
const TURN: Duration = Duration::from_millis(5);

pub struct Readers(Semaphore);

impl Default for Readers {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE))
    }
}

impl Readers {
    /// Calls `step` on `work` until it gives a result. Dropping the future ends that within a turn.
    pub async fn run<W, T, F>(&self, mut work: W, mut step: F) -> (W, T)
    where
        W: Send + 'static,
        T: Send + 'static,
        F: FnMut(&mut W) -> Option<T> + Send + 'static,
    {
        loop {
            let _permit = self.0.acquire().await;
            let turn = tokio::task::spawn_blocking(move || {
                let began = Instant::now();
                let mut result = step(&mut work);
                while result.is_none() && began.elapsed() < TURN {
                    result = step(&mut work);
                }
                (work, step, result)
            });
            match turn.await {
                Ok((done, _, Some(result))) => return (done, result),
                Ok((unfinished, next_step, None)) => (work, step) = (unfinished, next_step),
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                // The runtime is shutting down.
                Err(_) => return std::future::pending().await,
            }
        }
    }

    /// [`Self::run`] for a step that says whether it was the last.
    pub async fn finish<W: Send + 'static>(
        &self,
        work: W,
        step: fn(&mut W) -> Result<bool, Refusal>,
    ) -> Result<W, Refusal> {
        let (work, result) = self
            .run(work, move |work| step(work).map(|is_done| is_done.then_some(())).transpose())
            .await;
        result.map(|()| work)
    }
}
