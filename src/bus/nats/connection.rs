//! One connection to a nats-server, without its socket: what is to be written, and the pings.

use std::collections::VecDeque;
use std::io::Write;

use super::protocol;
use crate::broker::Message;
use crate::clock::{MILLISECOND, Nanos};

const PING_INTERVAL: Nanos = 250 * MILLISECOND;
const MAX_UNANSWERED_PINGS: usize = 64;
/// With this many bytes unwritten, more messages stay in the queues whose limits apply to them.
const ENOUGH_OUTPUT: usize = 256 << 10;

/// The number of a subscription.
pub type Sid = usize;

/// The time in which a message or a subscription is taken to reach every server, given `bus.timeout`.
pub fn grace(timeout: Nanos) -> Nanos {
    timeout / 20
}

pub struct Connection {
    /// The server's limit on a message's headers and payload together.
    pub max_payload: usize,
    pub opened: Nanos,
    /// Whatever is received from now on reached the server after this time.
    pub caught_up_to: Nanos,
    output: Vec<u8>,
    /// The start of `output` that the socket has taken.
    written: usize,
    /// When each unanswered `PING` was sent.
    pings: VecDeque<Nanos>,
    heard: Nanos,
}

impl Connection {
    pub fn new(max_payload: usize, now: Nanos) -> Self {
        Self {
            max_payload,
            opened: now,
            caught_up_to: now,
            output: Vec::new(),
            written: 0,
            pings: VecDeque::new(),
            heard: now,
        }
    }

    #[inline]
    pub fn publish(&mut self, message: Message<'_>) {
        protocol::publish(message, &mut self.output);
    }

    /// Queues commands that are already in the protocol.
    pub fn send(&mut self, commands: &[u8]) {
        self.output.extend_from_slice(commands);
    }

    pub fn subscribe(&mut self, pattern: &str, group: Option<&str>, sid: Sid) {
        _ = match group {
            Some(group) => write!(self.output, "SUB {pattern} {group} {sid}\r\n"),
            None => write!(self.output, "SUB {pattern} {sid}\r\n"),
        };
    }

    pub fn unsubscribe(&mut self, sid: Sid) {
        _ = write!(self.output, "UNSUB {sid}\r\n");
    }

    /// Its answer moves [`Self::caught_up_to`] on to `now`.
    pub fn ping(&mut self, now: Nanos) {
        if self.pings.len() < MAX_UNANSWERED_PINGS {
            self.pings.push_back(now);
            self.send(b"PING\r\n");
        }
    }

    pub fn ping_once_since(&mut self, since: Nanos, now: Nanos) {
        if self.pings.back().is_none_or(|&last| last < since) {
            self.ping(now);
        }
    }

    pub fn take_pong(&mut self) {
        self.caught_up_to = self.pings.pop_front().unwrap_or(self.caught_up_to);
    }

    /// The server has sent something, or this node was in no state to listen until now.
    pub fn note_heard(&mut self, now: Nanos) {
        self.heard = now;
    }

    /// Pings when it is time to. Returns false if the server has been silent for most of `timeout`,
    /// so that the node has moved on before the others take it for lost.
    pub fn keep_alive(&mut self, timeout: Nanos, now: Nanos) -> bool {
        if self.pings.is_empty() && now >= self.caught_up_to + PING_INTERVAL {
            self.ping(now);
        }
        now < self.heard + timeout / 4 * 3
    }

    pub fn has_room(&self) -> bool {
        self.unwritten().len() < ENOUGH_OUTPUT
    }

    pub fn unwritten(&self) -> &[u8] {
        &self.output[self.written..]
    }

    pub fn note_written(&mut self, len: usize) {
        self.written += len;
        // Moving the rest no sooner than this keeps the cost linear.
        if self.written >= self.output.len() / 2 {
            self.output.drain(..self.written);
            self.output.shrink_to(4 * ENOUGH_OUTPUT);
            self.written = 0;
        }
    }

    pub fn footprint(&self) -> usize {
        self.output.len()
    }
}
