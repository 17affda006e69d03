//! A client of a nats-server that keeps the order of all that it receives, and reads it in place.
//!
//! The link needs both: a beat counts the messages that came before it on other subscriptions,
//! and what the link has not read yet must wait in the socket, not in a queue of its own.

mod connection;
mod dial;
pub mod protocol;
mod side;

pub use connection::{Connection, Sid, grace};
pub use dial::{Dialer, Info, Stream, write};
pub use side::{Side, SideSubscription};
