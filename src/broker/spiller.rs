//! The spill thread, which does the disk work of every backlog.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::backlog::Urgency;
use crate::store::spill::SpillStore;

/// How long overflow stays in memory, so that a subscriber's hiccup costs no disk work.
const WRITE_DELAY: Duration = Duration::from_millis(40);
/// How often files that nothing needs are deleted.
const TIDY_EVERY: Duration = Duration::from_millis(250);

type Job = Box<dyn FnOnce(&mut SpillStore) + Send>;

#[derive(Default)]
pub struct Spiller {
    jobs: Mutex<Jobs>,
    work: Condvar,
}

#[derive(Default)]
struct Jobs {
    now: VecDeque<Job>,
    soon: VecDeque<(Instant, Job)>,
    stopped: bool,
}

impl Spiller {
    pub(super) fn request(
        &self,
        urgency: Urgency,
        job: impl FnOnce(&mut SpillStore) + Send + 'static,
    ) {
        let mut jobs = self.jobs.lock();
        match urgency {
            _ if jobs.stopped => return,
            Urgency::Now => jobs.now.push_back(Box::new(job)),
            Urgency::Soon => jobs.soon.push_back((Instant::now() + WRITE_DELAY, Box::new(job))),
        }
        if urgency == Urgency::Now || jobs.soon.len() == 1 {
            self.work.notify_one();
        }
    }

    /// Has `job` done as soon as may be. It is dropped if the thread has stopped.
    pub fn at_once(&self, job: impl FnOnce(&mut SpillStore) + Send + 'static) {
        self.request(Urgency::Now, job);
    }

    /// Does jobs until [`Self::stop`].
    pub fn run(&self, mut store: SpillStore) {
        while !self.jobs.lock().stopped {
            if let Some(job) = self.next_job() {
                job(&mut store);
            }
            store.delete_unused();
        }
    }

    /// `None` if there was none for a while.
    fn next_job(&self) -> Option<Job> {
        let mut jobs = self.jobs.lock();
        let give_up = Instant::now() + TIDY_EVERY;
        loop {
            let now = Instant::now();
            let due = jobs.soon.pop_front_if(|(due, _)| *due <= now).map(|(_, job)| job);
            let job = due.or_else(|| jobs.now.pop_front());
            if job.is_some() || now >= give_up || jobs.stopped {
                return job;
            }
            let wake_at = jobs.soon.front().map_or(give_up, |&(due, _)| due);
            self.work.wait_until(&mut jobs, wake_at);
        }
    }

    pub fn stop(&self) {
        let stopped = Jobs { stopped: true, ..Jobs::default() };
        let _jobs = std::mem::replace(&mut *self.jobs.lock(), stopped);
        self.work.notify_one();
    }

    /// Does one job, due or not, on the caller's thread.
    #[cfg(test)]
    pub fn step(&self, store: &mut SpillStore) -> bool {
        let mut jobs = self.jobs.lock();
        let job = jobs.now.pop_front().or_else(|| Some(jobs.soon.pop_front()?.1));
        drop(jobs);
        let was_done = job.map(|job| job(store)).is_some();
        store.delete_unused();
        was_done
    }
}
