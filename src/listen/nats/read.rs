//! A connection's commands, carried out in order.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::io::AsyncRead;

use super::End;
use super::connect::Options;
use super::info::Greeting;
use super::input::Input;
use super::parse::{Command, Parsed, likely_subject, parse, plain_publish};
use super::silence::Silence;
use super::write::Control;
use crate::broker::options::{self, Event};
use crate::broker::{Client, Credentials, LoginRefused, Refusal, Tag};
use crate::clock;
use crate::listen::socket::Context;

/// A publisher that is held back cannot have its PINGs answered. Hearing ours keeps it connected.
const PING_WHILE_HELD: Duration = Duration::from_secs(20);

/// Bytes published, or their worth in other work, after which writers get a turn: this
/// connection's own, and others while the messages are still in the processor's cache.
const WORK_PER_TURN: usize = crate::listen::buffer::SIZE / 2;

pub struct Reader<'a> {
    pub client: Client,
    pub control: &'a Control<'a>,
    pub options: Options,
    pub max_payload: usize,
    pub greeting: &'a Greeting,
    pub context: &'a Context,
}

impl Reader<'_> {
    pub async fn run(
        &mut self,
        input: &mut Input<impl AsyncRead + Unpin>,
    ) -> Result<Infallible, End> {
        let mut work = 0;
        let mut silence = Silence::default();
        loop {
            if work >= WORK_PER_TURN {
                work = 0;
                tokio::task::yield_now().await;
                silence.watch(&self.client, self.control, pin!(self.control.room())).await;
            }
            match parse(input.unused(), self.max_payload)? {
                Parsed::Incomplete(needed) => {
                    let more = async {
                        self.control.room().await;
                        input.fill(needed).await
                    };
                    silence.watch(&self.client, self.control, pin!(more)).await?;
                    work += WORK_PER_TURN / 64;
                }
                Parsed::Command(Command::Publish(_), _) => {
                    let len = self.publish(input.unused());
                    input.advance(len);
                    if self.client.must_wait() {
                        Box::pin(self.wait()).await;
                    }
                    work += len;
                }
                Parsed::Command(Command::Subscribe { .. }, _) => {
                    self.control.room().await;
                    Box::pin(self.join(input)).await;
                    if self.client.must_wait() {
                        Box::pin(self.wait()).await;
                    }
                }
                Parsed::Command(Command::Unsubscribe { .. }, _) => {
                    self.subscribe(input);
                    if self.client.must_wait() {
                        Box::pin(self.wait()).await;
                    }
                    work += WORK_PER_TURN / 2;
                }
                Parsed::Command(Command::Connect(json), len) => {
                    Box::pin(self.connect_again(json)).await?;
                    input.advance(len);
                    work += WORK_PER_TURN / 16;
                }
                Parsed::Command(command, len) => {
                    if command == Command::Ping {
                        self.control.send(b"PONG\r\n");
                        self.control.has_pinged.store(true, Relaxed);
                    }
                    input.advance(len);
                    work += WORK_PER_TURN / 256;
                }
            }
        }
    }

    /// A later CONNECT may change the options, but not the user.
    async fn connect_again(&mut self, json: &[u8]) -> Result<(), End> {
        let claim = self.options.read(json)?;
        if self.options.openmama.is_some() {
            return Err(End::BadOptions("openmama belongs in the first CONNECT".into()));
        }
        let connection = self.client.connection().clone();
        let credentials = claim.credentials(&self.greeting.nonce);
        if credentials != Credentials::None {
            let account = self.context.broker.authenticate(credentials, &connection.hello.address);
            if !Arc::ptr_eq(&account.await?, &connection.account) {
                return Err(LoginRefused::Wrong.into());
            }
        }
        connection.no_echo.store(!self.options.echo, Relaxed);
        connection.no_responders.store(self.options.hears_of_no_responders(), Relaxed);
        self.control.set_options(&self.options);
        if self.options.verbose {
            self.control.send(b"+OK\r\n");
        }
        Ok(())
    }

    /// Publishes the messages at the start of `input`, and returns their length.
    fn publish(&mut self, input: &[u8]) -> usize {
        let Self { control, options: Options { verbose, .. }, max_payload, .. } = *self;
        self.client.batch(clock::now(), |batch| {
            let mut rest = input;
            loop {
                let (message, len) = match plain_publish(rest, max_payload) {
                    Some(plain) => plain,
                    None => match parse(rest, max_payload) {
                        Ok(Parsed::Command(Command::Publish(message), len)) => (message, len),
                        _ => break,
                    },
                };
                rest = &rest[len..];
                batch.expect(|| likely_subject(rest));
                match batch.publish(message) {
                    Ok(()) if verbose => control.send(b"+OK\r\n"),
                    Ok(()) => {}
                    Err(refusal) => control.refuse("Publish", message.subject, None, &refusal),
                }
                if batch.must_wait() {
                    break;
                }
            }
            input.len() - rest.len()
        })
    }

    /// Makes and ends the subscriptions at the start of `input`, as many as one turn allows.
    fn subscribe(&mut self, input: &mut Input<impl AsyncRead + Unpin>) {
        let Self { control, options: Options { verbose, .. }, max_payload, .. } = *self;
        self.client.subscribing(clock::now(), |edit| {
            while let Ok(Parsed::Command(command, len)) = parse(input.unused(), max_payload) {
                let is_done = match command {
                    Command::Subscribe { subject, group, sid } => {
                        let result = edit.subscribe(Tag::from_slice(sid), subject, group);
                        result.err().is_none_or(|why| {
                            refuse_subscription(control, sid, subject, group, &why)
                        })
                    }
                    Command::Unsubscribe { sid, after } => {
                        edit.unsubscribe(sid, after);
                        true
                    }
                    _ => break,
                };
                if verbose && is_done {
                    control.send(b"+OK\r\n");
                }
                input.advance(len);
                if edit.is_enough() {
                    break;
                }
            }
        });
    }

    /// Waits for a turn at subscribing, and takes it.
    async fn join(&mut self, input: &mut Input<impl AsyncRead + Unpin>) {
        let _turn = self.context.joining.acquire().await;
        self.subscribe(input);
        // The turn lasts until the images have been written, and others' sockets looked at.
        tokio::task::yield_now().await;
    }

    async fn wait(&mut self) {
        let mut waiting = pin!(self.client.wait());
        while tokio::time::timeout(PING_WHILE_HELD, &mut waiting).await.is_err() {
            self.control.send(b"PING\r\n");
        }
    }
}

/// A `$SUB` subscription is refused by an event. Returns false if an error was sent.
#[cold]
fn refuse_subscription(
    control: &Control<'_>,
    sid: &[u8],
    subject: &[u8],
    group: Option<&[u8]>,
    refusal: &Refusal,
) -> bool {
    let hears_events = subject.starts_with(options::PREFIX);
    if hears_events {
        control.send_event(sid, &Event::refused(refusal.code(), refusal));
    }
    let is_error = !hears_events || *refusal == Refusal::NotPermitted;
    if is_error {
        control.refuse("Subscription", subject, group, refusal);
    }
    !is_error
}
