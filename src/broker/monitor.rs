//! A VPN's counters, and its events on their way to the log and to `$EVENT.<kind>`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::clock::{self, Millis};

/// Events of one kind that are raised in one second. The rest are only counted.
const PER_SECOND: u32 = 20;
const RECENT: usize = 256;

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

#[derive(Clone, Debug)]
pub struct Raised {
    /// Rises by one with each event of the VPN.
    pub number: u64,
    pub time: Millis,
    pub kind: &'static str,
    /// Occurrences of this kind so far, raised or not.
    pub total: u64,
    /// A JSON object.
    pub detail: Value,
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
    kinds: BTreeMap<&'static str, Tally>,
    limits: BTreeMap<&'static str, u64>,
    unsent: Vec<Raised>,
    recent: VecDeque<Raised>,
    raised: u64,
}

#[derive(Default)]
pub struct Monitor {
    counters: [AtomicU64; Counter::ALL.len()],
    events: Mutex<Events>,
}

impl Monitor {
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
    pub fn take_unsent(&self, now: Millis) -> Vec<Raised> {
        let mut events = self.events.lock();
        let over =
            events.kinds.iter_mut().filter(|(_, t)| t.suppressed > 0 && t.second < now / 1000);
        let summaries: Vec<_> =
            over.map(|(&kind, t)| (kind, t.total, std::mem::take(&mut t.suppressed))).collect();
        for (kind, total, suppressed) in summaries {
            events.push(now, kind, total, json!({"suppressed": suppressed}));
        }
        std::mem::take(&mut events.unsent)
    }

    /// The latest events, oldest first.
    pub fn recent(&self) -> Vec<Raised> {
        self.events.lock().recent.iter().cloned().collect()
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
        let event = Raised { number: self.raised, time, kind, total, detail };
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(event.clone());
        self.unsent.push(event);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_limited_but_its_total_is_exact() {
        let monitor = Monitor::default();
        (0..100_000).for_each(|_| monitor.raise_many("drop", 2, || json!({})));
        let events = monitor.take_unsent(clock::now() + 1000);
        assert!(events.len() < 1000);
        assert_eq!(events.last().unwrap().total, 200_000);
    }
}
