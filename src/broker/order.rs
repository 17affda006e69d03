//! The order of one subject's messages when they enter the cluster at different nodes.
//!
//! No node knows just when a message was published, but each knows a span of its own clock in
//! which it was. Two messages are in order if their spans are, or if the second one's node had
//! already seen the first. Where neither holds, the subject turns suspect.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use bytes::{Buf, BufMut};
use hashbrown::HashTable;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::cache::Reason;
use crate::cache::sequence::distance;
use crate::clock::{self, MILLISECOND, Millis, Nanos};
use crate::prefetch::prefetch;
use crate::subject;
use crate::trie::Trie;

/// One run of one node. Images remember it as their publisher, so it is above every connection's id.
pub type OriginId = u64;
/// Stands for the publishers that are attached straight to a nats-server.
pub const DIRECT: OriginId = 1 << 63;
/// A message from such a publisher is assumed to reach all nodes within this time of each other.
pub const TRANSIT: Nanos = 100 * MILLISECOND;

/// An image that may be from this little before a deletion is taken to have followed it.
const DELETION_DOUBT: Nanos = 50 * MILLISECOND;
const SHARDS: usize = 256;

/// A time on this node's clock that is known only to lie between two others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub earliest: Nanos,
    pub latest: Nanos,
}

/// Names a message to every node alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageId {
    pub origin: OriginId,
    /// The time on its origin's clock; or, if the origin gives none, a checksum of the payload.
    pub tag: u64,
}

/// What is known of when a message was published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published {
    pub id: MessageId,
    pub span: Span,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Its tag is a time. If it took the subject over from another origin, its node names the
    /// last message of that origin, which it knew to be earlier.
    Timed { follows: Option<MessageId> },
    /// It has no time, but came promptly, so it follows what the bus brought before it.
    Prompt,
    /// It has no time, and may have waited somewhere.
    Delayed,
}

/// What a message does to its subject, as far as order goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// It is an image or a removal, which makes all earlier messages needless.
    pub is_whole: bool,
    /// Its number, if the cache puts it in order by the feed's own numbers.
    pub number: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    InOrder,
    /// A later image, removal or deletion has come already.
    Superseded,
    /// Something later may have been published, so it cannot leave its subject good.
    Doubtful(Reason),
    /// An update from before a loss. It may follow a good image, but cannot make one good.
    BeforeLoss,
}

/// An operator's `cache delete`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    /// Its tag is a time.
    pub id: MessageId,
    pub span: Span,
    pub pattern: String,
}

/// Where one subject stands. Times are zero where nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    last: MessageId,
    /// The last message was published no later than this.
    latest: Nanos,
    /// Nor was any message whose order against a later arrival could not be told.
    contested_until: Nanos,
    /// The last whole message was published no earlier than this.
    whole_from: Nanos,
    /// That message's tag, if it too came from `last.origin`.
    whole_tag: u64,
    /// Since that message, one origin went on with updates where another left off, by this time.
    resumed_at: Nanos,
    /// The highest [`Shape::number`] since the last whole message that was certainly the latest.
    highest_number: u64,
}

impl Head {
    /// Bytes that [`Self::write`] appends.
    pub const LEN: usize = 64;

    /// For an image of which only the publisher is known, and a time by which it was published.
    pub fn untimed(origin: OriginId, latest: Nanos) -> Self {
        Self { last: MessageId { origin, tag: 0 }, latest, ..Self::default() }
    }

