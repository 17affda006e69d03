//! Numbers that compare exactly: 64-bit integers and decimals of up to 38 digits, beside doubles.

use std::cmp::Ordering;

/// The most decimal places of an exact number.
const MAX_SCALE: u32 = 38;

const POWERS_OF_TEN: [i128; MAX_SCALE as usize + 1] = {
    let mut powers = [1; MAX_SCALE as usize + 1];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

#[derive(Clone, Copy, Debug)]
pub enum Numeric {
    /// `digits` with the decimal point `scale` places from the right.
    Exact {
        digits: i128,
        scale: u32,
    },
    Float(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// Java's division: of two integers, the quotient rounded towards zero.
    DivideWhole,
}

impl From<i64> for Numeric {
    fn from(value: i64) -> Self {
        Self::Exact { digits: value.into(), scale: 0 }
    }
}

impl From<u64> for Numeric {
    fn from(value: u64) -> Self {
        Self::Exact { digits: value.into(), scale: 0 }
    }
}

impl Numeric {
    /// Reads decimal text, such as a JSON number. One too long to be exact becomes a double.
    pub fn parse(text: &[u8]) -> Option<Self> {
        Self::parse_exact(text).or_else(|| str::from_utf8(text).ok()?.parse().ok().map(Self::Float))
    }

    fn parse_exact(text: &[u8]) -> Option<Self> {
        let unsigned = text.strip_prefix(b"-").unwrap_or(text);
        let mut digits = 0_i128;
        let mut places = None;
        let mut exponent = 0_i32;
        for (at, &byte) in unsigned.iter().enumerate() {
            match byte {
                b'0'..=b'9' if digits < POWERS_OF_TEN[MAX_SCALE as usize - 1] => {
                    digits = digits * 10 + i128::from(byte - b'0');
                    places = places.map(|places: i32| places + 1);
                }
                b'.' if places.is_none() => places = Some(0),
                b'e' | b'E' => {
                    exponent = str::from_utf8(&unsigned[at + 1..]).ok()?.parse().ok()?;
                    break;
                }
                _ => return None,
            }
        }
        if unsigned.len() < text.len() {
            digits = -digits;
        }
        let scale = places.unwrap_or(0).checked_sub(exponent)?;
        match u32::try_from(scale) {
            Ok(scale) => (scale <= MAX_SCALE).then_some(Self::Exact { digits, scale }),
            Err(_) => {
                Some(Self::Exact { digits: shifted(digits, scale.unsigned_abs())?, scale: 0 })
            }
        }
    }

    /// A double as the short decimal that it stands for, if it does, so that a price from a binary
    /// feed adds up as it does from a JSON one.
    pub fn decimal(value: f64) -> Self {
        // No two decimals of at most 15 digits have the same double.
        for scale in [2, 8] {
            let unit = POWERS_OF_TEN[scale as usize] as f64;
            let digits = (value * unit).round();
            if digits.abs() < 1e15 && digits / unit == value {
                return Self::Exact { digits: (digits as i64).into(), scale };
            }
        }
        Self::Float(value)
    }

    /// The nearest double.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            // Both operands are doubles exactly, so their quotient is rounded only once.
            Self::Exact { digits, scale } if digits.unsigned_abs() < 1 << 53 && scale <= 18 => {
                digits as i64 as f64 / POWERS_OF_TEN[scale as usize] as i64 as f64
            }
            Self::Exact { digits, scale: 0 } => digits as f64,
            Self::Exact { digits, scale } => {
                format!("{digits}e-{scale}").parse().expect("this is a decimal number")
            }
        }
    }

    /// `None` if either is NaN.
    #[inline]
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        match (*self, *other) {
            (Self::Exact { digits: left, scale }, Self::Exact { digits: right, scale: other }) => {
                Some(match scale.cmp(&other) {
                    Ordering::Equal => left.cmp(&right),
                    Ordering::Less => compare_shifted(left, other - scale, right),
                    Ordering::Greater => compare_shifted(right, scale - other, left).reverse(),
                })
            }
            (exact, Self::Float(float)) => exact.compare_with_double(float),
            (Self::Float(float), exact) => exact.compare_with_double(float).map(Ordering::reverse),
        }
    }

    /// A fraction equals its nearest double, but large integers that share one still differ.
    fn compare_with_double(self, double: f64) -> Option<Ordering> {
        match (self.to_f64().partial_cmp(&double)?, self) {
            (Ordering::Equal, Self::Exact { digits, scale })
                if double.abs() >= (1_u64 << 53) as f64 =>
            {
                Some(compare_shifted(double as i128, scale, digits).reverse())
            }
            (order, _) => Some(order),
        }
    }

    /// `None` for Java's division of an integer by zero.
    #[inline]
    pub fn apply(self, operator: Operator, right: Self) -> Option<Self> {
        if let (Self::Exact { digits: left, scale: 0 }, Self::Exact { digits: right, scale: 0 }) =
            (self, right)
            && operator == Operator::DivideWhole
        {
            return Some(Self::Exact { digits: left.checked_div(right)?, scale: 0 });
        }
        Some(self.apply_exactly(operator, right).unwrap_or_else(|| {
            let (left, right) = (self.to_f64(), right.to_f64());
            Self::Float(match operator {
                Operator::Add => left + right,
                Operator::Subtract => left - right,
                Operator::Multiply => left * right,
                Operator::Divide | Operator::DivideWhole => left / right,
            })
        }))
    }

    #[inline]
    fn apply_exactly(self, operator: Operator, right: Self) -> Option<Self> {
        let (Self::Exact { digits: left, scale }, Self::Exact { digits: right, scale: other }) =
            (self, right)
        else {
            return None;
        };
        let common = scale.max(other);
        let aligned = || Some((shifted(left, common - scale)?, shifted(right, common - other)?));
        let (digits, scale) = match operator {
            Operator::Add => (aligned().and_then(|(a, b)| a.checked_add(b))?, common),
            Operator::Subtract => (aligned().and_then(|(a, b)| a.checked_sub(b))?, common),
            Operator::Multiply => (left.checked_mul(right)?, scale + other),
            Operator::Divide | Operator::DivideWhole => return None,
        };
        (scale <= MAX_SCALE).then_some(Self::Exact { digits, scale })
    }
}

/// `digits` with `places` zeros appended, if that fits.
#[inline(always)]
fn shifted(digits: i128, places: u32) -> Option<i128> {
    let power = *POWERS_OF_TEN.get(places as usize)?;
    match (i64::try_from(digits), i64::try_from(power)) {
        (Ok(digits), Ok(power)) => Some(i128::from(digits) * i128::from(power)),
        _ => digits.checked_mul(power),
    }
}

/// Compares `left` with `places` zeros appended to `right`.
#[inline(always)]
fn compare_shifted(left: i128, places: u32, right: i128) -> Ordering {
    // What does not fit is further from zero than anything that does.
    shifted(left, places).map_or(left.cmp(&0), |left| left.cmp(&right))
}
