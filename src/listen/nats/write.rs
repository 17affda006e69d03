//! A connection's deliveries and control lines, on their way to its socket.

use std::io;
use std::pin::Pin;
use std::task::{Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::buffer;
use crate::broker::{ACK_PREFIX, Ack, Broker, Delivery, Message, Outbox, headers};
use crate::{clock, short};

/// With this many bytes of control lines unsent, the connection's commands wait.
const MAX_CONTROL_BYTES: usize = 1 << 20;
/// Writes that a control line lets go ahead of it. A PONG thus follows what was in memory when its
/// PING came, which is what clients flush by, but a long backlog cannot make it seem lost.
const CONTROL_PATIENCE: u32 = 16;

/// Lines from the reading half, such as PONG.
pub struct Control<'a> {
    outbox: &'a Outbox,
    lines: Mutex<Lines>,
    taken: Notify,
}

#[derive(Default)]
struct Lines {
    bytes: Vec<u8>,
    is_last: bool,
    has_no_writer: bool,
}

impl<'a> Control<'a> {
    pub fn new(outbox: &'a Outbox) -> Self {
        Self { outbox, lines: Mutex::default(), taken: Notify::new() }
    }

    pub fn send(&self, line: &[u8]) {
        let mut lines = self.lines.lock();
        if !lines.has_no_writer {
            lines.bytes.extend_from_slice(line);
        }
        self.outbox.wake();
    }

    /// Sends a line, after which the writer ends.
    pub fn finish(&self, line: &[u8]) {
        self.lines.lock().is_last = true;
        self.send(line);
    }

    pub fn discard_from_now(&self) {
        *self.lines.lock() = Lines { has_no_writer: true, ..Lines::default() };
        self.taken.notify_one();
    }

    pub async fn room(&self) {
        while self.lines.lock().bytes.len() > MAX_CONTROL_BYTES {
            self.taken.notified().await;
        }
    }
}

pub struct Writer<'a, W> {
    pub sink: W,
    pub control: &'a Control<'a>,
    /// The client takes headers.
    pub headers: bool,
    pub broker: &'a Broker,
}

impl<W: AsyncWrite + Unpin> Writer<'_, W> {
    pub async fn run(mut self) -> io::Result<()> {
        let (outbox, mut passed_over) = (self.control.outbox, 0);
        loop {
            outbox.set_writable(true);
            let mut out = buffer::borrow();
            let more = self.gather(&mut out);
            let is_last = self.add_control(&mut out, more, &mut passed_over);
            self.send(out).await?;
            if is_last {
                return self.sink.shutdown().await;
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
        let (enough, now) = ((share as usize).clamp(4096, buffer::SIZE), clock::now());
        while let Some(session) = self.control.outbox.next_ready(now) {
            let more = session.pull(now, |delivery| {
                match delivery.ack {
                    Ack::Never => put(delivery.tag, delivery.message, self.headers, out),
                    _ => put_acknowledged(session.id, &delivery, self.headers, out),
                }
                out.len() < enough
            });
            if more {
                session.requeue();
                return true;
            }
        }
        false
    }

    /// Returns whether the connection ends after these lines.
    fn add_control(&self, out: &mut Vec<u8>, more: bool, passed_over: &mut u32) -> bool {
        let mut lines = self.control.lines.lock();
        if !lines.bytes.is_empty() {
            *passed_over += 1;
            if !more || lines.is_last || *passed_over > CONTROL_PATIENCE {
                out.extend(std::mem::take(&mut lines.bytes));
                *passed_over = 0;
                self.control.taken.notify_one();
            }
        }
        lines.is_last
    }

    async fn send(&mut self, mut out: Vec<u8>) -> io::Result<()> {
        let (outbox, mut sent) = (self.control.outbox, 0);
        std::future::poll_fn(|context| {
            let mut write = || {
                while sent < out.len() {
                    match ready!(Pin::new(&mut self.sink).poll_write(context, &out[sent..]))? {
                        0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                        len => sent += len,
                    }
                }
                Pin::new(&mut self.sink).poll_flush(context)
            };
            let written = write();
            outbox.set_writable(written.is_ready());
            if written.is_pending() && out.capacity() > 2 * (out.len() - sent) {
                buffer::keep_only(&mut out, std::mem::take(&mut sent));
            }
            written
        })
        .await?;
        buffer::give_back(out);
        Ok(())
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
fn put_acknowledged(session: u64, delivery: &Delivery<'_>, takes_headers: bool, out: &mut Vec<u8>) {
    let (mut message, mut block) = (delivery.message, Vec::new());
    if !message.reply.is_empty() || delivery.redelivered {
        block.extend_from_slice(message.headers);
        if !message.reply.is_empty() {
            headers::append(&mut block, "Reply-To", message.reply);
        }
        if delivery.redelivered {
            headers::append(&mut block, "Tickwell-Redelivered", b"true");
        }
        message.headers = &block;
    }
    let mut reply = smallvec::SmallVec::<[u8; 48]>::new();
    if let Ack::By(number) = delivery.ack {
        reply.extend_from_slice(ACK_PREFIX);
        reply.extend_from_slice(itoa::Buffer::new().format(session).as_bytes());
        reply.push(b'.');
        reply.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    }
    put_any(delivery.tag, Message { reply: &reply, ..message }, takes_headers, out);
}
