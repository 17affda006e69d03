//! Moving the link to another server with no message lost or repeated, when its own is about to close.
//!
//! The link stops sending, and waits until what it has sent has gone everywhere. It subscribes on the
//! new server, and reads on from the old one until every server knows of that. From then on it uses
//! the new one, and passes over what it has already had from the old.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};

use super::nats::Connection;
use crate::broker::Message;
use crate::clock::Nanos;

/// A stage ends after `until`, once the server of the moment has answered a ping from that late.
pub struct Move {
    pub stage: Stage,
    pub until: Nanos,
}

pub enum Stage {
    /// The new server takes messages of up to this size.
    Hushing {
        max_payload: usize,
    },
    Overlapping {
        next: Connection,
        had: Had,
    },
    PassingOver {
        had: Had,
    },
}

/// What has come from the old server since the link subscribed on the new one.
#[derive(Default)]
pub struct Had {
    hasher: RandomState,
    /// Nodes never send the same message twice.
    of_nodes: HashSet<u64>,
    /// A client of the bus may, so its messages are known by their order in their subjects.
    of_clients: HashMap<Box<[u8]>, Run>,
}

#[derive(Default)]
struct Run {
    hashes: Vec<u64>,
    /// How far the new server has repeated them.
    repeated: usize,
    /// It has gone on to a message that is not among the rest.
    has_gone_on: bool,
    /// Its first repeat could have been either of two that are alike.
    is_doubtful: bool,
}

impl Had {
    fn hash(&self, Message { subject, reply, headers, payload }: &Message<'_>) -> u64 {
        self.hasher.hash_one([subject, reply, headers, payload])
    }

    pub fn add(&mut self, message: &Message<'_>, is_from_client: bool) {
        let hash = self.hash(message);
        if is_from_client {
            self.of_clients.entry(message.subject.into()).or_default().hashes.push(hash);
        } else {
            self.of_nodes.insert(hash);
        }
    }

    /// Whether a message from the new server has come from the old one.
    pub fn is_repeat(&mut self, message: &Message<'_>, is_from_client: bool) -> bool {
        let hash = self.hash(message);
        if !is_from_client {
            return self.of_nodes.remove(&hash);
        }
        let Some(run) = self.of_clients.get_mut(message.subject) else { return false };
        let rest = &run.hashes[run.repeated..];
        let place = rest.iter().position(|&other| other == hash).filter(|_| !run.has_gone_on);
        match place {
            Some(place) => {
                run.is_doubtful |= run.repeated == 0 && rest[place + 1..].contains(&hash);
                run.repeated += place + 1;
            }
            None => run.has_gone_on = true,
        }
        place.is_some()
    }

    /// The subjects of which a message may have been lost or repeated after all.
    pub fn doubtful_subjects(&self) -> impl Iterator<Item = &[u8]> {
        let stops_short = |run: &Run| (1..run.hashes.len()).contains(&run.repeated);
        let doubtful =
            self.of_clients.iter().filter(move |(_, run)| run.is_doubtful || stops_short(run));
        doubtful.map(|(subject, _)| &**subject)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded(1024))]

        /// The old server brings `feed[..end]`, and the new one `feed[start..]`.
        #[test]
        fn a_subject_ends_with_its_last_message_or_is_doubtful(
            feed in proptest::collection::vec(0..4u8, 1..8),
            cuts in [0..8usize, 0..8],
        ) {
            let mut cuts = cuts.map(|cut| cut.min(feed.len()));
            cuts.sort_unstable();
            let [start, end] = cuts;
            let mut had = Had::default();
            let mut applied = feed[..end].to_vec();
            applied.iter().for_each(|&byte| had.add(&Message::new(b"s", &[byte]), true));
            applied.extend(feed[start..].iter().filter(|&&byte| !had.is_repeat(&Message::new(b"s", &[byte]), true)));
            let is_doubtful = had.doubtful_subjects().next().is_some();
            proptest::prop_assert!(is_doubtful || applied.last() == feed.last());
            let are_all_different = HashSet::from_iter(&feed).len() == feed.len();
            proptest::prop_assert!(!are_all_different || (applied == feed && !is_doubtful));
        }
    }
}
