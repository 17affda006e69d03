//! A connection's deliveries and control lines, on their way to its socket.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::connect::Options;
use super::info::Informer;
use crate::broker::options::{EVENT_SUBJECT, Event};
use crate::broker::{
    ACK_PREFIX, Ack, Broker, Charge, Connection, Delivery, Message, Outbox, Refusal, headers,
};
use crate::listen::buffer;
use crate::listen::output::Output;
use crate::{clock, short, subject};

/// With this many bytes of control lines unsent, the connection's commands wait. They wait sooner
/// when memory is short.
const MAX_CONTROL_BYTES: usize = 1 << 20;
/// Bytes that a control line lets go ahead of it. A PONG thus follows what was in memory when its
/// PING came, which is what clients flush by, but a long backlog cannot make it seem lost.
const CONTROL_PATIENCE: usize = 4 << 20;
/// A write counts for at least this much of that.
const SHORTEST_WRITE: usize = 16 << 10;

/// Lines from the reading half, such as PONG.
pub struct Control<'a> {
    connection: &'a Connection,
    outbox: &'a Arc<Outbox>,
    lines: Mutex<Lines>,
    taken: Notify,
    takes_headers: AtomicBool,
    takes_info: AtomicBool,
    pub has_pinged: AtomicBool,
}

struct Lines {
    bytes: Vec<u8>,
    charge: Charge,
    is_last: bool,
    has_no_writer: bool,
}

impl Lines {
    fn is_full(&self) -> bool {
        self.bytes.len() > MAX_CONTROL_BYTES || !self.charge.has_room()
    }

    fn take(&mut self) -> Vec<u8> {
        self.charge.set(0);
        std::mem::take(&mut self.bytes)
    }
}

impl<'a> Control<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        let charge = Charge::new(&connection.shared.memory);
        let lines = Lines { bytes: Vec::new(), charge, is_last: false, has_no_writer: false };
        Self {
            connection,
            outbox: &connection.outbox,
            lines: Mutex::new(lines),
            taken: Notify::new(),
            takes_headers: false.into(),
            takes_info: false.into(),
            has_pinged: false.into(),
        }
    }

    pub fn set_options(&self, options: &Options) {
        self.takes_headers.store(options.headers, Relaxed);
        self.takes_info.store(options.protocol >= 1, Relaxed);
    }

    fn add(&self, write: impl FnOnce(&mut Vec<u8>)) {
        let lines = &mut *self.lines.lock();
        if !lines.has_no_writer {
            write(&mut lines.bytes);
            lines.charge.set(lines.bytes.capacity());
        }
        self.outbox.wake();
    }

    pub fn send(&self, line: &[u8]) {
        self.add(|bytes| bytes.extend_from_slice(line));
    }

    /// Sends an event to a subscription that has no session to send it.
    pub fn send_event(&self, sid: &[u8], event: &Event<'_>) {
        self.add(|bytes| put_any(sid, Message::new(EVENT_SUBJECT, &event.to_json()), false, bytes));
    }

    /// Only an error in this form is survived by every stock client, so each refusal takes it.
    #[cold]
    pub fn refuse(&self, action: &str, subject: &[u8], group: Option<&[u8]>, refusal: &Refusal) {
        let printable = |name| subject::text(name).replace(char::is_control, "?");
        let subject = printable(subject);
        // Clients find the refused subscription by its subject and its queue.
        let queue =
            group.map(|group| format!(" using queue \"{}\"", printable(group))).unwrap_or_default();
        let why = match refusal {
            Refusal::NotPermitted => String::new(),
            Refusal::TooManySubscriptions => ": maximum subscriptions exceeded".into(),
            _ => format!(": {refusal}"),
        };
        self.send(
            format!("-ERR 'Permissions Violation for {action} to \"{subject}\"{queue}{why}'\r\n")
                .as_bytes(),
        );
    }

    /// Sends a line, after which the writer ends.
    pub fn finish(&self, line: &[u8]) {
        self.lines.lock().is_last = true;
        self.send(line);
    }

    pub fn discard_from_now(&self) {
        let mut lines = self.lines.lock();
        lines.has_no_writer = true;
        lines.take();
        self.taken.notify_one();
    }

    pub async fn room(&self) {
        while self.lines.lock().is_full() {
            self.taken.notified().await;
        }
    }
}

pub struct Writer<'a, W> {
    pub output: Output<W>,
    pub control: &'a Control<'a>,
    pub broker: &'a Broker,
    pub informer: Informer<'a>,
}

