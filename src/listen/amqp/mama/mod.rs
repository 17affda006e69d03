//! OpenMAMA's stock qpid bridge: its addresses and envelopes. `listen::mama` does the rest.
//!
//! A program has one connection that sends and one that receives, and nothing ties them but the
//! reply address in its requests. So a request comes in through a [`StockSender`], crosses the
//! exchange, and is served by the [`StockLink`] that it names.

mod address;
mod early;
mod envelope;
mod link;
mod sender;

pub use address::{in_url as address_in, is_address};
pub use envelope::{read as read_envelope, read_published};
pub use link::{StockLink, Transport};
pub use sender::{Deferred, StockSender};

#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    _ = address::Address::read(bytes);
    envelope::fuzz(bytes);
    crate::listen::mama::fuzz(bytes);
}
