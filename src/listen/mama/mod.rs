//! OpenMAMA's conversations in terms of the cache, for both of its bridges: the stock one, which
//! `amqp::mama` speaks to, and Tickwell's own, which `nats::mama` speaks to.
//!
//! What a program sends comes in through a [`Sender`]. What it receives goes out on *links*, each
//! served by a [`Receiver`] through its bridge's [`Carrier`]. The [`Exchange`] knows which links
//! belong to publishers, and brings them the broker's requests for images.

mod belief;
mod dictionary;
mod envelope;
mod exchange;
mod fields;
mod followed;
mod mailbox;
mod receiver;
mod request;
mod sender;
mod snapshots;
mod subscriptions;
#[cfg(test)]
mod tests;

pub use envelope::{Carrier, Envelope, Kind, MAX_TOPIC_LEN};
pub use exchange::{Exchange, Exchanges};
pub use mailbox::{Command, LinkHandle, Mailbox};
pub use receiver::{Receiver, conflation};
pub use request::{Call, Content, Purpose, READINESS, Request, Source};
pub use sender::{Deferred, Sender};

/// Whatever passes the check for a program is still well formed with another header.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    use crate::market::binary::qpidmsg;
    use crate::market::header::{MsgType, Status};

    if let Some(list) = fields::FieldList::check(bytes) {
        let mut payload = qpidmsg::PREFIX.to_vec();
        list.write(&belief::header(MsgType::RECAP, Status::STALE), &mut payload);
        let again = fields::FieldList::check(&payload).unwrap();
        assert_eq!((again.msg_type(), again.status()), (Some(MsgType::RECAP), Some(Status::STALE)));
    }
}
