//! Passing on the messages that waited for a second line.

use super::Router;
use crate::broker::headers::Instructions;
use crate::broker::order::Verdict;
use crate::broker::record::Message;
use crate::cache::{Arrival, Envelope, Ticket};

/// What a cache that arbitrates has to know of the message at hand.
pub struct Line {
    /// The connection that it came from, on whichever node.
    pub connection: u64,
    /// It has waited for another line.
    pub released: Option<Ticket>,
    /// Its subject holds messages, whose turn may have come.
    pub has_held: bool,
}

impl Line {
    pub fn of(connection: u64) -> Self {
        Self { connection, released: None, has_held: false }
    }

    pub fn arrival<'a>(&'a self, message: &Message<'a>, verdict: Verdict) -> Arrival<'a> {
        let envelope = Envelope { reply: message.reply, headers: message.headers };
        let doubt = if let Verdict::Doubtful(reason) = verdict { Some(reason) } else { None };
        let new = Arrival::New { connection: self.connection, envelope, doubt };
        self.released.as_ref().map_or(new, Arrival::Released)
    }
}

impl Router<'_> {
    /// Applies the held messages of `subject` whose turn has come.
    pub(in crate::broker) fn release_overdue(&mut self, subject: &[u8]) {
        self.fanout.touched.work.add_lookups(8);
        self.route(subject);
        self.release(subject);
    }

    /// Applies the held messages of the subject that was last routed, as far as their turn has come.
    /// Only sessions that keep a picture get them: the others had them when they came.
    #[cold]
    pub(super) fn release(&mut self, subject: &[u8]) {
        let Some(number) = self.cache else { return };
        let cache = &self.routing.shared.caches.all[number];
        // They were placed in the order between nodes when they came.
        let published = self.published.take();
        loop {
            let (mut locked, slot) = cache.lock(subject);
            let Some(held) = locked.release(subject, slot, self.now()) else { break };
            drop(locked);
            let message = Message {
                subject,
                reply: &held.reply,
                headers: &held.headers,
                payload: &held.payload,
            };
            self.line.released = Some(held.ticket);
            self.ingest(
                &message,
                Instructions { payload_version: held.version, ..Instructions::NONE },
            );
            self.fanout.touched.work.add_rendered(held.payload.len());
        }
        self.line = Line::of(self.line.connection);
        self.published = published;
    }
}
