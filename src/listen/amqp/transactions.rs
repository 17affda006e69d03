//! A connection's local transactions. The broker holds what each will publish and acknowledge.

use foldhash::HashMap;

use super::protocol::{Condition, Fault, Head, LinkId, TransactionId};
use crate::broker::Transaction;

/// JMS has one for each transacted session.
const MAX_TRANSACTIONS: usize = 4096;

/// A message that a link accepted under a transaction, and keeps a copy of itself.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub link: LinkId,
    pub receipt: u64,
}

pub struct Open {
    /// The serial number of the link that declared it.
    coordinator: u64,
    pub work: Transaction,
    pub receipts: Vec<Receipt>,
    /// The first of its messages that was refused. Clients send them without waiting, so a commit
    /// is their only chance to hear of it.
    pub refused: Option<Fault>,
}

/// A commit that waits for the disk.
pub struct Committing {
    pub request: Head,
    pub receipts: Vec<Receipt>,
}

#[derive(Default)]
pub struct Transactions {
    open: HashMap<TransactionId, Open>,
    pub committing: HashMap<TransactionId, Committing>,
    last_id: u64,
}

fn unknown() -> Fault {
    Fault::new(Condition::UnknownTransaction, "there is no such transaction")
}

pub fn rolled_back(cause: &Fault) -> Fault {
    Fault::new(
        Condition::RolledBack,
        format!("the transaction was rolled back: {}", cause.description),
    )
}

impl Transactions {
    pub fn declare(&mut self, coordinator: u64, work: Transaction) -> Result<TransactionId, Fault> {
        if self.open.len() == MAX_TRANSACTIONS {
            let text = format!("a connection may have {MAX_TRANSACTIONS} open transactions");
            return Err(Fault::new(Condition::ResourceLimit, text));
        }
        self.last_id += 1;
        let id = TransactionId(self.last_id);

        self.open.insert(id, Open { coordinator, work, receipts: Vec::new(), refused: None });
        Ok(id)
    }

    pub fn get_mut(&mut self, id: TransactionId) -> Result<&mut Open, Fault> {
        self.open.get_mut(&id).ok_or_else(unknown)
    }

    /// Dropping what this returns rolls back the broker's part.
    pub fn take(&mut self, id: TransactionId) -> Result<Open, Fault> {
        self.open.remove(&id).ok_or_else(unknown)
    }

    /// Rolls back those that a coordinator declared, and returns the receipts that they held.
    pub fn abandon(&mut self, coordinator: u64) -> Vec<Receipt> {
        let abandoned = self.open.extract_if(|_, open| open.coordinator == coordinator);
        abandoned.flat_map(|(_, open)| open.receipts).collect()
    }
}
