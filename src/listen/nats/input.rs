//! The bytes that have been read from a connection and not yet used.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::broker::{Charge, Memory};
use crate::listen::buffer;

pub struct Input<R> {
    source: R,
    bytes: Vec<u8>,
    used: usize,
    /// For the start of a large message, once the connection has logged in.
    charge: Option<Charge>,
}

impl<R: AsyncRead + Unpin> Input<R> {
    pub fn new(source: R) -> Self {
        Self { source, bytes: Vec::new(), used: 0, charge: None }
    }

    pub fn charge_to(&mut self, memory: &Arc<Memory>) {
        self.charge = Some(Charge::new(memory));
    }

    #[inline]
    pub fn unused(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.used += len;
    }

    /// Reads more, towards a command of `needed` bytes. The end of the stream is an error.
    pub async fn fill(&mut self, needed: usize) -> io::Result<()> {
        let is_large = self.unused().len() > buffer::SIZE / 16;
        if let Some(charge) = &mut self.charge {
            charge.set(if is_large { self.bytes.len() } else { 0 });
        }
        let read = if is_large {
            // Memory follows the bytes that arrive, not the size that was announced.
            self.bytes.drain(..std::mem::take(&mut self.used));
            self.bytes.reserve((needed - self.bytes.len()).min(self.bytes.len()).max(4096));
            self.source.read_buf(&mut self.bytes).await?
        } else {
            std::future::poll_fn(|context| self.poll_fill_borrowed(context)).await?
        };
        if read == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    fn poll_fill_borrowed(
        &mut self,
        context: &mut std::task::Context<'_>,
    ) -> Poll<io::Result<usize>> {
        let mut bytes = buffer::borrow();
        bytes.extend_from_slice(self.unused());
        buffer::give_back(std::mem::replace(&mut self.bytes, bytes));
        self.used = 0;
        let read = pin!(self.source.read_buf(&mut self.bytes)).poll(context);
        if read.is_pending() {
            buffer::shrink(&mut self.bytes);
        }
        read
    }
}
