//! Sessions that keep the same picture of one wildcard share the work of following it.
//!
//! Each change is put into the channel's run once, under its shard's lock, so the run has every
//! subject's changes in the cache's order. The sessions then take the whole run at once.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::broker::options::{Images, Options};
use crate::broker::outbox::{Outbox, SessionKey, Touched, Upstream};
use crate::broker::picture::{Change, Place, Renderings};
use crate::broker::record::{Record, RunBuffer};
use crate::market::Encoding;
use crate::market::view::View;

/// All that decides which records stand for a change, besides a view.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Style {
    images: Option<Images>,
    format: Option<Encoding>,
}

impl Style {
    pub fn of(options: &Options) -> Self {
        Self { images: options.images, format: options.format }
    }

    pub fn converts(self) -> bool {
        self.format.is_some()
    }
}

pub struct Channel {
    pub style: Style,
    /// The longest run, in bytes.
    run_size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By session id.
    members: IndexMap<u64, (Arc<Outbox>, SessionKey), RandomState>,
    run: RunBuffer,
    /// One for each record of the run.
    places: Vec<Place>,
    /// The connection that last added to the run, and so will see that it is passed on.
    last_publisher: Option<u64>,
}

/// What became of a change in a channel.
pub struct Offered {
    /// No session turned it away, as far as is known yet.
    pub accepted: bool,
    /// The publisher has to call [`Channel::finish`] before its batch ends, and has not been told so.
    pub must_finish: bool,
}

impl Channel {
    pub fn new(style: Style, run_size: usize) -> Arc<Self> {
        Arc::new(Self { style, run_size, state: Mutex::default() })
    }

    /// The routes must be locked for writing, so that the run is empty.
    pub fn add(&self, outbox: &Arc<Outbox>, session: SessionKey) {
        let mut state = self.state.lock();
        debug_assert_eq!(state.run.len(), 0);
        state.members.insert(session.id, (outbox.clone(), session));
    }

    /// Returns whether any session is left.
    pub fn remove(&self, session: SessionKey) -> bool {
        let members = &mut self.state.lock().members;
        members.swap_remove(&{ session.id });
        !members.is_empty()
    }

    /// Adds the records that stand for a change. With `at_once` they are passed on alone.
    /// If the sessions have a `view`, `made` says what that shows of the change.
    #[inline]
    pub fn offer(
        &self,
        change: &Change<'_>,
        view: Option<&View>,
        at_once: bool,
        made: &mut Renderings,
        touched: &mut Touched,
    ) -> Offered {
        let telling = if view.is_some() { made.telling } else { change.telling(self.style.images) };
        let record = telling.form.map(|form| made.record(change, form, view, self.style.format));
        let place = change.place();
        let state = &mut *self.state.lock();
        let len = record.map_or(0, |record| record.message.record_len());
        if change.persistent || state.run.len() + len > self.run_size {
            state.flush(false, touched);
        }
        if telling.turns_suspect.is_some() {
            state.push_mark(Record::mark(change.subject, telling.turns_suspect), place);
        }
        if let Some(record) = record {
            state.run.push(record);
            state.places.push(place);
        }
        if telling.recovers {
            state.push_mark(Record::mark(change.subject, None), place);
        }
        let is_due = change.persistent || at_once || state.run.len() >= self.run_size;
        let accepted = !is_due || state.flush(change.persistent, touched);
        let publisher = Some(touched.publisher.connection);
        let must_finish = std::mem::replace(&mut state.last_publisher, publisher) != publisher;
        Offered { accepted, must_finish }
    }

    /// Passes the run on. A pattern may then be quiet for long, so its memory is freed.
    pub fn finish(&self, touched: &mut Touched) {
        let state = &mut *self.state.lock();
        state.flush(false, touched);
        state.last_publisher = None;
        state.run.keep_at_most(0);
        state.places = Vec::new();
    }
}

impl Upstream for Channel {
    fn flush(&self) {
        self.state.lock().flush(false, &mut Touched::by_broker());
    }
}

impl State {
    #[cold]
    fn push_mark(&mut self, mark: Record<'_>, place: Place) {
        self.run.push(mark);
        self.places.push(place);
    }

    /// Returns false if a session turned some of the run away.
    #[inline(never)]
    fn flush(&mut self, persistent: bool, touched: &mut Touched) -> bool {
        let Self { members, run, places, .. } = self;
        let mut accepted = true;
        if run.len() > 0 {
            run.take(persistent, |run| {
                for (outbox, session) in members.values() {
                    accepted &= outbox.push_run(*session, &[], (run, places), touched);
                }
            });
        }
        places.clear();
        accepted
    }
}
