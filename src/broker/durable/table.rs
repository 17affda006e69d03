//! Which durables keep a message.

use std::sync::Arc;

use foldhash::HashMap;

use crate::broker::access::Account;
use crate::broker::record::Message;
use crate::broker::selector::Selector;
use crate::broker::users::Users;
use crate::store::journal::{Definition, DurableId};
use crate::trie::Trie;

#[derive(Default)]
pub struct Table {
    durables: HashMap<DurableId, Durable>,
    by_pattern: Trie<Vec<DurableId>>,
}

struct Durable {
    pattern: String,
    selector: Option<Selector>,
    owner: String,
    /// The owner's, as last known. Nothing is kept for it that it may not hear.
    account: Option<Arc<Account>>,
}

impl Durable {
    fn keeps(&self, message: &Message<'_>) -> bool {
        self.account.as_ref().is_none_or(|owner| owner.rights.load().may_hear(message.subject))
            && self.selector.as_ref().is_none_or(|selector| selector.matches(message))
    }
}

impl Table {
    pub fn add(&mut self, id: DurableId, definition: &Definition, account: Option<Arc<Account>>) {
        let Definition { name, pattern, owner, selector, .. } = definition;
        let selector = selector.as_deref().and_then(|text| {
            let keep_all =
                |error: &_| tracing::error!(name, error, "the durable keeps every message");
            Selector::parse(text).inspect_err(keep_all).ok()
        });
        self.by_pattern.entry(pattern.as_bytes()).push(id);
        self.durables.insert(
            id,
            Durable { pattern: pattern.clone(), selector, owner: owner.clone(), account },
        );
    }

    pub fn len(&self) -> usize {
        self.durables.len()
    }

    pub fn remove(&mut self, id: DurableId) {
        let Some(durable) = self.durables.remove(&id) else { return };
        self.by_pattern.retain(durable.pattern.as_bytes(), |ids| {
            ids.retain(|&other| other != id);
            !ids.is_empty()
        });
    }

    pub(super) fn find_owners(&mut self, users: &Users) {
        for durable in self.durables.values_mut() {
            durable.account = users.account(&durable.owner).or(durable.account.take());
        }
    }

    pub fn selector_of(&self, id: DurableId) -> Option<Selector> {
        self.durables.get(&id)?.selector.clone()
    }

    pub fn keepers_of(&self, message: &Message<'_>, keep: &mut impl FnMut(DurableId)) {
        self.by_pattern.matches(message.subject, &mut |ids| {
            ids.iter().filter(|id| self.durables[id].keeps(message)).for_each(|&id| keep(id));
        });
    }
}
