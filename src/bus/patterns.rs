//! Which subjects the bus carries, and the subscriptions that bring each of them once.

use crate::broker::{is_queue, is_reserved};
use crate::subject::{self, combine};

/// The nodes' own subjects on the bus start with this, and are never carried.
pub const INTERNAL: &str = "_TICKWELL";

pub struct Carried {
    pub patterns: Vec<String>,
    /// Patterns that cover `patterns`, and of which no two match the same subject.
    pub lanes: Vec<String>,
}

impl Carried {
    pub fn new(patterns: &[String]) -> Self {
        let mut lanes: Vec<String> = Vec::new();
        for mut lane in patterns.iter().cloned() {
            while let Some(at) = lanes.iter().position(|other| overlap(other, &lane)) {
                lane = combine(&lanes.swap_remove(at), &lane, true);
            }
            lanes.push(lane);
        }
        Self { patterns: patterns.to_vec(), lanes }
    }

    #[inline]
    pub fn holds(&self, subject: &[u8]) -> bool {
        any_covers(&self.patterns, subject) && !is_internal(subject)
    }

    pub fn lane_of(&self, subject: &[u8]) -> Option<usize> {
        self.lanes.iter().position(|lane| covers(lane, subject))
    }

    /// Patterns for the carried subjects among `patterns`.
    pub fn part_of(&self, patterns: &[String]) -> Vec<String> {
        let pairs = patterns.iter().flat_map(|a| self.patterns.iter().map(move |b| (a, b)));
        pairs.filter(|(a, b)| overlap(a, b)).map(|(a, b)| combine(a, b, false)).collect()
    }
}

#[inline]
pub fn is_internal(subject: &[u8]) -> bool {
    let rest = subject.strip_prefix(INTERNAL.as_bytes());
    is_reserved(subject) || is_queue(subject) || matches!(rest, Some([] | [b'.', ..]))
}

#[inline]
pub fn any_covers(patterns: &[String], subject: &[u8]) -> bool {
    patterns.iter().any(|pattern| covers(pattern, subject))
}

/// Quick for the usual pattern, which is some whole tokens and `>`.
#[inline]
pub fn covers(pattern: &str, subject: &[u8]) -> bool {
    let prefix = pattern.strip_suffix('>').filter(|prefix| prefix.ends_with('.'));
    prefix.is_some_and(|prefix| subject.starts_with(prefix.as_bytes()))
        || subject::covers(pattern.as_bytes(), subject)
}

pub fn overlap(left: &str, right: &str) -> bool {
    subject::overlap(left.as_bytes(), right.as_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(1024))]
        #[test]
        fn a_carried_subject_is_in_one_lane_and_parts_are_exact(
            patterns in prop::collection::vec(r"([ab*]\.){0,2}[ab*>]", 1..5),
            cached in prop::collection::vec(r"([ab*]\.){0,2}[ab*>]", 1..3),
            subject in r"([ab]\.){0,3}[ab]",
        ) {
            let (carried, subject) = (Carried::new(&patterns), subject.as_bytes());
            let lanes = carried.lanes.iter().filter(|l| subject::covers(l.as_bytes(), subject));
            prop_assert!((usize::from(carried.holds(subject))..=1).contains(&lanes.count()));
            let in_both = carried.holds(subject) && any_covers(&cached, subject);
            prop_assert_eq!(any_covers(&carried.part_of(&cached), subject), in_both);
        }
    }
}