    /// Takes a message as the subject's newest arrival. `own` is this node, and it may have missed
    /// what was published until `blind_until`.
    pub fn take(
        &mut self,
        message: &Published,
        shape: Shape,
        own: OriginId,
        blind_until: Nanos,
    ) -> Verdict {
        let Published { id, span, evidence } = *message;
        let is_same_origin = id.origin == self.last.origin;
        // Two connections of one node can reach its queue for the bus in the other order.
        let is_overtaken =
            is_same_origin && matches!(evidence, Evidence::Timed { .. }) && id.tag < self.last.tag;
        let is_superseded =
            span.latest < self.whole_from || (is_overtaken && id.tag < self.whole_tag);
        if is_superseded && shape.number.is_none() {
            return Verdict::Superseded;
        }
        if !is_same_origin {
            self.hand_over(message, own);
        }
        if !is_overtaken {
            self.last = id;
        }
        self.latest = self.latest.max(span.latest);
        if shape.is_whole {
            self.whole_from = self.whole_from.max(span.earliest);
            self.whole_tag = id.tag;
            self.resumed_at = 0;
        }
        let is_contested = self.contested_until != 0 && span.earliest <= self.contested_until;
        let may_be_late = is_superseded || is_overtaken || is_contested;
        if self.is_in_doubt(shape, may_be_late) {
            Verdict::Doubtful(Reason::OrderUnknown)
        } else if span.earliest <= blind_until {
            if shape.is_whole { Verdict::Doubtful(Reason::BusLoss) } else { Verdict::BeforeLoss }
        } else {
            Verdict::InOrder
        }
    }

    /// A numbered message is settled by its number. But the cache may have had no image to apply a
    /// higher one to, so a late image is doubted here.
    fn is_in_doubt(&mut self, shape: Shape, may_be_late: bool) -> bool {
        let Some(number) = shape.number else { return may_be_late };
        let is_below = self.is_numbered_above(Some(number));
        if !is_below || (shape.is_whole && !may_be_late) {
            self.highest_number = number;
        }
        is_below && shape.is_whole && may_be_late
    }

    /// Whether two lines have brought a higher number than this.
    pub fn is_numbered_above(&self, number: Option<u64>) -> bool {
        self.highest_number != 0
            && number.is_some_and(|number| distance(self.highest_number, number) < 0)
    }

    /// Notes how a message from another origin than the last one stands against that one.
    fn hand_over(&mut self, message: &Published, own: OriginId) {
        let is_vouched_for = match message.evidence {
            Evidence::Timed { follows: Some(earlier) } if earlier == self.last => true,
            Evidence::Timed { follows: Some(MessageId { origin: DIRECT, .. }) } => {
                // That message is still on its way here, and will look newer than it is.
                self.contested_until = self.contested_until.max(message.span.latest + TRANSIT);
                false
            }
            Evidence::Prompt => self.last.origin != own,
            Evidence::Timed { .. } | Evidence::Delayed => false,
        };
        if !is_vouched_for && message.span.earliest <= self.latest {
            self.contested_until = self.contested_until.max(self.latest);
        }
        self.whole_tag = 0;
        self.resumed_at = message.span.latest;
    }

    /// Whether its image would lack what a node that was last heard at `heard` could not send.
    pub fn was_resumed_since(&self, heard: Nanos) -> bool {
        self.resumed_at >= heard
    }

    /// Whether this has seen a whole message that is later than all that `other` has seen.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        self.whole_from > other.latest
    }

    /// Doubts from now on whatever may be older than a message that `other` has seen.
    pub fn remember(&mut self, other: &Self) {
        self.contested_until = self.contested_until.max(other.contested_until).max(other.latest);
        self.highest_number = self.highest_number.max(other.highest_number);
    }

    /// Whether the subject's image, last changed at `updated`, may be from before `deletion`.
    fn may_precede(&self, deletion: &Deletion, updated: Millis) -> bool {
        if self.last.origin == deletion.id.origin && self.whole_tag != 0 {
            self.whole_tag <= deletion.id.tag
        } else if self.whole_from != 0 {
            self.whole_from <= deletion.span.latest
        } else {
            updated <= clock::to_millis(deletion.span.latest)
        }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let MessageId { origin, tag } = self.last;
        let Self { latest, contested_until, whole_from, whole_tag, resumed_at, .. } = *self;
        let highest = self.highest_number;
        for number in
            [origin, tag, latest, contested_until, whole_from, whole_tag, resumed_at, highest]
        {
            out.put_u64_le(number);
        }
    }

    /// Reads another node's. `translate` puts a time on that node's clock onto this one's.
    pub fn read(bytes: &[u8; Self::LEN], translate: impl Fn(Nanos) -> Span) -> Self {
        let mut bytes = &bytes[..];
        let [origin, tag, latest, contested_until, whole_from, whole_tag, resumed_at, highest] =
            [(); 8].map(|()| bytes.get_u64_le());
        let translate = |time| if time == 0 { Span::default() } else { translate(time) };
        Self {
            last: MessageId { origin, tag },
            latest: translate(latest).latest,
            contested_until: translate(contested_until).latest,
            whole_from: translate(whole_from).earliest,
            whole_tag,
            resumed_at: translate(resumed_at).latest,
            highest_number: highest,
        }
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    /// By a keyed hash of the subject. A removed subject's stays, so that an old image stays out.
    heads: HashTable<(u64, Head)>,
    /// No subject that was dropped from `heads` had a later message than this.
    forgotten_until: Nanos,
}

