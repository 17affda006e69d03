//! What a session asks of a durable or a queue, and the rules by which it gets that.

use std::sync::{Arc, Weak};

use crate::broker::access::Account;
use crate::broker::dead_letter;
use crate::broker::options::Event;
use crate::broker::outbox::{Outbox, Session, SessionKey};
use crate::broker::record::Records;
use crate::broker::refusal::Refusal;
use crate::broker::reserved::{is_queue, is_temporary_queue};
use crate::clock::millis;
use crate::store::journal::{
    DEAD_QUEUE, Definition, Ended, Filter, Lifetime, Membership, Subscriber,
};

pub struct Joining {
    pub wanted: Definition,
    pub terms: Membership,
    pub account: Arc<Account>,
    pub subscriber: Arc<dyn Subscriber>,
    resumes: bool,
    redefines: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Join,
    Make,
    /// Delete the one that is there unless it is in use, and then make it.
    Replace,
}

impl Joining {
    pub fn of(session: &Session, pattern: &str) -> Result<Self, Refusal> {
        let options = session.options();
        let asked = &options.membership;
        let account = session.outbox.subscriber.account.clone();
        let name = options.durable.clone().unwrap_or_default();
        let wanted = match [pattern, &name].map(|text| is_queue(text.as_bytes())) {
            [true, _] => Definition::queue(pattern, Lifetime::Unlimited),
            [false, true] => {
                return Err(Refusal::BadRequest(
                    "a durable's name cannot start with $QUEUE.".into(),
                ));
            }
            [false, false] => Definition {
                name,
                owner: account.name.clone(),
                pattern: pattern.into(),
                selector: asked.selector.as_ref().map(|selector| selector.text().into()),
                lifetime: if asked.temporary {
                    Lifetime::UntilLastMember
                } else {
                    Lifetime::Unlimited
                },
            },
        };
        let terms = Membership {
            role: asked.role,
            filter: filter_of(session, pattern),
            window: options.ack.map_or(1, |ack| ack.messages),
            ack_wait_ms: asked.ack_wait.map(millis),
            max_deliveries: asked.max_deliveries.filter(|_| pattern != DEAD_QUEUE),
        };
        let subscriber =
            Arc::new(Listener { outbox: Arc::downgrade(&session.outbox), key: session.key });
        Ok(Self {
            wanted,
            terms,
            account,
            subscriber,
            resumes: asked.resume,
            redefines: asked.redefines,
        })
    }

    /// What to do, given the durable that has the wanted name.
    pub fn plan(&self, known: Option<&Definition>) -> Result<Plan, Refusal> {
        let name = self.wanted.name.as_bytes();
        match known {
            None if is_temporary_queue(name) => Err(Refusal::NotFound("temporary queue")),
            None if self.resumes => {
                Err(Refusal::NotFound(if is_queue(name) { "queue" } else { "durable" }))
            }
            None => Ok(Plan::Make),
            Some(_) if is_queue(name) => Ok(Plan::Join),
            Some(known) if !belongs_to(known, &self.account) => {
                Err(Refusal::BadRequest("the durable belongs to another user".into()))
            }
            Some(known) => match self.difference(known) {
                None => Ok(Plan::Join),
                Some(_) if self.redefines => Ok(Plan::Replace),
                Some(difference) => Err(Refusal::BadRequest(difference)),
            },
        }
    }

    /// A subscriber that names no selector takes the durable's, unless it redefines durables.
    fn difference(&self, known: &Definition) -> Option<String> {
        if known.pattern != self.wanted.pattern {
            return Some(format!("the durable has the pattern {}", known.pattern));
        }
        let names_selector = self.redefines || self.wanted.selector.is_some();
        (names_selector && known.selector != self.wanted.selector).then(|| match &known.selector {
            Some(selector) => format!("the durable has the selector {selector}"),
            None => "the durable has no selector".into(),
        })
    }
}

/// One that was made while there were no users is any admin's, and with no users all are anyone's.
pub fn belongs_to(durable: &Definition, account: &Account) -> bool {
    durable.owner == account.name
        || account.name.is_empty()
        || (durable.owner.is_empty() && account.rights.load().admin)
}

/// What a queue's consumer leaves for others. A durable's selector is the same for all its members.
fn filter_of(session: &Session, pattern: &str) -> Option<Filter> {
    let selector = session.options().membership.selector.clone();
    let reader_of_dead = (pattern == DEAD_QUEUE).then(|| session.outbox.subscriber.account.clone());
    if !is_queue(pattern.as_bytes()) || (selector.is_none() && reader_of_dead.is_none()) {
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
            Ended::Deleted => Event::refused("deleted", "the durable was deleted"),
            Ended::Refused { code, reason } => Event::refused(code, reason),
        };
        if let Some(session) =
            self.outbox.upgrade().and_then(|outbox| Session::of(&outbox, self.key))
        {
            session.close(last_word);
        }
    }
}
