//! Queue groups across nodes. A node joins each of its clients' groups on the bus, which then chooses
//! one node for each message, and that node one of its members.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::admission::JETSTREAM_REPLY;
use super::intake::{usable_headers, usable_reply};
use super::nats::{Side, SideSubscription};
use super::shared::Shared;
use super::stamp::{self, Stamp, Unwrapped};
use crate::broker::{Counter, Message, Vpn};
use crate::{clock, subject};

/// A pattern and a group's name.
type Key = (String, String);

#[derive(Default)]
pub struct Groups(Mutex<HashMap<Key, Weak<Joined>>>);

/// This node's place in one group, which all its members hold.
pub struct Joined {
    groups: Arc<Groups>,
    key: Key,
    _subscriptions: Vec<SideSubscription>,
}

impl Drop for Joined {
    fn drop(&mut self) {
        let mut all = self.groups.0.lock();
        if all.get(&self.key).is_some_and(|joined| joined.strong_count() == 0) {
            all.remove(&self.key);
        }
    }
}

impl Groups {
    /// `None` if the bus carries nothing of the pattern.
    pub fn join(
        self: &Arc<Self>,
        key: Key,
        side: &Arc<Side>,
        shared: &Arc<Shared>,
        vpn: &Weak<Vpn>,
    ) -> Option<Arc<Joined>> {
        let mut all = self.0.lock();
        if let Some(joined) = all.get(&key).and_then(Weak::upgrade) {
            return Some(joined);
        }
        let (pattern, group) = &key;
        let subscribe = |part| {
            let (shared, vpn, name) = (Arc::downgrade(shared), vpn.clone(), group.clone());
            side.subscribe(part, Some(group.clone()), move |message| {
                if let Some((shared, vpn)) = shared.upgrade().zip(vpn.upgrade()) {
                    deliver(message, &name, &shared, &vpn);
                }
            })
        };
        let carried = shared.carried.part_of(std::slice::from_ref(pattern));
        let subscriptions: Vec<_> = carried.into_iter().map(subscribe).collect();
        if subscriptions.is_empty() {
            return None;
        }
        let joined = Arc::new(Joined {
            groups: self.clone(),
            key: key.clone(),
            _subscriptions: subscriptions,
        });
        all.insert(key, Arc::downgrade(&joined));
        Some(joined)
    }
}

/// The link gets the same message for everyone else, and counts it there if it is refused.
fn deliver(message: Message<'_>, group: &str, shared: &Shared, vpn: &Vpn) {
    let mut scratch = Vec::new();
    let Unwrapped { stamp, published } = stamp::unwrap(message.headers, &mut scratch);
    let stamp = stamp.and_then(|text| Stamp::read(text, 0));
    let timing = stamp.and_then(|stamp| stamp.timing).unwrap_or_default();
    let is_for_groups = stamp.is_none_or(|stamp| stamp.space == shared.space)
        && !timing.notes.has_served_groups
        && subject::is_literal(message.subject)
        && shared.carried.holds(message.subject)
        && !message.reply.starts_with(JETSTREAM_REPLY)
        && message.payload.len() as u64 <= vpn.resources.limits.max_payload;
    let read = usable_headers(published);
    let Some((headers, instructions)) = read.filter(|_| is_for_groups) else { return };
    let message = Message { reply: usable_reply(message.reply, instructions), headers, ..message };
    shared.owe_reply(&message);
    let is_own = stamp.is_some_and(|stamp| stamp.origin == shared.order.own);
    let publisher = if is_own { timing.connection } else { 0 };
    let is_taken = vpn.maintain(clock::now(), |router| {
        router.give_to_group(group.as_bytes(), message, publisher, instructions.persistent)
    });
    vpn.monitor().add(Counter::BusUntaken, u64::from(!is_taken));
}
