//! The broker's side of AMQP 1.0, with no socket, clock or broker in it: bytes go in, and events
//! and bytes come out.
//!
//! The broker never starts a session or a link, so it answers on the client's own channel and
//! handle. Links are told apart by handle alone, because OpenMAMA gives all its senders one name.

mod engine;
mod frame;
mod handshake;
mod message;
mod session;
mod terminus;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use engine::Engine;
pub use frame::Attach;
pub use handshake::{Handshake, Step};
pub use message::{Body, Message, put_properties};

use crate::market::binary::amqp::{Malformed, Put};

/// Never reused within a connection, although its channel and handle may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId {
    channel: u16,
    handle: u32,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    Settled,
    /// The client settles it, and nothing depends on that.
    Unsettled,
    /// Unsettled, and this number comes back in [`Event::Acknowledged`].
    Receipt(u64),
}

pub enum Event<'a> {
    /// Answer with [`Engine::accept`] or [`Engine::refuse`].
    Attach(LinkId, Attach<'a>),
    /// A whole message. If it came `unsettled`, answer with [`Engine::settle`].
    Message {
        link: LinkId,
        unsettled: Option<u32>,
        bytes: Cow<'a, [u8]>,
    },
    /// The link may have more credit than it had.
    Credit(LinkId),
    /// The client is done with the message that was sent with this receipt.
    Acknowledged {
        link: LinkId,
        receipt: u64,
    },
    /// The link is gone, at the client's wish or for this fault.
    Detached(LinkId, Option<Fault>),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Decode,
    Framing,
    IllegalState,
    InvalidField,
    Unauthorized,
    ResourceLimit,
    NotImplemented,
    MessageSize,
    Stolen,
    Forced,
}

impl Condition {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Decode => "amqp:decode-error",
            Self::Framing => "amqp:connection:framing-error",
            Self::IllegalState => "amqp:illegal-state",
            Self::InvalidField => "amqp:invalid-field",
            Self::Unauthorized => "amqp:unauthorized-access",
            Self::ResourceLimit => "amqp:resource-limit-exceeded",
            Self::NotImplemented => "amqp:not-implemented",
            Self::MessageSize => "amqp:link:message-size-exceeded",
            Self::Stolen => "amqp:link:stolen",
            Self::Forced => "amqp:connection:forced",
        }
    }
}

/// Why a message, a link or a connection was turned away, as the client is told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {description}", condition.symbol())]
pub struct Fault {
    pub condition: Condition,
    pub description: String,
}

impl Fault {
    pub fn new(condition: Condition, description: impl Into<String>) -> Self {
        Self { condition, description: description.into() }
    }

    /// The fields of an AMQP error, short enough for the smallest frame.
    fn fields(&self) -> [Put<'_>; 2] {
        let text = &self.description[..self.description.floor_char_boundary(320)];
        [Put::Symbol(self.condition.symbol()), Put::String(text.as_bytes())]
    }
}

impl From<Malformed> for Fault {
    fn from(error: Malformed) -> Self {
        Self::new(Condition::Decode, error.to_string())
    }
}

/// Plays `bytes` as all that a client sends, to a broker that accepts and echoes everything.
#[cfg(any(test, fuzzing))]
pub fn fuzz(mut bytes: &[u8]) {
    let (mut handshake, mut out) = (Handshake::default(), Vec::new());
    let mut engine = loop {
        match handshake.step(&mut bytes, &mut out) {
            Ok(Step::Login(_)) => handshake.admit(&mut out),
            Ok(Step::Open(open)) => break Engine::new(out, "fuzz", &open, 4096),
            Ok(Step::NeedMore) | Err(_) => return,
        }
    };
    let mut events = Vec::new();
    while let Ok(true) = engine.receive(&mut bytes, &mut events) {
        for event in events.drain(..) {
            match event {
                Event::Attach(link, attach) => engine.accept(link, &attach, attach.node().address),
                Event::Message { link, unsettled: Some(delivery), .. } => {
                    engine.settle(link, delivery, None)
                }
                Event::Credit(link) if engine.credit(link) > 0 => {
                    engine.send(link, Settlement::Receipt(1), &[0; 2000])
                }
                Event::Credit(link) => engine.ran_dry(link),
                _ => {}
            }
        }
    }
}
