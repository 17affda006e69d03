//! One connection's task: reading, writing and waiting, around state that does no I/O.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Listener;
use super::inbound::Inbound;
use super::links::Links;
use super::login::{Ends, LoggedIn, log_in};
use super::protocol::{Condition, Fault};
use crate::broker::{Client, Connection, Counter, Monitor};
use crate::clock::{self, Millis};

/// How long a connection that is being closed gets to take its last bytes.
const LAST_WORDS_TIME: Duration = Duration::from_secs(2);
/// With this many bytes of answers unsent, the client's frames wait.
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// The most that one read takes, and that an empty buffer keeps.
const BUFFER_BYTES: usize = 128 * 1024;
const SHORTEST_HEARTBEAT: Millis = 50;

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
    fn count(&self, monitor: &Monitor, ends: Ends) {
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
    source: R,
    bytes: Vec<u8>,
    used: usize,
}

impl<R: AsyncRead + Unpin> Input<R> {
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
            self.bytes.shrink_to(2 * BUFFER_BYTES);
        }
        self.bytes.reserve(wanted);
        match self.source.read_buf(&mut self.bytes).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}

struct Output<W> {
    sink: W,
    links: Links,
    connection: Arc<Connection>,
    /// How much of the engine's output has been written, and its length when that began.
    sent: usize,
    gathered: usize,
    heartbeat: Option<Millis>,
    last_write: Millis,
}

pub async fn converse(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    ends: Ends,
    listener: &Listener,
) {
    let (mut input, mut out) = (Input { source: reader, bytes: Vec::new(), used: 0 }, Vec::new());
    match Box::pin(log_in(&mut input, &mut writer, &mut out, ends, listener)).await {
        Some(Ok(logged_in)) => {
            out = serve(logged_in, &mut input, &mut writer, ends, listener).await
        }
        Some(Err(end)) => end.count(listener.context.broker.monitor(), ends),
        None => return,
    }
    // Closing a socket with unread bytes resets it, and the peer might then miss the error.
    let last_words = async {
        writer.write_all(&out).await?;
        writer.shutdown().await?;
        tokio::io::copy(&mut input.source, &mut tokio::io::sink()).await
    };
    _ = tokio::time::timeout(LAST_WORDS_TIME, Box::pin(last_words)).await;
}

/// Serves an open connection to its end, and returns what is still to be written.
async fn serve(
    LoggedIn { mut client, engine, reply_url, idle_timeout_ms }: LoggedIn,
    input: &mut Input<impl AsyncRead + Unpin>,
    sink: impl AsyncWrite + Unpin,
    ends: Ends,
    listener: &Listener,
) -> Vec<u8> {
    let (connection, vpn) = (client.connection().clone(), client.vpn.clone());
    let exchange = &listener.exchanges[&vpn.name];
    let heartbeat =
        (idle_timeout_ms > 0).then(|| Millis::from(idle_timeout_ms / 2).max(SHORTEST_HEARTBEAT));
    let links = Links::new(engine, exchange.clone(), connection.clone(), reply_url);
    let mut output = Output {
        sink,
        links,
        connection: connection.clone(),
        sent: 0,
        gathered: 0,
        heartbeat,
        last_write: clock::now(),
    };
    let mut inbound = Inbound::new(exchange.clone(), connection.clone());
    let end = tokio::select! {
        Err(end) = run(&mut client, &mut inbound, input, &mut output) => end,
        closed = connection.outbox.closed() => End::Told(Fault::new(Condition::Forced, closed.to_string())),
    };
    end.count(vpn.monitor(), ends);
    let engine = &mut output.links.engine;
    match &end {
        End::Gone => return Vec::new(),
        End::Closed => engine.close(None),
        End::Protocol(fault) | End::Told(fault) => engine.close(Some(fault)),
    }
    engine.out.split_off(output.sent)
}

async fn run(
    client: &mut Client,
    inbound: &mut Inbound,
    input: &mut Input<impl AsyncRead + Unpin>,
    output: &mut Output<impl AsyncWrite + Unpin>,
) -> Result<std::convert::Infallible, End> {
    loop {
        let mut unread = input.unread();
        output.links.obey(client);
        inbound.receive(client, &mut output.links, &mut unread)?;
        input.leave(unread.len());
        if client.must_wait() {
            let mut waiting = std::pin::pin!(client.wait());
            loop {
                tokio::select! {
                    biased;
                    () = &mut waiting => break,
                    written = output.advance() => written?,
                }
            }
            continue;
        }
        let may_read = output.links.engine.out.len() < output.gathered + MAX_ANSWER_BYTES;
        tokio::select! {
            written = output.advance() => written?,
            read = input.fill(), if may_read => read?,
        }
    }
}

impl<W: AsyncWrite + Unpin> Output<W> {
    /// Writes what there is to write, or else waits until there may be something. Cancel-safe.
    async fn advance(&mut self) -> io::Result<()> {
        let now = clock::now();
        if self.gathered == 0 {
            self.links.gather(now);
            self.gathered = self.links.engine.out.len();
        }
        let heartbeat = self.heartbeat.map(|interval| self.last_write + interval);
        if self.links.engine.out.is_empty() && heartbeat.is_some_and(|due| due <= now) {
            self.links.engine.heartbeat();
        }
        if !self.links.engine.out.is_empty() {
            self.last_write = now;
            return self.write().await;
        }
        self.connection.outbox.set_writable(self.links.all_have_credit());
        match heartbeat.into_iter().chain(self.links.next_turn(now)).min() {
            Some(due) if due <= now => tokio::task::yield_now().await,
            Some(due) => {
                _ = tokio::time::timeout(
                    Duration::from_millis(due - now),
                    self.connection.outbox.wait(),
                )
                .await
            }
            None => self.connection.outbox.wait().await,
        }
        Ok(())
    }

    async fn write(&mut self) -> io::Result<()> {
        let all_have_credit = self.links.all_have_credit();
        let Self { sink, sent, connection, links, .. } = self;
        let out = &mut links.engine.out;
        std::future::poll_fn(|context| {
            let mut write = || {
                while *sent < out.len() {
                    match ready!(Pin::new(&mut *sink).poll_write(context, &out[*sent..]))? {
                        0 => return Poll::Ready(Err(io::Error::from(io::ErrorKind::WriteZero))),
                        length => *sent += length,
                    }
                }
                Pin::new(&mut *sink).poll_flush(context)
            };
            let written = write();
            connection.outbox.set_writable(written.is_ready() && all_have_credit);
            written
        })
        .await?;
        out.clear();
        out.shrink_to(2 * BUFFER_BYTES);
        (self.sent, self.gathered) = (0, 0);
        Ok(())
    }
}