impl<W: AsyncWrite + Unpin> Writer<'_, W> {
    pub async fn run(mut self) -> io::Result<()> {
        let outbox = self.control.outbox;
        let mut passed_over = 0;
        loop {
            outbox.set_writable(true);
            if self.control.takes_info.load(Relaxed)
                && let Some(info) =
                    self.informer.line(self.broker, self.control.has_pinged.load(Relaxed))
            {
                self.control.send(info.as_bytes());
            }
            self.control.connection.take_withdrawn(|pattern, group| {
                self.control.refuse("Subscription", pattern, group, &Refusal::NotPermitted);
            });
            let mut out = buffer::borrow();
            let more = self.gather(&mut out);
            let is_last = self.add_control(&mut out, more, &mut passed_over);
            self.output.begin(&mut out).await?;
            buffer::give_back(out);
            self.output.finish().await?;
            outbox.set_writable(true);
            if is_last {
                return self.output.sink.shutdown().await;
            } else if more {
                tokio::task::yield_now().await;
            } else {
                outbox.wait().await;
            }
        }
    }

    /// Fills `out` from the sessions that are ready, and says whether they may have more.
    fn gather(&self, out: &mut Vec<u8>) -> bool {
        // What a full socket leaves unsent is memory too, so many connections take less at a time.
        let share = self.broker.limits().max_buffer_memory / 8 / self.broker.seats_taken().max(1);
        let enough = (share as usize).clamp(4096, buffer::SIZE);
        let takes_headers = self.control.takes_headers.load(Relaxed);
        self.control.outbox.pull_all(
            clock::now(),
            #[inline(always)]
            |delivery| {
                match delivery.ack {
                    Ack::Never => put(delivery.tag, delivery.message, takes_headers, out),
                    _ => put_acknowledged(&delivery, takes_headers, out),
                }
                out.len() < enough
            },
        )
    }

    /// Returns whether the connection ends after these lines.
    fn add_control(&self, out: &mut Vec<u8>, more: bool, passed_over: &mut usize) -> bool {
        let mut lines = self.control.lines.lock();
        if !lines.bytes.is_empty() {
            *passed_over += out.len().max(SHORTEST_WRITE);
            if !more || lines.is_last || *passed_over > CONTROL_PATIENCE {
                out.extend(lines.take());
                *passed_over = 0;
                self.control.taken.notify_one();
            }
        }
        lines.is_last
    }
}

#[inline(always)]
fn put(sid: &[u8], message: Message<'_>, takes_headers: bool, out: &mut Vec<u8>) {
    let Message { subject, reply, headers, payload } = message;
    if subject.len() > 32 || sid.len() > 8 || !reply.is_empty() || !headers.is_empty() {
        return put_any(sid, message, takes_headers, out);
    }
    let mut number = itoa::Buffer::new();
    let size = number.format(payload.len() as u32).as_bytes();
    short::append_within::<64>(out, |line| {
        let mut len = 0;
        len = short::copy_at(line, len, b"MSG ");
        len = short::copy_at(line, len, subject);
        len = short::copy_at(line, len, b" ");
        len = short::copy_at(line, len, sid);
        len = short::copy_at(line, len, b" ");
        len = short::copy_at(line, len, size);
        short::copy_at(line, len, b"\r\n")
    });
    out.extend_from_slice(payload);
    out.extend_from_slice(b"\r\n");
}

#[inline(never)]
fn put_any(sid: &[u8], message: Message<'_>, takes_headers: bool, out: &mut Vec<u8>) {
    let headers = if takes_headers { message.headers } else { &[] };
    let mut number = itoa::Buffer::new();
    if !headers.is_empty() {
        out.push(b'H');
    }
    out.extend_from_slice(b"MSG ");
    short::append(out, message.subject);
    out.push(b' ');
    short::append(out, sid);
    out.push(b' ');
    if !message.reply.is_empty() {
        out.extend_from_slice(message.reply);
        out.push(b' ');
    }
    if !headers.is_empty() {
        out.extend_from_slice(number.format(headers.len()).as_bytes());
        out.push(b' ');
    }
    short::append(out, number.format((headers.len() + message.payload.len()) as u32).as_bytes());
    out.extend_from_slice(b"\r\n");
    if !headers.is_empty() {
        out.extend_from_slice(headers);
    }
    out.extend_from_slice(message.payload);
    out.extend_from_slice(b"\r\n");
}

/// The reply subject is for the acknowledgement, so the publisher's moves to a header.
#[inline(never)]
fn put_acknowledged(delivery: &Delivery<'_>, takes_headers: bool, out: &mut Vec<u8>) {
    let (mut message, mut block) = (delivery.message, Vec::new());
    if !message.reply.is_empty() || delivery.repeats > 0 {
        block.extend_from_slice(message.headers);
        if !message.reply.is_empty() {
            headers::append(&mut block, "Reply-To", message.reply);
        }
        if delivery.repeats > 0 {
            let deliveries = (u64::from(delivery.repeats) + 1).to_string();
            headers::append(&mut block, "Tickwell-Redelivered", b"true");
            headers::append(&mut block, "Tickwell-Deliveries", deliveries.as_bytes());
        }
        message.headers = &block;
    }
    let mut reply = smallvec::SmallVec::<[u8; 48]>::new();
    if let Ack::By(number) = delivery.ack {
        reply.extend_from_slice(ACK_PREFIX);
        for part in [delivery.session.id, delivery.session.slot.into()] {
            reply.extend_from_slice(itoa::Buffer::new().format(part).as_bytes());
            reply.push(b'.');
        }
        reply.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    }
    put_any(delivery.tag, Message { reply: &reply, ..message }, takes_headers, out);
}
