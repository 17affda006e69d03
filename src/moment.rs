//! A time as a client names it, and as history writes it.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::clock::Micros;

/// The length of a time as it is written, such as `2026-03-02T10:31:05.000250Z`.
const TEXT_LEN: usize = 27;
const SECOND: Micros = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    At(Micros),
    Ago(Duration),
    /// The oldest that is kept.
    Earliest,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is no time: expected RFC 3339 with its zone, whole Unix milliseconds, or a time ago such as -5m"
)]
pub struct BadMoment(String);

impl Moment {
    fn from_millis(millis: u64) -> Self {
        Self::At(millis.saturating_mul(1000))
    }

    pub fn resolve(self, earliest: Micros, now: Micros) -> Micros {
        match self {
            Self::At(time) => time,
            Self::Ago(age) => now.saturating_sub(age.as_micros().try_into().unwrap_or(Micros::MAX)),
            Self::Earliest => earliest,
        }
    }
}

impl FromStr for Moment {
    type Err = BadMoment;

    fn from_str(text: &str) -> Result<Self, BadMoment> {
        let moment = match text.strip_prefix('-') {
            Some(age) => humantime::parse_duration(age).ok().map(Self::Ago),
            None if text == "earliest" => Some(Self::Earliest),
            None => text.parse().ok().map(Self::from_millis).or_else(|| read(text).map(Self::At)),
        };
        moment.ok_or_else(|| BadMoment(text.into()))
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(from)? {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        text.parse().map_err(serde::de::Error::custom)
    }
}

/// Reads RFC 3339. A time before 1970 counts as 1970.
pub fn read(text: &str) -> Option<Micros> {
    Some(text.parse::<jiff::Timestamp>().ok()?.as_microsecond().max(0) as Micros)
}

/// RFC 3339 in UTC, to the microsecond.
pub fn text(time: Micros) -> String {
    let time =
        i64::try_from(time).ok().and_then(|time| jiff::Timestamp::from_microsecond(time).ok());
    format!("{:.6}", time.unwrap_or(jiff::Timestamp::MAX))
}

/// Writes many times as [`text`] does, and quickly if they lie close together.
#[derive(Default)]
pub struct Writer {
    second: Option<u64>,
    text: [u8; TEXT_LEN],
}

impl Writer {
    #[inline]
    pub fn write(&mut self, time: Micros) -> &[u8] {
        if self.second.replace(time / SECOND) != Some(time / SECOND) {
            self.text.copy_from_slice(text(time).as_bytes());
        }
        let mut fraction = time % SECOND;
        for digit in self.text[TEXT_LEN - 7..TEXT_LEN - 1].iter_mut().rev() {
            *digit = b'0' + (fraction % 10) as u8;
            fraction /= 10;
        }
        &self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_names_its_time() {
        let now = 1_772_447_465_000_250;
        for (text, time) in [
            ("2026-03-02T10:31:05.00025Z", now),
            ("2026-03-02t05:31:05-05:00", now - 250),
            ("1772447465000", now - 250),
            ("-1m 30s", now - 90 * SECOND),
            ("-100years", 0),
            ("earliest", 7),
        ] {
            assert_eq!(text.parse::<Moment>().unwrap().resolve(7, now), time, "{text}");
        }
        for bad in ["", "5m", "-5", "2026-03-02T10:31:05", "1772447465000.5", "yesterday"] {
            assert!(bad.parse::<Moment>().is_err(), "{bad}");
        }
        assert_eq!(serde_json::from_str::<Moment>("3").unwrap(), Moment::At(3000));
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn what_is_written_is_read_back(start in 0..1_u64 << 57, steps in proptest::collection::vec(0..SECOND, 1..9)) {
            let mut writer = Writer::default();
            for time in steps.into_iter().map(|step| start + step) {
                assert_eq!(writer.write(time), text(time).as_bytes());
                assert_eq!(read(&text(time)), Some(time));
            }
        }
    }
}
