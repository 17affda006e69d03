//! The subjects of which a subscriber must be sent the image, or a DELETE, to be right again.
//!
//! They are known by name while there is memory for that. Without it, a second walk of the caches
//! sends every image again, and only subjects that may have no image left are kept by name.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::broker::record::{Kind, Records};
use crate::cache::Position;

/// What a name takes in a table, beyond its length.
const NAME_OVERHEAD: usize = 64;

/// Why a subject is owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Debt {
    /// The subscriber has not had its image yet.
    Join,
    /// Messages were dropped, and with `mark_untold` a `suspect` or `ok` event too.
    Lost { mark_untold: bool },
    /// It had no image when the subscriber joined, because the cache could not store one.
    Unstored,
}

impl Debt {
    /// The one debt that stands for an `old` one and this.
    pub fn after(self, old: Option<Self>) -> Self {
        match (old, self) {
            (Some(Self::Lost { mark_untold }), Self::Lost { mark_untold: also }) => {
                Self::Lost { mark_untold: mark_untold || also }
            }
            (None | Some(Self::Unstored), _) | (_, Self::Join) => self,
            (Some(old), _) => old,
        }
    }
}

#[derive(Default)]
pub struct Debts {
    owed: IndexMap<Box<[u8]>, Debt, RandomState>,
    /// How many of `owed` are `Lost`.
    lost: usize,
    /// The next of `owed` to be served, so that each gets its turn.
    turn: usize,
    /// Every image from here on is owed as lost.
    pub walk: Option<Position>,
    /// The subjects with anything on disk, since a block that is lost cannot be asked, and whether
    /// that includes a mark.
    spilled: IndexMap<Box<[u8]>, bool, RandomState>,
    /// `spilled` lacks some that only a walk would mend.
    spilled_more: bool,
    owed_bytes: usize,
    spilled_bytes: usize,
}

impl Debts {
    pub fn is_empty(&self) -> bool {
        !self.has_work() && self.spilled.is_empty() && !self.spilled_more
    }

    pub fn has_work(&self) -> bool {
        !self.owed.is_empty() || self.walk.is_some()
    }

    pub fn has_losses(&self) -> bool {
        self.lost > 0 || self.walk.is_some()
    }

    pub fn names(&self) -> usize {
        self.owed.len()
    }

    pub fn bytes(&self) -> usize {
        self.owed_bytes + self.spilled_bytes
    }

    #[inline]
    pub fn get(&self, subject: &[u8]) -> Option<Debt> {
        self.owed.get(subject).copied()
    }

    pub fn add(&mut self, subject: &[u8], debt: Debt) {
        let old = self.get(subject);
        let new = debt.after(old);
        self.lost = self.lost - usize::from(is_lost(old)) + usize::from(is_lost(Some(new)));
        if let Some(debt) = self.owed.get_mut(subject) {
            *debt = new;
        } else {
            self.owed_bytes += subject.len() + NAME_OVERHEAD;
            self.owed.insert(subject.into(), new);
        }
    }

    /// Notes that a record of this kind was dropped.
    pub fn lose(&mut self, subject: &[u8], kind: Kind, has_memory: bool) {
        if has_memory || needs_name(kind) || self.owed.contains_key(subject) {
            self.add(subject, Debt::Lost { mark_untold: kind == Kind::Mark });
        } else {
            self.walk = Some(Position::default());
        }
    }

    pub fn take(&mut self, subject: &[u8]) -> Option<Debt> {
        let debt = self.owed.swap_remove(subject)?;
        self.owed_bytes -= subject.len() + NAME_OVERHEAD;
        self.lost -= usize::from(is_lost(Some(debt)));
        Some(debt)
    }

    pub fn next_owed(&mut self) -> Option<Box<[u8]>> {
        self.turn = if self.turn + 1 < self.owed.len() { self.turn + 1 } else { 0 };
        self.owed.get_index(self.turn).map(|(subject, _)| subject.clone())
    }

    pub fn note_spilled(&mut self, records: &[u8], has_memory: bool) {
        for (subject, kind) in subjects_in(records) {
            if !has_memory && !needs_name(kind) {
                self.spilled_more = true;
            } else if let Some(has_mark) = self.spilled.get_mut(subject) {
                *has_mark |= kind == Kind::Mark;
            } else {
                self.spilled_bytes += subject.len() + NAME_OVERHEAD;
                self.spilled.insert(subject.into(), kind == Kind::Mark);
            }
        }
    }

    /// Notes that something on disk was dropped. What else is there may be dropped later, but by
    /// then these debts still stand: none is paid while anything is on disk.
    pub fn lose_spilled(&mut self) {
        if self.spilled_more {
            self.walk = Some(Position::default());
        }
        for (subject, mark_untold) in std::mem::take(&mut self.spilled) {
            self.add(&subject, Debt::Lost { mark_untold });
        }
        self.forget_spilled();
    }

    pub fn forget_spilled(&mut self) {
        self.spilled = IndexMap::default();
        self.spilled_more = false;
        self.spilled_bytes = 0;
    }
}

fn is_lost(debt: Option<Debt>) -> bool {
    matches!(debt, Some(Debt::Lost { .. }))
}

/// Whether a walk would not make up for a record of this kind.
fn needs_name(kind: Kind) -> bool {
    matches!(kind, Kind::Delete | Kind::Mark)
}

/// The subject and kind of each message and mark in a run.
pub fn subjects_in(records: &[u8]) -> impl Iterator<Item = (&[u8], Kind)> {
    let about_subjects = Records(records).filter(|record| !record.message.subject.is_empty());
    about_subjects.map(|record| (record.message.subject, record.kind))
}
