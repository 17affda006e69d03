//! A transport's thread, which keeps a connection to one of the brokers.

use std::convert::Infallible;
use std::os::unix::thread::JoinHandleExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::dial::{Dialer, Refused, Session};
use crate::host::{self, Handle, Level, TransportEvent};
use crate::link::{Delivery, Link};
use crate::settings::{Server, Settings};
use crate::transport::Transport;
use crate::wire::{self, Frame};

/// The broker sends something every second, so this much silence is a lost connection.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// The pause between rounds of the servers doubles within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The pause before a subscription that has had no image is asked for again, likewise.
const SHORTEST_RESUME_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RESUME_PAUSE: Duration = Duration::from_secs(30);
/// How long a broker that is being left gets to take the last messages.
const CLOSING_TIME: Duration = Duration::from_secs(5);
const READ_BYTES: usize = 128 * 1024;

/// Dropping it writes what waits, and ends the thread.
pub struct Connection {
    pub transport: Arc<Transport>,
    stop: watch::Sender<bool>,
    thread: Option<JoinHandle<()>>,
}

struct Worker {
    transport: Arc<Transport>,
    /// The `mamaTransport`.
    parent: Handle,
    dialer: Dialer,
    stop: watch::Receiver<bool>,
    /// Whoever makes the transport waits here for the first round of the servers.
    started: Arc<OnceLock<Result<(), String>>>,
}

impl Connection {
    /// Returns once every server has been tried, or one has accepted. It is no error that none is up.
    ///
    /// # Safety
    /// `parent` must be a `mamaTransport` that lasts until the connection is dropped.
    pub unsafe fn start(settings: Settings, parent: Handle) -> Result<Self> {
        let transport = Arc::new(Transport::default());
        let (stop, stopped) = watch::channel(false);
        let started = Arc::new(OnceLock::new());
        let worker = Worker {
            transport: transport.clone(),
            parent,
            dialer: Dialer::new(settings)?,
            stop: stopped,
            started: started.clone(),
        };
        let thread = thread::Builder::new().name("tickwell".into()).spawn(|| worker.run())?;
        let connection = Self { transport, stop, thread: Some(thread) };
        started.wait().clone().map_err(anyhow::Error::msg)?;
        Ok(connection)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.stop.send_replace(true);
        // SAFETY: it has no precondition. `thread::current` would leave memory behind on a C thread.
        let this_thread = unsafe { libc::pthread_self() };
        // The program may destroy its transport in a callback, which runs on that thread.
        if let Some(thread) = self.thread.take()
            && thread.as_pthread_t() != this_thread
        {
            _ = thread.join();
        }
        self.transport.close();
    }
}

