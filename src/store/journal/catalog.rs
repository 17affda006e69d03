//! The durables and their acknowledgements, as they are saved.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::numbers::Numbers;
use super::types::{Definition, DurableId, Position};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    pub salt: u32,
    pub next_id: u64,
    /// The last synced message. Every entry's `stored` counts the messages up to it.
    pub position: Position,
    /// The entries have what transactions acknowledged up to here.
    #[serde(default)]
    pub settled: Position,
    pub durables: BTreeMap<DurableId, Entry>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub definition: Definition,
    /// How many messages were ever synced for it, which is the number of its next one.
    pub stored: u64,
    /// Any message below this number may have been sent. Of the others, only those in `seen`.
    pub sent: u64,
    pub acks: Numbers,
    /// Messages that were sent, and came back.
    #[serde(default, skip_serializing_if = "Numbers::is_empty")]
    pub seen: Numbers,
    /// For unacknowledged messages, how many deliveries have counted against them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failures: BTreeMap<u64, u32>,
    #[serde(default)]
    pub dead_letters: u64,
}

/// What has changed since the last save.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changes {
    pub next_id: u64,
    pub position: Position,
    /// `None` for a durable that is gone.
    pub durables: BTreeMap<DurableId, Option<Entry>>,
}

impl Catalog {
    pub fn apply(&mut self, changes: Changes) {
        self.next_id = changes.next_id;
        self.position = changes.position;
        self.settled = changes.position;
        for (id, entry) in changes.durables {
            match entry {
                Some(entry) => self.durables.insert(id, entry),
                None => self.durables.remove(&id),
            };
        }
    }

    /// As much of this as fits the room of `saved`: no new durable and no new run of
    /// acknowledgements. The only cost of leaving those out is flagged repeats after a crash.
    pub fn within(mut self, saved: &Self) -> Self {
        self.durables.retain(|id, entry| {
            let Some(before) = saved.durables.get(id) else { return false };
            let floor = entry.acks.next_missing(0);
            let unseen = entry.seen.end().max(entry.acks.end());
            entry.sent = entry.sent.max(unseen);
            entry.seen = Numbers::default();
            entry.failures.retain(|number, _| before.failures.contains_key(number));
            let mut acks = before.acks.clone();
            acks.insert(0..floor);
            if acks != entry.acks {
                self.settled = saved.settled;
            }
            entry.acks = acks;
            true
        });
        self
    }
}
