//! One connection's task: reading, writing and waiting, around state that does no I/O.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::inbound::Inbound;
use super::links::Links;
use super::login::{Listener, LoggedIn, log_in};
use super::protocol::{Condition, Fault};
use super::stream::{End, Ends, Input};
use crate::broker::{Charge, Client, Outbox};
use crate::clock::{self, Millis};
use crate::listen::buffer;
use crate::listen::output::Output;

/// How long a connection that is being closed gets to take its last bytes.
const LAST_WORDS_TIME: Duration = Duration::from_secs(2);
/// With this many bytes of answers unsent, the client's frames wait. They wait sooner when memory
/// is short.
const MAX_ANSWER_BYTES: usize = 1 << 20;
const SHORTEST_HEARTBEAT: Millis = 50;

/// The sending half of an open connection.
struct Writer<W> {
    output: Output<W>,
    links: Links,
    outbox: Arc<Outbox>,
    /// For answers that wait for the socket, and for messages that are partly read or partly sent.
    charge: Charge,
    heartbeat: Option<Millis>,
    last_write: Millis,
}

pub async fn converse(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    ends: Ends,
    listener: &Listener,
) {
    let mut input = Input::new(reader);
    let mut last_words = Vec::new();
    match Box::pin(log_in(&mut input, &mut writer, &mut last_words, ends, listener)).await {
        Some(Ok(logged_in)) => serve(logged_in, &mut input, &mut writer, ends, listener).await,
        Some(Err(end)) => end.count(listener.context.broker.monitor(), ends),
        None => return,
    }
    // Closing a socket with unread bytes resets it, and the peer might then miss the error.
    let close = async {
        writer.write_all(&last_words).await?;
        writer.shutdown().await?;
        tokio::io::copy(&mut input.source, &mut tokio::io::sink()).await
    };
    _ = tokio::time::timeout(LAST_WORDS_TIME, Box::pin(close)).await;
}

/// Serves an open connection to its end.
async fn serve(
    LoggedIn { mut client, client_id, engine, reply_url, idle_timeout_ms }: LoggedIn,
    input: &mut Input<impl AsyncRead + Unpin>,
    sink: impl AsyncWrite + Unpin,
    ends: Ends,
    listener: &Listener,
) {
    let connection = client.connection().clone();
    let exchange = listener.context.exchanges.of(&client.vpn).clone();
    let mut writer = Writer {
        output: Output::new(sink, &client),
        links: Links::new(engine, exchange.clone(), connection.clone(), reply_url),
        outbox: connection.outbox.clone(),
        charge: Charge::new(&connection.shared.memory),
        heartbeat: (idle_timeout_ms > 0)
            .then(|| Millis::from(idle_timeout_ms / 2).max(SHORTEST_HEARTBEAT)),
        last_write: clock::now(),
    };
    let mut inbound = Inbound::new(exchange, &client, client_id);
    let end = tokio::select! {
        Err(end) = run(&mut client, &mut inbound, input, &mut writer) => end,
        closed = connection.outbox.closed() => End::Told(Fault::new(Condition::Forced, closed.to_string())),
    };
    end.count(&connection.shared.monitor, ends);
    let Writer { mut output, links, .. } = writer;
    // A client that has seen the close may at once want its durables and its client id again.
    let mut engine = links.into_engine();
    drop((client, inbound));
    match &end {
        End::Gone => return,
        End::Closed => engine.close(None),
        End::Protocol(fault) | End::Told(fault) => engine.close(Some(fault)),
    }
    let last_words = async {
        output.finish().await?;
        output.begin(&mut engine.out).await?;
        output.finish().await
    };
    _ = tokio::time::timeout(LAST_WORDS_TIME, Box::pin(last_words)).await;
}

async fn run(
    client: &mut Client,
    inbound: &mut Inbound,
    input: &mut Input<impl AsyncRead + Unpin>,
    writer: &mut Writer<impl AsyncWrite + Unpin>,
) -> Result<Infallible, End> {
    loop {
        let mut unread = input.unread();
        inbound.nodes.remove_lost(&mut writer.links, client);
        writer.links.obey(client);
        inbound.receive(client, &mut writer.links, &mut unread)?;
        input.leave(unread.len());
        writer.charge.set(writer.links.engine.held_bytes() + input.unread().len());
        if client.must_wait() {
            let mut waiting = std::pin::pin!(client.wait());
            loop {
                tokio::select! {
                    biased;
                    () = &mut waiting => break,
                    written = writer.advance() => written?,
                }
            }
            continue;
        }
        if let Some((link, durable)) = inbound.nodes.to_delete.take() {
            let fault = Box::pin(client.delete_durable(durable)).await.err().map(Fault::from);
            writer.links.engine.confirm_detach(link, true, fault.as_ref());
            continue;
        }
        let answers = writer.links.engine.out.len();
        let may_read = answers == 0 || (answers < MAX_ANSWER_BYTES && writer.charge.has_room());
        tokio::select! {
            written = writer.advance() => written?,
            read = input.fill(), if may_read => read?,
        }
    }
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    /// Writes what there is to write, or else waits until there may be something. Cancel-safe.
    async fn advance(&mut self) -> io::Result<()> {
        self.output.finish().await?;
        let now = clock::now();
        let heartbeat = self.heartbeat.map(|interval| self.last_write + interval);
        let mut out = self.gather(now, heartbeat.is_some_and(|due| due <= now));
        let has_output = !out.is_empty();
        self.outbox.set_writable(self.links.all_have_credit());
        self.output.begin(&mut out).await?;
        buffer::give_back(out);
        if has_output {
            self.last_write = now;
            return Ok(());
        }
        match heartbeat.into_iter().chain(self.links.next_turn(now)).min() {
            Some(due) if due <= now => tokio::task::yield_now().await,
            Some(due) => {
                _ = tokio::time::timeout(Duration::from_millis(due - now), self.outbox.wait()).await
            }
            None => self.outbox.wait().await,
        }
        Ok(())
    }

    /// The engine's answers so far, and then deliveries, in a buffer that is borrowed from the thread.
    fn gather(&mut self, now: Millis, is_heartbeat_due: bool) -> Vec<u8> {
        let mut out = buffer::borrow();
        out.extend_from_slice(&self.links.engine.out);
        self.links.engine.out = out;
        self.links.gather(now);
        if is_heartbeat_due && self.links.engine.out.is_empty() {
            self.links.engine.heartbeat();
        }
        std::mem::take(&mut self.links.engine.out)
    }
}
