//! The ids of recent messages, by which a repeated publish is known.

use foldhash::HashMap;
use ring::digest;

use crate::clock::Millis;

/// Growing or purging one shard is short enough to be done under the journal's lock.
const SHARDS: usize = 256;
/// A shard that is at its limit is searched for expired ids at most this often.
const PURGE_PAUSE: Millis = 100;

/// 96 bits of the SHA-256 of a subject and a publisher's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(pub [u8; Self::SIZE]);

impl MessageId {
    pub(super) const SIZE: usize = 12;

    pub fn new(subject: &[u8], id: &[u8]) -> Self {
        let mut context = digest::Context::new(&digest::SHA256);
        // No subject holds a space.
        [subject, b" ", id].into_iter().for_each(|part| context.update(part));
        let digest = context.finish();
        Self(*digest.as_ref().first_chunk().expect("a SHA-256 has 32 bytes"))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct IdLimits {
    /// How long an id is remembered. Twice this must fit 32 bits.
    pub window_ms: Millis,
    pub max_ids: usize,
}

#[derive(Default)]
struct Shard {
    /// When each id is forgotten, in milliseconds after `purged_ms`.
    ends: HashMap<MessageId, u32>,
    purged_ms: Millis,
}

impl Shard {
    fn purge(&mut self, now: Millis) {
        let passed = u32::try_from(now.saturating_sub(self.purged_ms)).unwrap_or(u32::MAX);
        self.ends.retain(|_, end| {
            *end = end.saturating_sub(passed);
            *end > 0
        });
        self.ends.shrink_to(self.ends.len() * 2);
        self.purged_ms = self.purged_ms.max(now);
    }
}

pub struct Ids {
    pub limits: IdLimits,
    shards: Vec<Shard>,
    /// When the newest id is forgotten.
    pub last_end_ms: Option<Millis>,
}

impl Ids {
    pub fn new(limits: IdLimits) -> Self {
        Self { limits, shards: (0..SHARDS).map(|_| Shard::default()).collect(), last_end_ms: None }
    }

    fn shard(&mut self, id: MessageId) -> &mut Shard {
        &mut self.shards[usize::from(id.0[0]) % SHARDS]
    }

    pub fn contains(&mut self, id: MessageId, now: Millis) -> bool {
        let shard = self.shard(id);
        shard.ends.get(&id).is_some_and(|&end| now < shard.purged_ms + Millis::from(end))
    }

    pub fn has_room_for(&mut self, id: MessageId, now: Millis) -> bool {
        let limit = self.limits.max_ids.div_ceil(SHARDS);
        let shard = self.shard(id);
        let is_tight = shard.ends.len() >= limit.min(shard.ends.capacity());
        if is_tight && now >= shard.purged_ms + PURGE_PAUSE {
            shard.purge(now);
        }
        shard.ends.len() < limit
    }

    /// Remembers the id of a message that was accepted at `time_ms`, unless that is too long ago.
    pub fn insert(&mut self, id: MessageId, time_ms: Millis, now: Millis) {
        let window = self.limits.window_ms;
        let end = time_ms.min(now) + window;
        if end <= now {
            return;
        }
        self.last_end_ms = self.last_end_ms.max(Some(end));
        let shard = self.shard(id);
        if now >= shard.purged_ms + window {
            shard.purge(now);
        }
        shard.ends.insert(id, end.saturating_sub(shard.purged_ms) as u32);
    }

    pub fn remove(&mut self, id: MessageId) {
        self.shard(id).ends.remove(&id);
    }

    /// Gives the memory back once every id has expired.
    pub fn tidy(&mut self, now: Millis) {
        if self.last_end_ms.is_some_and(|end| end <= now) {
            *self = Self::new(self.limits);
        }
    }
}
