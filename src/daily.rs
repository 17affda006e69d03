//! A time of day in a time zone, which comes once each day there.

use std::str::FromStr;

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

#[derive(Clone, Debug, PartialEq)]
pub struct Daily {
    time: Time,
    zone: TimeZone,
}

impl FromStr for Daily {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (time, zone) = text.trim().split_once(char::is_whitespace).ok_or(())?;
        let time =
            ["%H:%M", "%H:%M:%S"].into_iter().find_map(|format| Time::strptime(format, time).ok());
        Ok(Self { time: time.ok_or(())?, zone: TimeZone::get(zone.trim()).or(Err(()))? })
    }
}

impl std::fmt::Display for Daily {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {}", self.time, self.zone.iana_name().unwrap_or("UTC"))
    }
}

impl Daily {
    /// A time that the clocks skip comes as much later as they skip. One that they repeat comes only the first time.
    fn on(&self, day: Date) -> Option<Timestamp> {
        self.zone.to_timestamp(day.to_datetime(self.time)).ok()
    }

    fn around(&self, now: Timestamp) -> impl Iterator<Item = Timestamp> {
        let today = self.zone.to_datetime(now).date();
        (-2..=2).filter_map(move |days: i32| self.on(today.checked_add(days.days()).ok()?))
    }

    /// The last time that it has come, `now` included.
    pub fn last(&self, now: Timestamp) -> Timestamp {
        self.around(now).filter(|&time| time <= now).max().unwrap_or(Timestamp::MIN)
    }

    pub fn next(&self, now: Timestamp) -> Timestamp {
        self.around(now).find(|&time| time > now).unwrap_or(Timestamp::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_comes_once_a_day_also_when_the_clocks_change() {
        for (daily, times) in [
            (
                "06:00 America/New_York",
                ["2026-03-07T11:00:00Z", "2026-03-08T10:00:00Z", "2026-03-09T10:00:00Z"],
            ),
            (
                "2:30 america/new_york",
                ["2026-03-07T07:30:00Z", "2026-03-08T07:30:00Z", "2026-03-09T06:30:00Z"],
            ),
            (
                "01:30 America/New_York",
                ["2026-10-31T05:30:00Z", "2026-11-01T05:30:00Z", "2026-11-02T06:30:00Z"],
            ),
            (
                "00:00:30  UTC",
                ["2026-12-31T00:00:30Z", "2027-01-01T00:00:30Z", "2027-01-02T00:00:30Z"],
            ),
        ] {
            let daily: Daily = daily.parse().unwrap();
            assert_eq!(daily.to_string().parse(), Ok(daily.clone()));
            for pair in times.map(|time| time.parse::<Timestamp>().unwrap()).windows(2) {
                for now in [pair[0], pair[0] + 90.minutes(), pair[1] - 1.second()] {
                    assert_eq!([daily.last(now), daily.next(now)], pair, "{daily} at {now}");
                }
            }
        }
        for bad in ["06:00", "25:00 UTC", "06:00 New_York", "6am UTC"] {
            assert!(bad.parse::<Daily>().is_err(), "{bad}");
        }
    }
}
