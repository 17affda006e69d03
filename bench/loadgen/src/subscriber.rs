//! One subscribing connection, and the check of each message that it gets.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::feed::Feed;
use crate::options::Options;
use crate::wire::{self, Delivery, Frame, Reader};

const EVENTS: &[u8] = b"$SUB.event";

/// What a subscriber's thread shares with the publisher's.
#[derive(Default)]
pub struct Progress {
    pub delivered: AtomicU64,
    /// The count for which the publisher is waiting, or 0.
    pub awaited: AtomicU64,
}

/// When each message of a paced feed is due.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub start: Instant,
    pub rate: u64,
}

impl Schedule {
    pub fn due(self, number: u64) -> Instant {
        self.start + Duration::from_nanos(number * 1_000_000_000 / self.rate)
    }

    pub fn due_by(self, now: Instant) -> u64 {
        ((now - self.start).as_nanos() * u128::from(self.rate) / 1_000_000_000) as u64 + 1
    }
}

#[derive(Default)]
pub struct Timings {
    pub latencies_us: Vec<f32>,
    pub longest_silence: Duration,
}

/// Knows the message that each subscription of a connection must get next.
struct Checker<'a> {
    feed: &'a dyn Feed,
    is_wildcard: bool,
    /// Message numbers, by sid.
    next: Vec<u64>,
    scratch: Vec<u8>,
}

impl<'a> Checker<'a> {
    fn new(feed: &'a dyn Feed, watchlist: Option<&[usize]>) -> Self {
        let next = match watchlist {
            Some(subjects) => subjects.iter().map(|&subject| feed.first_on(subject)).collect(),
            None => vec![0],
        };
        Self { feed, is_wildcard: watchlist.is_none(), next, scratch: Vec::new() }
    }

    /// Returns the number of the message, if it is the right one.
    fn check(&mut self, got: &Delivery) -> Result<u64> {
        let next = self.next.get_mut(got.sid).context("a message for an unknown subscription")?;
        let number = *next;
        let expected = self.feed.message(number, &mut self.scratch);
        let subject = &self.feed.subjects()[expected.subject];
        if got.subject != subject.as_bytes() || got.payload != expected.payload {
            bail!(
                "message {number} is {subject} {:.300}, but there came {} {:.300}",
                String::from_utf8_lossy(expected.payload),
                got.subject.escape_ascii(),
                String::from_utf8_lossy(got.payload),
            );
        }
        let is_suspect = !got.headers.is_empty() && contains(got.headers, b"suspect");
        ensure!(!is_suspect, "message {number} on {subject} is marked suspect");
        *next = if self.is_wildcard { number + 1 } else { self.feed.next_on_subject(number) };
        Ok(number)
    }
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

pub struct Subscriber<'a> {
    socket: TcpStream,
    reader: Reader,
    checker: Checker<'a>,
    /// How long it stops reading, once the feed has run for a second.
    pub stall: Option<Duration>,
}

impl<'a> Subscriber<'a> {
    /// Subscribes to the subjects of `watchlist`, or else to all. Returns once the server has the
    /// subscriptions, and has sent whatever images an earlier run left.
    pub fn join(
        options: &Options,
        feed: &'a dyn Feed,
        watchlist: Option<&[usize]>,
    ) -> Result<Self> {
        let patience = Duration::from_secs(options.patience.get());
        let (mut socket, mut reader) = wire::connect(options.port, patience)?;
        let patterns = match watchlist {
            Some(subjects) => subjects.iter().map(|&at| feed.subjects()[at].clone()).collect(),
            None => vec![format!("{}.>", options.prefix())],
        };
        let words = options.options.as_deref();
        let through = words.map_or(String::new(), |words| format!("$SUB.{words}."));
        let mut commands = String::new();
        for (sid, pattern) in patterns.iter().enumerate() {
            commands += &format!("SUB {through}{pattern} {sid}\r\n");
        }
        socket.write_all((commands + "PING\r\n").as_bytes())?;

        let has_images = words.is_some_and(|words| words.split(',').any(|word| word == "image"));
        let last_event: &[u8] = if has_images { b"\"end-of-images\"" } else { b"\"start\"" };
        let mut awaited = 1 + if words.is_some() { patterns.len() } else { 0 };
        let deadline = Instant::now() + patience;
        while awaited > 0 {
            ensure!(Instant::now() < deadline, "the subscriptions did not start");
            match reader.frame()? {
                Some(Frame::Pong) => awaited -= 1,
                Some(Frame::Ping) => socket.write_all(b"PONG\r\n")?,
                Some(Frame::Delivery(Delivery { subject: EVENTS, payload, .. })) => {
                    ensure!(!contains(payload, b"\"refused\""), "{}", payload.escape_ascii());
                    awaited -= usize::from(contains(payload, last_event));
                }
                Some(_) => {}
                None => _ = reader.fill()?,
            }
        }
        Ok(Self { socket, reader, checker: Checker::new(feed, watchlist), stall: None })
    }

