//! Guessing a field's name from the one before it.
//!
//! A feed writes its fields in the same few orders, so the text from the end of one value to the
//! start of the next is usually what followed that field last time. Comparing it costs much less
//! than finding the name's end and looking it up. A wrong guess only takes the longer way.

use crate::market::field::Key;
use crate::short::Block;

/// The longest text that is guessed.
pub const MAX_LEN: usize = 2 * Block::LEN;
const GUESSES: usize = 256;

/// Text such as `,"wBidPrice":`, and the key that it names.
#[derive(Clone, Copy)]
struct Guess {
    text: [Block; 2],
    len: u8,
    key: Key,
    /// The serial number of the dictionary that the key belongs to; zero for no guess.
    dictionary: u64,
}

/// Where in an object a name is expected.
#[derive(Clone, Copy)]
pub struct Context {
    pub dictionary: u64,
    /// The last name that was read, in this object or another.
    pub before: Key,
    pub is_first: bool,
}

/// By the field that came before: one for an object's first member, and one for its others.
pub struct Guesses(Box<[[Guess; 2]; GUESSES]>);

#[inline(always)]
fn blocks(text: &[u8; MAX_LEN]) -> [Block; 2] {
    let halves = text.as_chunks().0;
    [Block::new(&halves[0]), Block::new(&halves[1])]
}

impl Default for Guesses {
    fn default() -> Self {
        let none = Guess { text: Default::default(), len: 0, key: Key::NONE, dictionary: 0 };
        Self(Box::new([[none; 2]; GUESSES]))
    }
}

impl Guesses {
    /// The key that `json` starts by naming, and the length of that text, if it was guessed.
    #[inline(always)]
    pub fn try_next(&self, at: Context, json: &[u8; MAX_LEN]) -> Option<(Key, usize)> {
        let guess = &self.0[usize::from(at.before.spelling) % GUESSES][usize::from(at.is_first)];
        let [start, end] = blocks(json);
        let same = start.same_as(guess.text[0]) | end.same_as(guess.text[1]) << Block::LEN;
        let is_right =
            same.trailing_ones() >= guess.len.into() && guess.dictionary == at.dictionary;
        is_right.then_some((guess.key, guess.len.into()))
    }

    /// Notes that the first `len` bytes of `json` name `key`.
    pub fn learn(&mut self, at: Context, json: &[u8; MAX_LEN], len: usize, key: Key) {
        if len <= MAX_LEN {
            self.0[usize::from(at.before.spelling) % GUESSES][usize::from(at.is_first)] =
                Guess { text: blocks(json), len: len as u8, key, dictionary: at.dictionary };
        }
    }
}
