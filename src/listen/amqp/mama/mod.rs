//! OpenMAMA's conversations, as its stock qpid bridge holds them.
//!
//! A program has one connection that sends and one that receives, and nothing ties them but the
//! reply address in its requests. So a request comes in through a [`Sender`], crosses the
//! [`Exchange`], and is served by the [`Receiver`] of the link that it names. The broker's own
//! requests to publishers cross the exchange in the same way.

mod address;
mod dictionary;
mod envelope;
mod exchange;
mod fields;
mod picture;
mod post;
mod receiver;
mod request;
mod sender;
mod snapshots;
mod subscriptions;
#[cfg(test)]
mod tests;

pub use address::{in_url as address_in, is_address};
pub use envelope::Envelope;
pub use exchange::Exchange;
pub use receiver::{Receiver, SESSIONS_PER_LINK, Transport};
pub use sender::{Errand, Sender};

use crate::clock::Millis;

/// How long a request waits for a publisher. The client itself gives up after 10 seconds.
const PATIENCE: Millis = 3000;

/// Whatever passes the check for a stock client is still well formed with another header.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    use crate::market::binary::qpidmsg;
    use crate::market::header::{MsgType, Status};

    _ = address::Address::read(bytes);
    if let Some(list) = fields::FieldList::check(bytes) {
        let mut payload = qpidmsg::PREFIX.to_vec();
        list.write(&picture::header(MsgType::RECAP, Status::STALE), &mut payload);
        let again = fields::FieldList::check(&payload).unwrap();
        assert_eq!((again.msg_type(), again.status()), (Some(MsgType::RECAP), Some(Status::STALE)));
    }
}
