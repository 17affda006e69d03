//! The sessions that hold the same view of one pattern. They share a lens, which looks at each
//! change once for them all.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::channel::Channel;
use super::subscription::Subscription;
use crate::broker::memory::{Charge, Memory};
use crate::broker::options::{Images, Options};
use crate::market::view::Lens;

/// A lens that takes less is part of what any subscription costs, and is not charged.
const FREE_BYTES: usize = 256;

/// A pattern may have thousands, of which a change concerns few. So this holds only what is needed
/// to find that out.
pub struct Viewers {
    pub lens: Arc<Lens>,
    pub images: Option<Images>,
    pub members: Box<Members>,
}

pub struct Members {
    /// One for each format.
    pub channels: Vec<Arc<Channel>>,
    /// Those that are in no channel.
    pub others: SmallVec<[Arc<Subscription>; 1]>,
    charge: Mutex<Charge>,
    charged: AtomicUsize,
}

impl Viewers {
    pub fn new(lens: Arc<Lens>, images: Option<Images>, memory: &Arc<Memory>) -> Self {
        let members = Members {
            channels: Vec::new(),
            others: SmallVec::new(),
            charge: Mutex::new(Charge::new(memory)),
            charged: AtomicUsize::new(0),
        };
        Self { lens, images, members: Box::new(members) }
    }

    pub fn suits(&self, options: &Options) -> bool {
        self.images == options.images && Some(self.lens.view()) == options.view.as_deref()
    }

    /// Takes a subscription out if it is here. Returns whether any is left.
    pub fn remove(&mut self, subscription: &Arc<Subscription>) -> bool {
        let Members { channels, others, .. } = &mut *self.members;
        channels.retain(|channel| channel.remove(subscription.session));
        others.retain(|other| !Arc::ptr_eq(other, subscription));
        !(channels.is_empty() && others.is_empty())
    }

    /// Counts what the lens remembers against `max_buffer_memory`, and stops it growing past that.
    #[inline]
    pub fn settle(&self) {
        let bytes = self.lens.bytes();
        if bytes > FREE_BYTES {
            self.charge(bytes);
        }
    }

    fn charge(&self, bytes: usize) {
        if self.members.charged.load(Relaxed) != bytes || !self.lens.may_grow() {
            let mut charge = self.members.charge.lock();
            charge.set(bytes);
            self.members.charged.store(bytes, Relaxed);
            self.lens.set_may_grow(charge.has_room());
        }
    }
}
