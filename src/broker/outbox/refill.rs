//! Looking into the caches for a session, with the locks in their order: a shard, then the outbox.

use std::sync::Arc;

use super::disk::Lock;
use super::inlet::Inlet;
use super::session::{SessionKey, Upstream};
use crate::broker::picture::{Renderings, Serve, Task};
use crate::broker::shared::Shared;
use crate::broker::work::Work;
use crate::cache::Position;
use crate::clock::Millis;

pub struct Refill<'a, L> {
    outbox: &'a L,
    key: SessionKey,
    shared: &'a Shared,
    upstream: Option<Arc<dyn Upstream>>,
    made: Renderings,
}

impl<'a, L: Lock> Refill<'a, L> {
    /// No lock may be held.
    pub fn new(outbox: &'a L, key: SessionKey, shared: &'a Shared) -> Self {
        let upstream =
            outbox.with(|sessions| sessions.get(key)?.stream.extras.as_ref()?.upstream.clone());
        Self { outbox, key, shared, upstream, made: Renderings::default() }
    }

    /// Queues conflated messages and images, while there is room and `work` is not enough.
    pub fn run(mut self, now: Millis, work: &mut Work) {
        loop {
            let tasks = self.serve(|serve| serve.tasks(now)).unwrap_or_default();
            let is_done = tasks.iter().all(Option::is_none);
            for task in tasks.into_iter().flatten() {
                work.add_lookups(self.carry_out(task));
            }
            work.add_rendered(std::mem::take(&mut self.made.bytes_made));
            if is_done || work.is_enough() {
                return;
            }
        }
    }

    /// Returns how many images it looked at.
    fn carry_out(&mut self, task: Task) -> usize {
        let caches = &self.shared.caches;
        let position = match &task {
            Task::Subject(subject) => {
                let found = caches.holding(subject).map(|cache| cache.lock(subject));
                self.serve_locked(|serve| serve.subject(subject, found.as_ref()));
                return 8;
            }
            &Task::Join(position) | &Task::Mend(position) | &Task::Conflated(position) => position,
        };
        let step = caches.step(position);
        let step = step.as_ref();
        self.serve_locked(|serve| match task {
            Task::Join(_) => serve.join(position, step),
            Task::Mend(_) => serve.mend(position, step),
            _ => serve.conflated(position, step),
        });
        let is_walk = !matches!(task, Task::Conflated(_));
        8 + step.filter(|_| is_walk).map_or(0, |step| step.slots.len())
    }

    /// Sends a subject's image again, in order with its changes. Returns false if there is none.
    pub fn resend(mut self, subject: &[u8]) -> bool {
        let caches = &self.shared.caches;
        let Some(number) = caches.finder().find(subject) else { return false };
        let (locked, slot) = caches.all[number].lock(subject);
        let Some((slot, image)) = slot.and_then(|slot| Some((slot, locked.image(slot)?))) else {
            return false;
        };
        let at = Position::of(number, &locked, slot);
        self.serve_locked(|serve| serve.resend(locked.cache, image, at));
        true
    }

    /// [`Self::serve`] while a shard is locked. All changes to that shard's images are then either
    /// in the session already, or yet to be made.
    fn serve_locked(&mut self, act: impl FnOnce(&mut Serve<'_, Inlet<'_>>)) {
        if let Some(upstream) = &self.upstream {
            upstream.flush();
        }
        self.serve(act);
    }

    pub fn serve<T>(&mut self, act: impl FnOnce(&mut Serve<'_, Inlet<'_>>) -> T) -> Option<T> {
        let Self { outbox, key, shared, made, .. } = self;
        let edited = outbox.with(|sessions| {
            sessions
                .edit(*key, &[], true, |owed, sink| act(&mut Serve { owed, sink, shared, made }))
        });
        edited.map(|(result, _)| result)
    }
}
