//! Deleting from the bus what no durable needs any more. One node does it for all.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::bank::Bank;
use super::catalog::{DELETION_KEPT, Entry};
use super::jetstream::Failure;
use super::kept::{Kept, Reading};
use super::progress::Progress;
use crate::broker::durable::Table;
use crate::clock::{self, millis};
use crate::store::journal::{DurableId, Lifetime};

const PAUSE: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 64;

pub async fn run(bank: &Bank) {
    let mut last = Needs::default();
    loop {
        let view = bank.shared.view.load_full();
        let is_first = view.nodes.range(..bank.origin()).all(|(_, node)| !node.beat.replicates);
        // The checks report a bus that fails, and the next round takes up what is left.
        if view.is_on_the_bus
            && is_first
            && bank.extent().is_ok()
            && let Ok(needs) = trim(bank, &last).await
        {
            last = needs;
        }
        bank.catalog.forget_in_copy(|entry| entry.is_deleted_for(2 * DELETION_KEPT));
        tokio::time::sleep(PAUSE).await;
    }
}

/// What each durable needs, as it was after the last message that may be deleted had been stored.
#[derive(Default)]
struct Needs {
    /// The id of the stream of messages.
    stream: u64,
    table: Table,
    durables: HashMap<u64, (Arc<Entry>, Progress)>,
    /// Of the messages before this, the stream holds only those that are needed.
    trimmed_to: u64,
}

impl Needs {
    fn include(&self, kept: &Kept) -> bool {
        let mut is_needed = false;
        self.table.keepers_of(&kept.message(), &mut |DurableId(id)| {
            let (_, progress) = &self.durables[&id];
            is_needed |=
                kept.is_for(id) && (progress.stream != self.stream || progress.needs(kept.seq));
        });
        is_needed
    }

    /// Deletes the unneeded messages of a pattern and a range, and returns how far it came.
    async fn sweep(&self, bank: &Bank, pattern: &str, range: Range<u64>) -> Result<u64, Failure> {
        // A node that starts learns the recent ids from the messages themselves.
        let young_from = clock::now().saturating_sub(millis(bank.duplicate_window));
        let may_go = |kept: &Kept| range.contains(&kept.seq) && kept.time_ms < young_from;
        let mut reading = Reading::new(pattern, range.start);
        let mut reached = range.start;
        while reached < range.end {
            let read = bank.read_more(&mut reading, range.end - 1).await?;
            let old = &read[..read.iter().take_while(|kept| may_go(kept)).count()];
            let unneeded: Vec<_> = old.iter().filter(|kept| !self.include(kept)).collect();
            for some in unneeded.chunks(AT_ONCE) {
                try_join_all(some.iter().map(|kept| bank.messages.delete(kept.seq))).await?;
            }
            reached = old.last().map_or(reached, |kept| kept.seq + 1);
            if old.is_empty() || old.len() < read.len() {
                break;
            }
        }
        Ok(reached)
    }
}

/// Looks at what durables have finished with since the `last` round, and at what is new.
async fn trim(bank: &Bank, last: &Needs) -> Result<Needs, Failure> {
    let extent = bank.messages.check().await?;
    bank.catalog.refresh(false).await?;
    let mut needs = Needs { stream: extent.id, ..Needs::default() };
    for entries in bank.catalog.all().chunks(AT_ONCE) {
        let all = try_join_all(entries.iter().map(|entry| look_after(bank, entry))).await?;
        for (entry, progress) in entries.iter().zip(all) {
            if let Some(progress) = progress {
                needs.table.add(DurableId(entry.id), &entry.definition, None);
                needs.durables.insert(entry.id, (entry.clone(), progress));
            }
        }
    }
    let trimmed_to = if last.stream == extent.id { last.trimmed_to } else { 0 };
    for (id, (entry, before)) in &last.durables {
        let freed = match needs.durables.get(id) {
            Some((_, now)) if now.stream == before.stream => {
                before.first_freed(now)..now.cursor.min(trimmed_to)
            }
            _ => 0..trimmed_to,
        };
        needs.sweep(bank, &entry.definition.pattern, freed).await?;
    }
    needs.trimmed_to = needs.sweep(bank, ">", trimmed_to..extent.last_seq + 1).await?;
    Ok(needs)
}

/// Ends a durable that has outlived its purpose, and clears away a deleted one. Returns the progress
/// of one that may need messages.
async fn look_after(bank: &Bank, entry: &Arc<Entry>) -> Result<Option<Progress>, Failure> {
    if entry.is_deleted_for(DELETION_KEPT) {
        let has_messages = entry.is_queue()
            && bank.messages.next(&entry.definition.pattern, entry.start).await?.is_some();
        if has_messages && entry.maker.is_none() {
            bank.make_queue(&entry.definition.name).await.or(Err(Failure::Silence))?;
        } else {
            // It is gone already if another node did this before.
            _ = bank.catalog.forget(entry).await;
            bank.catalog.forget_in_copy(|other| other.version == entry.version);
            return Ok(None);
        }
    }
    if entry.deleted_ms.is_some() {
        return Ok((entry.is_queue() && entry.maker.is_none())
            .then(|| Progress::new(entry.stream, entry.start)));
    }
    let (progress, version) = bank.catalog.progress_of(entry).await?;
    let is_abandoned = entry.definition.lifetime == Lifetime::UntilLastMember
        && version.seq > 0
        && progress.members.iter().all(|member| bank.is_lost(member.node));
    if is_abandoned || entry.maker.is_some_and(|maker| bank.is_lost(maker)) {
        _ = bank.delete(entry, false).await;
    }
    Ok(Some(progress))
}
