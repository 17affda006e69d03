//! The way out to one receiving link.

use std::collections::VecDeque;

use super::protocol::{Engine, LinkId, Settlement};
use crate::broker::{Charge, Tag};

/// Bytes that a connection gathers for one write.
pub const ENOUGH: usize = 64 * 1024;
/// With this much waiting for credit, a link's further requests are turned away.
const MAX_BACKLOG_BYTES: usize = 16 << 20;

/// The name of a link's session, which leads back to the link.
pub fn tag(link: LinkId) -> Tag {
    link.serial.to_le_bytes()[..].into()
}

/// Messages that the listener itself has made, and that the client has no credit for yet.
/// Deliveries wait in their sessions instead: none is pulled while there is a backlog.
pub struct Backlog {
    messages: VecDeque<(Settlement, Vec<u8>)>,
    bytes: usize,
    charge: Charge,
}

impl Backlog {
    pub fn new(charge: Charge) -> Self {
        Self { messages: VecDeque::new(), bytes: 0, charge }
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BACKLOG_BYTES || !self.charge.has_room()
    }
}

pub struct Outlet<'a> {
    pub engine: &'a mut Engine,
    pub link: LinkId,
    pub backlog: &'a mut Backlog,
    pub scratch: &'a mut Vec<u8>,
}

impl Outlet<'_> {
    fn can_send(&mut self) -> bool {
        self.engine.out.len() < ENOUGH
            && !self.engine.is_congested()
            && self.engine.credit(self.link) > 0
    }

    /// Whether one more message would go out at once.
    pub fn has_room(&mut self) -> bool {
        self.backlog.is_empty() && self.can_send()
    }

    /// Sends the message that `write` makes, now or when there is credit.
    pub fn send(&mut self, settlement: Settlement, write: impl FnOnce(&mut Vec<u8>)) {
        write(self.scratch);
        if self.has_room() {
            self.engine.send(self.link, settlement, self.scratch);
        } else {
            self.backlog.bytes += self.scratch.len();
            self.backlog.charge.set(self.backlog.bytes);
            self.backlog.messages.push_back((settlement, self.scratch.clone()));
        }
        self.scratch.clear();
        self.scratch.shrink_to(ENOUGH);
    }

    pub fn send_backlog(&mut self) {
        while self.can_send()
            && let Some((settlement, message)) = self.backlog.messages.pop_front()
        {
            self.backlog.bytes -= message.len();
            self.backlog.charge.set(self.backlog.bytes);
            self.engine.send(self.link, settlement, &message);
        }
    }
}
