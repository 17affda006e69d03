//! What the subscribers of one link want, and what they have asked. It is all that the broker must be
//! told again after a reconnection.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::delivery::{Delivery, Meaning};
use crate::subscriber::{Kind, Subscriber};
use crate::wire::Name;

/// Followed by a topic, this is the inbox from which the bridge itself asks for that topic again.
const RESUME_INBOX: &[u8] = b"_INBOX.resume.";

pub type Subscribers = SmallVec<[Arc<Subscriber>; 2]>;

/// Something that the broker is told about a link.
pub struct Command<'a> {
    pub verb: &'static str,
    pub topic: &'a [u8],
    pub inbox: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Command<'a> {
    pub fn bare(verb: &'static str, topic: &'a [u8]) -> Self {
        Self { verb, topic, inbox: &[], payload: &[] }
    }
}

/// A request for market data or a dictionary, as OpenMAMA made it.
#[derive(Clone)]
pub struct Request {
    /// Such as `_MD.NYSE`.
    pub sent_to: Name,
    /// Such as `NYSE.IBM`.
    pub about: Name,
    pub payload: Box<[u8]>,
}

#[derive(Default)]
pub struct Interest {
    topics: HashMap<Name, Topic>,
    inboxes: HashMap<Name, Inbox>,
    /// The market-data topics that have been asked for again, and have had no answer.
    unrestored: HashSet<Name>,
}

#[derive(Default)]
struct Topic {
    subscribers: Subscribers,
    /// The request that began a market-data subscription.
    request: Option<Request>,
}

struct Inbox {
    subscriber: Arc<Subscriber>,
    unanswered: Option<Request>,
    /// Its request is the one that began a subscription.
    begins_subscription: bool,
}

/// Whom a delivery is for.
#[derive(Default)]
pub struct Audience {
    pub receivers: Subscribers,
    /// The subscriptions that may have asked for it.
    pub askers: Subscribers,
}

impl Interest {
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.inboxes.is_empty()
    }

    pub fn add(&mut self, subscriber: Arc<Subscriber>, tell: impl Fn(Command<'_>)) {
        let name = subscriber.topic.clone();
        if subscriber.kind == Kind::Inbox {
            let inbox = Inbox { subscriber, unanswered: None, begins_subscription: false };
            self.inboxes.insert(name, inbox);
            return;
        }
        if let Some(verb) = verb_to_follow(subscriber.kind) {
            tell(Command::bare(verb, &name));
        }
        self.topics.entry(name).or_default().subscribers.push(subscriber);
    }

    pub fn remove(&mut self, subscriber: &Arc<Subscriber>, tell: impl Fn(Command<'_>)) {
        let name = &subscriber.topic;
        if subscriber.kind == Kind::Inbox {
            self.inboxes.remove(name);
        } else if let Some(topic) = self.topics.get_mut(name) {
            topic.subscribers.retain(|other| !Arc::ptr_eq(other, subscriber));
            if topic.subscribers.is_empty() {
                self.topics.remove(name);
                self.unrestored.remove(name);
                tell(Command::bare("leave", name));
            }
        }
    }

    /// Whether a subscription to `topic` has yet to send its request.
    pub fn awaits_request(&self, topic: &[u8]) -> bool {
        self.topics.get(topic).is_some_and(|topic| topic.request.is_none())
    }

    pub fn note_request(&mut self, request: Request, inbox: &[u8]) {
        let begun = self.topics.get_mut(&request.about).filter(|topic| topic.request.is_none());
        let is_first = begun.is_some();
        if let Some(topic) = begun {
            topic.request = Some(request.clone());
        }
        if let Some(inbox) = self.inboxes.get_mut(inbox) {
            inbox.begins_subscription |= is_first;
            inbox.unanswered = Some(request);
        }
    }

    /// Tells a broker that knows nothing of this link.
    pub fn restore(&mut self, tell: impl Fn(Command<'_>)) {
        self.unrestored.clear();
        for (name, topic) in &self.topics {
            if topic.request.is_some() {
                self.unrestored.insert(name.clone());
            } else if let Some(verb) = verb_to_follow(topic.subscribers[0].kind) {
                tell(Command::bare(verb, name));
            }
        }
        for (name, inbox) in &self.inboxes {
            let Some(Request { sent_to, about, payload }) = &inbox.unanswered else { continue };
            if inbox.begins_subscription {
                // It has had no image, so it needs its initial and no recap.
                self.unrestored.remove(about);
            }
            tell(Command { verb: "request", topic: sent_to, inbox: name, payload });
        }
        self.resume(tell);
    }

    /// Asks for the topics that have had no image since the reconnection. The publisher of a source
    /// that the broker only relays may have come back later than this program.
    pub fn resume(&self, tell: impl Fn(Command<'_>)) {
        let requests = self.unrestored.iter().filter_map(|name| self.topics.get(name));
        for Request { sent_to, about, payload } in requests.flat_map(|topic| &topic.request) {
            let inbox = &[RESUME_INBOX, about].concat();
            tell(Command { verb: "resume", topic: sent_to, inbox, payload });
        }
    }

    /// Finds whom a delivery is for, and notes the request that it answers.
    pub fn audience(&mut self, delivery: &Delivery) -> Audience {
        let receivers = match delivery.meaning {
            Meaning::Reply => return self.answer(delivery.name()),
            Meaning::Image => return self.audience_of_image(delivery),
            Meaning::Published | Meaning::Refused => self.subscribers_of(delivery.name()),
            Meaning::Lost => {
                self.topics.values().flat_map(|topic| &topic.subscribers).cloned().collect()
            }
        };
        Audience { receivers, ..Audience::default() }
    }

    /// The updates that follow an image build on it, so every subscription to its topic must get it,
    /// whichever asked and even if that one's inbox has gone.
    fn audience_of_image(&mut self, image: &Delivery) -> Audience {
        let askers = self.subscribers_of(image.name());
        let inbox = self.answer(image.inbox()).receivers;
        let is_only_for_inbox = askers.len() == 1 && !inbox.is_empty();
        Audience { receivers: if is_only_for_inbox { inbox } else { askers.clone() }, askers }
    }

    fn answer(&mut self, inbox: &[u8]) -> Audience {
        if let Some(topic) = inbox.strip_prefix(RESUME_INBOX) {
            self.unrestored.remove(topic);
            return Audience { receivers: self.subscribers_of(topic), ..Audience::default() };
        }
        let Some(inbox) = self.inboxes.get_mut(inbox) else { return Audience::default() };
        let receivers = Subscribers::from_iter([inbox.subscriber.clone()]);
        let askers = inbox.unanswered.take().map(|request| self.subscribers_of(&request.about));
        Audience { receivers, askers: askers.unwrap_or_default() }
    }

    fn subscribers_of(&self, name: &[u8]) -> Subscribers {
        // A wildcard has a link to itself, and the broker has done the matching.
        let only = if self.topics.len() == 1 { self.topics.values().next() } else { None };
        let wildcard = only.filter(|topic| topic.subscribers[0].kind == Kind::Wildcard);
        let topic = wildcard.or_else(|| self.topics.get(name));
        topic.map(|topic| topic.subscribers.clone()).unwrap_or_default()
    }
}

/// A market-data subscription needs none: the request that OpenMAMA sends next begins it.
fn verb_to_follow(kind: Kind) -> Option<&'static str> {
    match kind {
        Kind::Basic => Some("follow"),
        Kind::Wildcard => Some("match"),
        Kind::MarketData | Kind::Group | Kind::Inbox => None,
    }
}
