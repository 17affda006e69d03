//! Guessing a field's name from the one before it.
//!
//! A feed writes its fields in the same few orders, so the text from the end of one value through
//! the next colon is usually what followed that field last time. Comparing it costs much less than
//! finding the name's end and looking it up. A wrong guess only takes the longer way.

use std::cell::RefCell;

use crate::market::field::Key;

const WORDS: usize = 4;
const GUESSES: usize = 256;

/// Text such as `,"wBidPrice":`, and the key that it names.
#[derive(Clone, Copy)]
struct Guess {
    text: [u64; WORDS],
    mask: [u64; WORDS],
    len: usize,
    key: Key,
    /// The serial number of the dictionary that the key belongs to; zero for no guess.
    dictionary: u64,
}

/// By the field that came before: one for an object's first member, and one for its others.
pub struct Guesses(Box<[[Guess; 2]; GUESSES]>);

thread_local! {
    pub static OF_THREAD: RefCell<Guesses> = RefCell::new(Guesses::new());
}

fn words(text: &[u8; WORDS * 8]) -> [u64; WORDS] {
    std::array::from_fn(|word| u64::from_le_bytes(text.as_chunks().0[word]))
}

impl Guesses {
    fn new() -> Self {
        let none =
            Guess { text: [0; WORDS], mask: [0; WORDS], len: 0, key: Key::NONE, dictionary: 0 };
        Self(Box::new([[none; 2]; GUESSES]))
    }

    /// The key that `json` starts by naming, and the length of that text, if it was guessed.
    #[inline(always)]
    pub fn try_next(
        &self,
        before: Key,
        first: bool,
        dictionary: u64,
        json: &[u8],
    ) -> Option<(Key, usize)> {
        let guess = &self.0[usize::from(before.spelling) % GUESSES][usize::from(first)];
        let found = match json.first_chunk() {
            Some(text) => words(text),
            None if json.len() < guess.len || json.len() < 2 => return None,
            None => words(&padded(json)),
        };
        let differences = (0..WORDS).fold(guess.dictionary ^ dictionary, |differences, word| {
            differences | (found[word] ^ guess.text[word]) & guess.mask[word]
        });
        (differences == 0).then_some((guess.key, guess.len))
    }

    pub fn learn(&mut self, before: Key, first: bool, dictionary: u64, text: &[u8], key: Key) {
        if text.len() <= WORDS * 8 {
            let mask = words(&padded(&[0xff; WORDS * 8][..text.len()]));
            self.0[usize::from(before.spelling) % GUESSES][usize::from(first)] =
                Guess { text: words(&padded(text)), mask, len: text.len(), key, dictionary };
        }
    }
}

#[inline(always)]
fn padded(text: &[u8]) -> [u8; WORDS * 8] {
    let mut padded = [0; WORDS * 8];
    crate::short::copy(&mut padded, text);
    padded
}
