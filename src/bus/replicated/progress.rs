//! How far a durable's members have come, on all nodes together. It is one value on the bus, which
//! whoever changes it replaces as a whole.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::jetstream::{Failure, unreadable};
use crate::broker::order::OriginId;
use crate::store::journal::{DeadReason, Return, Role};

const FORMAT: u32 = 1;

/// Random.
pub type MemberId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    pub node: OriginId,
    pub role: Role,
    pub max_deliveries: Option<u32>,
    /// Names its node's last write, so that the node can tell whether one without an answer took effect.
    pub turn: u64,
}

/// A message that has been handed out and not acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Out {
    /// `None` once it has come back.
    pub holder: Option<MemberId>,
    pub failures: u32,
    pub was_seen: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    format: u32,
    /// The id of the stream that the numbers are of.
    pub stream: u64,
    /// Every message before this is acknowledged, or in `out`.
    pub cursor: u64,
    #[serde(with = "runs")]
    pub out: BTreeMap<u64, Out>,
    pub members: Vec<Member>,
    pub dead_letters: u64,
    /// The node that last took messages.
    pub last_taker: OriginId,
}

/// Messages that a change has taken out, and that must be stored as dead letters before it is.
pub type Burials = Vec<(u64, DeadReason)>;

impl Progress {
    pub fn new(stream: u64, cursor: u64) -> Self {
        Self {
            format: FORMAT,
            stream,
            cursor,
            out: BTreeMap::new(),
            members: Vec::new(),
            dead_letters: 0,
            last_taker: 0,
        }
    }

    pub fn read(bytes: &[u8]) -> Result<Self, Failure> {
        match serde_json::from_slice(bytes) {
            Ok(progress @ Self { format: FORMAT, .. }) => Ok(progress),
            Ok(Self { format, .. }) => {
                Err(unreadable("a durable", format!("it has format version {format}")))
            }
            Err(error) => Err(unreadable("a durable", error)),
        }
    }

    pub fn write(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is plain data")
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn needs(&self, seq: u64) -> bool {
        seq >= self.cursor || self.out.contains_key(&seq)
    }

    /// The first message that `self` needs and `later` may not.
    pub fn first_freed(&self, later: &Self) -> u64 {
        self.out.keys().copied().find(|&seq| !later.needs(seq)).unwrap_or(self.cursor)
    }

    pub fn holds(&self, member: MemberId, seq: u64) -> bool {
        self.out.get(&seq).is_some_and(|out| out.holder == Some(member))
    }

    /// Takes a message back from a member, if that still holds it.
    pub fn take_back(&mut self, member: MemberId, seq: u64, known: Return, burials: &mut Burials) {
        let most = self.member(member).and_then(|member| member.max_deliveries);
        let Some(out) = self.out.get_mut(&seq).filter(|out| out.holder == Some(member)) else {
            return;
        };
        out.holder = None;
        out.was_seen |= known != Return::Unseen;
        if known == Return::Failed {
            out.failures = out.failures.saturating_add(1);
            if most.is_some_and(|most| out.failures >= most) {
                self.bury(seq, DeadReason::MaxDeliveries, burials);
            }
        }
    }

    pub fn bury(&mut self, seq: u64, reason: DeadReason, burials: &mut Burials) {
        self.out.remove(&seq);
        self.dead_letters += 1;
        burials.push((seq, reason));
    }

    /// Has messages that could not be stored as dead letters come back instead.
    pub fn unbury(&mut self, burials: &Burials, before: &Self) {
        for &(seq, _) in burials {
            let failures = before.out.get(&seq).map_or(0, |out| out.failures).saturating_add(1);
            self.out.insert(seq, Out { holder: None, failures, was_seen: true });
            self.dead_letters -= 1;
        }
    }

    /// Takes back all that a member holds. It may have seen any of that, but only the `oldest` may count.
    pub fn remove_member(&mut self, id: MemberId, oldest: Return, burials: &mut Burials) {
        let held: Vec<_> = self.out.keys().copied().filter(|&seq| self.holds(id, seq)).collect();
        for (index, seq) in held.into_iter().enumerate() {
            self.take_back(id, seq, if index == 0 { oldest } else { Return::Seen }, burials);
        }
        self.members.retain(|member| member.id != id);
    }
}

/// Messages in the same state are written together, each as its distance from the one before.
mod runs {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(all: &BTreeMap<u64, Out>, to: S) -> Result<S::Ok, S::Error> {
        let mut runs = BTreeMap::<Out, (u64, Vec<u64>)>::new();
        for (&seq, &out) in all {
            let (last, steps) = runs.entry(out).or_default();
            steps.push(seq - std::mem::replace(last, seq));
        }
        to.collect_seq(runs.into_iter().map(|(out, (_, steps))| (out, steps)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<u64, Out>, D::Error> {
        let mut all = BTreeMap::new();
        for (out, steps) in Vec::<(Out, Vec<u64>)>::deserialize(from)? {
            let mut seq = 0u64;
            all.extend(steps.into_iter().map(|step| {
                seq = seq.wrapping_add(step);
                (seq, out)
            }));
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn format_1_is_read() {
        let saved = br#"{"format":1,"stream":7,"cursor":12,"out":[[{"holder":5,"failures":2,"was_seen":true},[9,2]]],
            "members":[{"id":5,"node":1,"role":"takes-over","max_deliveries":null,"turn":3}],"dead_letters":0,"last_taker":1}"#;
        let progress = Progress::read(saved).unwrap();
        assert_eq!([9, 10, 11, 12].map(|seq| progress.needs(seq)), [true, false, true, true]);
        assert!(progress.holds(5, 11) && progress.member(5).is_some());
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn leaving_loses_nothing_and_counts_once(
            out in prop::collection::btree_map(any::<u64>(), (prop::option::of(0..3u64), 0..3u32), 0..12),
        ) {
            let mut before = Progress::new(1, u64::MAX);
            before.members.push(Member { id: 0, node: 1, role: Role::Shares, max_deliveries: Some(3), turn: 0 });
            before.out.extend(out.into_iter().map(|(seq, (holder, failures))| (seq, Out { holder, failures, was_seen: false })));
            let mut after = Progress::read(&before.write()).unwrap();
            prop_assert_eq!(&after, &before);

            let mut burials = Vec::new();
            after.remove_member(0, Return::Failed, &mut burials);
            let oldest = before.out.keys().find(|&&seq| before.holds(0, seq));
            for (seq, was) in &before.out {
                let failures = was.failures + u32::from(Some(seq) == oldest);
                let expected = match was.holder {
                    Some(0) => (failures < 3).then_some(Out { holder: None, failures, was_seen: true }),
                    _ => Some(*was),
                };
                prop_assert_eq!(after.out.get(seq).copied(), expected);
                prop_assert_eq!(expected.is_none(), burials.iter().any(|(buried, _)| buried == seq));
            }
        }
    }
}
