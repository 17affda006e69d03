//! A set of a durable's message numbers, such as those that have been acknowledged.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

const WORDS: usize = 16;
/// The numbers in a page.
const PAGE: u64 = WORDS as u64 * 64;
/// A page with more runs than this is shorter when saved as bits.
const MAX_RUNS_SAVED: u32 = 8;

type Bits = [u64; WORDS];

/// Acknowledging in order fills page after page, and those cost nothing. A selector that takes
/// every other message leaves its pages partly filled, and costs a bit for each message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Piece>", into = "Vec<Piece>")]
pub struct Numbers {
    /// Runs of full pages, which never touch: each one's end by its start.
    full: BTreeMap<u64, u64>,
    partial: BTreeMap<u64, Bits>,
}

/// The part of `numbers` that lies in the 64 from `first`, as bits.
fn mask(first: u64, numbers: &Range<u64>) -> u64 {
    let below = |limit: u64| match limit.saturating_sub(first) {
        64.. => u64::MAX,
        count => (1 << count) - 1,
    };
    below(numbers.end) & !below(numbers.start)
}

/// Each word of a page, with its first number.
fn words(page: u64, bits: &Bits) -> impl Iterator<Item = (u64, u64)> {
    bits.iter().enumerate().map(move |(index, &word)| (page * PAGE + index as u64 * 64, word))
}

impl Numbers {
    pub fn is_empty(&self) -> bool {
        self.full.is_empty() && self.partial.is_empty()
    }

    /// The number after the highest in the set.
    pub fn end(&self) -> u64 {
        let of_full = self.full.last_key_value().map(|(_, end)| end * PAGE);
        let last_words = self.partial.last_key_value().into_iter();
        let last_words = last_words.flat_map(|(&page, bits)| words(page, bits));
        let of_partial = last_words.flat_map(|(first, word)| runs_in(first, word)).last();
        of_full.max(of_partial.map(|run| run.end)).unwrap_or(0)
    }

    pub fn insert_one(&mut self, number: u64) {
        self.insert(number..number.saturating_add(1));
    }

    pub fn insert(&mut self, numbers: Range<u64>) {
        if numbers.is_empty() {
            return;
        }
        let first = numbers.start / PAGE;
        let last = (numbers.end - 1) / PAGE;
        self.set_bits(first, &numbers);
        if last > first {
            self.fill(first + 1..last);
            self.set_bits(last, &numbers);
        }
    }

    fn set_bits(&mut self, page: u64, numbers: &Range<u64>) {
        if self.end_of_full(page).is_some() {
            return;
        }
        let bits = self.partial.entry(page).or_default();
        for (index, word) in bits.iter_mut().enumerate() {
            *word |= mask(page * PAGE + index as u64 * 64, numbers);
        }
        if *bits == [u64::MAX; WORDS] {
            self.fill(page..page + 1);
        }
    }

    fn fill(&mut self, pages: Range<u64>) {
        if pages.is_empty() {
            return;
        }
        self.partial.extract_if(pages.clone(), |_, _| true).for_each(drop);
        let Range { mut start, mut end } = pages;
        while let Some((&run_start, &run_end)) = self.full.range(..=end).next_back()
            && run_end >= start
        {
            start = start.min(run_start);
            end = end.max(run_end);
            self.full.remove(&run_start);
        }
        self.full.insert(start, end);
    }

    /// The end of the run of full pages that `page` is in.
    fn end_of_full(&self, page: u64) -> Option<u64> {
        let (_, &end) = self.full.range(..=page).next_back()?;
        (end > page).then_some(end)
    }

    pub fn contains(&self, number: u64) -> bool {
        let page = number / PAGE;
        match self.partial.get(&page) {
            Some(bits) => bits[(number % PAGE / 64) as usize] >> (number % 64) & 1 == 1,
            None => self.end_of_full(page).is_some(),
        }
    }

    /// The first number from `from` on that is not in the set.
    pub fn next_missing(&self, mut from: u64) -> u64 {
        loop {
            let page = from / PAGE;
            if let Some(end) = self.end_of_full(page) {
                from = end.saturating_mul(PAGE);
                continue;
            }
            let Some(bits) = self.partial.get(&page) else { return from };
            for (first, word) in words(page, bits).skip((from % PAGE / 64) as usize) {
                let missing = !word & mask(first, &(from..u64::MAX));
                if missing != 0 {
                    return first + u64::from(missing.trailing_zeros());
                }
            }
            let Some(next_page) = (page + 1).checked_mul(PAGE) else { return u64::MAX };
            from = next_page;
        }
    }

