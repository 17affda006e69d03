//! The numbers by which loss on the bus is found, and what is known of each other node.
//!
//! A node numbers what it sends in each lane that any node reads, and its beats repeat the last
//! numbers. So a reader misses neither a gap nor a lost last message, whatever the feed numbers.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::clocks::PeerClock;
use super::patterns::{covers, overlap};
use super::stamp::LaneId;
use super::wire::{Beat, Progress, checksum};
use crate::broker::order::OriginId;
use crate::clock::{MILLISECOND, Nanos};

pub const BEAT_INTERVAL: Nanos = 250 * MILLISECOND;
/// The default of `bus.timeout`.
#[cfg(test)]
pub const SILENCE: Nanos = 3000 * MILLISECOND;
/// How long a silent node is still listed.
const MEMORY: Nanos = 3_600_000 * MILLISECOND;
const MAX_ORIGINS: usize = 1024;
/// Lanes numbered for other nodes' sake.
const MAX_FOREIGN_LANES: usize = 256;

struct Lane {
    id: LaneId,
    pattern: String,
    sent: u64,
}

pub struct Origin {
    /// The last number received in each of this node's lanes.
    received: Vec<u64>,
    pub heard: Nanos,
    pub silent: bool,
    /// Nothing of it has come since it was last found silent.
    written_off: bool,
    pub beat: Option<Arc<Beat>>,
    /// This node has been connected ever since that beat.
    follows_beats: bool,
    pub clock: PeerClock,
    /// It missed a beat between these times, so what it sends for a while after may be that old.
    lapse: Option<(Nanos, Nanos)>,
}

impl Origin {
    fn note_heard(&mut self, now: Nanos) {
        if now > self.heard + 2 * BEAT_INTERVAL {
            self.lapse = Some((self.lapse.map_or(self.heard, |(from, _)| from), now));
        }
        self.heard = now;
    }

    /// Takes it for silent. Returns false if that is nothing new.
    fn write_off(&mut self) -> bool {
        self.silent = true;
        !std::mem::replace(&mut self.written_off, true)
    }

    /// Since when its messages may have been held up. This is for a node that gives no times.
    pub fn delayed_since(&self) -> Option<Nanos> {
        self.lapse.map(|(from, _)| from)
    }

    /// Whether it runs version 0.1.0.
    pub fn gives_no_times(&self) -> bool {
        self.beat.as_ref().is_some_and(|beat| beat.time.is_none())
    }
}

/// How a message's number stands to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receipt {
    Due,
    /// Others are missing before it. It is due when it is offered again.
    Gap,
    /// That message has come already, so some client of the bus has reused its stamp.
    Reused,
    /// Its origin was never heard. If that is a live node, its next beat shows the loss.
    Unknown,
}

/// What a beat shows.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// The sender may not know of this node, or of its clock.
    pub wants_beat: bool,
    /// The sender was silent, and has sent all that it had kept.
    pub is_back: bool,
    pub lanes_with_loss: Vec<usize>,
    /// Beats went missing while both nodes were connected, so the bus itself had a gap.
    pub bus_gap: bool,
    /// The subjects that the sender fed cannot be trusted.
    pub distrust: bool,
    pub clock_jumped: bool,
}

