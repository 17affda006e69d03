//! The transaction coordinator: it begins and ends a connection's transactions.

use super::asker::Asker;
use super::faults;
use super::links::Links;
use super::protocol::{
    Condition, Control, Fault, Head, Incoming, Message as Sections, Outcome, TransactionId,
};
use super::transactions::{Committing, Open, rolled_back};
use crate::broker::{Client, Transaction};
use crate::clock;

/// Carries out and answers a message that was sent to the coordinator.
pub fn obey(request: &Incoming, links: &mut Links, client: &mut Client) {
    if let Err(fault) = try_obey(request, links, client) {
        links.engine.settle(request.head, Some(&faults::count(client.connection(), fault)));
    }
}

fn try_obey(request: &Incoming, links: &mut Links, client: &mut Client) -> Result<(), Fault> {
    match Control::read(&Sections::read(&request.bytes)?)? {
        Control::Declare { has_global_id: true } => Err(Fault::new(
            Condition::NotImplemented,
            "transactions are local: XA is not supported",
        )),
        Control::Declare { has_global_id: false } => {
            let work = Transaction::new(&client.connection().shared.memory);
            let id = links.transactions.declare(request.head.link.serial, work)?;
            links.engine.declared(request.head, id);
            Ok(())
        }
        Control::Discharge { id, fail } => discharge(request.head, id, fail, links, client),
    }
}

fn discharge(
    request: Head,
    id: TransactionId,
    fail: bool,
    links: &mut Links,
    client: &mut Client,
) -> Result<(), Fault> {
    let Open { work, receipts, refused, .. } = links.transactions.take(id)?;
    if !fail && refused.is_none() {
        links.transactions.committing.insert(id, Committing { request, receipts });
        client.batch(clock::now(), |batch| batch.commit(work, &Asker::Commit(id.0).to_subject()));
        return Ok(());
    }
    drop(work);
    links.settle_all(receipts, Outcome::Failed, client);
    let fault = refused.filter(|_| !fail).map(|cause| rolled_back(&cause));
    links.engine.settle(request, fault.as_ref());
    Ok(())
}
