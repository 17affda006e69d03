//! What the journal's thread has been asked to do.

use std::collections::{BTreeSet, VecDeque};

use super::lane::LaneId;
use super::record::Address;
use super::types::{DeadReason, DurableId, Stats};
use crate::clock::Millis;

/// Read-ahead for all lanes together, and the least and most for one.
const READ_AHEAD_BYTES: usize = 32 << 20;
const MIN_LANE_BYTES: usize = 8 << 10;
const MAX_LANE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Agenda {
    /// Lanes that need messages read in.
    pub hungry: VecDeque<(DurableId, LaneId)>,
    /// Durables whose members may have something new to take.
    pub to_deal: Vec<DurableId>,
    pub to_bury: VecDeque<(Address, DeadReason)>,
    /// When to look at a durable's overdue messages and lapsed turns.
    pub timers: BTreeSet<(Millis, DurableId)>,
    /// Durables whose entries differ from the saved ones.
    pub changed: Vec<DurableId>,
    /// The catalog must be saved before anything more is confirmed.
    pub must_save: bool,
    /// The catalog should be saved soon.
    pub is_dirty: bool,
    /// Saving it will free messages.
    pub has_released: bool,
    /// The thread may be asleep with too late an alarm.
    pub has_new_deadline: bool,
    pub lanes: usize,
    pub stats: Stats,
}

impl Agenda {
    pub fn has_work(&self) -> bool {
        self.must_save
            || !self.hungry.is_empty()
            || !self.to_deal.is_empty()
            || !self.to_bury.is_empty()
    }

    pub fn save_soon(&mut self) {
        self.has_new_deadline |= !std::mem::replace(&mut self.is_dirty, true);
    }

    pub fn read_ahead_limit(&self) -> usize {
        (READ_AHEAD_BYTES / self.lanes.max(1)).clamp(MIN_LANE_BYTES, MAX_LANE_BYTES)
    }
}
