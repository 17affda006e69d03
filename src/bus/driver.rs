//! The link's own thread, with its socket and its timers. No worker waits for what the link does.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior, timeout};
use tokio_util::sync::CancellationToken;

use super::link::{Link, MoveStep, TICK};
use super::nats::{Dialer, Stream, write};
use super::shared::Shared;
use crate::broker::{Charge, Vpn};
use crate::clock;

/// What is not read yet waits in the socket, and then in the server, which drops a node that is
/// too far behind.
const READ_BYTES: usize = 256 << 10;
const LEAVING_PATIENCE: Duration = Duration::from_secs(2);

pub struct Driver {
    pub vpn: Arc<Vpn>,
    pub shared: Arc<Shared>,
    pub link: Link,
    pub stop: CancellationToken,
    /// Whether the last try found no server.
    pub is_down: watch::Sender<bool>,
}

impl Driver {
    /// Keeps the link connected until the node stops.
    pub async fn run(mut self, mut dialer: Dialer) {
        let mut ticks = tokio::time::interval(Duration::from_nanos(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_error = String::new();
        let mut tries = 0;
        loop {
            let attempt = dialer.connect(tries);
            let Some(attempt) = self.idle_until(attempt, &mut ticks).await else { return };
            self.is_down.send_replace(attempt.is_err());
            let error = match attempt {
                Ok((stream, info)) => {
                    let began = clock::nanos();
                    last_error.clear();
                    self.link.connect(info.max_payload, began);
                    let Err(error) = self.converse(stream, &dialer, &mut ticks).await else {
                        return;
                    };
                    let now = clock::nanos();
                    self.link.disconnect(now);
                    // A server that closes each connection at once is tried ever less often.
                    tries = if now > began + 20 * TICK { 0 } else { tries + 1 };
                    error
                }
                Err(error) => {
                    tries += 1;
                    error
                }
            };
            let error = format!("{error:#}");
            if std::mem::replace(&mut last_error, error.clone()) != error {
                self.vpn.monitor().raise("bus", || json!({"state": "error", "error": error}));
            }
        }
    }

    /// Runs the link without a connection. `None` if the node stops first.
    async fn idle_until<T>(
        &mut self,
        done: impl Future<Output = T>,
        ticks: &mut Interval,
    ) -> Option<T> {
        let mut done = std::pin::pin!(done);
        loop {
            while self.link.work(clock::nanos()) {
                self.link.client.wait().await;
            }
            tokio::select! {
                () = self.stop.cancelled() => return None,
                result = &mut done => return Some(result),
                _ = ticks.tick() => { _ = self.link.tick(clock::nanos()); }
            }
        }
    }

    /// Runs the link on one connection, until that fails or the node stops.
    async fn converse(
        &mut self,
        stream: Stream,
        dialer: &Dialer,
        ticks: &mut Interval,
    ) -> anyhow::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut input = Vec::new();
        let mut charge = Charge::new(&self.vpn.resources.memory);
        let mut is_flushed = true;
        let announced = self.link.listener.clone();
        let mut search = None;
        let mut next: Option<Stream> = None;
        loop {
            if self.link.is_server_lame && !self.link.is_moving() {
                search.get_or_insert_with(|| dialer.find_another());
            }
            match self.link.continue_move(clock::nanos()) {
                Some(MoveStep::Write(commands)) if let Some(next) = &mut next => {
                    let sending = async { next.write_all(&commands).await.and(next.flush().await) };
                    timeout(LEAVING_PATIENCE, sending).await??;
                }
                Some(MoveStep::Switch) if let Some(next) = next.take() => {
                    (reader, writer) = tokio::io::split(next);
                    input.clear();
                }
                _ => {}
            }
            let has_more = self.link.work(clock::nanos());
            self.link.client.wait().await;
            if input.len() < READ_BYTES {
                input.shrink_to(2 * READ_BYTES);
            }
            input.reserve(READ_BYTES);
            charge.set(input.len());
            let output =
                self.link.connection().map_or(&[][..], |connection| connection.unwritten());
            tokio::select! {
                () = self.stop.cancelled() => break,
                read = reader.read_buf(&mut input) => {
                    anyhow::ensure!(read? > 0, "the server closed the connection");
                    self.receive(&mut input).await?;
                }
                written = write(&mut writer, output), if !(output.is_empty() && is_flushed) => {
                    let written = written?;
                    is_flushed = written == 0;
                    self.link.connection().into_iter().for_each(|open| open.note_written(written));
                }
                _ = ticks.tick() => {
                    anyhow::ensure!(self.link.tick(clock::nanos()), "the server does not answer");
                }
                () = self.shared.outgoing.filled.notified() => {}
                found = async { search.as_mut().expect("it is checked below").await }, if search.is_some() => {
                    let (stream, info) = found?;
                    (next, search) = (Some(stream), None);
                    self.link.begin_move(info.max_payload, clock::nanos());
                }
                () = announced.wait() => {}
                () = tokio::task::yield_now(), if has_more => {}
            }
        }
        self.link.leave(clock::nanos());
        let output = self.link.connection().map_or(&[][..], |connection| connection.unwritten());
        let sending = async {
            writer.write_all(output).await?;
            writer.shutdown().await
        };
        // Closing with input unread would reset the connection, and could lose the last bytes.
        let mut discarded = tokio::io::sink();
        let draining = tokio::io::copy(&mut reader, &mut discarded);
        _ = timeout(LEAVING_PATIENCE, async { tokio::try_join!(sending, draining) }).await;
        Ok(())
    }

    /// Leaves in `input` only the start of an operation.
    async fn receive(&mut self, input: &mut Vec<u8>) -> anyhow::Result<()> {
        loop {
            let used = self.link.receive(input, clock::nanos())?;
            input.drain(..used);
            if !self.link.client.must_wait() {
                return Ok(());
            }
            self.link.client.wait().await;
        }
    }
}
