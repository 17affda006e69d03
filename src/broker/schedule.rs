//! What the broker does at set times of the wall clock: `clear_at`, and the audit file's tallies.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::vpn::Vpn;
use crate::clock::{self, Micros, Millis};

const HOUR: Micros = 3_600_000_000;
/// A wait looks at the clock this often, since that may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

async fn off_routing_threads(work: impl FnOnce() + Send + 'static) {
    if let Err(error) = tokio::task::spawn_blocking(work).await
        && error.is_panic()
    {
        std::panic::resume_unwind(error.into_panic());
    }
}

/// Removes the saved images that are from before their cache's last `clear_at`. This walks the caches.
pub fn clear_missed(vpn: &Vpn) {
    for (number, cache) in vpn.caches().all.iter().enumerate() {
        if let Some(daily) = &cache.settings.clear_at {
            clear(vpn, number, daily.last(Timestamp::now()).as_millisecond().max(0) as Millis);
        }
    }
}

/// Removes a cache's images whose last message came before `time`.
fn clear(vpn: &Vpn, number: usize, time: Millis) {
    let cleared = &vpn.caches().all[number];
    let images =
        vpn.remove_images(|cache, image| std::ptr::eq(cache, cleared) && image.updated < time);
    if images > 0 {
        vpn.monitor().raise("cleared", || json!({"cache": cleared.name, "images": images}));
    }
}

/// Runs until it is dropped, unless no cache has `clear_at`.
pub async fn clear_daily(vpn: &Arc<Vpn>) {
    let each = vpn.caches().all.iter().enumerate().map(async |(number, cache)| {
        let Some(daily) = &cache.settings.clear_at else { return };
        let started = Timestamp::from_millisecond(vpn.resources.started as i64).unwrap_or_default();
        let mut due = daily.next(started);
        loop {
            while let Ok(left) = Duration::try_from(due.duration_since(Timestamp::now())) {
                tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
            }
            let vpn = vpn.clone();
            off_routing_threads(move || clear(&vpn, number, Millis::MAX)).await;
            due = daily.next(Timestamp::now().max(due));
        }
    });
    futures_util::future::join_all(each).await;
}

/// Runs until it is dropped, unless there is no audit file.
pub async fn tally_hourly(vpns: &[Arc<Vpn>]) {
    while vpns.iter().any(|vpn| vpn.audit.is_some()) {
        let now = clock::micros();
        let until = (now + 1).next_multiple_of(HOUR);
        tokio::time::sleep(Duration::from_micros(until - now)).await;
        let connections = Vec::from_iter(vpns.iter().flat_map(|vpn| vpn.connections()));
        let tally = move || {
            connections.iter().flat_map(|it| &it.ledger).for_each(|ledger| ledger.tally(until))
        };
        off_routing_threads(tally).await;
    }
}
