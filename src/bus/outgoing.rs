//! What the broker's threads have for the bus, until the link takes it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::nats::protocol;
use crate::broker::parcel::Parcel;
use crate::broker::{Charge, Memory, Message};
use crate::settings::MIB;

/// Bytes of messages kept for a bus that is away or slow, if `max_buffer_memory` has room for them.
const MAX_UNSENT: u64 = 32 * MIB;
/// With this many bytes of replies unsent, those who make more of them wait.
const ENOUGH_REPLIES: usize = 256 << 10;

struct Queues {
    parcels: VecDeque<Parcel>,
    parcel_bytes: usize,
    /// Numbered messages were dropped from ahead of the first parcel.
    has_gap: bool,
    /// Commands, which need not wait behind the parcels.
    replies: Vec<u8>,
    charge: Charge,
}

impl Queues {
    fn recharge(&mut self) {
        self.charge.set(self.parcel_bytes + self.replies.len());
    }
}

pub struct Outgoing {
    queues: Mutex<Queues>,
    pub max_bytes: usize,
    /// There is something for the link to do.
    pub filled: Notify,
    replies_taken: Notify,
}

impl Outgoing {
    pub fn new(memory: &Arc<Memory>) -> Self {
        let queues = Queues {
            parcels: VecDeque::new(),
            parcel_bytes: 0,
            has_gap: false,
            replies: Vec::new(),
            charge: Charge::new(memory),
        };
        Self {
            queues: Mutex::new(queues),
            max_bytes: MAX_UNSENT.min(memory.limit / 4) as usize,
            filled: Notify::new(),
            replies_taken: Notify::new(),
        }
    }

    /// Queues a parcel, and drops the oldest past the limit. Returns the messages dropped.
    #[must_use]
    pub fn push(&self, mut parcel: Parcel) -> u64 {
        parcel.seal();
        let mut queues = self.queues.lock();
        let mut dropped = 0;
        queues.parcel_bytes += parcel.footprint();
        while queues.parcel_bytes > self.max_bytes
            && let Some(oldest) = queues.parcels.pop_front()
        {
            queues.parcel_bytes -= oldest.footprint();
            dropped += oldest.numbered;
        }
        queues.has_gap |= dropped > 0;
        queues.parcels.push_back(parcel);
        queues.recharge();
        drop(queues);
        self.filled.notify_one();
        dropped
    }

    /// The oldest parcel, and whether messages were dropped from ahead of it.
    pub fn pop(&self) -> Option<(Parcel, bool)> {
        let mut queues = self.queues.lock();
        let parcel = queues.parcels.pop_front()?;
        queues.parcel_bytes -= parcel.footprint();
        queues.recharge();
        Some((parcel, std::mem::take(&mut queues.has_gap)))
    }

    pub fn parcels(&self) -> usize {
        self.queues.lock().parcels.len()
    }

    pub fn reply(&self, message: Message<'_>) {
        let mut queues = self.queues.lock();
        protocol::publish(message, &mut queues.replies);
        queues.recharge();
        drop(queues);
        self.filled.notify_one();
    }

    pub fn take_replies(&self) -> Vec<u8> {
        let mut queues = self.queues.lock();
        let replies = std::mem::take(&mut queues.replies);
        queues.recharge();
        drop(queues);
        if !replies.is_empty() {
            self.replies_taken.notify_waiters();
        }
        replies
    }

    pub fn has_room_for_replies(&self) -> bool {
        self.queues.lock().replies.len() < ENOUGH_REPLIES
    }

    pub async fn wait_for_room_for_replies(&self) {
        loop {
            let taken = self.replies_taken.notified();
            if self.has_room_for_replies() {
                return;
            }
            taken.await;
        }
    }
}
