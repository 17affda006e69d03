//! Numbers to and from decimal text. Prices and sizes have few digits, which allows shorter ways
//! than the general ones. Property tests hold each to its general one.

use super::value::Number;

/// The powers of ten that a double holds exactly.
pub const POWERS_OF_TEN: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16,
    1e17, 1e18, 1e19, 1e20, 1e21, 1e22,
];
const EACH_BYTE: u64 = u64::MAX / 255;
const ZEROS: u64 = b'0' as u64 * EACH_BYTE;
/// Of the bytes in a JSON number, only the digits have this bit.
const DIGIT_BITS: u64 = 0x10 * EACH_BYTE;

/// Reads the text of a JSON number, which is the last `len` bytes of `packed`.
#[inline(always)]
pub fn parse(packed: &[u8], len: usize) -> Option<Number> {
    match (len, packed.last_chunk()) {
        (1, _) => return Some(Number::Int((packed.last()? & 0xf).into())),
        (2..=8, Some(&last)) => match read_word(u64::from_le_bytes(last), len) {
            Some((digits, None)) => return Some(Number::Int(digits)),
            Some((digits, Some(places))) => {
                return Some(Number::Float(digits as f64 / POWERS_OF_TEN[places]));
            }
            None => {}
        },
        _ => {}
    }
    parse_long(&packed[packed.len() - len..])
}

/// Reads the last `len` bytes of `word`, if they are digits and at most one point. Returns the
/// digits as one number, and how many follow the point.
#[inline(always)]
fn read_word(word: u64, len: usize) -> Option<(i64, Option<usize>)> {
    let text = u64::MAX << (64 - 8 * len);
    let others = !word & text & DIGIT_BITS;
    let word = word & text;
    if others == 0 {
        return Some((eight_digits(word), None));
    }
    let shift = others.trailing_zeros() & !7;
    if others & (others - 1) != 0 || (word >> shift) as u8 != b'.' {
        return None;
    }
    let before = word & ((1 << shift) - 1);
    let after = word & (!0xff << shift);
    Some((eight_digits(before << 8 | after), Some(7 - shift as usize / 8)))
}

/// Joins neighbouring digits into pairs, then fours, then all eight. The first is the lowest byte.
#[inline(always)]
fn eight_digits(word: u64) -> i64 {
    let pairs = (word & !ZEROS).wrapping_mul(10 << 8 | 1) >> 8 & 0x00ff_00ff_00ff_00ff;
    let fours = pairs.wrapping_mul(100 << 16 | 1) >> 16 & 0x0000_ffff_0000_ffff;
    (fours.wrapping_mul(10_000 << 32 | 1) >> 32) as i64
}

#[inline(never)]
fn parse_long(text: &[u8]) -> Option<Number> {
    two_words(text).or_else(|| with_small_exponent(text)).or_else(|| parse_any(text))
}

/// Reads 9 to 16 bytes. With a point there are under 2^53 units, so one division is exact.
#[inline(always)]
fn two_words(text: &[u8]) -> Option<Number> {
    let high_len = text.len().checked_sub(8).filter(|len| (1..=8).contains(len))?;
    let high =
        read_word(u64::from_le_bytes(*text.first_chunk()?) << (64 - 8 * high_len), high_len)?;
    let low = read_word(u64::from_le_bytes(*text.last_chunk()?), 8)?;
    let (digits, places) = match (high, low) {
        ((high, None), (low, None)) => return Some(Number::Int(high * 100_000_000 + low)),
        ((high, Some(places)), (low, None)) => (high * 100_000_000 + low, places + 8),
        ((high, _), (low, places)) => (high * 10_000_000 + low, places?),
    };
    Some(Number::Float(digits as f64 / POWERS_OF_TEN[places]))
}

