//! Guessing a field's name from the one before it.
//!
//! A feed writes its fields in the same few orders, so a name is usually one of those that followed
//! the last field before. Comparing with them costs much less than finding the name's end and
//! looking it up. A wrong guess only takes the longer way.

use crate::market::field::Key;
use crate::short::Block;

/// The longest text that is guessed.
pub const MAX_LEN: usize = 2 * Block::LEN;
const PREDECESSORS: usize = 256;
/// Names that are remembered after one field.
const SUCCESSORS: usize = 8;

/// Text such as `"wBidPrice":`, and the key that it names.
#[derive(Clone, Copy)]
struct Guess {
    text: [Block; 2],
    len: u8,
    key: Key,
    /// The serial number of the dictionary that the key belongs to; zero for no guess.
    dictionary: u64,
}

/// Where a name is expected.
#[derive(Clone, Copy)]
pub struct Context {
    pub dictionary: u64,
    /// The last name that was read, in this object or another.
    pub before: Key,
}

/// By the field that came before. The commonest successor drifts to the front.
pub struct Guesses(Box<[[Guess; SUCCESSORS]; PREDECESSORS]>);

#[inline(always)]
fn blocks(text: &[u8; MAX_LEN]) -> [Block; 2] {
    let halves = text.as_chunks().0;
    [Block::new(&halves[0]), Block::new(&halves[1])]
}

impl Guess {
    #[inline(always)]
    fn fits(&self, at: Context, [start, end]: [Block; 2]) -> bool {
        let same = start.same_as(self.text[0]) | end.same_as(self.text[1]) << Block::LEN;
        u64::from(same).trailing_ones() >= self.len.into() && self.dictionary == at.dictionary
    }
}

impl Default for Guesses {
    fn default() -> Self {
        let none = Guess { text: Default::default(), len: 0, key: Key::NONE, dictionary: 0 };
        let guesses = vec![[none; SUCCESSORS]; PREDECESSORS].into_boxed_slice();
        Self(guesses.try_into().ok().expect("the length is right"))
    }
}

impl Guesses {
    #[inline(always)]
    fn after(&mut self, at: Context) -> &mut [Guess; SUCCESSORS] {
        &mut self.0[usize::from(at.before.spelling) % PREDECESSORS]
    }

    /// The key that `json` starts by naming, and the length of that text, if it was guessed.
    #[inline(always)]
    pub fn try_next(&mut self, at: Context, json: &[u8; MAX_LEN]) -> Option<(Key, u8)> {
        let guesses = self.after(at);
        let text = blocks(json);
        if guesses[0].fits(at, text) {
            return Some((guesses[0].key, guesses[0].len));
        }
        let found = (1..SUCCESSORS).find(|&rank| guesses[rank].fits(at, text))?;
        guesses.swap(found - 1, found);
        Some((guesses[found - 1].key, guesses[found - 1].len))
    }

    /// Notes that the first `len` bytes of `json` name `key`.
    pub fn learn(&mut self, at: Context, json: &[u8; MAX_LEN], len: usize, key: Key) {
        if len <= MAX_LEN {
            let guesses = self.after(at);
            guesses.rotate_right(1);
            guesses[0] =
                Guess { text: blocks(json), len: len as u8, key, dictionary: at.dictionary };
        }
    }
}
