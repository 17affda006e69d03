//! The links of one transport, which outlast its connections.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::host::Handle;
use crate::link::Link;
use crate::outbox::Outbox;
use crate::subscriber::{Kind, Subscriber};
use crate::wire::Name;

#[derive(Default)]
pub struct Transport {
    pub outbox: Arc<Outbox>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    links: HashMap<(Handle, Use), Arc<Link>>,
    by_inbox: HashMap<Name, Arc<Link>>,
    is_connected: bool,
}

/// A queue has a link for each use. The broker sends a topic in another form to a market-data
/// subscription than to a basic one, and once for each pattern that matches.
#[derive(PartialEq, Eq, Hash)]
enum Use {
    /// With the inboxes, so that an image and its updates stay in order.
    MarketData,
    Basic,
    Wildcard(Name),
}

fn key_of(subscriber: &Subscriber) -> (Handle, Use) {
    let used_for = match subscriber.kind {
        Kind::MarketData | Kind::Group | Kind::Inbox => Use::MarketData,
        Kind::Basic => Use::Basic,
        Kind::Wildcard => Use::Wildcard(subscriber.topic.clone()),
    };
    (subscriber.queue, used_for)
}

impl Transport {
    pub fn subscribe(&self, subscriber: Arc<Subscriber>) {
        let State { links, by_inbox, is_connected } = &mut *self.state.lock();
        let link = links.entry(key_of(&subscriber)).or_insert_with(|| {
            let link = Link::open(subscriber.queue, self.outbox.clone());
            if *is_connected {
                link.restore();
            }
            link
        });
        if subscriber.kind == Kind::Inbox {
            by_inbox.insert(subscriber.topic.clone(), link.clone());
        }
        link.add(subscriber);
    }

    pub fn unsubscribe(&self, subscriber: &Arc<Subscriber>) {
        let key = key_of(subscriber);
        let mut state = self.state.lock();
        if subscriber.kind == Kind::Inbox {
            state.by_inbox.remove(&subscriber.topic);
        }
        let is_last = state.links.get(&key).is_some_and(|link| link.remove(subscriber));
        if is_last && let Some(link) = state.links.remove(&key) {
            // Closing waits for a thread that may be in a callback of the program's.
            drop(state);
            link.close();
        }
    }

    pub fn link_of_inbox(&self, inbox: &[u8]) -> Option<Arc<Link>> {
        self.state.lock().by_inbox.get(inbox).cloned()
    }

    /// The link of the subscription to `topic` that has just been made, and wants no initial.
    pub fn link_awaiting_request(&self, topic: &[u8]) -> Option<Arc<Link>> {
        let state = self.state.lock();
        let mut links =
            state.links.iter().filter(|((_, used_for), _)| *used_for == Use::MarketData);
        links.find(|(_, link)| link.awaits_request(topic)).map(|(_, link)| link.clone())
    }

    pub fn is_connected(&self) -> bool {
        self.state.lock().is_connected
    }

    pub fn on_connected(&self, max_payload: usize) {
        let mut state = self.state.lock();
        self.outbox.open(max_payload);
        state.is_connected = true;
        for link in state.links.values() {
            link.restore();
        }
    }

    /// Has every subscription told that it may have missed something.
    pub fn on_disconnected(&self) {
        let mut state = self.state.lock();
        state.is_connected = false;
        let links: Vec<_> = state.links.values().cloned().collect();
        drop(state);
        for link in links {
            link.lose();
        }
    }

    /// Asks again for what has had no image since the reconnection.
    pub fn resume(&self) {
        for link in self.state.lock().links.values() {
            link.resume();
        }
    }

    /// Ends the links of subscriptions that outlive their transport.
    pub fn close(&self) {
        self.outbox.close();
        let state = std::mem::take(&mut *self.state.lock());
        for link in state.links.into_values() {
            link.close();
        }
    }
}
