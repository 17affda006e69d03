//! Sessions that wait for a turn, each at most once, in the order in which they came.

use std::collections::VecDeque;

/// Stands for the shared backlog, which takes turns with the sessions.
pub const SHARED: u32 = u32::MAX;

/// It lists slots and not sessions, so closed sessions cannot make it grow.
#[derive(Default)]
pub struct Turns {
    order: VecDeque<u32>,
    is_listed: Vec<bool>,
}

impl Turns {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    #[inline]
    pub fn push(&mut self, slot: u32) {
        let index = index_of(slot);
        if index >= self.is_listed.len() {
            self.is_listed.resize(index + 1, false);
        }
        if !std::mem::replace(&mut self.is_listed[index], true) {
            self.order.push_back(slot);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<u32> {
        let slot = self.order.pop_front()?;
        self.is_listed[index_of(slot)] = false;
        Some(slot)
    }
}

#[inline]
fn index_of(slot: u32) -> usize {
    slot.wrapping_add(1) as usize
}
