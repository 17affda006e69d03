//! `LIKE`, in one pass over the text.
//!
//! The pattern is a row of steps: each byte of a literal character, and each `_`. Bit `n` of the
//! state says that the text so far can match the first `n` steps. All the bits move on together
//! with each byte of the text, so nothing is ever tried twice.

use smallvec::{SmallVec, smallvec};

/// Bytes in a pattern, which bounds the work for each byte of the text.
pub const MAX_PATTERN_LEN: usize = 1024;

#[derive(Debug)]
pub struct Like {
    /// The row of `enters` for each byte. Bytes that the pattern lacks share two rows.
    rows: [u8; 256],
    /// For each row, the steps that its bytes can take.
    enters: Vec<u64>,
    /// The steps followed by `%`, which stay matched whatever comes.
    open: Vec<u64>,
    /// Those, and each `_`, which stays matched through the rest of its character.
    open_within_character: Vec<u64>,
    steps: usize,
}

fn continues_character(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

fn set(bits: &mut [u64], step: usize) {
    bits[step / 64] |= 1 << (step % 64);
}

fn is_set(bits: &[u64], step: usize) -> bool {
    bits[step / 64] & 1 << (step % 64) != 0
}

impl Like {
    pub fn new(pattern: &str, escape: Option<char>) -> Result<Self, String> {
        if pattern.len() > MAX_PATTERN_LEN {
            return Err(format!("a LIKE pattern has more than {MAX_PATTERN_LEN} bytes"));
        }
        let words = pattern.len() / 64 + 1;
        let mut open = vec![0; words];
        // `None` is `_`.
        let mut steps = Vec::new();
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            let literal = match character {
                _ if Some(character) == escape => {
                    characters.next().ok_or("a LIKE pattern ends with its escape character")?
                }
                '%' => {
                    set(&mut open, steps.len());
                    continue;
                }
                '_' => {
                    steps.push(None);
                    continue;
                }
                _ => character,
            };
            steps.extend(literal.encode_utf8(&mut [0; 4]).bytes().map(Some));
        }
        Ok(Self::of_steps(&steps, open))
    }

    fn of_steps(steps: &[Option<u8>], open: Vec<u64>) -> Self {
        let words = open.len();
        let mut any_character = vec![0; words];
        for (_, step) in steps.iter().zip(1..).filter(|(byte, _)| byte.is_none()) {
            set(&mut any_character, step);
        }
        let mut rows = std::array::from_fn(|byte| u8::from(continues_character(byte as u8)));
        let mut enters = [any_character.clone(), vec![0; words]].concat();
        for (byte, step) in steps.iter().zip(1..) {
            let Some(byte) = *byte else { continue };
            let row = &mut rows[usize::from(byte)];
            if *row < 2 {
                let shared = usize::from(*row) * words;
                // UTF-8 uses 243 byte values, so the rows fit.
                *row = (enters.len() / words) as u8;
                enters.extend_from_within(shared..shared + words);
            }
            set(&mut enters[usize::from(*row) * words..], step);
        }
        let open_within_character = open.iter().zip(any_character).map(|(a, b)| a | b).collect();
        Self { rows, enters, open, open_within_character, steps: steps.len() }
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        let words = self.open.len();
        let ends_open = is_set(&self.open, self.steps);
        let mut state: SmallVec<[u64; 2]> = smallvec![0; words];
        set(&mut state, 0);
        for &byte in text {
            let enters = &self.enters[usize::from(self.rows[usize::from(byte)]) * words..];
            let stays =
                if continues_character(byte) { &self.open_within_character } else { &self.open };
            let mut carry = 0;
            let mut alive = 0;
            for ((word, enters), stays) in state.iter_mut().zip(enters).zip(stays) {
                let moved = *word << 1 | carry;
                carry = *word >> 63;
                *word = moved & enters | *word & stays;
                alive |= *word;
            }
            if alive == 0 || (ends_open && is_set(&state, self.steps)) {
                break;
            }
        }
        is_set(&state, self.steps)
    }
}
