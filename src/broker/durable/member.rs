//! A session as a member of a durable or a queue.

use std::sync::{Arc, Weak};

use crate::broker::dead_letter;
use crate::broker::options::Event;
use crate::broker::outbox::{Outbox, Session, SessionKey};
use crate::broker::record::Records;
use crate::broker::reserved::is_queue;
use crate::clock::millis;
use crate::store::journal::{DEAD_QUEUE, Ended, Filter, Membership, Subscriber};

pub fn terms_of(session: &Session) -> Membership {
    let options = session.options();
    Membership {
        role: options.membership.role,
        filter: filter_of(session),
        window: options.ack.map_or(1, |ack| ack.messages),
        ack_wait_ms: options.membership.ack_wait.map(millis),
        max_deliveries: options.membership.max_deliveries,
    }
}

/// What a queue's consumer leaves for others. A durable's selector has chosen before anything is stored.
fn filter_of(session: &Session) -> Option<Filter> {
    let name = session.options().durable.as_deref().filter(|name| is_queue(name.as_bytes()))?;
    let selector = session.options().membership.selector.clone();
    let reader_of_dead = (name == DEAD_QUEUE).then(|| session.outbox.subscriber.account.clone());
    if selector.is_none() && reader_of_dead.is_none() {
        return None;
    }
    Some(Arc::new(move |body| {
        let Some(record) = Records(body).next() else { return true };
        let message = record.message;
        let first_subject = dead_letter::first_subject(&message);
        reader_of_dead.as_ref().is_none_or(|account| account.rights.load().may_hear(first_subject))
            && selector.as_ref().is_none_or(|selector| selector.matches(&message))
    }))
}

pub fn listener_for(session: &Session) -> Arc<dyn Subscriber> {
    Arc::new(Listener { outbox: Arc::downgrade(&session.outbox), key: session.key })
}

/// It does not keep the outbox alive, since dropping that would call the journal.
struct Listener {
    outbox: Weak<Outbox>,
    key: SessionKey,
}

impl Subscriber for Listener {
    fn wake(&self) {
        if let Some(outbox) = self.outbox.upgrade() {
            outbox.requeue(self.key);
        }
    }

    fn end(&self, why: Ended) {
        let last_word = match why {
            Ended::Replaced => Event::Replaced,
            Ended::Deleted => Event::Refused { reason: "the durable was deleted".into() },
            Ended::Unsaved(error) => Event::Refused { reason: error.to_string().into() },
        };
        if let Some(session) =
            self.outbox.upgrade().and_then(|outbox| Session::of(&outbox, self.key))
        {
            session.close(last_word);
        }
    }
}