impl Worker {
    fn run(self) {
        block_signals();
        let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => return self.report_start(Err(error.into())),
        };
        while catch_unwind(AssertUnwindSafe(|| runtime.block_on(self.keep_connected()))).is_err() {
            self.log(Level::Error, "an internal error; connecting again");
            self.transport.outbox.close();
            self.transport.on_disconnected();
            self.report_start(Ok(()));
            thread::sleep(LONGEST_PAUSE);
        }
        // Looking a name up cannot be interrupted, and is not worth waiting for.
        runtime.shutdown_background();
    }

    async fn keep_connected(&self) {
        let mut lost = None;
        let mut successor = None;
        loop {
            let session = tokio::select! {
                biased;
                () = self.stopping() => return,
                Some(session) = async { successor.take() } => session,
                session = self.connect(lost.as_ref()) => session,
            };
            let server = session.server.clone();
            self.transport.on_connected(session.max_payload);
            self.log(Level::Normal, format_args!("connected to {server}"));
            self.report_start(Ok(()));
            self.tell(lost.map_or(TransportEvent::Connect, |_| TransportEvent::Reconnect));
            match self.converse(session).await {
                Ok(None) => return,
                Ok(next) => {
                    self.log(Level::Normal, format_args!("left {server}, which is draining"));
                    successor = next;
                }
                Err(error) => {
                    self.transport.outbox.close();
                    self.log(Level::Warn, format_args!("lost {server}: {error:#}"));
                }
            }
            self.transport.on_disconnected();
            self.tell(TransportEvent::Disconnect);
            lost = Some(server);
            if successor.is_none() {
                sleep(SHORTEST_PAUSE).await;
            }
        }
    }

    async fn stopping(&self) {
        _ = self.stop.clone().wait_for(|stop| *stop).await;
    }

    /// Tries the servers in turn until one accepts. A failure is logged once for as long as it lasts.
    async fn connect(&self, lost: Option<&Server>) -> Session {
        let mut pause = SHORTEST_PAUSE;
        let mut logged = Vec::new();
        loop {
            let mut failures = Vec::new();
            let mut refusal = None;
            for server in self.dialer.servers(lost) {
                let error = match self.dialer.dial(&server).await {
                    Ok(session) => return session,
                    Err(error) => error,
                };
                let failure = format!("cannot connect to {server}: {error:#}");
                if !logged.contains(&failure) {
                    self.log(Level::Warn, &failure);
                }
                failures.push(failure);
                refusal = refusal.or(error.is::<Refused>().then_some(error));
            }
            if logged.is_empty() {
                self.report_start(refusal.map_or(Ok(()), Err));
                self.tell(TransportEvent::ConnectFailed);
            }
            logged = failures;
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Only the first report counts.
    fn report_start(&self, outcome: Result<()>) {
        _ = self.started.set(outcome.map_err(|error| format!("{error:#}")));
    }

    /// Returns `None` when the transport is being destroyed, or the connection that replaces one to
    /// a draining broker. That broker has then had all that was taken from the outbox.
    async fn converse(&self, session: Session) -> Result<Option<Session>> {
        let Session { server, stream, input, .. } = session;
        let (reader, writer) = tokio::io::split(stream);
        let (leave, is_leaving) = watch::channel(false);
        let is_draining = Notify::new();
        let mut reading = pin!(self.read(reader, input, &server, &is_draining));
        let mut writing = pin!(write(writer, &self.transport, is_leaving));
        let successor = tokio::select! {
            Err(error) = &mut reading => return Err(error),
            Err(error) = &mut writing => return Err(error),
            never = keep_resuming(&self.transport) => match never {},
            session = self.find_successor(&server, &is_draining) => Some(session),
            () = self.stopping() => None,
        };
        leave.send_replace(true);
        // The broker closes its half when it has read all.
        let farewell = timeout(CLOSING_TIME, async { tokio::join!(writing, reading).0 });
        farewell.await.context("the broker did not take the last messages")??;
        Ok(successor)
    }

    /// A draining broker goes on serving for a while, so it is left only once another has accepted.
    async fn find_successor(&self, current: &Server, is_draining: &Notify) -> Session {
        is_draining.notified().await;
        loop {
            for server in self.dialer.servers(None).iter().filter(|server| *server != current) {
                if let Ok(session) = self.dialer.dial(server).await {
                    return session;
                }
            }
            sleep(LONGEST_PAUSE).await;
        }
    }

    async fn read(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut input: Vec<u8>,
        server: &Server,
        is_draining: &Notify,
    ) -> Result<Infallible> {
        loop {
            let used = self.take_frames(&input, server, is_draining)?;
            input.drain(..used);
            if input.is_empty() {
                input.shrink_to(2 * READ_BYTES);
            }
            input.reserve(READ_BYTES);
            let read = timeout(MAX_SILENCE, reader.read_buf(&mut input));
            ensure!(read.await.context("the broker fell silent")?? > 0, "the broker closed");
        }
    }

    /// Acts on the whole frames in `input`, and returns their length.
    fn take_frames(&self, input: &[u8], server: &Server, is_draining: &Notify) -> Result<usize> {
        let mut rest = input;
        let mut run = Vec::new();
        let mut run_link = 0;
        while let Some(frame) = wire::take_frame(&mut rest)? {
            match frame {
                Frame::Message(message) => {
                    if message.link != run_link {
                        hand_over(&mut run, run_link);
                        run_link = message.link;
                    }
                    run.push(Delivery::new(message));
                }
                Frame::Info(info) => {
                    self.dialer.learn(server, &info);
                    if info.is_draining {
                        is_draining.notify_one();
                    }
                }
                Frame::Ping => self.transport.outbox.pong(),
                Frame::Pong => {}
                Frame::Error(text) => {
                    self.log(Level::Warn, format_args!("the broker says: {text}"))
                }
            }
        }
        hand_over(&mut run, run_link);
        Ok(input.len() - rest.len())
    }

    fn log(&self, level: Level, text: impl std::fmt::Display) {
        host::log(level, format_args!("transport {}: {text}", self.dialer.settings.name));
    }

    fn tell(&self, event: TransportEvent) {
        if !*self.stop.borrow() {
            // SAFETY: the transport's destruction sets `stop`, and then waits for this thread.
            unsafe {
                host::mamaTransportImpl_invokeTransportCallback(
                    self.parent,
                    event,
                    0,
                    Handle::NULL,
                );
            }
        }
    }
}

/// Gives a link its messages, unless it has closed meanwhile.
fn hand_over(run: &mut Vec<Delivery>, link: usize) {
    if !run.is_empty()
        && let Some(link) = Link::find(link)
    {
        link.accept(run.drain(..));
    }
    run.clear();
}

/// When leaving, it writes what is left and closes its half of the connection.
async fn write(
    mut writer: impl AsyncWrite + Unpin,
    transport: &Transport,
    mut is_leaving: watch::Receiver<bool>,
) -> Result<()> {
    let mut batch = Vec::new();
    loop {
        let is_last = *is_leaving.borrow_and_update();
        transport.outbox.take(&mut batch);
        writer.write_all(&batch).await?;
        writer.flush().await?;
        if is_last {
            return Ok(writer.shutdown().await?);
        }
        tokio::select! {
            () = transport.outbox.wait_for_work() => {}
            _ = is_leaving.changed() => {}
        }
    }
}

async fn keep_resuming(transport: &Transport) -> Infallible {
    let mut pause = SHORTEST_RESUME_PAUSE;
    loop {
        sleep(pause).await;
        transport.resume();
        pause = (pause * 2).min(LONGEST_RESUME_PAUSE);
    }
}

/// Signals are for the program's own threads, and a write to a closed socket must not raise SIGPIPE.
fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigfillset` fills the set before `pthread_sigmask` reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}