/// Names the limit that was met.
#[derive(Debug, PartialEq, Eq)]
pub struct Full(pub &'static str);

pub struct Ledger {
    pub id: OriginId,
    /// This node's own come first.
    lanes: Vec<Lane>,
    own_lanes: usize,
    sent: u64,
    pub origins: BTreeMap<OriginId, Origin>,
}

impl Ledger {
    pub fn new(id: OriginId, lanes: &[String]) -> Self {
        let lane = |p: &String| Lane { id: checksum(p), pattern: p.clone(), sent: 0 };
        Self {
            id,
            lanes: lanes.iter().map(lane).collect(),
            own_lanes: lanes.len(),
            sent: 0,
            origins: BTreeMap::new(),
        }
    }

    pub fn lane_id(&self, lane: usize) -> LaneId {
        self.lanes[lane].id
    }

    fn own_lane(&self, id: LaneId) -> Option<usize> {
        self.lanes[..self.own_lanes].iter().position(|lane| lane.id == id)
    }

    /// No subject is in more lanes than this, as no two of one node's lanes overlap.
    pub fn most_lanes_of_a_subject(&self) -> usize {
        1 + self.lanes.len() - self.own_lanes
    }

    /// Numbers a message in each lane that it is in. Returns its place in this node's own lane.
    #[inline]
    pub fn number(
        &mut self,
        subject: &[u8],
        mut note: impl FnMut(LaneId, u64),
    ) -> Option<Progress> {
        let mut own = None;
        self.sent += 1;
        for lane in self.lanes.iter_mut().filter(|lane| covers(&lane.pattern, subject)) {
            lane.sent += 1;
            note(lane.id, lane.sent);
            own.get_or_insert((lane.id, self.id, lane.sent));
        }
        own
    }

    /// Leaves a gap in every lane, for messages that were dropped before they were numbered.
    pub fn skip(&mut self) {
        self.sent += 1;
        self.lanes.iter_mut().for_each(|lane| lane.sent += 1);
    }

    pub fn sent(&self) -> Vec<(LaneId, u64)> {
        self.lanes.iter().map(|lane| (lane.id, lane.sent)).collect()
    }

    /// Starts to number in another node's lanes. A new lane begins at the count of all that was
    /// sent, so that its reader sees a gap if anything went out unnumbered.
    pub fn learn_lanes(&mut self, patterns: &[String]) -> Result<(), Full> {
        for pattern in patterns {
            let (id, own) = (checksum(pattern), &self.lanes[..self.own_lanes]);
            let concerns_us = own.iter().any(|lane| overlap(&lane.pattern, pattern));
            if concerns_us && self.lanes.iter().all(|lane| lane.id != id) {
                if self.lanes.len() - self.own_lanes == MAX_FOREIGN_LANES {
                    return Err(Full("bus_patterns"));
                }
                self.lanes.push(Lane { id, pattern: pattern.clone(), sent: self.sent });
            }
        }
        Ok(())
    }

    fn origin(&mut self, id: OriginId, now: Nanos) -> Result<&mut Origin, Full> {
        if self.origins.len() >= MAX_ORIGINS && !self.origins.contains_key(&id) {
            let silent = self.origins.iter().filter(|(_, origin)| origin.silent);
            let oldest = silent.min_by_key(|(_, origin)| origin.heard).map(|(&id, _)| id);
            self.origins.remove(&oldest.ok_or(Full("bus_nodes"))?);
        }
        Ok(self.origins.entry(id).or_insert_with(|| Origin {
            received: vec![0; self.own_lanes],
            heard: now,
            silent: false,
            written_off: false,
            beat: None,
            follows_beats: false,
            clock: PeerClock::default(),
            lapse: None,
        }))
    }

    /// Notes a numbered message.
    #[inline]
    pub fn receive(&mut self, lane: usize, id: OriginId, number: u64, now: Nanos) -> Receipt {
        let origin = match self.origins.get_mut(&id) {
            Some(origin) => origin,
            None if number != 1 => return Receipt::Unknown,
            None => match self.origin(id, now) {
                Ok(origin) => origin,
                Err(_) => return Receipt::Unknown,
            },
        };
        let last = origin.received[lane];
        if number <= last {
            return Receipt::Reused;
        } else if number - 1 > last {
            origin.received[lane] = number - 1;
            return Receipt::Gap;
        }
        origin.received[lane] = number;
        origin.written_off = false;
        origin.note_heard(now);
        Receipt::Due
    }

    /// Whether an origin is known to number all that it sends in a lane.
    pub fn numbers_in(&self, lane: usize, id: OriginId) -> bool {
        let beat = self.origins.get(&id).and_then(|origin| origin.beat.as_ref());
        beat.is_some_and(|beat| beat.sent.iter().any(|&(id, _)| id == self.lane_id(lane)))
    }

    /// Takes a beat, once every message that came before it has been received.
    pub fn hear(&mut self, beat: Beat, now: Nanos) -> Result<Findings, Full> {
        let sent = beat.sent.iter().filter_map(|&(id, sent)| Some((self.own_lane(id)?, sent)));
        let sent: Vec<_> = sent.collect();
        let lead = beat.leads.iter().find(|&&(id, _)| id == self.id).map(|&(_, lead)| lead);
        let origin = self.origin(beat.origin, now)?;
        let last = origin.beat.as_ref().filter(|last| last.connection == beat.connection);
        let has_reconnected = last.is_none() && origin.beat.is_some();
        let is_back = origin.silent && !beat.backlog;
        let mut found = Findings {
            wants_beat: last.is_none() || !origin.follows_beats || is_back,
            is_back,
            bus_gap: origin.follows_beats
                && last.is_some_and(|last| last.number.wrapping_add(1) != beat.number),
            // Without times, a backlog may have overwritten what was since sent by another way.
            distrust: (beat.time.is_none() && (is_back || has_reconnected))
                || (beat.leaving && beat.publishers_listen),
            clock_jumped: beat.time.is_some_and(|sent| origin.clock.hear(sent, lead, now).is_err()),
            lanes_with_loss: Vec::new(),
        };
        for (lane, sent) in sent {
            if std::mem::replace(&mut origin.received[lane], sent) < sent {
                found.lanes_with_loss.push(lane);
            }
        }
        origin.note_heard(now);
        origin.lapse.take_if(|(_, until)| !beat.backlog && now >= *until + BEAT_INTERVAL / 2);
        origin.silent = beat.leaving || (origin.silent && beat.backlog);
        origin.written_off = origin.silent && (origin.written_off || beat.leaving);
        origin.follows_beats = true;
        origin.beat = Some(Arc::new(beat));
        Ok(found)
    }

    /// For this node's beat: how far its clock can be ahead of each other node's.
    pub fn leads(&self, now: Nanos) -> Vec<(OriginId, i64)> {
        let heard = self.origins.iter().filter(|(_, origin)| !origin.written_off);
        heard.filter_map(|(&id, origin)| Some((id, origin.clock.own_lead(now)?))).collect()
    }

    pub fn clock(&self, id: OriginId) -> PeerClock {
        self.origins.get(&id).map(|origin| origin.clock).unwrap_or_default()
    }

    /// If `beat` is the first of a node that has run before, writes off the earlier runs.
    /// Returns those that had not been found silent yet.
    pub fn end_earlier_runs(&mut self, beat: &Beat) -> Option<Vec<OriginId>> {
        if self.origins.get(&beat.origin).is_some_and(|origin| origin.beat.is_some()) {
            return None;
        }
        let mut ended = None;
        for (&id, origin) in &mut self.origins {
            if origin.beat.as_ref().is_some_and(|last| last.node == beat.node) {
                ended.get_or_insert_with(Vec::new).extend(origin.write_off().then_some(id));
            }
        }
        ended
    }

    /// Returns the origins that have just gone unheard for `timeout`. What they sent may be lost.
    pub fn expire(&mut self, timeout: Nanos, now: Nanos) -> Vec<OriginId> {
        self.origins.retain(|_, origin| now < origin.heard + MEMORY);
        let overdue = self.origins.iter_mut().filter(|(_, origin)| now >= origin.heard + timeout);
        overdue.filter_map(|(&id, origin)| origin.write_off().then_some(id)).collect()
    }

    /// This node could not listen for a while, which says nothing about the others.
    pub fn excuse_silence(&mut self, now: Nanos) {
        for origin in self.origins.values_mut().filter(|origin| !origin.silent) {
            origin.note_heard(now);
        }
    }

    /// This node has reconnected, so the beats that it missed show no gap in the bus.
    pub fn excuse_missed_beats(&mut self) {
        self.origins.values_mut().for_each(|origin| origin.follows_beats = false);
    }

    pub fn is_silent(&self, id: OriginId) -> bool {
        self.origins.get(&id).is_some_and(|origin| origin.silent)
    }

    /// How far this node has come in `lanes`, with itself and every origin that it hears.
    pub fn progress(&self, lanes: &[usize]) -> Vec<Progress> {
        let mut progress = Vec::new();
        for &lane in lanes {
            let Lane { id, sent, .. } = self.lanes[lane];
            let heard = self.origins.iter().filter(|(_, origin)| !origin.silent);
            progress.push((id, self.id, sent));
            progress.extend(heard.map(|(&from, origin)| (id, from, origin.received[lane])));
        }
        progress
    }

    pub fn has_reached(&self, (lane, id, number): Progress) -> bool {
        let Some(lane) = self.own_lane(lane) else { return false };
        let received = self.origins.get(&id).map_or(0, |origin| origin.received[lane]);
        number <= if id == self.id { self.lanes[lane].sent } else { received }
    }

    /// Takes a peer's word for origins that this node never heard, so that it notes their silence.
    pub fn learn_origins(&mut self, progress: &[Progress], now: Nanos) {
        let is_new = |id| id != self.id && !self.origins.contains_key(&id);
        let new: Vec<_> = progress.iter().filter(|&&(_, id, _)| is_new(id)).collect();
        for &(lane, id, number) in new {
            if let Some(lane) = self.own_lane(lane)
                && let Ok(origin) = self.origin(id, now)
            {
                origin.received[lane] = number;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::broker::order::DIRECT;

    fn pair() -> (Ledger, Ledger) {
        (Ledger::new(DIRECT + 1, &["md.>".into()]), Ledger::new(DIRECT + 2, &["md.a".into()]))
    }

    fn beat(from: &Ledger, number: u64) -> Beat {
        Beat { origin: from.id, number, sent: from.sent(), ..Beat::default() }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn a_reader_of_part_of_a_feed_finds_just_its_own_losses(
            messages in prop::collection::vec((any::<bool>(), prop::bool::weighted(0.1)), 0..20),
        ) {
            let ((mut sender, mut reader), mut found) = (pair(), false);
            sender.learn_lanes(&["md.a".into()]).unwrap();
            for &(is_ours, is_lost) in &messages {
                let origin = sender.id;
                sender.number(if is_ours { b"md.a" } else { b"md.b" }, |lane, number| {
                    if lane == reader.lane_id(0) && !is_lost {
                        while reader.receive(0, origin, number, 0) == Receipt::Gap {
                            found = true;
                        }
                    }
                });
            }
            found |= !reader.hear(beat(&sender, 1), 0).unwrap().lanes_with_loss.is_empty();
            prop_assert_eq!(found, messages.contains(&(true, true)));
        }
    }

    #[test]
    fn what_was_sent_before_a_lane_was_known_counts_as_lost() {
        let (mut sender, mut reader) = pair();
        sender.number(b"md.a", |_, _| ());
        sender.learn_lanes(&["md.a".into()]).unwrap();
        assert_eq!(reader.hear(beat(&sender, 1), 0).unwrap().lanes_with_loss, [0]);
    }

    #[test]
    fn a_missed_beat_is_the_buss_gap_unless_either_end_reconnected() {
        let (sender, mut reader) = pair();
        let gap = |reader: &mut Ledger, connection, number| {
            reader.hear(Beat { connection, ..beat(&sender, number) }, 0).unwrap().bus_gap
        };
        let gaps = [(1, 1), (1, 2), (1, 4), (2, 9)].map(|(c, n)| gap(&mut reader, c, n));
        assert_eq!(gaps, [false, false, true, false]);
        reader.excuse_missed_beats();
        assert!(!gap(&mut reader, 2, 20));
    }

    #[test]
    fn an_origin_that_falls_silent_again_during_its_backlog_is_found_again() {
        let (sender, mut reader) = pair();
        for round in 0..2 {
            reader.receive(0, sender.id, round + 1, round * SILENCE);
            assert_eq!(reader.expire(SILENCE, (round + 1) * SILENCE), [sender.id]);
            assert!(reader.expire(SILENCE, (round + 1) * SILENCE).is_empty());
        }
    }

    #[test]
    fn a_silent_origin_that_gives_no_times_is_distrusted_again_after_its_backlog() {
        let (sender, mut reader) = pair();
        reader.hear(beat(&sender, 1), 0).unwrap();
        assert!(reader.expire(SILENCE, SILENCE - 1).is_empty());
        assert_eq!(reader.expire(SILENCE, SILENCE), [sender.id]);
        let mut distrust = |number, backlog| {
            reader.hear(Beat { backlog, ..beat(&sender, number) }, SILENCE).unwrap().distrust
        };
        assert_eq!(
            [distrust(2, true), distrust(3, false), distrust(4, false)],
            [false, true, false]
        );
    }
}