/// Reads a number such as `1.308e-05`, as many languages write a small one.
#[inline(always)]
fn with_small_exponent(text: &[u8]) -> Option<Number> {
    let (mantissa, &[b'e', b'-', b'0', exponent]) = text.split_last_chunk()? else { return None };
    let len = Some(mantissa.len()).filter(|len| (1..=8).contains(len))?;
    let (digits, places) =
        read_word(u64::from_le_bytes(*text.first_chunk()?) << (64 - 8 * len), len)?;
    let places = places.unwrap_or(0) + usize::from(exponent & 0xf);
    Some(Number::Float(digits as f64 / POWERS_OF_TEN[places]))
}

fn parse_any(text: &[u8]) -> Option<Number> {
    let text = str::from_utf8(text).ok()?;
    let whole = text.parse().map(Number::Int).or_else(|_| text.parse().map(Number::UInt));
    whole.ok().or_else(|| text.parse().ok().map(Number::Float))
}

/// Appends a number as serde_json writes it.
#[inline(always)]
pub fn write(number: Number, out: &mut Vec<u8>) {
    match number {
        Number::Int(value @ 0..100_000_000) => write_whole(value as u64, out),
        Number::Int(value) => out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes()),
        Number::UInt(value) => out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes()),
        Number::Float(value) => write_float(value, out),
    }
}

#[inline(always)]
fn write_float(value: f64, out: &mut Vec<u8>) {
    let units = (value * 1e8 + 0.5) as i64;
    // No two decimals of 15 digits are the same double, so one that reads back is the shortest.
    if !(1e-4..1e7).contains(&value) || units as f64 / 1e8 != value {
        return serde_json::to_writer(out, &value).expect("a number can be written to memory");
    }
    write_whole(units as u64 / 100_000_000, out);
    out.push(b'.');
    let digits = spread(units as u64 % 100_000_000);
    let len = 8 - (digits | 1).leading_zeros() as usize / 8;
    crate::short::append_first(out, &(digits | ZEROS).to_le_bytes(), len);
}

/// Appends a number of up to eight digits.
#[inline(always)]
fn write_whole(value: u64, out: &mut Vec<u8>) {
    let digits = spread(value);
    let zeros = (digits | 1 << 56).trailing_zeros() as usize / 8;
    crate::short::append_first(out, &((digits | ZEROS) >> (8 * zeros)).to_le_bytes(), 8 - zeros);
}

/// The reverse of [`eight_digits`]. The products stand for divisions of each part by 100 and 10.
#[inline(always)]
fn spread(value: u64) -> u64 {
    let fours = (value / 10_000) | (value % 10_000) << 32;
    let hundreds = (fours * 10_486) >> 20 & 0x0000_007f_0000_007f;
    let pairs = hundreds | (fours - hundreds * 100) << 16;
    let tens = (pairs * 103) >> 10 & 0x000f_000f_000f_000f;
    tens | (pairs - tens * 10) << 8
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_group_of_four_digits_is_spread_and_joined() {
        for value in (0..10_000).map(|group| group * 10_000 + (9_999 - group)) {
            assert_eq!((spread(value) | ZEROS).to_le_bytes(), format!("{value:08}").as_bytes());
            assert_eq!(eight_digits(spread(value) | ZEROS), value as i64);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(8192))]
        #[test]
        fn the_short_ways_agree_with_the_general_ones(
            text in r"-?(0|[1-9][0-9]{0,4}|[1-9][0-9]{4,19})(\.[0-9]{1,3}|\.0{0,5}[0-9]{1,12})?(e-0[0-9]|[eE][+-]?[0-9]{1,2}|||)",
            head: [u8; 6],
        ) {
            let number = parse_any(text.as_bytes()).unwrap();
            prop_assert_eq!(parse(&[&head, text.as_bytes()].concat(), text.len()), Some(number));
            let mut written = Vec::new();
            write(number, &mut written);
            let expected = match number {
                Number::Int(value) => value.to_string(),
                Number::UInt(value) => value.to_string(),
                Number::Float(value) => serde_json::to_string(&value).unwrap(),
            };
            prop_assert_eq!(String::from_utf8(written).unwrap(), expected);
        }
    }
}
