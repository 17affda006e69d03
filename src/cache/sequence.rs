//! Where a message stands in its subject's sequence.

use std::hash::{BuildHasher, Hasher};

use crate::market::header::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Next,
    Unnumbered,
    Repeat,
    Gap,
}

impl Order {
    /// A message's order against the `last` number.
    #[inline(always)]
    pub fn of(header: &Header, last: Option<u64>) -> Self {
        let (Some(last), Some(seq)) = (last, header.seq) else { return Self::Unnumbered };
        let next = last.wrapping_add(header.count.into());
        if seq == next || (u32::try_from(last).is_ok() && seq == next & u64::from(u32::MAX)) {
            Self::Next
        } else if seq == 0 {
            Self::Unnumbered
        } else if seq == last {
            Self::Repeat
        } else {
            Self::Gap
        }
    }
}

/// How far `seq` lies after `last`, or before it if negative. Numbers of 32 bits go round.
pub fn distance(last: u64, seq: u64) -> i128 {
    match (u32::try_from(last), u32::try_from(seq)) {
        (Ok(last), Ok(seq)) => (seq.wrapping_sub(last) as i32).into(),
        _ => i128::from(seq) - i128::from(last),
    }
}

/// Stands for the bytes of a message that does harm if it counts twice. Never zero.
#[inline(always)]
pub(super) fn digest(hasher: &impl BuildHasher, payload: &[u8]) -> u64 {
    let mut hasher = hasher.build_hasher();
    hasher.write(payload);
    hasher.finish() | 1
}
