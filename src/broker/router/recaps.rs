//! How often publishers are asked for an image, and the requests that wait for one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::reply::ReplyPath;
use crate::broker::record::Pattern;
use crate::cache::Image;
use crate::clock::Millis;
use crate::market::Encoding;
use crate::market::view::View;

/// The least time between two requests for one subject.
const SPACING: Millis = 1000;
/// An unanswered request is repeated at doubling intervals, up to this many doublings.
const MAX_DOUBLINGS: u8 = 6;
/// Subjects asked for within one `SPACING`.
const MAX_ASKED: usize = 20_000;
/// How long a `$GET` waits for a recap: less than the shortest default timeout of the stock clients.
const PATIENCE: Millis = 350;
const MAX_WAITING: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    Now,
    Recently,
    NobodyListens,
    TooMany,
}

/// A `$GET` that found no image.
pub struct Waiter {
    pub subject: Pattern,
    pub reply: ReplyPath,
    pub format: Option<Encoding>,
    pub view: Option<Arc<View>>,
    /// An image has come since it asked.
    pub has_image: bool,
    until: Millis,
}

#[derive(Default)]
pub struct Recaps {
    asked: Mutex<HashMap<Box<[u8]>, Millis>>,
    waiters: Mutex<Waiters>,
    waiter_count: AtomicUsize,
    listener_arrived: AtomicU64,
}

#[derive(Default)]
struct Waiters {
    by_subject: HashMap<Pattern, Vec<Waiter>>,
    /// Their images have come, or their time is up.
    to_answer: VecDeque<Waiter>,
}

impl Recaps {
    pub fn listener_arrived(&self, now: Millis) {
        self.listener_arrived.store(now, Relaxed);
    }

    /// Whether it is time to ask again for a suspect image.
    pub fn is_due(&self, image: &Image, now: Millis) -> bool {
        image.asked < self.listener_arrived.load(Relaxed)
            || now >= image.asked + (SPACING << image.times_asked.min(MAX_DOUBLINGS))
    }

    /// Notes a request for `subject`, unless it would be too soon or one too many.
    pub fn note_request(&self, subject: &[u8], now: Millis) -> Asked {
        let mut asked = self.asked.lock();
        let since = self.listener_arrived.load(Relaxed).max(now.saturating_sub(SPACING) + 1);
        if asked.get(subject).is_some_and(|&at| at >= since) {
            Asked::Recently
        } else if asked.len() >= MAX_ASKED {
            Asked::TooMany
        } else {
            asked.insert(subject.into(), now);
            Asked::Now
        }
    }

    /// Has a `$GET` wait for its subject's next image, unless too many do. The subject's shard
    /// must be locked.
    pub fn wait(
        &self,
        subject: &[u8],
        reply: &ReplyPath,
        format: Option<Encoding>,
        view: Option<Arc<View>>,
        now: Millis,
    ) -> bool {
        if self.waiter_count.load(Relaxed) >= MAX_WAITING {
            return false;
        }
        let subject = Pattern::from_slice(subject);
        let reply = reply.clone();
        let waiter = Waiter {
            subject: subject.clone(),
            reply,
            format,
            view,
            has_image: false,
            until: now + PATIENCE,
        };
        self.waiters.lock().by_subject.entry(subject).or_default().push(waiter);
        self.waiter_count.fetch_add(1, Relaxed);
        true
    }

    /// Notes that a subject has an image. Returns whether anyone was waiting for it.
    pub fn image_arrived(&self, subject: &[u8]) -> bool {
        if self.waiter_count.load(Relaxed) == 0 {
            return false;
        }
        let waiters = &mut *self.waiters.lock();
        let Some(arrived) = waiters.by_subject.remove(subject) else { return false };
        waiters.to_answer.extend(arrived.into_iter().map(|old| Waiter { has_image: true, ..old }));
        true
    }

    /// Forgets old requests, and ends the wait of those who have waited long enough.
    pub fn expire(&self, now: Millis) {
        self.asked.lock().retain(|_, &mut at| now < at + SPACING);
        let Waiters { by_subject, to_answer } = &mut *self.waiters.lock();
        by_subject.retain(|_, waiters| {
            to_answer.extend(waiters.extract_if(.., |waiter| waiter.until <= now));
            !waiters.is_empty()
        });
    }

    pub fn next_to_answer(&self) -> Option<Waiter> {
        let waiter = self.waiters.lock().to_answer.pop_front()?;
        self.waiter_count.fetch_sub(1, Relaxed);
        Some(waiter)
    }
}
