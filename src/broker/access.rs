//! Who may do what. Every way into the broker asks here.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwap;

use super::reserved::{EVENT_PREFIX, RECAP_PREFIX, is_queue};
use crate::settings::User;
use crate::subject::{covers, overlap};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rights {
    publish: Vec<String>,
    subscribe: Vec<String>,
    deny: Vec<String>,
    pub admin: bool,
}

/// How much of a pattern a user may hear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    All,
    /// Each message must be checked.
    Part,
    Nothing,
}

impl Rights {
    fn everything() -> Self {
        Self {
            publish: User::all_subjects(),
            subscribe: User::all_subjects(),
            deny: Vec::new(),
            admin: true,
        }
    }

    pub(super) fn of(user: &User) -> Self {
        Self {
            publish: user.publish.clone(),
            subscribe: user.subscribe.clone(),
            deny: user.deny.clone(),
            admin: user.admin,
        }
    }

    #[inline]
    pub fn may_publish(&self, subject: &[u8]) -> bool {
        about(&self.publish, subject).any(|right| right == b">" || covers(right, subject))
            && !self.denies(subject)
    }

    #[inline]
    fn denies(&self, pattern: &[u8]) -> bool {
        self.deny.iter().any(|denied| covers(denied.as_bytes(), pattern))
    }

    pub fn may_hear(&self, subject: &[u8]) -> bool {
        self.grant(subject) == Grant::All
    }

    /// Patterns that together match just those subjects of `pattern` that it may hear. `None` if
    /// some are denied, since patterns cannot leave subjects out.
    pub fn audible_part(&self, pattern: &str) -> Option<Vec<String>> {
        let overlaps = |other: &&String| overlap(other.as_bytes(), pattern.as_bytes());
        if self.deny.iter().any(|denied| overlaps(&denied)) {
            return None;
        }
        let rights =
            self.subscribe.iter().filter(|right| !is_queue(right.as_bytes())).filter(overlaps);
        Some(rights.map(|right| crate::subject::combine(right, pattern, false)).collect())
    }

    pub fn grant(&self, pattern: &[u8]) -> Grant {
        let subjects = pattern.strip_prefix(RECAP_PREFIX).unwrap_or(pattern);
        match self.allow(pattern) {
            _ if self.denies(subjects) => Grant::Nothing,
            Grant::All if self.deny.iter().any(|denied| overlap(denied.as_bytes(), subjects)) => {
                Grant::Part
            }
            allowed => allowed,
        }
    }

    /// What the user could hear of a pattern, were nothing denied.
    fn allow(&self, pattern: &[u8]) -> Grant {
        let (rights, pattern) = match pattern.strip_prefix(RECAP_PREFIX) {
            Some(subjects) => (&self.publish, subjects),
            None if !pattern.starts_with(EVENT_PREFIX) => (&self.subscribe, pattern),
            None => return if self.admin { Grant::All } else { Grant::Nothing },
        };
        if about(rights, pattern).any(|right| covers(right, pattern)) {
            Grant::All
        } else if about(rights, pattern).any(|right| overlap(right, pattern)) {
            Grant::Part
        } else {
            Grant::Nothing
        }
    }
}

/// The rights that can be about `pattern`. A right to a queue names `$QUEUE`, and is to nothing else.
#[inline]
fn about<'a>(rights: &'a [String], pattern: &[u8]) -> impl Iterator<Item = &'a [u8]> {
    let wants_queue = is_queue(pattern);
    rights.iter().map(String::as_bytes).filter(move |right| is_queue(right) == wants_queue)
}

/// A user, as shared by all its connections.
pub struct Account {
    /// Empty when there are no users.
    pub name: String,
    pub vpn: String,
    pub rights: ArcSwap<Rights>,
    /// Rises when a reload changes the rights.
    pub revision: AtomicU64,
    /// A reload removed the user, or changed how it logs in or its VPN.
    pub revoked: AtomicBool,
}

impl Account {
    pub(super) fn new(name: &str, vpn: &str, rights: Rights) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            vpn: vpn.into(),
            rights: ArcSwap::from_pointee(rights),
            revision: AtomicU64::new(0),
            revoked: AtomicBool::new(false),
        })
    }

    /// An admin with every right: anyone while there are no users, and the broker's own parts.
    pub fn unrestricted(vpn: &str) -> Arc<Self> {
        Self::new("", vpn, Rights::everything())
    }
}
