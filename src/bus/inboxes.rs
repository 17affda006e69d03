//! The way back for the answers to a request that the bus has carried.
//!
//! The asking node subscribes on the bus to the request's inbox, and each node that gets the request
//! remembers to send there what its clients publish on that inbox.

use std::borrow::Cow;
use std::collections::hash_map::IntoValues;

use foldhash::HashMap;

use super::nats::{Connection, Sid};
use crate::broker::{Message, headers};
use crate::clock::{MILLISECOND, Nanos};
use crate::subject;

/// An inbox is kept at least this long after its last request, unless this many others come.
const KEPT_FOR: Nanos = 1_800_000 * MILLISECOND;
const KEPT_INBOXES: usize = 32_768;
/// Above those of the link's other subscriptions.
pub const FIRST_SID: Sid = 1 << 20;
const SIDS: usize = 1 << 30;

/// Where the answer to a message goes. That of a stored message is in a header.
pub fn reply_of<'a>(message: &Message<'a>) -> Option<&'a [u8]> {
    let in_header = || headers::get(message.headers, "Reply-To").map(str::as_bytes);
    let reply = Some(message.reply).filter(|reply| !reply.is_empty()).or_else(in_header);
    reply.filter(|reply| subject::is_literal(reply))
}

/// Stock clients have one inbox, and give each request a last token of its own.
pub fn inbox_of(reply: &[u8]) -> Cow<'_, [u8]> {
    match memchr::memrchr(b'.', reply) {
        Some(last) if reply[..last].contains(&b'.') => [&reply[..=last], b"*"].concat().into(),
        _ => reply.into(),
    }
}

/// The inboxes that were used lately, in two generations.
#[derive(Default)]
pub struct Recent<T> {
    young: HashMap<Box<[u8]>, T>,
    old: HashMap<Box<[u8]>, T>,
    young_since: Nanos,
}

impl<T> Recent<T> {
    pub fn contains(&self, inbox: &[u8]) -> bool {
        self.young.contains_key(inbox) || self.old.contains_key(inbox)
    }

    /// Notes a use of an inbox, which is made if it is new. Returns those that are forgotten for it.
    pub fn note(
        &mut self,
        inbox: &[u8],
        now: Nanos,
        make: impl FnOnce() -> T,
    ) -> IntoValues<Box<[u8]>, T> {
        let mut forgotten = HashMap::default();
        if !self.young.contains_key(inbox) {
            let value = self.old.remove(inbox).unwrap_or_else(make);
            if self.young.len() >= KEPT_INBOXES || now >= self.young_since + KEPT_FOR {
                forgotten = std::mem::replace(&mut self.old, std::mem::take(&mut self.young));
                self.young_since = now;
            }
            self.young.insert(inbox.into(), value);
        }
        forgotten.into_values()
    }
}

/// This node's subscriptions to its clients' inboxes.
#[derive(Default)]
pub struct Listening {
    sids: Recent<Sid>,
    count: usize,
}

impl Listening {
    pub fn listen(&mut self, reply: &[u8], connection: &mut Connection, now: Nanos) {
        let inbox = inbox_of(reply);
        let forgotten = self.sids.note(&inbox, now, || {
            self.count += 1;
            let sid = FIRST_SID + self.count % SIDS;
            connection.subscribe(&subject::text(&inbox), None, sid);
            sid
        });
        forgotten.for_each(|sid| connection.unsubscribe(sid));
    }

    /// For a new connection.
    pub fn subscribe_all(&self, connection: &mut Connection) {
        for (inbox, &sid) in self.sids.young.iter().chain(&self.sids.old) {
            connection.subscribe(&subject::text(inbox), None, sid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inbox_in_use_outlives_any_number_of_others() {
        let mut recent = Recent::default();
        let mut forgotten = 0;
        for number in 0..3 * KEPT_INBOXES {
            forgotten += recent.note(number.to_string().as_bytes(), 0, || ()).count();
            forgotten += recent.note(b"busy", 0, || assert_eq!(number, 0)).count();
        }
        assert!(recent.contains(b"busy") && !recent.contains(b"0") && forgotten > KEPT_INBOXES);
    }
}
