//! A set of cached subjects that takes about a bit for each.

use std::collections::BTreeMap;

use crate::cache::Position;

/// Images by their places, which they keep for life. Whoever holds one must hear of removals.
#[derive(Default)]
pub struct Slots {
    /// By position / 64. No word is zero.
    words: BTreeMap<u64, u64>,
}

fn split(position: Position) -> (u64, u64) {
    (position.0 / 64, 1 << (position.0 % 64))
}

impl Slots {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// An estimate, for a tree whose nodes are half full.
    pub fn bytes(&self) -> usize {
        self.words.len() * 32
    }

    pub fn contains(&self, position: Position) -> bool {
        let (word, bit) = split(position);
        self.words.get(&word).is_some_and(|bits| bits & bit != 0)
    }

    pub fn insert(&mut self, position: Position) {
        let (word, bit) = split(position);
        *self.words.entry(word).or_default() |= bit;
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, position: Position) -> bool {
        let (word, bit) = split(position);
        let Some(bits) = self.words.get_mut(&word).filter(|bits| **bits & bit != 0) else {
            return false;
        };
        *bits &= !bit;
        if *bits == 0 {
            self.words.remove(&word);
        }
        true
    }

    /// Moves all of `other` here.
    pub fn take_from(&mut self, other: &mut Self) {
        for (word, bits) in std::mem::take(&mut other.words) {
            *self.words.entry(word).or_default() |= bits;
        }
    }

    /// The first from `from` on, or else the first of all.
    pub fn next_from(&self, from: Position) -> Option<Position> {
        let (first_word, first_bit) = split(from);
        let later = self.words.range(first_word..).map(|(&word, &bits)| {
            (word, if word == first_word { bits & !(first_bit - 1) } else { bits })
        });
        let all = self.words.iter().map(|(&word, &bits)| (word, bits));
        let (word, bits) = later.chain(all).find(|&(_, bits)| bits != 0)?;
        Some(Position(word * 64 + u64::from(bits.trailing_zeros())))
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
        fn behaves_as_an_ordered_set(steps in prop::collection::vec((0..200u64, any::<bool>()), 0..60)) {
            let mut slots = Slots::default();
            let mut model = BTreeSet::new();
            for (number, add) in steps {
                let position = Position(number);
                let next = model.range(position..).chain(&model).next().copied();
                prop_assert_eq!(slots.next_from(position), next);
                prop_assert_eq!(slots.contains(position), model.contains(&position));
                if add {
                    slots.insert(position);
                    model.insert(position);
                } else {
                    prop_assert_eq!(slots.remove(position), model.remove(&position));
                }
                prop_assert_eq!(slots.is_empty(), model.is_empty());
            }
        }
    }
}
