//! Copying, comparing and searching a few bytes. Names, subjects and numbers are so short that a
//! call to `memcpy` or `memcmp`, or a loop over their bytes, costs more than the work itself.

use wide::i8x16;

/// `to.copy_from_slice(from)`, as two overlapping moves when the length is from 4 to 32.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let tail = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[tail..][..N].copy_from_slice(&from[tail..][..N]);
    }
    let to = &mut to[..from.len()];
    match from.len() {
        8..=16 => ends::<8>(to, from),
        4..8 => ends::<4>(to, from),
        17..=32 => ends::<16>(to, from),
        2..4 => ends::<2>(to, from),
        1 => to[0] = from[0],
        _ => to.copy_from_slice(from),
    }
}

/// Copies `from` to `to[at..]`, and returns where it ends.
#[inline(always)]
pub fn copy_at(to: &mut [u8], at: usize, from: &[u8]) -> usize {
    copy(&mut to[at..], from);
    at + from.len()
}

/// Appends what `fill` writes into `N` bytes of room. It returns how many of them it used.
#[inline(always)]
pub fn append_within<const N: usize>(out: &mut Vec<u8>, fill: impl FnOnce(&mut [u8; N]) -> usize) {
    let start = out.len();
    out.extend_from_slice(&[0; N]);
    let len = fill(out.last_chunk_mut().expect("the room was just added"));
    out.truncate(start + len);
}

/// Appends the first `len` of `bytes`. Moving a fixed number takes no branch on the length.
#[inline(always)]
pub fn append_first<const N: usize>(out: &mut Vec<u8>, bytes: &[u8; N], len: usize) {
    let start = out.len();
    out.extend_from_slice(bytes);
    out.truncate(start + len);
}

/// `out.extend_from_slice(bytes)`.
#[inline(always)]
pub fn append(out: &mut Vec<u8>, bytes: &[u8]) {
    if bytes.len() > 32 {
        return out.extend_from_slice(bytes);
    }
    append_within::<32>(out, |room| copy_at(room, 0, bytes));
}

/// The first and last bytes, which with the length tell apart all texts of up to 16.
#[inline(always)]
pub fn ends(text: &[u8]) -> [u64; 2] {
    if let (Some(&first), Some(&last)) = (text.first_chunk(), text.last_chunk()) {
        [first, last].map(u64::from_le_bytes)
    } else if let (Some(&first), Some(&last)) = (text.first_chunk(), text.last_chunk()) {
        [first, last].map(|word| u32::from_le_bytes(word).into())
    } else if let [first, ..] = *text {
        [u32::from_le_bytes([first, text[text.len() / 2], text[text.len() - 1], 0]).into(), 0]
    } else {
        [0, 0]
    }
}

/// `left == right`.
#[inline(always)]
pub fn equal(left: &[u8], right: &[u8]) -> bool {
    if left.len() != right.len() || left.len() > 16 {
        return left == right;
    }
    let ([a, b], [c, d]) = (ends(left), ends(right));
    (a ^ c) | (b ^ d) == 0
}

/// Sixteen bytes that are looked at together. Each test gives one bit for each, the first lowest.
#[derive(Clone, Copy, Default)]
pub struct Block(i8x16);

impl Block {
    pub const LEN: usize = 16;

    #[inline(always)]
    pub fn new(bytes: &[u8; Self::LEN]) -> Self {
        Self(bytemuck::cast(*bytes))
    }

    #[inline(always)]
    pub fn splat(byte: u8) -> Self {
        Self(i8x16::splat(byte as i8))
    }

    #[inline(always)]
    pub fn same_as(self, other: Self) -> u32 {
        self.0.simd_eq(other.0).to_bitmask()
    }

    #[inline(always)]
    pub fn any_of<const N: usize>(self, bytes: &[u8; N]) -> u32 {
        let is = |&byte: &u8| self.0.simd_eq(i8x16::splat(byte as i8));
        bytes.iter().map(is).fold(i8x16::splat(0), |found, more| found | more).to_bitmask()
    }

    /// The bytes that are below `limit`, or not ASCII.
    #[inline(always)]
    pub fn below(self, limit: u8) -> u32 {
        self.0.simd_lt(i8x16::splat(limit as i8)).to_bitmask()
    }

    /// `self.below(limit) | self.any_of(bytes)`.
    #[inline(always)]
    pub fn below_or_any_of<const N: usize>(self, limit: u8, bytes: &[u8; N]) -> u32 {
        let below = self.0.simd_lt(i8x16::splat(limit as i8));
        let is = |&byte: &u8| self.0.simd_eq(i8x16::splat(byte as i8));
        bytes.iter().map(is).fold(below, |found, more| found | more).to_bitmask()
    }

    #[inline(always)]
    pub fn digits(self) -> u32 {
        // The sum wraps, which leaves the digits as the ten lowest values.
        let moved = self.0 + i8x16::splat(i8::MIN.wrapping_sub(b'0' as i8));
        moved.simd_lt(i8x16::splat(i8::MIN + 10)).to_bitmask()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_copied_whole_and_told_apart() {
        let text: Vec<u8> = (1..=40).collect();
        for len in 0..=40 {
            let mut out = vec![9];
            append(&mut out, &text[..len]);
            assert_eq!(out, [&[9], &text[..len]].concat());
            assert!(equal(&out[1..], &text[..len]) && !equal(&out, &text[..len]));
            for at in 0..len {
                let mut other = text[..len].to_vec();
                other[at] = 0;
                assert!(!equal(&other, &text[..len]));
            }
        }
    }

    #[test]
    fn a_block_classes_every_byte_at_its_place() {
        for byte in 0..=u8::MAX {
            let mut bytes = [b'x'; Block::LEN];
            bytes[5] = byte;
            let block = Block::new(&bytes);
            let found = [block.digits(), block.below(b' '), block.any_of(b".,")];
            let is_below = byte < b' ' || !byte.is_ascii();
            let expected = [byte.is_ascii_digit(), is_below, b".,".contains(&byte)];
            assert_eq!(found, expected.map(|is| u32::from(is) << 5), "{byte}");
            assert_eq!(block.below_or_any_of(b' ', b".,"), found[1] | found[2]);
        }
    }
}
