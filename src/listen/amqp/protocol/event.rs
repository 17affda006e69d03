//! What a client's frames amount to.

use std::borrow::Cow;

use super::attach::Attach;
use super::types::{Fault, LinkId, Outcome, TransactionId};

pub enum Event<'a> {
    /// Answer with `Engine::accept` or `Engine::refuse`.
    Attach(LinkId, Box<Attach<'a>>),
    Message(Incoming<'a>),
    /// The link may have more credit than it had.
    Credit(LinkId),
    /// The client is done with the message that was sent with this receipt.
    Settled {
        link: LinkId,
        receipt: u64,
        outcome: Outcome,
        transaction: Option<TransactionId>,
    },
    /// The client detached the link, and for good if it `closed` it. Answer with
    /// `Engine::confirm_detach`.
    Detached {
        link: LinkId,
        closed: bool,
    },
    /// The link went with its session.
    Ended(LinkId),
    /// A message could not be taken, and the engine has detached its link for this fault.
    Oversize(Head, Fault),
    Closed,
}

/// A whole message from the client.
pub struct Incoming<'a> {
    pub head: Head,
    pub bytes: Cow<'a, [u8]>,
}

/// What the frames of a message say about it.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub link: LinkId,
    /// Its number, if it came unsettled. Answer with `Engine::settle`.
    pub unsettled: Option<u32>,
    pub transaction: Option<TransactionId>,
    /// Zero, unless its bytes are something else than the standard's sections.
    pub format: u32,
}
