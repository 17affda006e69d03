//! What the link subscribes to on the bus, and which of that the server has denied it.

use super::inboxes::FIRST_SID;
use super::nats::{Connection, Sid};
use super::patterns::covers;
use crate::clock::{MILLISECOND, Nanos};

/// One queue group for every request, so that even overlapping patterns give one answer.
const GROUP: &str = "tickwell";
/// How often a denied subscription is tried again. The server logs each try.
const RETRY: Nanos = 2000 * MILLISECOND;

/// What arrives on a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Carried messages, in the lane with this number.
    Lane(usize),
    Refusals,
    Beats,
    Deletions,
    /// Requests for pages, and pieces of pages.
    Copies,
    /// Other nodes' events and recap requests.
    Announcements,
    /// `$GET` and `$CACHE` for the instance with this number, or else for the node.
    Requests(Option<usize>),
    Answers,
    /// Answers to the requests of this node's clients.
    Replies,
}

impl Role {
    pub fn is_for_clients(self) -> bool {
        matches!(self, Self::Lane(_) | Self::Refusals | Self::Announcements | Self::Replies)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Off,
    On,
    Denied {
        at: Nanos,
    },
    /// It is granted if the server answers a `PING` of that time with no error before.
    Retried {
        at: Nanos,
    },
}

struct Subscription {
    pattern: String,
    role: Role,
    state: State,
}

impl Subscription {
    fn send(&self, sid: Sid, connection: &mut Connection) {
        let group = matches!(self.role, Role::Requests(_)).then_some(GROUP);
        connection.subscribe(&self.pattern, group, sid);
    }
}

/// A subscription's sid is its index.
#[derive(Default)]
pub struct Subscriptions(Vec<Subscription>);

impl Subscriptions {
    pub fn add(&mut self, role: Role, pattern: String) {
        self.0.push(Subscription { pattern, role, state: State::Off });
    }

    /// `None` if the message is not of the subscription's pattern. JetStream delivers an old
    /// message to an inbox like that, under the subject that it was first published on.
    #[inline]
    pub fn role(&self, sid: Sid, subject: &[u8]) -> Option<Role> {
        if sid >= FIRST_SID {
            return Some(Role::Replies);
        }
        self.0.get(sid).filter(|found| covers(&found.pattern, subject)).map(|found| found.role)
    }

    /// A new connection has no subscriptions.
    pub fn reset(&mut self) {
        self.0.iter_mut().for_each(|subscription| subscription.state = State::Off);
    }

    /// Has just those whose role is `wanted`, and tries the denied ones again when it is time.
    pub fn keep(&mut self, wanted: impl Fn(Role) -> bool, connection: &mut Connection, now: Nanos) {
        for (sid, subscription) in self.0.iter_mut().enumerate() {
            subscription.state = match (subscription.state, wanted(subscription.role)) {
                (State::Off, true) => {
                    subscription.send(sid, connection);
                    State::On
                }
                (State::On | State::Denied { .. } | State::Retried { .. }, false) => {
                    connection.unsubscribe(sid);
                    State::Off
                }
                (State::Denied { at }, true) if now >= at + RETRY => {
                    subscription.send(sid, connection);
                    connection.ping(now);
                    State::Retried { at: now }
                }
                (State::Retried { at }, true) if connection.caught_up_to >= at => State::On,
                (state, _) => state,
            };
        }
    }

    /// Takes the server's word that it denies a subscription, whose pattern `error` quotes.
    pub fn deny(&mut self, error: &str, now: Nanos) {
        let is_named = |found: &Subscription| error.contains(&format!("\"{}\"", found.pattern));
        // The server escapes some characters, and then it may mean any of them. Otherwise one that
        // is not here is a client's inbox.
        let is_vague =
            !self.0.iter().any(is_named) && (error.contains('\\') || !error.contains('"'));
        for subscription in self.0.iter_mut().filter(|found| is_vague || is_named(found)) {
            subscription.state = State::Denied { at: now };
        }
    }

    pub fn is_denied(&self, role: Role) -> bool {
        let mut of_role = self.0.iter().filter(|subscription| subscription.role == role);
        of_role.any(|found| matches!(found.state, State::Denied { .. } | State::Retried { .. }))
    }
}