    /// Checks deliveries until `is_over`.
    pub fn follow(
        &mut self,
        schedule: Option<Schedule>,
        progress: &Progress,
        publisher: &Thread,
        is_over: &AtomicBool,
    ) -> Result<Timings> {
        let began = Instant::now();
        let mut timings = Timings::default();
        let mut last_read = began;
        let mut delivered = 0;
        while !is_over.load(SeqCst) {
            if !self.reader.fill()? {
                continue;
            }
            let now = Instant::now();
            timings.longest_silence = timings.longest_silence.max(now - last_read);
            last_read = now;
            while let Some(frame) = self.reader.frame()? {
                match frame {
                    Frame::Delivery(delivery) => {
                        let number = self.checker.check(&delivery)?;
                        delivered += 1;
                        if let Some(schedule) = schedule {
                            let latency = now - schedule.due(number);
                            timings.latencies_us.push(latency.as_secs_f32() * 1e6);
                        }
                    }
                    Frame::Ping => self.socket.write_all(b"PONG\r\n")?,
                    Frame::Pong | Frame::Info => {}
                }
            }
            progress.delivered.store(delivered, SeqCst);
            if (1..=delivered).contains(&progress.awaited.load(SeqCst)) {
                publisher.unpark();
            }
            if let Some(stall) = self.stall.take_if(|_| now - began >= Duration::from_secs(1)) {
                thread::sleep(stall);
            }
        }
        Ok(timings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::InTurn;

    /// Whether the checker accepts these messages of a feed of three subjects.
    fn accepts(watchlist: Option<&[usize]>, numbers: &[u64], spoil: fn(&mut Delivery)) -> bool {
        let feed = InTurn::raw("load", 3, 32);
        let mut checker = Checker::new(&feed, watchlist);
        let mut scratch = Vec::new();
        numbers.iter().all(|&number| {
            let message = feed.message(number, &mut scratch);
            let subject = feed.subjects()[message.subject].as_bytes();
            let mut delivery = Delivery { subject, sid: 0, headers: b"", payload: message.payload };
            spoil(&mut delivery);
            checker.check(&delivery).is_ok()
        })
    }

    #[test]
    fn a_lost_repeated_or_overtaken_message_fails() {
        assert!(accepts(None, &[0, 1, 2, 3], |_| {}));
        assert!(accepts(Some(&[1]), &[1, 4, 7], |_| {}));
        for numbers in [&[0, 2][..], &[0, 0], &[1, 0], &[3]] {
            assert!(!accepts(None, numbers, |_| {}), "{numbers:?}");
        }
        for numbers in [&[1, 7][..], &[1, 1], &[1, 2]] {
            assert!(!accepts(Some(&[1]), numbers, |_| {}), "{numbers:?}");
        }
    }

    #[test]
    fn a_changed_message_fails() {
        assert!(!accepts(None, &[0], |got| got.payload = &got.payload[..31]));
        assert!(!accepts(None, &[0], |got| got.subject = b"load.S1"));
        assert!(!accepts(None, &[0], |got| got.sid = 1));
        assert!(!accepts(None, &[0], |got| got.headers = b"Tickwell-Cache: suspect"));
    }
}
