//! Writing to a connection, the same for every listener.
//!
//! What a full socket leaves unsent counts against `max_buffer_memory`. Most of a very large
//! message goes to disk meanwhile, or a few stalled connections could hold all of that memory.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;
use tokio::sync::oneshot;

use crate::broker::{Charge, Client, Outbox, Resources};
use crate::store::spill::{Block, Region, SpillStore};

/// More than this of one write goes to disk, in blocks of this size.
const BLOCK_BYTES: usize = 512 << 10;
const SEGMENT_BYTES: u64 = 4 << 20;
/// How long a socket gets to take a large message before that, unless memory is short.
const PATIENCE: Duration = Duration::from_millis(40);

/// What the spill thread has done.
enum Done {
    Wrote(io::Result<VecDeque<Block>>),
    Read(io::Result<Bytes>),
}

pub struct Output<W> {
    pub sink: W,
    outbox: Arc<Outbox>,
    resources: Arc<Resources>,
    has_disk: bool,
    /// What the socket has not taken goes in this order: `in_memory`, then `on_disk`.
    in_memory: Bytes,
    on_disk: VecDeque<Block>,
    /// Whether `in_memory` is yet to be offered to the disk.
    may_spill: bool,
    disk_work: Option<oneshot::Receiver<Done>>,
    charge: Charge,
}

impl<W: AsyncWrite + Unpin> Output<W> {
    pub fn new(sink: W, client: &Client) -> Self {
        let resources = client.vpn.resources.clone();
        Self {
            sink,
            outbox: client.connection().outbox.clone(),
            charge: Charge::new(&resources.memory),
            resources,
            has_disk: client.vpn.flow().store_message_to_disk,
            in_memory: Bytes::new(),
            on_disk: VecDeque::new(),
            may_spill: false,
            disk_work: None,
        }
    }

    /// Whether some of what was given to [`Self::begin`] is still to be written.
    pub fn has_unsent(&self) -> bool {
        !self.in_memory.is_empty() || !self.on_disk.is_empty() || self.disk_work.is_some()
    }

    /// Writes as much of `bytes` as the socket takes at once, keeps the rest, and empties `bytes`.
    /// Nothing may be left from before. It never waits.
    pub async fn begin(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        debug_assert!(!self.has_unsent());
        let mut rest = &bytes[..];
        let mut write =
            |context: &mut Context<'_>| Poll::Ready(poll_write(&mut self.sink, &mut rest, context));
        if std::future::poll_fn(&mut write).await?.is_pending() {
            let written = bytes.len() - rest.len();
            self.in_memory = match rest.len() > BLOCK_BYTES {
                true => Bytes::from(std::mem::take(bytes)).slice(written..),
                false => Bytes::copy_from_slice(rest),
            };
            self.may_spill = self.has_disk && self.in_memory.len() > BLOCK_BYTES;
            self.charge.set(self.in_memory.len() + if self.may_spill { written } else { 0 });
        }
        bytes.clear();
        Ok(())
    }

    /// Writes what is left. This is cancel-safe.
    pub async fn finish(&mut self) -> io::Result<()> {
        if self.has_unsent() {
            Box::pin(self.write_unsent()).await?;
        }
        std::future::poll_fn(|context| {
            let flushed = Pin::new(&mut self.sink).poll_flush(context);
            if flushed.is_pending() {
                self.outbox.set_writable(false);
            }
            flushed
        })
        .await
    }

    async fn write_unsent(&mut self) -> io::Result<()> {
        self.outbox.set_writable(false);
        while self.has_unsent() {
            if let Some(work) = &mut self.disk_work {
                let done = work.await;
                self.disk_work = None;
                match done.map_err(io::Error::other)? {
                    Done::Wrote(Ok(blocks)) => {
                        (self.in_memory, self.on_disk) = (Bytes::new(), blocks)
                    }
                    // With no disk to take them, the bytes stay where they are.
                    Done::Wrote(Err(_)) => continue,
                    Done::Read(bytes) => self.in_memory = bytes?,
                }
                self.charge.set(self.in_memory.len());
            } else if !self.in_memory.is_empty() {
                self.write_from_memory().await?;
            } else if let Some(block) = self.on_disk.pop_front() {
                self.ask_disk(move |store| Done::Read(store.read(&block)));
            }
        }
        Ok(())
    }

    async fn write_from_memory(&mut self) -> io::Result<()> {
        let patience = if self.resources.memory.is_short() { Duration::ZERO } else { PATIENCE };
        let Self { sink, in_memory, .. } = self;
        let written = std::future::poll_fn(|context| poll_write(sink, in_memory, context));
        if !self.may_spill {
            written.await?;
        } else if tokio::time::timeout(patience, written).await.ok().transpose()?.is_none() {
            self.may_spill = false;
            let bytes = self.in_memory.clone();
            self.ask_disk(move |store| Done::Wrote(write_blocks(store, &bytes)));
            return Ok(());
        }
        self.in_memory = Bytes::new();
        self.may_spill = false;
        self.charge.set(0);
        Ok(())
    }

    fn ask_disk(&mut self, work: impl FnOnce(&mut SpillStore) -> Done + Send + 'static) {
        let (done, result) = oneshot::channel();
        self.resources.spiller.at_once(move |store| _ = done.send(work(store)));
        self.disk_work = Some(result);
    }
}

fn write_blocks(store: &mut SpillStore, bytes: &[u8]) -> io::Result<VecDeque<Block>> {
    let segment_size = SEGMENT_BYTES.min(store.budget().segment_limit());
    let mut region = Region::default();
    let write = |block| store.write(&mut region, bytes.len() as u64, segment_size, block);
    bytes.chunks(BLOCK_BYTES).map(write).collect()
}

fn poll_write(
    sink: &mut (impl AsyncWrite + Unpin),
    bytes: &mut impl Buf,
    context: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    while bytes.has_remaining() {
        match std::task::ready!(Pin::new(&mut *sink).poll_write(context, bytes.chunk()))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            len => bytes.advance(len),
        }
    }
    Poll::Ready(Ok(()))
}
