//! Which durables and queues there are. Each node keeps a copy of the list that is on the bus.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::jetstream::{Failure, Stream, unreadable};
use super::progress::Progress;
use super::values::{self, Version, Write};
use crate::broker::durable::Table;
use crate::broker::order::OriginId;
use crate::broker::{Message, is_queue};
use crate::clock::{self, Millis};
use crate::store::journal::{Definition, DurableId, MessageId};

const FORMAT: u32 = 1;
/// How long a deletion is remembered, for nodes that have not heard of it.
pub const DELETION_KEPT: Millis = 3_600_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    format: u32,
    /// Random, so that a new durable does not inherit from a deleted one of the same name.
    pub id: u64,
    pub definition: Definition,
    /// The id of the stream of messages, and the first of them that it keeps.
    pub stream: u64,
    pub start: u64,
    /// The node whose end is that of a temporary queue.
    pub maker: Option<OriginId>,
    /// When it was deleted. A queue then still keeps what comes from `start` on, for its next life.
    pub deleted_ms: Option<Millis>,
    /// Its place in the catalog's stream.
    #[serde(skip)]
    pub version: u64,
}

impl Entry {
    pub fn new(id: u64, definition: Definition, stream: u64, start: u64) -> Self {
        Self {
            format: FORMAT,
            id,
            definition,
            stream,
            start,
            maker: None,
            deleted_ms: None,
            version: 0,
        }
    }

    pub fn read(bytes: &[u8]) -> Result<Self, Failure> {
        match serde_json::from_slice(bytes) {
            Ok(entry @ Self { format: FORMAT, .. }) => Ok(entry),
            Ok(Self { format, .. }) => {
                Err(unreadable("the catalog", format!("it has format version {format}")))
            }
            Err(error) => Err(unreadable("the catalog", error)),
        }
    }

    pub fn is_queue(&self) -> bool {
        is_queue(self.definition.name.as_bytes())
    }

    pub fn is_deleted_for(&self, time: Millis) -> bool {
        self.deleted_ms.is_some_and(|deleted| deleted + time < clock::now())
    }

    pub fn progress_key(&self) -> String {
        format!("progress.{:x}", self.id)
    }
}

/// A name may hold what a subject cannot.
fn key_of(name: &str) -> String {
    format!("durable.{}", hex(MessageId::new(b"", name.as_bytes())))
}

pub fn hex(MessageId(bytes): MessageId) -> String {
    format!("{:x}", bytes.into_iter().fold(0, |all, byte| all << 8 | u128::from(byte)))
}

#[derive(Default)]
struct Copy {
    /// Those that were deleted too.
    by_name: HashMap<String, Arc<Entry>>,
    table: Table,
}

impl Copy {
    /// Takes the entry of `write`, unless that has lost to another.
    fn put(&mut self, write: &Write, entry: Entry) {
        if let Some(before) = self.by_name.get(&entry.definition.name) {
            // Its writer may have forgotten an old deletion already.
            if !write.follows(before.version) && !before.is_deleted_for(DELETION_KEPT / 2) {
                return;
            }
            self.table.remove(DurableId(before.id));
        }
        if entry.deleted_ms.is_none() {
            self.table.add(DurableId(entry.id), &entry.definition, None);
        }
        self.by_name.insert(entry.definition.name.clone(), Arc::new(entry));
    }
}

pub struct Catalog {
    pub stream: Stream,
    copy: RwLock<Copy>,
    /// Where reading goes on. Whoever reads holds it.
    next_seq: tokio::sync::Mutex<u64>,
    /// Another node has said that it changed something.
    pub is_stale: AtomicBool,
}

impl Catalog {
    pub fn new(stream: Stream) -> Self {
        let (copy, next_seq, is_stale) = Default::default();
        Self { stream, copy, next_seq, is_stale }
    }

    /// The entry of a name, also if it says that the durable was deleted.
    pub fn entry(&self, name: &str) -> Option<Arc<Entry>> {
        self.copy.read().by_name.get(name).cloned()
    }

    pub fn living(&self, name: &str) -> Option<Arc<Entry>> {
        self.entry(name).filter(|entry| entry.deleted_ms.is_none())
    }

    pub fn all(&self) -> Vec<Arc<Entry>> {
        self.copy.read().by_name.values().cloned().collect()
    }

    pub fn count_living(&self) -> usize {
        self.copy.read().table.len()
    }

    pub fn count_keepers(&self, message: &Message<'_>) -> usize {
        let mut count = 0;
        self.copy.read().table.keepers_of(message, &mut |_| count += 1);
        count
    }

    /// Reads what has changed, or with `afresh` everything.
    pub async fn refresh(&self, afresh: bool) -> Result<(), Failure> {
        let mut next_seq = self.next_seq.lock().await;
        self.is_stale.store(false, Relaxed);
        let mut seq = if afresh { 0 } else { *next_seq };
        let mut entries = Vec::new();
        while let Some(found) = self.stream.next("durable.*", seq).await? {
            let write = Write::read(found)?;
            seq = write.seq + 1;
            entries.push((Entry { version: write.seq, ..Entry::read(&write.value)? }, write));
        }
        *next_seq = seq;
        let mut copy = self.copy.write();
        if afresh {
            *copy = Copy::default();
        }
        for (entry, write) in entries {
            copy.put(&write, entry);
        }
        Ok(())
    }

    /// Returns once the copy has every change that this node has been told of.
    pub async fn catch_up(&self) -> Result<(), Failure> {
        drop(self.next_seq.lock().await);
        if self.is_stale.load(Relaxed) { self.refresh(false).await } else { Ok(()) }
    }

    /// Puts `entry` in the place of the one that the copy has, unless another node was quicker.
    /// Either way the copy then has the winner.
    pub async fn replace(&self, known: Option<&Entry>, entry: &Entry) -> Result<(), Failure> {
        let bytes = serde_json::to_vec(entry).expect("it is plain data");
        let version = known.map_or(0, |known| known.version);
        values::propose(&self.stream, &key_of(&entry.definition.name), version, &bytes).await?;
        self.refresh(false).await
    }

    /// Forgets a deletion that every node has long heard of.
    pub async fn forget(&self, entry: &Entry) -> Result<(), Failure> {
        values::forget(&self.stream, &key_of(&entry.definition.name), entry.version).await
    }

    /// The same, in this node's copy.
    pub fn forget_in_copy(&self, is_old: impl Fn(&Entry) -> bool) {
        self.copy.write().by_name.retain(|_, entry| !is_old(entry));
    }

    /// A durable's progress, and the version of that.
    pub async fn progress_of(&self, entry: &Entry) -> Result<(Progress, Version), Failure> {
        match values::read(&self.stream, &entry.progress_key()).await? {
            Some((value, version)) => Ok((Progress::read(&value)?, version)),
            None => Ok((Progress::new(entry.stream, entry.start), Version::default())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::journal::Lifetime;

    #[test]
    fn format_1_is_read() {
        let saved = r#"{"format":1,"id":5,"stream":7,"start":12,"maker":null,"deleted_ms":null,"definition":
            {"name":"$QUEUE.a","owner":"","pattern":"$QUEUE.a","selector":null,"lifetime":"unlimited"}}"#;
        let entry = Entry::read(saved.as_bytes()).unwrap();
        assert_eq!(entry.definition, Definition::queue("$QUEUE.a", Lifetime::Unlimited));
        assert_eq!((entry.start, entry.progress_key()), (12, "progress.5".into()));
        assert!(Entry::read(saved.replace(":1,", ":2,").as_bytes()).is_err());
    }
}
