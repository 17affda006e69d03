//! A VPN's counters, and its events on their way to the log and to `$EVENT.<kind>`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::report::EventReport;
use crate::clock::{self, Millis};

/// Events of one kind that are raised in one second. The rest are only counted.
const PER_SECOND: u32 = 20;
/// Events of each kind that are kept of this node, and as many of the other nodes together. It
/// leaves room for a thousand beside the summaries.
const KEPT: usize = 1100;
/// More kinds than the broker has. The rest of what a bus brings is not kept.
const MAX_KINDS: usize = 32;

macro_rules! counters {
    ($($counter:ident $name:literal $help:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter { $(#[doc = $help] $counter,)* }

        impl Counter {
            /// Each counter with its name and its meaning.
            pub const ALL: &[(Self, &str, &str)] = &[$((Self::$counter, $name, $help),)*];
        }
    };
}

counters! {
    MessagesIn "messages_in" "Messages published.",
    BytesIn "bytes_in" "Payload bytes published.",
    MessagesOut "messages_out" "Messages delivered.",
    BytesOut "bytes_out" "Payload bytes delivered.",
    Dropped "messages_dropped" "Messages dropped from or before a session's queue.",
    Spilled "messages_spilled" "Messages written to a disk queue.",
    Conflated "messages_conflated" "Messages held back to be merged with others.",
    SpillErrors "spill_errors" "Failed writes and reads of disk queues.",
    PublisherWaits "publisher_waits" "Times that a publisher waited for a slow session.",
    PublisherWaitMillis "publisher_wait_milliseconds" "Time that publishers waited for slow sessions.",
    Unreadable "messages_unreadable" "Messages on cached subjects that could not be read.",
    Discarded "messages_discarded" "Messages on cached subjects that the cache did not apply.",
    Duplicates "messages_duplicate" "Repeats, and copies from a second line, that the cache did not apply.",
    TurnedSuspect "subjects_turned_suspect" "Times that a subject turned suspect.",
    CacheHits "cache_hits" "Requests for one image that got it.",
    CacheMisses "cache_misses" "Requests for one image that got no data.",
    HistoryRequests "history_requests" "Questions to history, and subscriptions that begin there.",
    HistoryHoles "history_holes" "Times that history stopped recording.",
    RecapRequests "recap_requests" "Recaps asked of publishers.",
    Connections "connections_accepted" "Connections that logged in.",
    ProtocolErrors "protocol_errors" "Connections closed for a malformed frame.",
    Denied "requests_refused" "Publishes and subscriptions refused for their form or their rights.",
    LoginsRefused "logins_refused" "Logins that were refused.",
    BusIn "bus_messages_in" "Messages taken from the bus.",
    BusOut "bus_messages_out" "Messages sent to the bus.",
    BusUnsent "bus_messages_unsent" "Messages that could not be sent to the bus.",
    BusRefused "bus_messages_refused" "Malformed or forged messages and copies from the bus.",
    BusUntaken "bus_messages_untaken" "Messages for a queue group that no member on this node could take.",
    BusLosses "bus_losses" "Times that a cache instance may have lost messages on the bus.",
    BusCopied "bus_images_copied" "Images copied from peers.",
}

/// The latest events of each kind, so that a storm of one pushes out no other.
#[derive(Default)]
struct Recent(BTreeMap<String, VecDeque<Arc<EventReport>>>);

impl Recent {
    fn keep(&mut self, event: Arc<EventReport>) {
        if self.0.len() == MAX_KINDS && !self.0.contains_key(&event.kind) {
            return;
        }
        let of_kind = self.0.entry(event.kind.clone()).or_default();
        if of_kind.len() == KEPT {
            of_kind.pop_front();
        }
        of_kind.push_back(event);
    }
}

#[derive(Default)]
struct Tally {
    total: u64,
    second: u64,
    raised_in_second: u32,
    suppressed: u64,
}

#[derive(Default)]
struct Events {
    node: String,
    kinds: BTreeMap<&'static str, Tally>,
    limits: BTreeMap<&'static str, u64>,
    unsent: Vec<Arc<EventReport>>,
    raised: u64,
}

pub struct Monitor {
    counters: [AtomicU64; Counter::ALL.len()],
    events: Mutex<Events>,
    /// Apart from `events`, so that a report holds up nobody who raises one. This lock comes first.
    recent: Mutex<Recent>,
    heard: Mutex<Recent>,
}

impl Monitor {
    pub fn new(node: &str) -> Self {
        let events = Mutex::new(Events { node: node.into(), ..Events::default() });
        Self {
            counters: Default::default(),
            events,
            recent: Mutex::default(),
            heard: Mutex::default(),
        }
    }

    #[inline]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.counters[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    /// Raises an event, or only counts it past the rate limit. This does no I/O.
    pub fn raise(&self, kind: &'static str, detail: impl FnOnce() -> Value) {
        self.raise_many(kind, 1, detail);
    }

    /// Raises one event for `count` occurrences.
    pub fn raise_many(&self, kind: &'static str, count: u64, detail: impl FnOnce() -> Value) {
        let (now, mut events) = (clock::now(), self.events.lock());
        let tally = events.kinds.entry(kind).or_default();
        tally.total += count;
        if tally.second != now / 1000 {
            (tally.second, tally.raised_in_second) = (now / 1000, 0);
        }
        if tally.raised_in_second == PER_SECOND {
            tally.suppressed += count;
            return;
        }
        tally.raised_in_second += 1;
        let total = tally.total;
        events.push(now, kind, total, detail());
    }

    /// Counts a refusal at the named limit, and raises an event for it.
    pub fn limit(&self, limit: &'static str, detail: impl FnOnce() -> Value) {
        *self.events.lock().limits.entry(limit).or_default() += 1;
        self.raise("limit", || {
            let mut detail = detail();
            detail["limit"] = limit.into();
            detail
        });
    }

    /// The events to publish, with a summary for each kind that was over its limit a moment ago.
    pub fn take_unsent(&self, now: Millis) -> Vec<Arc<EventReport>> {
        let mut recent = self.recent.lock();
        let mut events = self.events.lock();
        let over =
            events.kinds.iter_mut().filter(|(_, t)| t.suppressed > 0 && t.second < now / 1000);
        let summaries: Vec<_> =
            over.map(|(&kind, t)| (kind, t.total, std::mem::take(&mut t.suppressed))).collect();
        for (kind, total, suppressed) in summaries {
            events.push(now, kind, total, json!({"suppressed": suppressed}));
        }
        events.unsent.iter().for_each(|event| recent.keep(event.clone()));
        std::mem::take(&mut events.unsent)
    }

    /// Keeps an event of another node.
    pub fn keep_heard(&self, event: EventReport) {
        self.heard.lock().keep(Arc::new(event));
    }

    /// The events that are kept, of one kind or of all, in no order.
    pub fn recent(&self, kind: Option<&str>) -> Vec<Arc<EventReport>> {
        let is_wanted = |other: &str| kind.is_none_or(|kind| kind == other);
        let copy = |recent: &Recent, to: &mut Vec<_>| {
            to.extend(
                recent
                    .0
                    .iter()
                    .filter(|(kind, _)| is_wanted(kind))
                    .flat_map(|(_, events)| events)
                    .cloned(),
            );
        };
        let recent = self.recent.lock();
        let mut found = self.events.lock().unsent.clone();
        found.retain(|event| is_wanted(&event.kind));
        copy(&recent, &mut found);
        drop(recent);
        copy(&self.heard.lock(), &mut found);
        found
    }

    pub fn event_totals(&self) -> BTreeMap<String, u64> {
        self.events.lock().kinds.iter().map(|(&kind, tally)| (kind.into(), tally.total)).collect()
    }

    pub fn limit_totals(&self) -> BTreeMap<String, u64> {
        self.events.lock().limits.iter().map(|(&limit, &total)| (limit.into(), total)).collect()
    }
}

impl Events {
    fn push(&mut self, time: Millis, kind: &'static str, total: u64, detail: Value) {
        self.raised += 1;
        let (kind, node) = (kind.into(), self.node.clone());
        self.unsent.push(Arc::new(EventReport {
            kind,
            node,
            number: self.raised,
            unix_ms: time,
            total,
            detail,
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_limited_but_its_total_is_exact() {
        let monitor = Monitor::new("a");
        (0..100_000).for_each(|_| monitor.raise_many("drop", 2, || json!({})));
        let events = monitor.take_unsent(clock::now() + 1000);
        assert!(events.len() < 1000);
        assert_eq!(events.last().unwrap().total, 200_000);
    }

    #[test]
    fn a_storm_of_one_kind_pushes_out_only_its_own_oldest() {
        let monitor = Monitor::new("a");
        monitor.raise("suspect", || json!({}));
        for total in 1..=5000 {
            monitor.events.lock().push(0, "refused", total, json!({}));
            monitor.take_unsent(0);
        }
        assert_eq!(monitor.recent(Some("suspect")).len(), 1);
        let totals = monitor.recent(Some("refused")).into_iter().map(|event| event.total);
        assert!(totals.eq(3901..=5000));
    }
}
