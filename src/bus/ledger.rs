//! The numbers by which loss on the bus is found. These rules do no I/O.
//!
//! A node numbers what it sends in each lane that any node reads, and its beats repeat the last
//! numbers. So a reader misses neither a gap nor a lost last message, whatever the feed numbers.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::patterns::overlap;
use super::wire::{Beat, LaneId, OriginId, Progress, checksum};
use crate::clock::Millis;
use crate::subject;

/// A node that has not been heard for this long may have sent something that was lost.
pub const SILENCE: Millis = 3000;
/// How long a silent node is still listed.
const MEMORY: Millis = 3_600_000;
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
    pub heard: Millis,
    pub silent: bool,
    /// Nothing of it has come since it was last found silent.
    written_off: bool,
    pub beat: Option<Beat>,
    /// This node has been connected ever since that beat.
    follows_beats: bool,
}

/// What a beat shows.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// The sender may not know of this node.
    pub is_new: bool,
    pub lanes_with_loss: Vec<usize>,
    /// Beats went missing while both nodes were connected, so the bus itself had a gap.
    pub bus_gap: bool,
    /// The subjects that the sender fed cannot be trusted.
    pub distrust: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Full(pub &'static str);

pub struct Ledger {
    pub id: OriginId,
    stamp_start: String,
    /// This node's own come first.
    lanes: Vec<Lane>,
    own_lanes: usize,
    sent: u64,
    pub origins: BTreeMap<OriginId, Origin>,
}

impl Ledger {
    pub fn new(space: u32, id: OriginId, lanes: &[String]) -> Self {
        let lane = |p: &String| Lane { id: checksum(p), pattern: p.clone(), sent: 0 };
        Self {
            id,
            stamp_start: format!("{space:x} {id:x}"),
            lanes: lanes.iter().map(lane).collect(),
            own_lanes: lanes.len(),
            sent: 0,
            origins: BTreeMap::new(),
        }
    }

    pub fn lane_id(&self, lane: usize) -> LaneId {
        self.lanes[lane].id
    }

    pub fn own_lane(&self, id: LaneId) -> Option<usize> {
        self.lanes[..self.own_lanes].iter().position(|lane| lane.id == id)
    }

    /// For a message that has no place in any lane.
    pub fn bare_stamp(&self) -> String {
        self.stamp_start.clone()
    }

    /// Numbers a message. Returns its stamp, and its place in this node's own lane.
    pub fn stamp(&mut self, subject: &[u8]) -> (String, Option<Progress>) {
        let (mut stamp, mut own) = (String::with_capacity(64), None);
        stamp.push_str(&self.stamp_start);
        self.sent += 1;
        for lane in &mut self.lanes {
            if subject::covers(lane.pattern.as_bytes(), subject) {
                lane.sent += 1;
                _ = write!(stamp, " {:x}={:x}", lane.id, lane.sent);
                own.get_or_insert((lane.id, self.id, lane.sent));
            }
        }
        (stamp, own)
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

    fn origin(&mut self, id: OriginId, now: Millis) -> Result<&mut Origin, Full> {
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
        }))
    }

    /// Notes a numbered message, and returns whether it is the one that was due.
    pub fn receive(&mut self, lane: usize, id: OriginId, number: u64, now: Millis) -> bool {
        self.origin(id, now).is_ok_and(|origin| {
            (origin.heard, origin.written_off) = (now, false);
            std::mem::replace(&mut origin.received[lane], number).checked_add(1) == Some(number)
        })
    }

    /// Takes a beat, once every message that came before it has been received.
    pub fn hear(&mut self, beat: Beat, now: Millis) -> Result<Findings, Full> {
        let sent = beat.sent.iter().filter_map(|&(id, sent)| Some((self.own_lane(id)?, sent)));
        let sent: Vec<_> = sent.collect();
        let origin = self.origin(beat.origin, now)?;
        let last = origin.beat.as_ref().filter(|last| last.connection == beat.connection);
        let mut found = Findings {
            is_new: last.is_none(),
            bus_gap: origin.follows_beats
                && last.is_some_and(|last| last.number.wrapping_add(1) != beat.number),
            // A backlog may have overwritten what a publisher has since sent by another way.
            distrust: (origin.silent && !beat.backlog) || (beat.leaving && beat.publishers_listen),
            lanes_with_loss: Vec::new(),
        };
        for (lane, sent) in sent {
            if origin.received[lane] < sent {
                origin.received[lane] = sent;
                found.lanes_with_loss.push(lane);
            }
        }
        origin.silent = beat.leaving || (origin.silent && beat.backlog);
        origin.written_off |= beat.leaving;
        origin.written_off &= origin.silent;
        (origin.heard, origin.follows_beats, origin.beat) = (now, true, Some(beat));
        Ok(found)
    }

    /// Returns the origins that have just turned silent.
    pub fn expire(&mut self, now: Millis) -> Vec<OriginId> {
        self.origins.retain(|_, origin| now < origin.heard + MEMORY);
        let overdue = self.origins.iter_mut().filter(|(_, origin)| now >= origin.heard + SILENCE);
        let fresh = overdue.filter_map(|(&id, origin)| {
            origin.silent = true;
            (!std::mem::replace(&mut origin.written_off, true)).then_some(id)
        });
        fresh.collect()
    }

    /// This node could not listen for a while, which says nothing about the others.
    pub fn excuse_silence(&mut self, now: Millis) {
        for origin in self.origins.values_mut() {
            origin.follows_beats = false;
            origin.heard = if origin.silent { origin.heard } else { now };
        }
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
    pub fn learn_origins(&mut self, progress: &[Progress], now: Millis) {
        let is_new = |id| id != self.id && !self.origins.contains_key(&id);
        let new: Vec<_> = progress.iter().filter(|&&(_, id, _)| is_new(id)).collect();
        for &(lane, id, number) in new {
            if let Some(lane) = self.own_lane(lane) {
                self.receive(lane, id, number, now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::wire::{DIRECT, Stamp};
    use super::*;

    fn pair() -> (Ledger, Ledger) {
        (Ledger::new(0, DIRECT + 1, &["md.>".into()]), Ledger::new(0, DIRECT + 2, &["md.a".into()]))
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
                let (stamp, _) = sender.stamp(if is_ours { b"md.a" } else { b"md.b" });
                if is_ours && !is_lost {
                    let number = Stamp::read(&stamp, reader.lane_id(0)).unwrap().number.unwrap();
                    found |= !reader.receive(0, sender.id, number, 0);
                }
            }
            found |= !reader.hear(beat(&sender, 1), 0).unwrap().lanes_with_loss.is_empty();
            prop_assert_eq!(found, messages.contains(&(true, true)));
        }
    }

    #[test]
    fn what_was_sent_before_a_lane_was_known_counts_as_lost() {
        let (mut sender, mut reader) = pair();
        sender.stamp(b"md.a");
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
        reader.excuse_silence(0);
        assert!(!gap(&mut reader, 2, 20));
    }

    #[test]
    fn an_origin_that_falls_silent_again_during_its_backlog_is_found_again() {
        let (sender, mut reader) = pair();
        for round in 0..2 {
            reader.receive(0, sender.id, round + 1, round * SILENCE);
            assert_eq!(reader.expire((round + 1) * SILENCE), [sender.id]);
            assert!(reader.expire((round + 1) * SILENCE).is_empty());
        }
    }

    #[test]
    fn a_silent_origin_is_distrusted_again_after_its_backlog() {
        let (sender, mut reader) = pair();
        reader.hear(beat(&sender, 1), 0).unwrap();
        assert!(reader.expire(SILENCE - 1).is_empty());
        assert_eq!(reader.expire(SILENCE), [sender.id]);
        let mut distrust = |number, backlog| {
            reader.hear(Beat { backlog, ..beat(&sender, number) }, SILENCE).unwrap().distrust
        };
        assert_eq!(
            [distrust(2, true), distrust(3, false), distrust(4, false)],
            [false, true, false]
        );
    }
}
