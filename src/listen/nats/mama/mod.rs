//! Tickwell's own OpenMAMA bridge: a NATS client whose CONNECT has `openmama`. This carries its
//! messages, and `listen::mama` does the rest, as it does for the stock bridge.

mod commands;
mod links;
mod wire;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};

use self::commands::{Commands, Pause};
use self::links::Links;
pub use self::wire::VERSION;
#[cfg(fuzzing)]
pub use self::wire::fuzz;
use super::info::Informer;
use super::input::Input;
use super::{End, LAST_WORDS_TIME};
use crate::broker::options::Options;
use crate::broker::{Broker, Client};
use crate::clock::{self, Millis};
use crate::listen::buffer;
use crate::listen::mama::conflation;
use crate::listen::output::Output;
use crate::listen::socket::Context;

/// The bridge takes a few of these without a byte for a lost connection.
const HEARTBEAT: Millis = 1000;
/// The bridge answers each heartbeat. While those go unacknowledged TCP's keep-alive does not run,
/// so it is this that notices a publisher whose machine has gone.
const MAX_SILENCE: Duration = Duration::from_secs(10);
/// With this many bytes unsent, the bridge's commands wait.
const MAX_UNSENT: usize = 1 << 20;

/// The value of `openmama` in a CONNECT.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Terms {
    version: u32,
    #[serde(default)]
    options: String,
}

impl Terms {
    fn options(&self) -> Result<Options, String> {
        if self.version != VERSION {
            return Err(format!("this broker speaks version {VERSION} of the bridge's protocol"));
        }
        conflation(&self.options).map_err(|refusal| refusal.to_string())
    }
}

/// Serves a connection to its end, tells the bridge why it ended, and returns that.
pub(super) async fn serve(
    terms: &Terms,
    context: &Context,
    informer: Informer<'_>,
    mut client: Client,
    input: &mut Input<impl AsyncRead + Unpin>,
    mut output: Output<impl AsyncWrite + Unpin>,
) -> End {
    let connection = client.connection().clone();
    let end = match terms.options() {
        Err(why) => End::BadOptions(why),
        Ok(options) => {
            let exchange = context.exchanges.of(&client.vpn);
            let mut commands = Commands::new(exchange.clone(), connection.clone());
            let mut writer = Writer {
                output: &mut output,
                links: Links::new(exchange.clone(), connection.clone(), options),
                broker: &context.broker,
                informer,
                is_broken: false,
                next_heartbeat: clock::now() + HEARTBEAT,
            };
            tokio::select! {
                Err(end) = run(&mut client, &mut commands, input, &mut writer) => end,
                closed = connection.outbox.closed() => End::Broker(closed),
            }
        }
    };
    drop(client);
    let last_words = async {
        output.finish().await?;
        output.begin(&mut end.line().into_bytes()).await?;
        output.finish().await?;
        output.sink.shutdown().await
    };
    _ = tokio::time::timeout(LAST_WORDS_TIME, last_words).await;
    end
}

async fn run(
    client: &mut Client,
    commands: &mut Commands,
    input: &mut Input<impl AsyncRead + Unpin>,
    writer: &mut Writer<'_, '_, impl AsyncWrite + Unpin>,
) -> Result<Infallible, End> {
    let mut last_heard = Instant::now();
    loop {
        while writer.links.out.len() > MAX_UNSENT {
            writer.advance().await;
        }
        for (link, command) in writer.links.mailbox.take() {
            writer.links.obey(link, command, client);
        }
        let mut unused = input.unused();
        let pause = commands.carry_out(&mut unused, &mut writer.links, client)?;
        input.advance(input.unused().len() - unused.len());
        let mut waiting = pin!(client.wait());
        loop {
            tokio::select! {
                biased;
                () = &mut waiting => break,
                () = writer.advance() => {}
            }
        }
        let go_on = async {
            match pause {
                Pause::Incomplete(needed) => {
                    let read = timeout_at(last_heard + MAX_SILENCE, input.fill(needed));
                    read.await.or(Err(End::Silent))??;
                }
                Pause::Turn => tokio::task::yield_now().await,
            }
            last_heard = Instant::now();
            Ok::<_, End>(())
        };
        tokio::select! {
            read = go_on => read?,
            () = writer.advance() => {}
        }
        tokio::task::consume_budget().await;
    }
}

struct Writer<'a, 'b, W> {
    output: &'a mut Output<W>,
    links: Links,
    broker: &'a Broker,
    informer: Informer<'b>,
    /// A write has failed. The reading goes on, as a publisher's last messages may be on their way.
    is_broken: bool,
    next_heartbeat: Millis,
}

impl<W: AsyncWrite + Unpin> Writer<'_, '_, W> {
    /// Writes what there is to write, or else waits until there may be something. Cancel-safe.
    async fn advance(&mut self) {
        if !self.is_broken {
            self.is_broken = self.output.finish().await.is_err();
        }
        if self.links.out.is_empty() {
            self.links.out = buffer::borrow();
        }
        let now = clock::now();
        // The bridge takes an INFO at any time.
        if let Some(info) = self.informer.line(self.broker, true) {
            self.links.out.extend_from_slice(info.as_bytes());
        }
        self.links.gather(now);
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + HEARTBEAT;
            self.links.out.extend_from_slice(b"PING\r\n");
        }
        let outbox = &self.links.mailbox.connection.outbox;
        outbox.set_writable(self.links.all_have_credit());
        if !self.links.out.is_empty() {
            let mut out = std::mem::take(&mut self.links.out);
            self.is_broken = self.is_broken || self.output.begin(&mut out).await.is_err();
            buffer::give_back(out);
            return;
        }
        buffer::give_back(std::mem::take(&mut self.links.out));
        let due = self.links.next_turn(now).unwrap_or(Millis::MAX).min(self.next_heartbeat);
        if due <= now {
            tokio::task::yield_now().await;
        } else {
            _ = tokio::time::timeout(Duration::from_millis(due - now), outbox.wait()).await;
        }
    }
}
