//! A connection's commands, carried out in order.

use std::convert::Infallible;
use std::time::Duration;

use tokio::io::AsyncRead;
use tokio::sync::Semaphore;

use super::End;
use super::input::Input;
use super::parse::{Command, Parsed, likely_subject, parse, plain_publish};
use super::write::Control;
use crate::broker::{Client, Refusal};
use crate::{clock, subject};

/// A publisher that is held back cannot have its PINGs answered. Hearing ours keeps it connected.
const PING_WHILE_HELD: Duration = Duration::from_secs(20);

/// Bytes published, or their worth in other work, after which writers get a turn: this
/// connection's own, and others while the messages are still in the processor's cache.
const WORK_PER_TURN: usize = super::buffer::SIZE / 2;
const SUBSCRIPTIONS_PER_TURN: usize = 128;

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
        loop {
            if work >= WORK_PER_TURN {
                work = 0;
                tokio::task::yield_now().await;
            }
            match parse(input.unused(), self.max_payload)? {
                Parsed::Incomplete(needed) => {
                    self.control.room().await;
                    input.fill(needed).await?;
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
                    Box::pin(self.subscribe(input)).await;
                }
                Parsed::Command(command, len) => {
                    self.carry_out(command);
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

    /// Waits for a turn, and in it makes the subscriptions at the start of `input`.
    async fn subscribe(&mut self, input: &mut Input<impl AsyncRead + Unpin>) {
        let _turn = self.joining.acquire().await;
        for _ in 0..SUBSCRIPTIONS_PER_TURN {
            let Ok(Parsed::Command(command @ Command::Subscribe { .. }, len)) =
                parse(input.unused(), self.max_payload)
            else {
                break;
            };
            self.carry_out(command);
            input.advance(len);
        }
        // The turn lasts until the images have been written, and others' sockets looked at.
        tokio::task::yield_now().await;
    }

    async fn wait(&mut self) {
        let mut waiting = std::pin::pin!(self.client.wait());
        while tokio::time::timeout(PING_WHILE_HELD, &mut waiting).await.is_err() {
            self.control.send(b"PING\r\n");
        }
    }

    fn carry_out(&mut self, command: Command<'_>) {
        match command {
            Command::Subscribe { subject, group, sid } => {
                if let Err(refusal) = self.client.subscribe(sid.into(), subject, group) {
                    return refuse(self.control, "Subscription", subject, &refusal);
                }
            }
            Command::Unsubscribe { sid, after } => self.client.unsubscribe(sid, after),
            Command::Ping => return self.control.send(b"PONG\r\n"),
            Command::Nothing | Command::Publish(_) => return,
            Command::Connect(_) => {}
        }
        if self.verbose {
            self.control.send(b"+OK\r\n");
        }
    }
}

/// Only an error in this form is survived by every stock client, so each refusal takes it.
#[cold]
fn refuse(control: &Control<'_>, action: &str, subject: &[u8], refusal: &Refusal) {
    let subject = subject::text(subject).replace(char::is_control, "?");
    let why = match refusal {
        Refusal::NotPermitted => String::new(),
        Refusal::Limit("max_subscriptions") => ": maximum subscriptions exceeded".into(),
        _ => format!(": {refusal}"),
    };
    control.send(
        format!("-ERR 'Permissions Violation for {action} to \"{subject}\"{why}'\r\n").as_bytes(),
    );
}
