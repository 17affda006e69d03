//! Copying a few bytes. Names, subjects and numbers are so short that calling `memcpy` for them
//! costs more than the copy.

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
        1..4 => [0, from.len() / 2, from.len() - 1].into_iter().for_each(|at| to[at] = from[at]),
        _ => to.copy_from_slice(from),
    }
}

/// `out.extend_from_slice(bytes)`.
#[inline(always)]
pub fn append(out: &mut Vec<u8>, bytes: &[u8]) {
    if bytes.len() > 32 {
        return out.extend_from_slice(bytes);
    }
    let start = out.len();
    out.extend_from_slice(&[0; 32]);
    copy(&mut out[start..], bytes);
    out.truncate(start + bytes.len());
}

/// The first and last bytes, which with the length tell apart all texts of up to 16.
#[inline(always)]
pub fn ends(text: &[u8]) -> [u64; 2] {
    if let (Some(&first), Some(&last)) = (text.first_chunk(), text.last_chunk()) {
        [first, last].map(u64::from_le_bytes)
    } else if let (Some(&first), Some(&last)) = (text.first_chunk(), text.last_chunk()) {
        [first, last].map(|word| u32::from_le_bytes(word).into())
    } else {
        [text.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)), 0]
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
            for at in (0..len).filter(|_| len <= 16) {
                let mut other = text[..len].to_vec();
                other[at] = 0;
                assert_ne!(ends(&other), ends(&text[..len]));
            }
        }
    }
}
