//! How this node's clock stands to another's, as their beats show it. No wall clock is trusted.
//!
//! A beat cannot arrive before it was sent, so its two times bound the difference of the clocks
//! from above. The other node bounds it from below in the same way, and says so in its beats.

use std::collections::VecDeque;

use crate::broker::order::Span;
use crate::clock::{MILLISECOND, Nanos};

/// Two clocks are assumed to drift apart by at most one part in this many.
const DRIFT: u64 = 1000;

/// A limit on how far one clock is ahead of another, as of a time on the other node's clock.
#[derive(Clone, Copy, Debug)]
struct Bound {
    lead: i64,
    as_of: Nanos,
}

impl Bound {
    fn at(self, time: Nanos) -> i64 {
        self.lead.saturating_add_unsigned(time.abs_diff(self.as_of) / DRIFT)
    }

    fn tighten(known: Option<Self>, lead: i64, as_of: Nanos) -> Self {
        known.filter(|known| known.at(as_of) < lead).unwrap_or(Self { lead, as_of })
    }
}

/// The bounds contradict each other, so one of the clocks has jumped.
#[derive(Debug, PartialEq, Eq)]
pub struct Jumped;

#[derive(Clone, Copy, Debug, Default)]
pub struct PeerClock {
    own_lead: Option<Bound>,
    peers_lead: Option<Bound>,
}

impl PeerClock {
    /// Takes a beat that was `sent` at that time on the peer's clock. `peers_lead` is what the peer
    /// got from [`Self::own_lead`], if it has heard this node.
    pub fn hear(&mut self, sent: Nanos, peers_lead: Option<i64>, now: Nanos) -> Result<(), Jumped> {
        let lead = now.wrapping_sub(sent).cast_signed();
        let own = Bound::tighten(self.own_lead, lead, sent);
        let peers = peers_lead.map(|lead| Bound::tighten(self.peers_lead, lead, sent));
        let peers = peers.or(self.peers_lead);
        if peers.is_some_and(|peers| own.at(sent).saturating_add(peers.at(sent)) < 0) {
            let own_lead = Some(Bound { lead, as_of: sent });
            *self = Self { own_lead, peers_lead: None };
            return Err(Jumped);
        }
        *self = Self { own_lead: Some(own), peers_lead: peers };
        Ok(())
    }

    /// Whether it is bounded on both sides.
    pub fn is_known(&self) -> bool {
        self.peers_lead.is_some()
    }

    /// This node's clock is at most this far ahead of the peer's now.
    pub fn own_lead(&self, now: Nanos) -> Option<i64> {
        let bound = self.own_lead?;
        // The sample's time on this clock is its time on the peer's plus the lead.
        Some(bound.at(now.saturating_add_signed(bound.lead.saturating_neg())))
    }

    /// What this node's clock showed when the peer's showed `time`, which is not after `now`.
    #[inline]
    pub fn translate(&self, time: Nanos, now: Nanos) -> Span {
        let earliest = |bound: Bound| time.saturating_add_signed(bound.at(time).saturating_neg());
        let latest = |bound: Bound| time.saturating_add_signed(bound.at(time));
        let latest = self.own_lead.map_or(now, latest).min(now);
        Span { earliest: self.peers_lead.map_or(0, earliest).min(latest), latest }
    }

    /// A time in the peer's past on this node's clock, as nearly as it can be told.
    pub fn estimate(&self, time: Nanos) -> Nanos {
        time.saturating_add_signed(self.own_lead.map_or(0, |bound| bound.lead))
    }
}

/// The times at which this process stood still. What it reads just after one may be that old.
#[derive(Debug)]
pub struct Stalls {
    last_pulse: Nanos,
    pulses: u64,
    /// When each recent stall began, and the count of pulses at its end.
    recent: VecDeque<(Nanos, u64)>,
}

impl Stalls {
    /// How often [`Self::pulse`] must be called.
    pub const PULSE: Nanos = 10 * MILLISECOND;
    /// A longer time between two pulses is a stall.
    const SHORTEST: Nanos = 50 * MILLISECOND;
    /// After this many pulses, what waited in the sockets during a stall has been read.
    const PULSES_TO_CATCH_UP: u64 = 10;

    pub fn new(now: Nanos) -> Self {
        Self { last_pulse: now, pulses: 0, recent: VecDeque::new() }
    }

    pub fn pulse(&mut self, now: Nanos) {
        self.pulses += 1;
        if now > self.last_pulse + Self::SHORTEST {
            self.recent.push_back((self.last_pulse, self.pulses));
        }
        self.recent.pop_front_if(|(_, ended)| self.pulses >= *ended + Self::PULSES_TO_CATCH_UP);
        self.last_pulse = now;
    }

    /// The earliest time at which a message that is read `now` may have reached this machine.
    pub fn unread_since(&self, now: Nanos) -> Nanos {
        match self.recent.front() {
            Some(&(began, _)) => began,
            None if now > self.last_pulse + Self::SHORTEST => self.last_pulse,
            None => now,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: Nanos = 1 << 60;

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn a_translated_time_holds_the_true_one_whatever_the_skew(
            skew in -(1i64 << 50)..1 << 50,
            drift_ppm in -900i64..900,
            steps in prop::collection::vec((any::<bool>(), 0u64..300_000_000), 2..20),
        ) {
            let theirs = |own: Nanos| {
                own.strict_add_signed(skew + (own - START).cast_signed() * drift_ppm / 1_000_000)
            };
            let mut here = PeerClock::default();
            let mut there = PeerClock::default();
            let mut now = START;
            for (is_outbound, delay) in steps {
                let sent = now;
                now += delay + 1000;
                let heard = match is_outbound {
                    true => there.hear(sent, here.own_lead(sent), theirs(now)),
                    false => here.hear(theirs(sent), there.own_lead(theirs(sent)), now),
                };
                prop_assert_eq!(heard, Ok(()));
                for time in [START, sent, now] {
                    let span = here.translate(theirs(time), now);
                    prop_assert!(span.earliest <= time && time <= span.latest);
                }
            }
        }
    }

    #[test]
    fn the_doubt_is_one_round_trip_and_a_jump_is_noticed() {
        let mut clock = PeerClock::default();
        clock.hear(1000, Some(-4970), 6020).unwrap();
        assert_eq!(clock.translate(1100, 9000), Span { earliest: 6070, latest: 6120 });
        assert_eq!(clock.hear(1200, Some(-7970), 9220), Err(Jumped));
    }

    #[test]
    fn what_is_read_after_a_stall_may_be_as_old_as_the_stall() {
        let mut stalls = Stalls::new(START);
        let mut now = START + 1000 * MILLISECOND;
        for _ in 0..=Stalls::PULSES_TO_CATCH_UP {
            assert_eq!(stalls.unread_since(now), START);
            stalls.pulse(now);
            now += Stalls::PULSE;
        }
        assert_eq!(stalls.unread_since(now), now);
    }
}