impl Shard {
    /// Makes room for a new subject by forgetting the quieter half, if there are `max` already.
    #[inline]
    fn head(&mut self, key: u64, max: usize) -> &mut Head {
        let is_it = |(other, _): &(u64, Head)| *other == key;
        if self.heads.len() >= max && self.heads.find(key, is_it).is_none() {
            let newest = |(_, head): &(u64, Head)| head.latest.max(head.contested_until);
            let mut times: Vec<_> = self.heads.iter().map(newest).collect();
            let median = *times.select_nth_unstable(max / 2).1;
            self.heads.retain(|entry| newest(entry) > median);
            self.forgotten_until = self.forgotten_until.max(median);
        }
        let entry = self.heads.entry(key, is_it, |(key, _)| *key);
        &mut entry.or_insert_with(|| (key, Head::untimed(0, self.forgotten_until))).into_mut().1
    }
}

/// Where each of a VPN's subjects stands. A subject's entry is used with its cache shard locked.
pub struct Order {
    /// This run of this node.
    pub own: OriginId,
    shards: Box<[Mutex<Shard>]>,
    max_per_shard: usize,
    hasher: foldhash::quality::RandomState,
    /// For each cache, the time until which it may have missed messages.
    blind_until: Box<[AtomicU64]>,
    /// Newest first.
    deletions: ArcSwap<Vec<Deletion>>,
    /// No deletion is later than this.
    deleted_until: AtomicU64,
}

