//! Which subjects the bus carries, and the subscriptions that bring each of them once.

use crate::broker::is_reserved;
use crate::subject;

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

    pub fn holds(&self, subject: &[u8]) -> bool {
        any_covers(&self.patterns, subject) && !is_internal(subject)
    }

    /// Patterns for the carried subjects among `patterns`.
    pub fn part_of(&self, patterns: &[String]) -> Vec<String> {
        let pairs = patterns.iter().flat_map(|a| self.patterns.iter().map(move |b| (a, b)));
        pairs.filter(|(a, b)| overlap(a, b)).map(|(a, b)| combine(a, b, false)).collect()
    }
}

pub fn is_internal(subject: &[u8]) -> bool {
    is_reserved(subject) || subject::tokens(subject).next() == Some(INTERNAL.as_bytes())
}

pub fn any_covers(patterns: &[String], subject: &[u8]) -> bool {
    patterns.iter().any(|pattern| subject::covers(pattern.as_bytes(), subject))
}

pub fn overlap(left: &str, right: &str) -> bool {
    subject::overlap(left.as_bytes(), right.as_bytes())
}

/// For two patterns that overlap: the narrowest that covers both, or with `wider` false the one
/// that matches just what both match.
fn combine(left: &str, right: &str, wider: bool) -> String {
    let (left, right): (Vec<_>, Vec<_>) = (left.split('.').collect(), right.split('.').collect());
    let mut tokens = Vec::new();
    for (at, pair) in left.iter().copied().zip(right.iter().copied()).enumerate() {
        match pair {
            (">", _) | (_, ">") if wider => tokens.push(">"),
            (">", _) => tokens.extend(&right[at..]),
            (_, ">") => tokens.extend(&left[at..]),
            ("*", _) | (_, "*") if wider => tokens.push("*"),
            ("*", token) | (token, _) => tokens.push(token),
        }
    }
    tokens.join(".")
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
