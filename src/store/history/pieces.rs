//! Taking what JSON messages have in common out of them, at a fraction of a compressor's cost.
//!
//! A payload is cut after each comma. Each piece is compared with the last that had the same name,
//! and only what follows their common start is kept: of `"wBidPrice":101.25,` perhaps `25,`. The
//! compressor then has a quarter as much to read. Any bytes survive this, JSON or not.
//!
//! ```text
//! code   slot: u8 | bytes in common: u8 | bytes of text that follow: u8, plus 128 on the last piece
//! ```

use crate::short::Block;

/// A longer piece is cut here.
pub const MAX_PIECE: usize = 3 * Block::LEN;
const LAST: u8 = 0x80;
const SLOTS: usize = 256;

/// Bit `n` is `test` of byte `n`.
#[inline(always)]
fn bits(test: impl Fn(usize) -> u32) -> u64 {
    u64::from(test(0)) | u64::from(test(1)) << 16 | u64::from(test(2)) << 32
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Known {
    blocks: [Block; 3],
    len: usize,
}

pub struct Cutter {
    known: Box<[Known; SLOTS]>,
    /// The payload with room after it, so that every piece can be read as three whole blocks.
    padded: Vec<u8>,
}

impl Default for Cutter {
    fn default() -> Self {
        Self { known: Box::new([Known::default(); SLOTS]), padded: Vec::new() }
    }
}

impl Cutter {
    /// Forgets the pieces so far.
    pub fn reset(&mut self) {
        self.known.iter_mut().for_each(|known| known.len = 0);
        self.padded.clear();
        self.padded.shrink_to(64 << 10);
    }

    /// `payload` must not be empty.
    #[inline]
    pub fn cut(&mut self, payload: &[u8], codes: &mut Vec<u8>, text: &mut Vec<u8>) {
        self.padded.clear();
        self.padded.extend_from_slice(payload);
        self.padded.extend_from_slice(&[0; 2 * MAX_PIECE]);
        let mut rest = &self.padded[..];
        let mut left = payload.len();
        while left > 0
            && let Some(window) = rest.first_chunk::<{ 2 * MAX_PIECE }>()
        {
            let (halves, _) = window.as_chunks::<{ Block::LEN }>();
            let blocks = [Block::new(&halves[0]), Block::new(&halves[1]), Block::new(&halves[2])];
            let commas = bits(|n| blocks[n].any_of(b",")) | 1 << (MAX_PIECE - 1);
            let len = (commas.trailing_zeros() as usize + 1).min(left);
            let slot = slot_of(&halves[0], blocks[0]);
            let known = &mut self.known[usize::from(slot)];
            let same = bits(|n| blocks[n].same_as(known.blocks[n])) & !(1 << MAX_PIECE);
            let common = (same.trailing_ones() as usize).min(len).min(known.len).min(MAX_PIECE);
            *known = Known { blocks, len };
            left -= len;
            let end = if left == 0 { LAST } else { 0 };
            codes.extend_from_slice(&[slot, common as u8, (len - common) as u8 | end]);
            let start = text.len();
            text.extend_from_slice(&window[common..][..MAX_PIECE]);
            text.truncate(start + len - common);
            rest = &rest[len..];
        }
    }
}

/// A hash of what comes before the first colon or comma.
#[inline(always)]
fn slot_of(bytes: &[u8; Block::LEN], block: Block) -> u8 {
    let name_len = (block.any_of(b":,") | 1 << (Block::LEN - 1)).trailing_zeros();
    let name = u128::from_le_bytes(*bytes) & ((1 << (8 * name_len)) - 1);
    let folded = name as u64 ^ ((name >> 64) as u64).rotate_left(29);
    (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

/// Undoes a [`Cutter`], payload by payload.
pub struct Joiner<'a> {
    known: Box<[[u8; 128]; SLOTS]>,
    codes: &'a [u8],
    text: &'a [u8],
}

impl<'a> Joiner<'a> {
    /// `text` must be followed by [`MAX_PIECE`] bytes of padding.
    pub fn new(codes: &'a [u8], text: &'a [u8]) -> Self {
        Self { known: Box::new([[0; 128]; SLOTS]), codes, text }
    }

    /// Appends the next payload to `out`, or with none passes over it. `None` means bad input.
    #[inline(always)]
    pub fn join(&mut self, mut out: Option<&mut Vec<u8>>) -> Option<()> {
        loop {
            let (&[slot, common, code], codes) = self.codes.split_first_chunk()?;
            let common = usize::from(common);
            let added = usize::from(code & !LAST);
            if common + added > MAX_PIECE {
                return None;
            }
            let piece = &mut self.known[usize::from(slot)];
            piece[common..][..MAX_PIECE].copy_from_slice(self.text.first_chunk::<MAX_PIECE>()?);
            self.codes = codes;
            self.text = &self.text[added..];
            if let Some(out) = &mut out {
                let start = out.len();
                out.extend_from_slice(&piece[..MAX_PIECE]);
                out.truncate(start + common + added);
            }
            if code & LAST != 0 {
                return Some(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn any_payloads_come_back(
            payloads in proptest::collection::vec(r#"(\{|"wBid":|"a":1|,|\x00|0{40}|[0-9]|.){1,12}"#, 1..20),
        ) {
            let mut cutter = Cutter::default();
            let mut codes = Vec::new();
            let mut text = Vec::new();
            for payload in &payloads {
                cutter.cut(payload.as_bytes(), &mut codes, &mut text);
            }
            text.extend_from_slice(&[0; MAX_PIECE]);
            let mut joiner = Joiner::new(&codes, &text);
            for (index, payload) in payloads.iter().enumerate() {
                let mut out = Vec::new();
                let is_wanted = index % 3 != 1;
                joiner.join(is_wanted.then_some(&mut out)).unwrap();
                assert!(!is_wanted || out == payload.as_bytes());
            }
        }
    }
}
