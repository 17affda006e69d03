//! The `cache delete`s that this node knows of, which it keeps for nodes that are away.
//!
//! Every beat has a digest of them. A node that hears another digest than its own sends its list,
//! so all come to know the same ones. They are also saved, as JSON: `{"format":1,"deletions":[…]}`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::broker::order::Deletion;
use crate::subject;

/// Past this many, the oldest is forgotten.
pub const MAX_DELETIONS: usize = 4096;
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    deletions: Vec<Deletion>,
}

#[derive(Default)]
pub struct Deletions {
    /// By tag and origin, so that every node forgets the same one first.
    known: BTreeMap<(u64, u64), Deletion>,
    digest: u64,
    /// Those made on this node that have not been sent yet.
    pub unsent: Vec<Deletion>,
    /// Some were forgotten since this was last reset.
    pub has_overflowed: bool,
}

impl Deletions {
    pub fn read(bytes: &[u8]) -> anyhow::Result<Self> {
        let saved: Saved = serde_json::from_slice(bytes)?;
        anyhow::ensure!(saved.format == FORMAT, "it is in format {}, not {FORMAT}", saved.format);
        let mut deletions = Self::default();
        for deletion in &saved.deletions {
            deletions.add(deletion);
        }
        Ok(deletions)
    }

    pub fn write(&self) -> Vec<u8> {
        let saved = Saved { format: FORMAT, deletions: self.all().cloned().collect() };
        serde_json::json!(saved).to_string().into_bytes()
    }

    /// Returns whether it is new, and was kept.
    pub fn add(&mut self, deletion: &Deletion) -> bool {
        let key = (deletion.id.tag, deletion.id.origin);
        if self.known.contains_key(&key) || !subject::is_pattern(deletion.pattern.as_bytes()) {
            return false;
        }
        self.known.insert(key, deletion.clone());
        self.digest = self.digest.wrapping_add(fingerprint(key));
        if self.known.len() > MAX_DELETIONS
            && let Some((oldest, _)) = self.known.pop_first()
        {
            self.digest = self.digest.wrapping_sub(fingerprint(oldest));
            self.has_overflowed = true;
        }
        self.known.contains_key(&key)
    }

    pub fn all(&self) -> impl Iterator<Item = &Deletion> {
        self.known.values()
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }
}

/// An origin's id is random, which spreads the products.
fn fingerprint((tag, origin): (u64, u64)) -> u64 {
    tag.wrapping_mul(origin | 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::order::{MessageId, Span};

    #[test]
    fn a_file_of_format_1_is_read_and_a_later_one_refused() {
        let file = r#"{"format":1,"deletions":[{"id":{"origin":9223372036854775809,"tag":7},"span":{"earliest":5,"latest":8},"pattern":"md.>"}]}"#;
        let deletions = Deletions::read(file.as_bytes()).unwrap();
        assert_eq!(deletions.all().next().unwrap().pattern, "md.>");
        assert_eq!(deletions.write(), file.as_bytes());
        assert!(Deletions::read(file.replacen(":1,", ":2,", 1).as_bytes()).is_err());
    }

    #[test]
    fn nodes_keep_the_same_deletions_whatever_order_they_learn_them_in() {
        let learn = |tags: &mut dyn Iterator<Item = u64>| {
            let mut deletions = Deletions::default();
            for tag in tags {
                let id = MessageId { origin: u64::MAX, tag };
                deletions.add(&Deletion { id, span: Span::default(), pattern: "a".into() });
            }
            assert!(deletions.has_overflowed);
            (deletions.digest(), deletions.all().count())
        };
        assert_eq!(learn(&mut (1..5000)), learn(&mut (1..5000).rev()));
    }
}
