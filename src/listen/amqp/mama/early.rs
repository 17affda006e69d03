//! Answers that would reach a program too soon.
//!
//! OpenMAMA sends a subscription's request before it is ready for the answer, and would drop it. So
//! the answer waits a little, and so do the updates that build on it. Other topics go on.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::broker::{Charge, Connection};
use crate::clock::Millis;
use crate::listen::mama::{Envelope, Kind, READINESS};

/// With this much held, the link takes no more from its sessions.
const MAX_HELD_BYTES: u64 = 1 << 20;

pub struct Early {
    /// The topics and inboxes whose messages are held, and until when.
    names: HashMap<Vec<u8>, Millis>,
    /// In the order in which they were sent, which is also that of their times.
    held: VecDeque<(Millis, Vec<u8>)>,
    /// When `names` was last cleared of those that are due.
    swept: Millis,
    charge: Charge,
}

impl Early {
    pub fn new(connection: &Connection) -> Self {
        let charge = Charge::new(&connection.shared.memory);
        Self { names: HashMap::default(), held: VecDeque::new(), swept: 0, charge }
    }

    pub fn is_idle(&self) -> bool {
        self.names.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.charge.fixed() < MAX_HELD_BYTES
    }

    /// A program has just subscribed to `topic` from `inbox`.
    pub fn note_request(&mut self, topic: &[u8], inbox: &[u8], now: Millis) {
        for name in [topic, inbox] {
            self.names.insert(name.to_vec(), now + READINESS);
        }
    }

    /// When a message with this envelope may go, unless that is at once.
    #[inline]
    pub fn due(&mut self, Envelope { topic, kind }: Envelope<'_>) -> Option<Millis> {
        if self.is_idle() {
            return None;
        }
        let name = if let Kind::Reply { inbox } = kind { inbox } else { topic };
        let due = self.names.get_mut(name)?;
        // The name must stay held for as long as this message waits behind others.
        *due = self.held.back().map_or(*due, |(last, _)| (*last).max(*due));
        Some(*due)
    }

    pub fn hold(&mut self, due: Millis, message: Vec<u8>) {
        self.charge.add(message.capacity());
        self.held.push_back((due, message));
    }

    /// Passes on the messages whose time has come.
    pub fn release(&mut self, now: Millis, mut send: impl FnMut(&[u8])) {
        while let Some((_, message)) = self.held.pop_front_if(|(due, _)| *due <= now) {
            self.charge.remove(message.capacity());
            send(&message);
        }
        if !self.is_idle() && std::mem::replace(&mut self.swept, now) != now {
            self.names.retain(|_, due| *due > now);
            self.names.shrink_to(2 * self.names.len());
        }
    }
}
