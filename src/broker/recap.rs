//! Asking publishers for an image, and the requests that wait for it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::json;

use super::Vpn;
use super::access::RECAP_PREFIX;
use super::batch::{Batch, Outlet};
use super::monitor::Counter;
use super::record::Message;
use super::requests::ReplyPath;
use super::session::{Renderings, Touched};
use crate::cache::{Image, Locked, Serving};
use crate::clock::Millis;
use crate::market::Encoding;
use crate::subject;

/// The least time between two requests for one subject.
const SPACING: Millis = 1000;
/// An unanswered request is repeated at doubling intervals, up to this many doublings.
const MAX_DOUBLINGS: u8 = 6;
/// Subjects asked for within one `SPACING`.
const MAX_ASKED: usize = 20_000;
/// How long a `$GET` waits for a recap: less than the shortest default timeout of the stock clients.
const PATIENCE: Millis = 350;
const MAX_WAITING: usize = 65_536;

struct Waiter {
    reply: ReplyPath,
    format: Option<Encoding>,
    until: Millis,
}

#[derive(Default)]
pub struct Recaps {
    asked: Mutex<HashMap<Box<[u8]>, Millis>>,
    waiting: Mutex<HashMap<Box<[u8]>, Vec<Waiter>>>,
    waiting_count: AtomicUsize,
    listener_arrived: AtomicU64,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    Now,
    Recently,
    NobodyListens,
    TooMany,
}

impl Batch<'_> {
    /// Publishes on `$RECAP.<subject>`, unless that is pointless or too soon.
    pub fn ask_for_recap(&mut self, subject: &[u8], why: &str) -> Asked {
        let Outlet { vpn, routes, now, .. } = self.outlet;
        let (request, mut heard) = ([RECAP_PREFIX, subject].concat(), false);
        routes.subscriptions.matches_by_name(&request, &mut |node| {
            heard |= node.all().any(|subscription| subscription.wants(&request, 0));
        });
        if !heard {
            return Asked::NobodyListens;
        }
        {
            let mut asked = vpn.recaps.asked.lock();
            let since =
                vpn.recaps.listener_arrived.load(Relaxed).max(now.saturating_sub(SPACING) + 1);
            if asked.get(subject).is_some_and(|&at| at >= since) {
                return Asked::Recently;
            } else if asked.len() >= MAX_ASKED {
                vpn.monitor().limit("recap_requests", || json!({}));
                return Asked::TooMany;
            }
            asked.insert(subject.into(), now);
        }
        vpn.monitor().add(Counter::RecapRequests, 1);
        let body = json!({"subject": subject::text(subject), "reason": why}).to_string();
        // It is the broker that asks, so no-echo does not hide it from the connection that caused it.
        let publisher = std::mem::take(&mut self.outlet.touched.connection);
        self.announce(Message::new(&request, body.as_bytes()));
        self.outlet.touched.connection = publisher;
        Asked::Now
    }
}

impl Outlet<'_> {
    /// Has a `$GET` wait for its subject's next image. The subject's shard must be locked.
    pub fn wait_for_image(
        &self,
        subject: &[u8],
        reply: &ReplyPath,
        format: Option<Encoding>,
    ) -> bool {
        let recaps = &self.vpn.recaps;
        if recaps.waiting_count.load(Relaxed) >= MAX_WAITING {
            self.vpn.monitor().limit("pending_requests", || json!({}));
            return false;
        }
        let waiter = Waiter { reply: reply.clone(), format, until: self.now + PATIENCE };
        recaps.waiting.lock().entry(subject.into()).or_default().push(waiter);
        recaps.waiting_count.fetch_add(1, Relaxed);
        true
    }

    pub fn answer_waiting(&self, locked: &Locked<'_>, slot: usize, made: &mut Renderings) {
        let recaps = &self.vpn.recaps;
        let Some(image) = locked.image(slot).filter(|_| recaps.waiting_count.load(Relaxed) > 0)
        else {
            return;
        };
        let waiters = recaps.waiting.lock().remove(image.subject()).unwrap_or_default();
        recaps.waiting_count.fetch_sub(waiters.len(), Relaxed);
        for Waiter { reply, format, .. } in waiters {
            self.vpn.monitor().add(Counter::CacheHits, 1);
            let image =
                made.image(locked.cache, image, Serving { format, as_recap: false }).message;
            reply.send(image.headers, image.payload);
        }
    }
}

impl Vpn {
    /// Forgets old requests, and tells those who have waited long enough that there is no data.
    pub(super) fn expire_recaps(&self, now: Millis) {
        self.recaps.asked.lock().retain(|_, &mut at| now < at + SPACING);
        let (mut expired, mut touched) = (Vec::new(), Touched::default());
        self.recaps.waiting.lock().retain(|subject, waiters| {
            let late = waiters.extract_if(.., |waiter| waiter.until <= now);
            expired.extend(late.map(|waiter| (subject.clone(), waiter.reply)));
            !waiters.is_empty()
        });
        self.recaps.waiting_count.fetch_sub(expired.len(), Relaxed);
        for (subject, reply) in expired {
            self.monitor().add(Counter::CacheMisses, 1);
            reply.send_no_data(&subject, &mut touched);
        }
    }
}
