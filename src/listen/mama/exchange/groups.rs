//! The subjects of groups and symbol lists. Their messages are about many members, so one image
//! cannot stand for them, and they go past the cache.
//!
//! A subscriber's word is not enough for that, or anyone could stop a symbol's caching. A subject is a
//! group once it has been asked for as one, and its publisher has sent messages about two members.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::RwLock;

use crate::clock::Millis;

const MAX_GROUPS: usize = 16_384;
/// A subject that is asked for as a group is forgotten if no member is published for this long.
const FIRST_MEMBER_TIME: Millis = 60_000;

#[derive(Default)]
pub struct Groups {
    by_subject: RwLock<HashMap<Box<[u8]>, Evidence>>,
    /// Saves publishers the lock where nobody uses groups.
    has_any: AtomicBool,
}

#[derive(PartialEq)]
enum Evidence {
    AskedAt(Millis),
    OneMember(Vec<u8>),
    TwoMembers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Single,
    /// This message shows that its subject is a group, whose first member has been cached.
    NewGroup,
    Group,
}

impl Groups {
    /// Notes a request for a group. Returns false if there are too many.
    pub fn note_asked(&self, subject: &[u8], now: Millis) -> bool {
        let mut groups = self.by_subject.write();
        if groups.len() >= MAX_GROUPS && !groups.contains_key(subject) {
            return false;
        }
        if let Evidence::AskedAt(time) =
            groups.entry(subject.into()).or_insert(Evidence::AskedAt(now))
        {
            *time = now;
        }
        self.has_any.store(true, Relaxed);
        true
    }

    pub fn is_group(&self, subject: &[u8]) -> bool {
        self.by_subject.read().get(subject) == Some(&Evidence::TwoMembers)
    }

    /// Notes a published message. `member` is asked for its member's symbol only if that matters.
    #[inline]
    pub fn note_published(
        &self,
        subject: &[u8],
        member: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Membership {
        if !self.has_any.load(Relaxed) {
            return Membership::Single;
        }
        match self.by_subject.read().get(subject) {
            None => return Membership::Single,
            Some(Evidence::TwoMembers) => return Membership::Group,
            Some(_) => {}
        }
        member().map_or(Membership::Single, |member| self.note_member(subject, member))
    }

    fn note_member(&self, subject: &[u8], member: Vec<u8>) -> Membership {
        let mut groups = self.by_subject.write();
        let Some(evidence) = groups.get_mut(subject) else { return Membership::Single };
        match evidence {
            Evidence::AskedAt(_) => *evidence = Evidence::OneMember(member),
            Evidence::OneMember(first) if *first == member => {}
            Evidence::OneMember(_) => {
                *evidence = Evidence::TwoMembers;
                return Membership::NewGroup;
            }
            Evidence::TwoMembers => return Membership::Group,
        }
        Membership::Single
    }

    pub fn expire(&self, now: Millis) {
        let mut groups = self.by_subject.write();
        groups.retain(|_, evidence| {
            !matches!(evidence, Evidence::AskedAt(time) if now >= *time + FIRST_MEMBER_TIME)
        });
        self.has_any.store(!groups.is_empty(), Relaxed);
    }
}
