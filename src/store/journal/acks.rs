//! Which of a durable's messages have been acknowledged.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A set of message numbers, held as runs that never touch. Each gap between two runs is a message
/// that was sent and not acknowledged, so the subscriber's window bounds the size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Acks {
    end_by_start: BTreeMap<u64, u64>,
}

impl Acks {
    pub fn insert(&mut self, Range { start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&run_start, run_end)) = self.end_by_start.range_mut(..=end).next_back() {
            if *run_end < start {
                break;
            }
            end = end.max(*run_end);
            if run_start <= start {
                *run_end = end;
                return;
            }
            self.end_by_start.remove(&run_start);
        }
        self.end_by_start.insert(start, end);
    }

    /// The first number from `from` on that is not acknowledged.
    pub fn next_missing(&self, from: u64) -> u64 {
        self.end_by_start.range(..=from).next_back().map_or(from, |(_, &end)| end.max(from))
    }

    pub fn runs(&self) -> usize {
        self.end_by_start.len()
    }

    pub fn contains(&self, number: u64) -> bool {
        self.next_missing(number) != number
    }

    /// How many of `numbers` are not acknowledged.
    pub fn missing_in(&self, numbers: Range<u64>) -> u64 {
        let start = self.next_missing(numbers.start);
        if start >= numbers.end {
            return 0;
        }
        let runs = self.end_by_start.range(start..numbers.end);
        numbers.end - start - runs.map(|(start, &end)| end.min(numbers.end) - start).sum::<u64>()
    }
}

impl From<Vec<(u64, u64)>> for Acks {
    fn from(runs: Vec<(u64, u64)>) -> Self {
        let mut acks = Self::default();
        runs.into_iter().for_each(|(start, end)| acks.insert(start..end));
        acks
    }
}

impl From<Acks> for Vec<(u64, u64)> {
    fn from(acks: Acks) -> Self {
        acks.end_by_start.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn runs_agree_with_a_plain_set(
            runs in prop::collection::vec((0..60u64, 0..6u64), 0..30),
            from in 0..70u64,
            to in 0..70u64,
        ) {
            let runs: Vec<_> = runs.into_iter().map(|(start, count)| (start, start + count)).collect();
            let plain: BTreeSet<u64> = runs.iter().flat_map(|&(start, end)| start..end).collect();
            let acks = Acks::from(runs);
            let missing = |number: &u64| !plain.contains(number);
            prop_assert_eq!(Some(acks.next_missing(from)), (from..99).find(missing));
            prop_assert_eq!(acks.missing_in(from..to), (from..to).filter(missing).count() as u64);
        }
    }
}
