//! A session while history fills it. It is not routed yet, and owes nothing to the live cache.

use std::sync::Arc;

use tokio::sync::Notify;

use super::disk::Lock;
use super::handle::Session;
use super::inlet::has_room_for_images;
use crate::broker::options::Event;
use crate::broker::picture::Sink;
use crate::broker::record::Records;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Free,
    Taken,
    /// Its queue has dropped something.
    Overrun,
    Closed,
}

impl Session {
    /// Returns what wakes the one who fills it.
    pub(in crate::broker) fn begin_replay(&self) -> Arc<Notify> {
        let has_room = Arc::<Notify>::default();
        if let Some(session) = self.outbox.lock().live(self.key) {
            session.stream.extras().replay = Some(has_room.clone());
        }
        has_room
    }

    pub(in crate::broker) fn is_replaying(&self) -> bool {
        self.outbox.lock().get(self.key).is_some_and(|session| session.stream.replay().is_some())
    }

    pub(in crate::broker) fn room(&self) -> Room {
        let mut sessions = self.outbox.lock();
        let Some(stream) = sessions.live(self.key).map(|session| &session.stream) else {
            return Room::Closed;
        };
        let is_short = |backlog| has_room_for_images(backlog, false, &self.outbox.subscriber);
        match stream.busy_backlog().is_none_or(is_short) {
            _ if stream.extras.as_ref().is_some_and(|extras| extras.dropped > 0) => Room::Overrun,
            true => Room::Free,
            false => Room::Taken,
        }
    }

    /// Queues records, and then an event if there is one.
    pub(in crate::broker) fn put_past(&self, records: &[u8], then: Option<Event<'static>>) {
        self.outbox.with(|sessions| {
            sessions.edit(self.key, &[], true, |_, sink| {
                Records(records).for_each(|record| sink.put_paced(record));
                then.into_iter().for_each(|event| sink.notify(event));
            })
        });
    }

    /// Says `live`. With `afresh`, it also starts again from the cache's images.
    pub(in crate::broker) fn end_replay(&self, afresh: bool) {
        self.outbox.refill(self.key).serve(|serve| {
            serve.sink.stream.extras().replay = None;
            serve.owed.keep_picture();
            serve.sink.notify(Event::Live);
            if afresh {
                serve.start_afresh();
            }
        });
    }
}
