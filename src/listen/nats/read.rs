//! A connection's commands, carried out in order.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use tokio::io::AsyncRead;
use tokio::sync::Semaphore;

use super::End;
use super::input::Input;
use super::parse::{Command, Parsed, likely_subject, parse, plain_publish};
use super::silence::Silence;
use super::write::Control;
use crate::broker::options::{self, Event};
use crate::broker::{Client, Refusal, Tag};
use crate::{clock, subject};

/// A publisher that is held back cannot have its PINGs answered. Hearing ours keeps it connected.
const PING_WHILE_HELD: Duration = Duration::from_secs(20);

/// Bytes published, or their worth in other work, after which writers get a turn: this
/// connection's own, and others while the messages are still in the processor's cache.
const WORK_PER_TURN: usize = super::buffer::SIZE / 2;

pub struct Reader<'a> {
    pub client: Client,
    pub control: &'a Control<'a>,
    pub verbose: bool,
    pub max_payload: usize,
    pub joining: &'a Semaphore,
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
                }
                Parsed::Command(Command::Unsubscribe { .. }, _) => {
                    self.subscribe(input);
                    work += WORK_PER_TURN / 2;
                }
                Parsed::Command(command, len) => {
                    match command {
                        Command::Ping => self.control.send(b"PONG\r\n"),
                        Command::Connect(_) if self.verbose => self.control.send(b"+OK\r\n"),
                        _ => {}
                    }
                    input.advance(len);
                    work += WORK_PER_TURN / 256;
                }
            }
        }
    }

    /// Publishes the messages at the start of `input`, and returns their length.
    fn publish(&mut self, input: &[u8]) -> usize {
        let Self { control, verbose, max_payload, .. } = *self;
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
                    Err(refusal) => refuse(control, "Publish", message.subject, &refusal),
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
        let Self { control, verbose, max_payload, .. } = *self;
        self.client.subscribing(clock::now(), |edit| {
            while let Ok(Parsed::Command(command, len)) = parse(input.unused(), max_payload) {
                let is_done = match command {
                    Command::Subscribe { subject, group, sid } => {
                        let result = edit.subscribe(Tag::from_slice(sid), subject, group);
                        result
                            .err()
                            .is_none_or(|why| refuse_subscription(control, sid, subject, &why))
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
        let _turn = self.joining.acquire().await;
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
    refusal: &Refusal,
) -> bool {
    let hears_events = subject.starts_with(options::PREFIX);
    if hears_events {
        control.send_event(sid, &Event::Refused { reason: refusal.to_string().into() });
    }
    let is_error = !hears_events || *refusal == Refusal::NotPermitted;
    if is_error {
        refuse(control, "Subscription", subject, refusal);
    }
    !is_error
}

/// Only an error in this form is survived by every stock client, so each refusal takes it.
#[cold]
fn refuse(control: &Control<'_>, action: &str, subject: &[u8], refusal: &Refusal) {
    let subject = subject::text(subject).replace(char::is_control, "?");
    let why = match refusal {
        Refusal::NotPermitted => String::new(),
        Refusal::TooManySubscriptions => ": maximum subscriptions exceeded".into(),
        _ => format!(": {refusal}"),
    };
    control.send(
        format!("-ERR 'Permissions Violation for {action} to \"{subject}\"{why}'\r\n").as_bytes(),
    );
}
