//! Subjects whose image a cache could not store. They have no image to carry a mark, so the mark
//! is kept here, and changed only while the subject's shard is locked.

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::cache::Reason;
use crate::settings::MIB;
use crate::subject;

/// Bytes of subjects, each with about this much for its place in the table.
const MAX_BYTES: usize = 8 * MIB as usize;
const ENTRY_BYTES: usize = 64;

#[derive(Default)]
pub struct Unstored(Mutex<Table>);

#[derive(Default)]
struct Table {
    reasons: HashMap<Box<[u8]>, Reason>,
    bytes: usize,
    /// Some subject found no room here, so any new image may be of one that was called suspect.
    has_overflowed: bool,
}

/// The table has no room for one more subject.
pub struct Full;

impl Unstored {
    /// Marks a subject, and returns the mark that it had.
    pub fn mark(&self, subject: &[u8], reason: Reason) -> Result<Option<Reason>, Full> {
        let table = &mut *self.0.lock();
        if let Some(&first) = table.reasons.get(subject) {
            return Ok(Some(first));
        }
        if table.bytes >= MAX_BYTES {
            table.has_overflowed = true;
            return Err(Full);
        }
        table.bytes += subject.len() + ENTRY_BYTES;
        table.reasons.insert(subject.into(), reason);
        Ok(None)
    }

    /// Clears a subject's mark, and returns what subscribers may have been told of it.
    pub fn clear(&self, subject: &[u8]) -> Option<Reason> {
        let table = &mut *self.0.lock();
        let Some(reason) = table.reasons.remove(subject) else {
            return table.has_overflowed.then_some(Reason::NoRoom);
        };
        table.bytes -= subject.len() + ENTRY_BYTES;
        Some(reason)
    }

    pub fn reason(&self, subject: &[u8]) -> Option<Reason> {
        self.0.lock().reasons.get(subject).copied()
    }

    pub fn matching(&self, pattern: &[u8]) -> Vec<Box<[u8]>> {
        let table = self.0.lock();
        table.reasons.keys().filter(|subject| subject::covers(pattern, subject)).cloned().collect()
    }
}
