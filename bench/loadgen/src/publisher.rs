//! The publishing connection: flat out within a window, or at a set rate.

use std::collections::VecDeque;
use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::feed::Feed;
use crate::options::Options;
use crate::subscriber::{Progress, Schedule};
use crate::wire::{self, Frame, Reader};

const WRITE_BYTES: usize = 256 << 10;
/// How often the publisher looks for the server's PINGs, and for the file of `--until`.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// The subscribers, as the publisher sees them.
pub struct Audience<'a> {
    pub progress: &'a [Progress],
    /// The first so many hold the publisher to its window. The other one stalls.
    pub prompt: usize,
    /// By subject, the subscribers that watch it. With none, all hear everything.
    pub watchers: Option<Vec<Vec<usize>>>,
    /// Set by a subscriber that has failed.
    pub is_over: &'a AtomicBool,
}

impl Audience<'_> {
    /// Waits until each of the first subscribers has had its count of deliveries.
    fn wait_for(&self, counts: &[u64], patience: Duration) -> Result<()> {
        for (index, (progress, &count)) in self.progress.iter().zip(counts).enumerate() {
            let mut seen = 0;
            let mut seen_at = Instant::now();
            progress.awaited.store(count, SeqCst);
            loop {
                let delivered = progress.delivered.load(SeqCst);
                if delivered >= count {
                    break;
                }
                if delivered > seen {
                    seen = delivered;
                    seen_at = Instant::now();
                }
                ensure!(!self.is_over.load(SeqCst), "a subscriber failed");
                ensure!(seen_at.elapsed() < patience, "subscriber {index} got {seen} of {count}");
                thread::park_timeout(LOOK_INTERVAL);
            }
            progress.awaited.store(0, SeqCst);
        }
        Ok(())
    }
}

pub struct Publisher<'a> {
    options: &'a Options,
    feed: &'a dyn Feed,
    audience: Audience<'a>,
    socket: TcpStream,
    reader: Reader,
    patience: Duration,
    frames: Vec<u8>,
    scratch: Vec<u8>,
    pub sent: u64,
    /// By subscriber, the deliveries that the messages sent must cause.
    pub owed: Vec<u64>,
}

impl<'a> Publisher<'a> {
    pub fn connect(
        options: &'a Options,
        feed: &'a dyn Feed,
        audience: Audience<'a>,
    ) -> Result<Self> {
        let patience = Duration::from_secs(options.patience.get());
        let (socket, reader) = wire::connect(options.port, patience)?;
        let mut publisher = Self {
            options,
            feed,
            owed: vec![0; audience.progress.len()],
            audience,
            socket,
            reader,
            patience,
            frames: Vec::new(),
            scratch: Vec::new(),
            sent: 0,
        };
        publisher.flush()?;
        Ok(publisher)
    }

    /// Publishes for as long as the options say, and waits for every delivery.
    pub fn publish(&mut self, schedule: Option<Schedule>) -> Result<()> {
        let secs = self.options.secs;
        let scheduled = schedule.map_or(u64::MAX, |schedule| schedule.rate * secs);
        let total = self.options.count.unwrap_or(u64::MAX).min(scheduled);
        let window = self.options.window.get();
        let began = Instant::now();
        let mut looked = began;
        // For each write that may not have arrived: its first message, and `owed` after it.
        let mut in_flight = VecDeque::new();
        while self.sent < total {
            let now = Instant::now();
            if now - looked >= LOOK_INTERVAL {
                looked = now;
                ensure!(!self.audience.is_over.load(SeqCst), "a subscriber failed");
                self.answer_pings()?;
                if self.options.until.as_ref().is_some_and(|file| file.exists()) {
                    break;
                }
            }
            if let Some(schedule) = schedule {
                self.write_up_to(schedule.due_by(now).min(total))?;
                thread::sleep(schedule.due(self.sent) - Instant::now());
                continue;
            }
            if now - began >= Duration::from_secs(secs) {
                break;
            }
            let first = self.sent;
            let end = (first + window.div_ceil(4)).min(total);
            while let Some((_, owed)) = in_flight.pop_front_if(|(from, _)| end - *from > window) {
                let owed: Vec<u64> = owed;
                self.audience.wait_for(&owed[..self.audience.prompt], self.patience)?;
            }
            self.write_up_to(end)?;
            in_flight.push_back((first, self.owed.clone()));
        }
        if self.audience.watchers.is_some() || self.owed.is_empty() {
            // Nobody may be there to show that the server has read the last messages.
            self.flush()?;
        }
        let stall = Duration::from_secs(self.options.stall_secs.unwrap_or(0));
        self.audience.wait_for(&self.owed, self.patience + stall)
    }

    /// Sends, in one write, the next messages that are numbered below `end`.
    fn write_up_to(&mut self, end: u64) -> Result<()> {
        let subjects = self.feed.subjects();
        self.frames.clear();
        while self.sent < end && self.frames.len() < WRITE_BYTES {
            let message = self.feed.message(self.sent, &mut self.scratch);
            wire::put_publish(&mut self.frames, &subjects[message.subject], message.payload);
            if let Some(watchers) = &self.audience.watchers {
                for &subscriber in &watchers[message.subject] {
                    self.owed[subscriber] += 1;
                }
            }
            self.sent += 1;
        }
        if self.audience.watchers.is_none() {
            self.owed.fill(self.sent);
        }
        Ok(self.socket.write_all(&self.frames)?)
    }

    fn answer_pings(&mut self) -> Result<()> {
        self.socket.set_nonblocking(true)?;
        self.reader.fill()?;
        self.socket.set_nonblocking(false)?;
        self.take_frames().map(drop)
    }

    /// Waits until the server has acted on all that was sent.
    fn flush(&mut self) -> Result<()> {
        self.socket.write_all(b"PING\r\n")?;
        let deadline = Instant::now() + self.patience;
        while !self.take_frames()? {
            ensure!(Instant::now() < deadline, "the server did not answer a PING");
            self.reader.fill()?;
        }
        Ok(())
    }

    /// Answers the PINGs that have been read, and returns whether a PONG has been.
    fn take_frames(&mut self) -> Result<bool> {
        let mut has_pong = false;
        while let Some(frame) = self.reader.frame()? {
            match frame {
                Frame::Ping => self.socket.write_all(b"PONG\r\n")?,
                Frame::Pong => has_pong = true,
                Frame::Info | Frame::Delivery(_) => {}
            }
        }
        Ok(has_pong)
    }
}
