//! A second connection to the bus, for what needs no place in the link's order: queue groups and
//! JetStream. Unlike the link's it hears its own node's messages. It is made when first needed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{MissedTickBehavior, timeout};

use super::connection::{Connection, Sid, grace};
use super::dial::{Dialer, Info, Stream, write};
use super::protocol::{self, Operation, Parsed};
use crate::broker::Message;
use crate::clock::{self, Nanos};
use crate::subject;

const READ_BYTES: usize = 256 << 10;
const TICK: Duration = Duration::from_millis(100);
const INBOX: Sid = 0;

/// Both kinds are called on the connection's task, with no lock held. They must not wait.
type Handler = Arc<dyn Fn(Message<'_>) + Send + Sync>;
/// Is given `None` if no answer came in time.
type OnReply = Box<dyn FnOnce(Option<Message<'_>>) + Send>;

struct Subscription {
    pattern: String,
    group: Option<String>,
    handler: Handler,
}

#[derive(Default)]
struct State {
    connection: Option<Connection>,
    subscriptions: BTreeMap<Sid, Subscription>,
    last_sid: Sid,
    /// By the last token of their reply subjects, each with its deadline.
    requests: BTreeMap<u64, (Nanos, OnReply)>,
    last_request: u64,
    /// While the oldest requests are being answered, the rest are only waiting their turn. None is
    /// given up before this time.
    patient_until: Nanos,
}

/// What the server of the moment says of itself.
#[derive(Clone, Copy, Debug)]
pub struct Server {
    pub max_payload: usize,
    pub has_jetstream: bool,
    /// Major, minor and patch. A part that cannot be read is 0.
    pub version: [u32; 3],
}

pub struct Side {
    state: Mutex<State>,
    /// There is something to write, or at first a reason to connect.
    filled: Notify,
    server: watch::Sender<Option<Server>>,
    /// The subject of answers, but for its last token.
    inbox: String,
    /// `bus.timeout`, which is also how long the oldest request waits for its answer.
    pub timeout: Nanos,
    on_error: Box<dyn Fn(String) + Send + Sync>,
}

/// Dropping it unsubscribes.
pub struct SideSubscription {
    side: Arc<Side>,
    sid: Sid,
}

impl Drop for SideSubscription {
    fn drop(&mut self) {
        let subscription = self.side.state.lock().subscriptions.remove(&self.sid);
        drop(subscription);
        self.side.send(|connection| connection.unsubscribe(self.sid));
    }
}

impl Side {
    pub fn new(
        inbox: String,
        timeout: Nanos,
        on_error: impl Fn(String) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (state, filled, server) = Default::default();
        Arc::new(Self { state, filled, server, inbox, timeout, on_error: Box::new(on_error) })
    }

    /// `None` while there is no connection.
    pub fn server(&self) -> Option<Server> {
        *self.server.borrow()
    }

    /// Returns once there is a connection.
    pub async fn connected(&self) {
        self.filled.notify_one();
        _ = self.server.subscribe().wait_for(Option::is_some).await;
    }

    fn send(&self, write: impl FnOnce(&mut Connection)) {
        self.state.lock().connection.as_mut().map(write);
        self.filled.notify_one();
    }

    /// It lasts through reconnections.
    pub fn subscribe(
        self: &Arc<Self>,
        pattern: String,
        group: Option<String>,
        handler: impl Fn(Message<'_>) + Send + Sync + 'static,
    ) -> SideSubscription {
        let mut state = self.state.lock();
        state.last_sid += 1;
        let sid = state.last_sid;
        if let Some(connection) = &mut state.connection {
            connection.subscribe(&pattern, group.as_deref(), sid);
        }
        state
            .subscriptions
            .insert(sid, Subscription { pattern, group, handler: Arc::new(handler) });
        self.filled.notify_one();
        SideSubscription { side: self.clone(), sid }
    }

    /// It is lost if there is no connection.
    pub fn publish(&self, subject: &str, payload: &[u8]) {
        if self.server().is_some_and(|server| payload.len() <= server.max_payload) {
            self.send(|connection| connection.publish(Message::new(subject.as_bytes(), payload)));
        }
    }

    /// Sends a message with a reply subject of this connection's. Without a subject, it goes there itself.
    pub fn request(
        &self,
        message: Message<'_>,
        on_reply: impl FnOnce(Option<Message<'_>>) + Send + 'static,
    ) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let len = message.headers.len() + message.payload.len();
        let Some(connection) = state.connection.as_mut().filter(|open| len <= open.max_payload)
        else {
            drop(guard);
            return on_reply(None);
        };
        state.last_request += 1;
        let reply = format!("{}.{}", self.inbox, state.last_request);
        let subject = if message.subject.is_empty() { reply.as_bytes() } else { message.subject };
        connection.publish(Message { subject, reply: reply.as_bytes(), ..message });
        state
            .requests
            .insert(state.last_request, (clock::nanos() + self.timeout, Box::new(on_reply)));
        drop(guard);
        self.filled.notify_one();
    }

    /// Returns once the server has acted on all that was sent, or has not said so in time.
    pub async fn flush(&self) {
        let (done, heard) = oneshot::channel();
        self.request(Message::default(), move |_| _ = done.send(()));
        _ = heard.await;
    }

    /// Keeps it connected, from when it is first used until this is dropped.
    pub async fn run(self: Arc<Self>, mut dialer: Dialer) {
        self.filled.notified().await;
        dialer.echoes = true;
        let mut failures = 0;
        let mut last_error = String::new();
        loop {
            let error = match dialer.connect(failures).await {
                Ok((stream, info)) => {
                    self.open(&info);
                    let began = clock::nanos();
                    let Err(error) = self.converse(stream, &dialer).await;
                    failures = if clock::nanos() > began + self.timeout { 0 } else { failures + 1 };
                    self.close();
                    error
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    error
                }
            };
            let error = format!("{error:#}");
            if std::mem::replace(&mut last_error, error.clone()) != error {
                (self.on_error)(error);
            }
        }
    }

    /// Sends from now on through a new connection. Returns the one before.
    fn open(&self, info: &Info) -> Option<Connection> {
        let mut connection = Connection::new(info.max_payload, clock::nanos());
        connection.subscribe(&format!("{}.*", self.inbox), None, INBOX);
        let mut state = self.state.lock();
        for (&sid, Subscription { pattern, group, .. }) in &state.subscriptions {
            connection.subscribe(pattern, group.as_deref(), sid);
        }
        let mut parts = info.version.split(['.', '-']);
        self.server.send_replace(Some(Server {
            max_payload: info.max_payload,
            has_jetstream: info.jetstream,
            version: std::array::from_fn(|_| {
                parts.next().and_then(|it| it.parse().ok()).unwrap_or(0)
            }),
        }));
        state.connection.replace(connection)
    }

    fn close(&self) {
        self.server.send_replace(None);
        self.state.lock().connection = None;
        self.give_up_on_requests(Nanos::MAX);
    }

    fn give_up_on_requests(&self, now: Nanos) {
        let next = || {
            let State { requests, patient_until, .. } = &mut *self.state.lock();
            let oldest = requests.first_entry()?;
            (oldest.get().0.max(*patient_until) <= now).then(|| oldest.remove().1)
        };
        std::iter::from_fn(next).for_each(|on_reply| on_reply(None));
    }

    async fn converse(
        self: &Arc<Self>,
        stream: Stream,
        dialer: &Dialer,
    ) -> anyhow::Result<std::convert::Infallible> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let (mut input, mut output) = (Vec::new(), bytes::Bytes::new());
        let mut is_flushed = true;
        let mut another = None;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if output.is_empty() {
                output = self.take_output().into();
            }
            input.reserve(READ_BYTES);
            tokio::select! {
                read = reader.read_buf(&mut input) => {
                    ensure!(read? > 0, "the server closed the connection");
                    if self.receive(&mut input, true)? {
                        another.get_or_insert_with(|| dialer.find_another());
                    }
                }
                written = write(&mut writer, &output), if !(output.is_empty() && is_flushed) => {
                    let written = written?;
                    is_flushed = written == 0;
                    output = output.slice(written..);
                }
                () = self.filled.notified(), if output.is_empty() => {}
                _ = ticks.tick() => ensure!(self.tick(), "the server does not answer"),
                found = async { another.as_mut().expect("it is checked below").await }, if another.is_some() => {
                    let (stream, info) = found?;
                    let unwritten = [&output[..], self.open(&info).as_ref().map_or(&[], Connection::unwritten)].concat();
                    let (new_reader, new_writer) = tokio::io::split(stream);
                    let old = std::mem::replace(&mut reader, new_reader).unsplit(std::mem::replace(&mut writer, new_writer));
                    tokio::spawn(self.clone().retire(old, std::mem::take(&mut input), unwritten));
                    (output, another) = Default::default();
                    // What went through the old server comes first.
                    tokio::time::sleep(self.grace()).await;
                }
            }
        }
    }

    fn grace(&self) -> Duration {
        Duration::from_nanos(grace(self.timeout))
    }

    /// Takes what a server in its lame duck mode still brings, until the others know of the new connection.
    async fn retire(self: Arc<Self>, mut stream: Stream, mut input: Vec<u8>, unwritten: Vec<u8>) {
        let mut farewell = Connection::new(0, 0);
        self.state.lock().subscriptions.keys().for_each(|&sid| farewell.unsubscribe(sid));
        for output in [&unwritten[..], farewell.unwritten()] {
            let conversation = async {
                stream.write_all(output).await?;
                stream.flush().await?;
                while stream.read_buf(&mut input).await? > 0 {
                    self.receive(&mut input, false)?;
                }
                anyhow::Ok(())
            };
            _ = timeout(2 * self.grace(), conversation).await;
        }
    }

    fn take_output(&self) -> Vec<u8> {
        let mut state = self.state.lock();
        let Some(connection) = &mut state.connection else { return Vec::new() };
        let output = connection.unwritten().to_vec();
        connection.note_written(output.len());
        output
    }

    /// Returns false if the server has been silent for too long.
    fn tick(&self) -> bool {
        let now = clock::nanos();
        self.give_up_on_requests(now);
        self.state.lock().connection.as_mut().is_some_and(|open| open.keep_alive(self.timeout, now))
    }

    /// Takes the whole operations in `input`. Returns whether the server has gone into its lame duck mode.
    fn receive(&self, input: &mut Vec<u8>, is_current: bool) -> anyhow::Result<bool> {
        let on_connection = |act: &dyn Fn(&mut Connection)| {
            self.state.lock().connection.as_mut().filter(|_| is_current).map(act);
        };
        let now = clock::nanos();
        on_connection(&|connection| connection.note_heard(now));
        let mut is_lame = false;
        let mut rest = &input[..];
        while let Parsed::Whole(operation, len) = protocol::parse(rest)? {
            match operation {
                Operation::Message { sid: INBOX, message } => self.take_reply(message, now),
                Operation::Message { sid, message } => {
                    let handler =
                        self.state.lock().subscriptions.get(&sid).map(|it| it.handler.clone());
                    handler.inspect(|handler| handler(message));
                }
                Operation::Info(json) => {
                    is_lame |= serde_json::from_slice(json).is_ok_and(|info: Info| info.ldm)
                }
                Operation::Error(text) => {
                    (self.on_error)(subject::text(text).trim_matches('\'').into())
                }
                Operation::Ping => on_connection(&|connection| connection.send(b"PONG\r\n")),
                Operation::Pong => on_connection(&Connection::take_pong),
                Operation::Ok => {}
            }
            rest = &rest[len..];
        }
        input.drain(..input.len() - rest.len());
        Ok(is_lame)
    }

    fn take_reply(&self, message: Message<'_>, now: Nanos) {
        let last = subject::tokens(message.subject).last();
        let number = last.and_then(|token| str::from_utf8(token).ok()?.parse().ok());
        let Some(number) = number else { return };
        let mut state = self.state.lock();
        if state.requests.keys().next() == Some(&number) {
            state.patient_until = now + self.timeout;
        }
        let request = state.requests.remove(&number);
        drop(state);
        if let Some((_, on_reply)) = request {
            on_reply(Some(message));
        }
    }
}
