//! A connection's bytes as they come in, and the ways in which it ends.

use std::io;
use std::net::SocketAddr;

use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::protocol::{Condition, Fault};
use crate::broker::{Counter, Monitor};

/// The most that one read takes.
const BUFFER_BYTES: usize = 128 * 1024;

#[derive(Clone, Copy)]
pub struct Ends {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub is_secure: bool,
    /// False past `max_connections`.
    pub has_seat: bool,
}

/// Why a connection ends.
pub enum End {
    /// The peer has gone, so there is nobody to tell.
    Gone,
    /// The client said `close`.
    Closed,
    Protocol(Fault),
    /// For a reason that has been counted already.
    Told(Fault),
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

impl End {
    pub fn count(&self, monitor: &Monitor, ends: Ends) {
        let Self::Protocol(fault) = self else { return };
        let detail = || json!({"address": ends.remote.to_string(), "error": fault.to_string()});
        monitor.add(Counter::ProtocolErrors, 1);
        match fault.condition {
            Condition::ResourceLimit => monitor.limit("amqp_links", detail),
            _ => monitor.raise("protocol-error", detail),
        }
    }
}

/// The bytes that have been read and not yet used. Memory follows what arrives.
pub struct Input<R> {
    pub source: R,
    bytes: Vec<u8>,
    used: usize,
}

impl<R: AsyncRead + Unpin> Input<R> {
    pub fn new(source: R) -> Self {
        Self { source, bytes: Vec::new(), used: 0 }
    }

    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    /// Uses up all but the last `left` bytes.
    pub fn leave(&mut self, left: usize) {
        self.used = self.bytes.len() - left;
    }

    /// Cancel-safe. The end of the stream is an error.
    pub async fn fill(&mut self) -> io::Result<()> {
        let wanted = (2 * self.bytes.len()).clamp(1024, BUFFER_BYTES);
        self.bytes.drain(..std::mem::take(&mut self.used));
        if self.bytes.is_empty() {
            self.bytes.shrink_to(2 * wanted);
        }
        self.bytes.reserve(wanted);
        match self.source.read_buf(&mut self.bytes).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}
