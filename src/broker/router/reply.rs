//! The way back to a connection that asked the broker something.

use std::sync::Arc;

use smallvec::SmallVec;

use super::subscription::Subscription;
use crate::broker::outbox::Touched;
use crate::broker::record::{Message, Record};
use crate::broker::refusal::error_body;
use crate::subject;

/// The asking connection's own subscriptions to its reply subject. Nobody else hears the answer.
#[derive(Clone, Default)]
pub struct ReplyPath {
    subject: SmallVec<[u8; 64]>,
    to: SmallVec<[Arc<Subscription>; 1]>,
}

impl ReplyPath {
    pub(in crate::broker) fn new(subject: &[u8], to: SmallVec<[Arc<Subscription>; 1]>) -> Self {
        Self { subject: SmallVec::from_slice(subject), to }
    }

    /// Whether a reply subject was given.
    pub fn is_awaited(&self) -> bool {
        !self.subject.is_empty()
    }

    /// Sends a reply. This may be called from anywhere.
    pub fn send(&self, headers: &[u8], payload: &[u8]) {
        self.send_in(headers, payload, &mut Touched::by_broker());
    }

    pub(in crate::broker) fn send_in(&self, headers: &[u8], payload: &[u8], touched: &mut Touched) {
        let record = Record::live(Message { headers, ..Message::new(&self.subject, payload) });
        for subscription in &self.to {
            subscription.push(record, false, touched);
        }
    }

    pub(in crate::broker) fn send_error(&self, code: &str, message: &str, touched: &mut Touched) {
        self.send_in(&[], &error_body(code, message), touched);
    }

    pub(in crate::broker) fn send_no_data(&self, subject: &[u8], touched: &mut Touched) {
        let body = error_body("no-data", &format!("no image of {}", subject::text(subject)));
        self.send_in(b"NATS/1.0\r\nTickwell-Cache: no-data\r\n\r\n", &body, touched);
    }
}