impl Order {
    /// For `caches` caches that hold at most `max_subjects` together.
    pub fn new(own: OriginId, caches: usize, max_subjects: u64) -> Self {
        Self {
            own,
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            max_per_shard: (max_subjects as usize / SHARDS).saturating_mul(2).max(64),
            hasher: Default::default(),
            blind_until: (0..caches).map(|_| AtomicU64::new(0)).collect(),
            deletions: ArcSwap::default(),
            deleted_until: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn with_head<T>(&self, subject: &[u8], act: impl FnOnce(&mut Head) -> T) -> T {
        let key = self.hasher.hash_one(subject);
        act(self.shard(key).lock().head(key, self.max_per_shard))
    }

    /// Has the processor fetch a subject's head, while its message is being read.
    #[inline]
    pub fn seek(&self, subject: &[u8]) {
        let key = self.hasher.hash_one(subject);
        if let Some(entry) = self.shard(key).lock().heads.iter_hash(key).next() {
            prefetch(std::ptr::from_ref(entry).addr(), 2);
        }
    }

    /// Its table goes by the lowest and the highest bits of a key, so this takes others.
    #[inline]
    fn shard(&self, key: u64) -> &Mutex<Shard> {
        &self.shards[(key >> 32) as usize % SHARDS]
    }

    /// Judges a message for the cache with this number. One that was published on this node gets
    /// its final tag here, and learns which message it follows.
    #[inline]
    pub fn judge(
        &self,
        cache_number: usize,
        subject: &[u8],
        message: &mut Published,
        shape: Shape,
    ) -> Verdict {
        if self.was_deleted_since(subject, message) {
            return Verdict::Superseded;
        }
        self.with_head(subject, |head| {
            if message.id.origin == self.own {
                if head.last.origin == self.own {
                    // The others must apply it in the order in which this node's cache does.
                    message.id.tag = message.id.tag.max(head.last.tag + 1);
                    message.span.latest = message.id.tag;
                } else if head.last.origin != 0 && head.latest < message.span.earliest {
                    message.evidence = Evidence::Timed { follows: Some(head.last) };
                }
            }
            self.place(subject, head, (message, shape), self.blind_until(cache_number))
        })
    }

    /// As [`Head::take`], and doubts an image that may be from before a deletion of its subject.
    #[inline]
    pub fn place(
        &self,
        subject: &[u8],
        head: &mut Head,
        (message, shape): (&Published, Shape),
        blind_until: Nanos,
    ) -> Verdict {
        match head.take(message, shape, self.own, blind_until) {
            Verdict::InOrder if shape.is_whole && self.was_deleted_during(subject, message) => {
                Verdict::Doubtful(Reason::OrderUnknown)
            }
            verdict => verdict,
        }
    }

    fn was_deleted_during(&self, subject: &[u8], message: &Published) -> bool {
        let Published { id, span, evidence } = *message;
        if evidence == Evidence::Prompt || span.earliest >= self.deleted_until.load(Relaxed) {
            return false;
        }
        let deletions = self.deletions.load();
        let recent =
            deletions.iter().take_while(|d| d.span.latest > span.earliest + DELETION_DOUBT);
        recent
            .filter(|d| d.id.origin != id.origin)
            .any(|d| subject::covers(d.pattern.as_bytes(), subject))
    }

    pub fn blind_until(&self, cache_number: usize) -> Nanos {
        self.blind_until[cache_number].load(Relaxed)
    }

    /// No image from before `time` will make a subject of that cache good.
    pub fn set_blind_until(&self, cache_number: usize, time: Nanos) {
        self.blind_until[cache_number].store(time, Relaxed);
    }

    pub fn set_deletions(&self, mut deletions: Vec<Deletion>) {
        deletions.sort_by_key(|deletion| std::cmp::Reverse(deletion.span.latest));
        let newest = deletions.first().map_or(0, |deletion| deletion.span.latest);
        self.deletions.store(deletions.into());
        self.deleted_until.store(newest, Relaxed);
    }

    /// Whether a message is certainly from before a deletion of its subject.
    #[inline]
    pub fn was_deleted_since(&self, subject: &[u8], message: &Published) -> bool {
        if message.span.earliest > self.deleted_until.load(Relaxed) {
            return false;
        }
        let is_timed = matches!(message.evidence, Evidence::Timed { .. });
        let is_later =
            |deletion: &&Deletion| match is_timed && deletion.id.origin == message.id.origin {
                true => deletion.id.tag > message.id.tag,
                false => deletion.span.earliest > message.span.latest,
            };
        let deletions = self.deletions.load();
        let recent = deletions.iter().take_while(|d| d.span.latest >= message.span.earliest);
        recent.filter(is_later).any(|d| subject::covers(d.pattern.as_bytes(), subject))
    }
}

/// Deletions, arranged for finding those of one subject.
pub struct DeletionIndex(Trie<Vec<Deletion>>);

impl DeletionIndex {
    pub fn new<'a>(deletions: impl IntoIterator<Item = &'a Deletion>) -> Self {
        let mut by_pattern = Trie::<Vec<Deletion>>::default();
        for deletion in deletions {
            by_pattern.entry(deletion.pattern.as_bytes()).push(deletion.clone());
        }
        Self(by_pattern)
    }

    /// Whether one of them removes an image that was last changed at `updated`.
    pub fn removes(&self, subject: &[u8], updated: Millis, head: impl Fn() -> Head) -> bool {
        let mut removes = false;
        self.0.matches(subject, &mut |deletions| {
            let head = head();
            removes |= deletions.iter().any(|deletion| head.may_precede(deletion, updated));
        });
        removes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: OriginId = DIRECT + 1;
    const OTHER: OriginId = DIRECT + 2;
    const IMAGE: Shape = Shape { is_whole: true, number: None };
    const UPDATE: Shape = Shape { is_whole: false, number: None };
    const UNKNOWN: Verdict = Verdict::Doubtful(Reason::OrderUnknown);

    fn timed(origin: OriginId, earliest: Nanos, latest: Nanos) -> Published {
        let id = MessageId { origin, tag: latest };
        Published {
            id,
            span: Span { earliest, latest },
            evidence: Evidence::Timed { follows: None },
        }
    }

    fn verdicts<const N: usize>(messages: [(Published, Shape); N]) -> [Verdict; N] {
        let order = Order::new(OWN, 1, 0);
        messages.map(|(mut message, shape)| order.judge(0, b"a", &mut message, shape))
    }

    #[test]
    fn an_older_message_gives_way_to_an_image_but_spoils_an_update() {
        let older = (timed(OTHER, 10, 11), IMAGE);
        assert_eq!(verdicts([(timed(OWN, 20, 20), IMAGE), older])[1], Verdict::Superseded);
        assert_eq!(verdicts([(timed(OWN, 20, 20), UPDATE), older])[1], UNKNOWN);
    }

    #[test]
    fn overlapping_spans_are_doubted_until_an_image_is_clear_of_them() {
        let images = [(OWN, 20, 20), (OTHER, 18, 22), (OTHER, 19, 23), (OTHER, 21, 25)];
        let found = verdicts(images.map(|(origin, from, to)| (timed(origin, from, to), IMAGE)));
        assert_eq!(found, [Verdict::InOrder, UNKNOWN, UNKNOWN, Verdict::InOrder]);
    }

    #[test]
    fn a_node_that_had_seen_the_last_message_settles_an_overlap() {
        let first = timed(OWN, 20, 20);
        let evidence = Evidence::Timed { follows: Some(first.id) };
        let second = Published { evidence, ..timed(OTHER, 18, 22) };
        assert_eq!(verdicts([(first, IMAGE), (second, IMAGE)])[1], Verdict::InOrder);
    }

    #[test]
    fn a_late_image_is_doubted_if_it_is_numbered_below_an_update() {
        let update = (timed(OWN, 20, 20), Shape { number: Some(5), ..UPDATE });
        let late = |number| (timed(OTHER, 10, 30), Shape { number: Some(number), ..IMAGE });
        assert_eq!(
            verdicts([update, late(4), late(5)]),
            [Verdict::InOrder, UNKNOWN, Verdict::InOrder]
        );
    }

    #[test]
    fn an_image_that_waited_while_its_subject_was_deleted_is_doubted() {
        const SECOND: Nanos = 1000 * MILLISECOND;
        let order = Order::new(OWN, 1, 10);
        let Published { id, span, .. } = timed(OWN, 2 * SECOND, 2 * SECOND);
        order.set_deletions(vec![Deletion { id, span, pattern: "a".into() }]);
        let judge =
            |subject, from| order.judge(0, subject, &mut timed(OTHER, from, 3 * SECOND), IMAGE);
        assert_eq!([judge(b"a", SECOND), judge(b"b", SECOND)], [UNKNOWN, Verdict::InOrder]);
        assert_eq!(judge(b"a", 3 * SECOND), Verdict::InOrder);
    }

    #[test]
    fn a_forgotten_subject_is_not_taken_for_a_new_one() {
        let order = Order::new(OWN, 1, 0);
        for number in 0..100_000 {
            let mut message = timed(OWN, 100 + number, 100 + number);
            order.judge(0, &number.to_le_bytes(), &mut message, IMAGE);
        }
        assert!(order.shards.iter().all(|shard| shard.lock().heads.len() <= 64));
        assert_eq!(order.judge(0, &0u64.to_le_bytes(), &mut timed(OTHER, 50, 50), IMAGE), UNKNOWN);
    }
}
