//! A cache in which recorded changes are made again, to find the images as they were.

use std::sync::Arc;

use super::marks::{Marks, Reason};
use super::{Cache, Decision, Image, Message, Plugin};
use crate::settings;

/// What became of each message is on record, so nothing is decided again.
struct Recorded {
    reads_fields: bool,
}

impl Plugin for Recorded {
    fn decide(&self, _: &Message<'_>) -> Decision {
        Decision::Discard
    }

    fn reads_fields(&self) -> bool {
        self.reads_fields
    }
}

impl Cache {
    pub fn reads_fields(&self) -> bool {
        self.reads_fields
    }

    /// An empty one with the same dictionaries, and with the rules of merging that held then. It
    /// checks no numbers and no senders, since the marks that those gave are on record too.
    pub fn for_the_past(
        &self,
        reads_fields: bool,
        merge_submessages: bool,
        price_decimals: u8,
    ) -> Self {
        let settings = settings::Cache {
            subjects: Vec::new(),
            merge_submessages,
            price_decimals,
            check_sequence: false,
            arbitrate: true,
            // For the size of its hints.
            max_subjects: 1,
            max_memory: u64::MAX / 2,
            ..settings::Cache::default()
        };
        let plugin = Arc::new(Recorded { reads_fields });
        let mut cache = Self::new(
            self.name.clone(),
            settings,
            plugin,
            self.dictionaries.clone(),
            self.pools.clone(),
        );
        cache.settings.max_subjects = u64::MAX;
        cache
    }
}

impl Image {
    /// Gives it the mark that is on record. If a change could not be made again, it stays suspect.
    #[inline]
    pub fn mark_as_recorded(&mut self, mark: Option<Reason>) {
        if self.marks.first() != mark {
            let failure = self.marks.has(Reason::NotApplied).then_some(Reason::NotApplied);
            self.marks = Marks::default();
            mark.into_iter().chain(failure).for_each(|reason| self.marks.add(reason));
        }
    }
}
