//! Which messages the bus would not carry intact, so that their publishers are told at once.

use super::stamp;
use crate::broker::{Message, Refusal};

/// A nats-server's, unless it is set otherwise.
const USUAL_MAX_PAYLOAD: usize = 1 << 20;
/// Subjects remembered as denied. A message on a further one is a loss for the other nodes.
const MAX_DENIED: usize = 1024;
/// A nats-server drops a client's message whose reply subject starts with one of these.
const SERVERS_REPLIES: [&[u8]; 4] = [JETSTREAM_REPLY, b"_GR_.", b"$GNR.", b"_R_."];
/// How the reply subject of a message that JetStream delivers starts.
pub const JETSTREAM_REPLY: &[u8] = b"$JS.ACK.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admission {
    /// That of the last server.
    pub max_payload: usize,
    /// In how many lanes a message may be numbered.
    pub lanes: usize,
    /// A node of version 0.1.0 is up, which cuts a subject short at any Unicode white space.
    pub has_old_peer: bool,
    /// The server has said that this node may not publish on these.
    denied: foldhash::HashSet<Box<[u8]>>,
}

impl Default for Admission {
    fn default() -> Self {
        let denied = Default::default();
        Self { max_payload: USUAL_MAX_PAYLOAD, lanes: 1, has_old_peer: false, denied }
    }
}

impl Admission {
    #[inline]
    pub fn check(&self, message: &Message<'_>) -> Result<(), Refusal> {
        let Message { subject, reply, headers, payload } = *message;
        let stamp_len = stamp::MAX_LEN + self.lanes * stamp::MAX_LANE_LEN;
        if stamp_len + stamp::carried_len(headers) + payload.len() > self.max_payload {
            return Err(Refusal::Limit("bus_max_payload"));
        }
        if !reply.is_empty() && SERVERS_REPLIES.iter().any(|start| reply.starts_with(start)) {
            return Err(Refusal::ReservedSubject);
        }
        if self.has_old_peer && (has_white_space(subject) || has_white_space(reply)) {
            return Err(Refusal::BadSubject);
        }
        if !self.denied.is_empty() && self.denied.contains(subject) {
            return Err(Refusal::NotPermitted);
        }
        Ok(())
    }

    pub fn deny(&mut self, subject: &[u8]) {
        if self.denied.len() < MAX_DENIED {
            self.denied.insert(subject.into());
        }
    }

    /// Rights may have changed.
    pub fn forget_denials(&mut self) {
        self.denied.clear();
    }
}

fn has_white_space(subject: &[u8]) -> bool {
    !subject.is_ascii() && crate::subject::text(subject).contains(char::is_whitespace)
}
