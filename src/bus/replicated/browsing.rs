//! A browser of a replicated queue, which is shown the messages and changes nothing.

use std::sync::Arc;
use std::time::Duration;

use super::bank::Bank;
use super::catalog::Entry;
use super::jetstream::Failure;
use super::kept::Reading;
use super::progress::Out;
use super::seat::{Bell, Seat};
use crate::clock;

/// How often a browser that has seen everything looks for more, unless it asks.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Runs until the browser leaves.
pub async fn browse(bank: &Bank, entry: Arc<Entry>, seat: &Seat) -> Result<(), Failure> {
    let bell = seat.bell.get_or_init(|| Bell::new(entry.clone()));
    let mut reading = Reading::new(&entry.definition.pattern, 0);
    seat.state.lock().has_started = true;
    seat.subscriber.wake();
    loop {
        let (asked, is_leaving, has_ready) = {
            let state = seat.state.lock();
            (state.asked, state.is_leaving, state.ready_len() > 0)
        };
        if is_leaving {
            return Ok(());
        }
        if !has_ready {
            let (progress, _) = bank.catalog.progress_of(&entry).await?;
            let oldest = progress
                .out
                .range(reading.next_seq..)
                .next()
                .map_or(progress.cursor, |(&seq, _)| seq);
            reading.next_seq = reading.next_seq.max(oldest);
            let mut read = bank.read_more(&mut reading, bank.extent()?.last_seq).await?;
            let is_dry = read.is_empty();
            read.retain(|kept| {
                progress.needs(kept.seq)
                    && kept.is_for(entry.id)
                    && !kept.has_expired(clock::now())
                    && seat.terms.filter.as_ref().is_none_or(|accepts| accepts(&kept.record))
            });
            {
                let mut state = seat.state.lock();
                read.into_iter().for_each(|kept| state.hand(kept, Out::default()));
                state.answered = if is_dry { asked } else { state.answered };
            }
            seat.subscriber.wake();
            if !is_dry {
                continue;
            }
        }
        _ = tokio::time::timeout(CHECK_INTERVAL, bell.rung.notified()).await;
    }
}
