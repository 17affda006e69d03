//! Which histories a question is about, and whether they have its time.

use std::sync::Arc;

use crate::broker::monitor::Counter;
use crate::broker::refusal::Refusal;
use crate::broker::shared::Shared;
use crate::clock::{self, Micros};
use crate::moment::{self, Moment};
use crate::store::history::{History, Snapshot};
use crate::subject;

/// A time that is less far ahead is taken for now, since a client's clock may be a little fast.
const MAX_AHEAD: Micros = 1_000_000;

/// A pattern's histories, and a stretch of time that they keep.
#[derive(Clone)]
pub struct Span {
    /// Each with the number of its cache.
    pub histories: Vec<(usize, Arc<History>)>,
    pub from: Micros,
    /// `None` has no end.
    pub to: Option<Micros>,
}

impl Span {
    /// Refuses a `from` that is not kept. One that lies in a hole is refused only if there is no `to`.
    pub fn of(
        shared: &Shared,
        pattern: &[u8],
        from: Moment,
        to: Option<Moment>,
    ) -> Result<Self, Refusal> {
        let mut span = Self { histories: histories_of(shared, pattern)?, from: 0, to: None };
        let snapshots = span.snapshots();
        let now = snapshots.iter().map(Snapshot::now).min().unwrap_or(0);
        let earliest =
            snapshots.iter().map(|it| it.kept_from().unwrap_or(now)).max().unwrap_or(now);
        let asked = from.resolve(earliest, now);
        span.from = asked.min(now);
        span.to = to.map(|to| to.resolve(earliest, now).min(now));
        let hole = snapshots.iter().find_map(|it| it.hole_at(span.from)).filter(|_| to.is_none());
        let refusal =
            |why: String| Err(Refusal::NoHistory(format!("{} {why}", moment::text(asked))));
        if asked < earliest {
            refusal(format!(
                "is not kept; history begins at {}, which \"earliest\" stands for",
                moment::text(earliest)
            ))
        } else if asked > now + MAX_AHEAD {
            refusal(format!("is yet to come; it is {}", moment::text(now)))
        } else if let Some(hole) = hole {
            refusal(format!(
                "lies in a gap, from {} to {}",
                moment::text(hole.from),
                moment::text(hole.to)
            ))
        } else if span.to.is_some_and(|to| to < span.from) && from != Moment::Earliest {
            Err(Refusal::BadRequest("to is before from".into()))
        } else if span.to.is_some_and(|to| to < span.from) {
            Err(Refusal::NoHistory(format!("history begins only at {}", moment::text(earliest))))
        } else {
            shared.monitor.add(Counter::HistoryRequests, 1);
            Ok(span)
        }
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        let now = clock::micros();
        self.histories.iter().map(|(_, history)| history.snapshot(now)).collect()
    }
}

/// Every cache that may hold a subject of the pattern must keep history.
fn histories_of(shared: &Shared, pattern: &[u8]) -> Result<Vec<(usize, Arc<History>)>, Refusal> {
    let caches = &shared.caches;
    let overlaps = |own: &String| subject::overlap(own.as_bytes(), pattern);
    let is_concerned = |&number: &usize| match subject::is_literal(pattern) {
        true => caches.finder().find(pattern) == Some(number),
        false => caches.patterns_of(number).iter().any(overlaps),
    };
    let with_history = |number: usize| match shared.history_of(number) {
        Some(history) => Ok((number, history.clone())),
        None => {
            Err(Refusal::NoHistory(format!("cache.{}.history is off", caches.all[number].name)))
        }
    };
    let histories: Vec<_> =
        (0..caches.all.len()).filter(is_concerned).map(with_history).collect::<Result<_, _>>()?;
    match histories.is_empty() {
        true => Err(Refusal::NoHistory(format!("no cache holds {}", subject::text(pattern)))),
        false => Ok(histories),
    }
}