    /// How many of `numbers` are not in the set.
    pub fn missing_in(&self, numbers: Range<u64>) -> u64 {
        let numbers = self.next_missing(numbers.start)..numbers.end;
        if numbers.is_empty() {
            return 0;
        }
        let pages = numbers.start / PAGE..=(numbers.end - 1) / PAGE;
        let in_full = self.full.range(pages.clone());
        let in_full = in_full.map(|(start, end)| (end * PAGE).min(numbers.end) - start * PAGE);
        let in_partial = self.partial.range(pages).flat_map(|(&page, bits)| words(page, bits));
        let in_partial = in_partial.map(|(first, word)| word & mask(first, &numbers));
        let in_partial = in_partial.map(|word| u64::from(word.count_ones()));
        numbers.end - numbers.start - in_full.sum::<u64>() - in_partial.sum::<u64>()
    }
}

/// A part of a set, as the catalog holds it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Piece {
    /// The first number, and the one after the last.
    Run(u64, u64),
    /// The first number, and in base64 a bit for each from there on, the lowest bit first.
    Bits(u64, String),
}

/// The runs of set bits in a word whose lowest bit stands for `first`.
fn runs_in(first: u64, mut word: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = (word != 0).then(|| word.trailing_zeros())?;
        let end = start + (word >> start).trailing_ones();
        word &= !mask(0, &(0..end.into()));
        Some(first.saturating_add(start.into())..first.saturating_add(end.into()))
    })
}

impl From<Numbers> for Vec<Piece> {
    fn from(numbers: Numbers) -> Self {
        let mut runs: Vec<_> =
            numbers.full.iter().map(|(start, end)| start * PAGE..end * PAGE).collect();
        let mut pages = Vec::new();
        for (&page, bits) in &numbers.partial {
            let edges: u32 = bits.iter().map(|word| (word & !(word >> 1)).count_ones()).sum();
            let whole_words = bits.iter().filter(|&&word| word == u64::MAX).count() as u32;
            if edges - whole_words <= MAX_RUNS_SAVED {
                runs.extend(words(page, bits).flat_map(|(first, word)| runs_in(first, word)));
            } else {
                let bytes = bits.map(u64::to_le_bytes);
                pages.push(Piece::Bits(page * PAGE, BASE64_STANDARD.encode(bytes.as_flattened())));
            }
        }
        runs.sort_unstable_by_key(|run| run.start);
        runs.dedup_by(|next, run| {
            let touches = run.end == next.start;
            if touches {
                run.end = next.end;
            }
            touches
        });
        runs.into_iter().map(|run| Piece::Run(run.start, run.end)).chain(pages).collect()
    }
}

impl TryFrom<Vec<Piece>> for Numbers {
    type Error = &'static str;

    fn try_from(pieces: Vec<Piece>) -> Result<Self, Self::Error> {
        let mut numbers = Self::default();
        for piece in pieces {
            match piece {
                Piece::Run(start, end) => numbers.insert(start..end),
                Piece::Bits(first, text) => {
                    let page = first / PAGE;
                    let bytes = BASE64_STANDARD.decode(text).or(Err("not base64"))?;
                    let is_page = first % PAGE == 0 && page < u64::MAX / PAGE;
                    if !is_page || bytes.len() != WORDS * 8 || numbers.end_of_full(page).is_some() {
                        return Err("not a page of bits");
                    }
                    let (chunks, _) = bytes.as_chunks();
                    let bits = std::array::from_fn(|index| u64::from_le_bytes(chunks[index]));
                    numbers.partial.insert(page, bits);
                }
            }
        }
        Ok(numbers)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_run_is_saved_as_two_numbers_and_a_scatter_as_about_a_bit_each() {
        let mut numbers = Numbers::default();
        numbers.insert(0..5000);
        numbers.insert(5001..u64::MAX);
        let saved = serde_json::to_string(&numbers).unwrap();
        assert_eq!(saved, format!("[[0,5000],[5001,{}]]", u64::MAX));
        assert_eq!(numbers.next_missing(5001), u64::MAX);

        let mut scatter = Numbers::default();
        (0..80_000).step_by(2).for_each(|number| scatter.insert_one(number));
        assert!(serde_json::to_vec(&scatter).unwrap().len() < 15_000);
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn the_set_agrees_with_a_plain_one_also_once_saved(
            runs in prop::collection::vec((0..5000u64, prop_oneof![30 => 0..9u64, 1 => 0..3000u64]), 0..90),
            from in 0..6000u64,
            to in 0..9000u64,
        ) {
            let mut numbers = Numbers::default();
            let mut plain = BTreeSet::new();
            for (start, count) in runs {
                numbers.insert(start..start + count);
                plain.extend(start..start + count);
            }
            let missing = |number: &u64| !plain.contains(number);
            prop_assert_eq!(numbers.end(), plain.last().map_or(0, |last| last + 1));
            prop_assert_eq!(numbers.contains(from), plain.contains(&from));
            prop_assert_eq!(Some(numbers.next_missing(from)), (from..9000).find(missing));
            prop_assert_eq!(numbers.missing_in(from..to), (from..to).filter(missing).count() as u64);
            let saved = serde_json::to_string(&numbers).unwrap();
            prop_assert_eq!(serde_json::from_str::<Numbers>(&saved).unwrap(), numbers);
        }
    }
}
