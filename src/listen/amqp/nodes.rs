//! What each link of a connection is attached to, from the client's attach to the link's end.

use foldhash::HashMap;

use super::claims::{ClientId, TemporaryTopic};
use super::consumer::Consumer;
use super::destination::{Capabilities, Kind, unsupported};
use super::links::Links;
use super::outlet::tag;
use super::protocol::{Attach, Condition, Fault, LinkId, TRANSACTION_CAPABILITIES};
use super::source::{Source, subscription_name};
use super::translator::Target;
use super::{faults, mama};
use crate::broker::{Client, Refusal, TemporaryQueue};
use crate::listen::random_token;
use crate::subject;

/// A `$SUB` string is a pattern with options before it.
const MAX_ADDRESS_LEN: usize = 2 * subject::MAX_LEN;
/// The names of links are kept while they last.
const MAX_NAME_LEN: usize = 2 * MAX_ADDRESS_LEN;
/// Proton's Messenger, under OpenMAMA, gives all its senders this one name.
const MESSENGER_SENDER: &[u8] = b"sender-xxx";

pub struct Nodes {
    pub client_id: ClientId,
    /// By serial number, as are the others. A sending link without one is a transaction coordinator's.
    pub targets: HashMap<u64, Target>,
    temporaries: HashMap<u64, Temporary>,
    /// The durables that the client deletes by closing their links.
    durables: HashMap<u64, String>,
    /// Links that only named their durable. Most are about to delete it, so it is opened on demand.
    unopened: HashMap<u64, Source>,
    /// A link that the client has closed, and its durable. No frame is read until that is deleted.
    pub to_delete: Option<(LinkId, String)>,
}

/// A destination that lasts as long as the link that asked for it.
enum Temporary {
    Queue(TemporaryQueue),
    Topic(TemporaryTopic),
}

impl Temporary {
    fn address(&self) -> &[u8] {
        match self {
            Self::Queue(queue) => queue.name().as_bytes(),
            Self::Topic(topic) => &topic.subject,
        }
    }
}

impl Nodes {
    pub fn new(client_id: ClientId) -> Self {
        Self {
            client_id,
            targets: HashMap::default(),
            temporaries: HashMap::default(),
            durables: HashMap::default(),
            unopened: HashMap::default(),
            to_delete: None,
        }
    }

    /// Accepts or refuses a link.
    pub fn attach(&mut self, id: LinkId, attach: &Attach, links: &mut Links, client: &mut Client) {
        if let Err(fault) = self.try_attach(id, attach, links, client) {
            self.remove(id, links, client);
            links.engine.refuse(id, attach, &fault);
        }
    }

    fn try_attach(
        &mut self,
        id: LinkId,
        attach: &Attach,
        links: &mut Links,
        client: &mut Client,
    ) -> Result<(), Fault> {
        let node = attach.node();
        let address = node.address().unwrap_or_default();
        if address.len() > MAX_ADDRESS_LEN || attach.name.len() > MAX_NAME_LEN {
            let text = format!(
                "an address may have {MAX_ADDRESS_LEN} bytes, and a link's name {MAX_NAME_LEN}"
            );
            return Err(faults::count(
                client.connection(),
                Fault::new(Condition::InvalidField, text),
            ));
        }
        let asks_for_more = node.capabilities().next().is_some() || node.filters().next().is_some();
        let is_openmama = attach.name == MESSENGER_SENDER || mama::is_address(address);
        if is_openmama && !asks_for_more && !node.is_durable() {
            if !attach.receives {
                self.add_target(id, attach, address, None, links);
                return Ok(());
            }
            if mama::is_address(address) {
                return links.attach_openmama(id, attach, address, client);
            }
        }
        // The link that loses its name may hold the durable that this one wants.
        links.engine.take_name(id, attach.name);
        self.remove_lost(links, client);
        match attach.receives {
            true if node.is_absent() => self.attach_by_name(id, attach, links, client),
            true => self.attach_source(id, attach, links, client),
            false if node.is_coordinator() => attach_coordinator(id, attach, links, client),
            false => self.attach_target(id, attach, links, client),
        }
    }

    fn attach_target(
        &mut self,
        id: LinkId,
        attach: &Attach,
        links: &mut Links,
        client: &mut Client,
    ) -> Result<(), Fault> {
        let count = |fault| faults::count(client.connection(), fault);
        let capabilities = Capabilities::of(&attach.target).map_err(count)?;
        if capabilities.shared || capabilities.global {
            return Err(count(unsupported("target's capability", b"shared")));
        }
        let address = match attach.target.is_dynamic() {
            true => self.make_temporary(id, capabilities.kind, client)?,
            false => attach.target.address().unwrap_or_default().to_vec(),
        };
        // Whoever makes a temporary destination may only mean to listen to it.
        if !address.is_empty() && !attach.target.is_dynamic() {
            let subject = capabilities.subject(&address);
            self.client_id.claims.check_exists(&subject)?;
            let checked = client.check_target(&subject);
            checked.map_err(|refusal| faults::for_link(refusal, capabilities.kind.is_some()))?;
        }
        self.add_target(id, attach, &address, capabilities.kind, links);
        Ok(())
    }

    fn add_target(
        &mut self,
        id: LinkId,
        attach: &Attach,
        address: &[u8],
        kind: Option<Kind>,
        links: &mut Links,
    ) {
        let address = Some(address).filter(|address| !address.is_empty());
        let subject =
            address.map(|name| kind.map_or(name.into(), |kind| kind.subject(name).into()));
        self.targets.insert(id.serial, Target { subject, kind });
        links.add_sender(id);
        links.engine.accept(id, attach, address);
    }

    /// Returns its address.
    fn make_temporary(
        &mut self,
        id: LinkId,
        kind: Option<Kind>,
        client: &mut Client,
    ) -> Result<Vec<u8>, Refusal> {
        let temporary = match kind.is_some_and(Kind::is_queue) {
            true => Temporary::Queue(client.make_temporary_queue(&random_token())?),
            false => Temporary::Topic(self.client_id.claims.temporary_topic(client.id())),
        };
        let address = temporary.address().to_vec();
        self.temporaries.insert(id.serial, temporary);
        Ok(address)
    }

    fn attach_source(
        &mut self,
        id: LinkId,
        attach: &Attach,
        links: &mut Links,
        client: &mut Client,
    ) -> Result<(), Fault> {
        let connection = client.connection().clone();
        let count = |fault| faults::count(&connection, fault);
        let capabilities = Capabilities::of(&attach.source).map_err(count)?;
        let address = match capabilities.kind {
            _ if !attach.source.is_dynamic() => {
                attach.source.address().unwrap_or_default().to_vec()
            }
            None => format!("_INBOX.{}", random_token()).into_bytes(),
            kind => self.make_temporary(id, kind, client)?,
        };
        let source =
            Source::read(attach, &address, capabilities, &self.client_id.name).map_err(count)?;
        self.client_id
            .claims
            .check_consumer(source.pattern.as_bytes(), client.id())
            .map_err(count)?;
        let durable = source.durable.clone();
        let consumer = Consumer::open(tag(id), source, client)?;
        if consumer.is_starting() {
            links.engine.accept_later(id, attach, &address);
        } else {
            links.engine.accept(id, attach, Some(&address));
        }
        self.durables.extend(durable.map(|name| (id.serial, name)));
        links.add_consumer(id, consumer);
        Ok(())
    }

    /// A link with no source asks for the durable of its name, as JMS's `unsubscribe` does.
    fn attach_by_name(
        &mut self,
        id: LinkId,
        attach: &Attach,
        links: &mut Links,
        client: &mut Client,
    ) -> Result<(), Fault> {
        let client_id = (!attach.desires("global")).then_some(&*self.client_id.name);
        let name = subscription_name(attach.name, client_id)?;
        let durable = client.find_durable(&name)?;
        links.engine.accept_durable(id, attach, durable.pattern.as_bytes());
        let source =
            Source::resume(name.clone(), durable, attach.desires("shared"), attach.settle_mode)?;
        self.unopened.insert(id.serial, source);
        self.durables.insert(id.serial, name);
        Ok(())
    }

    /// The link may have more credit than it had.
    pub fn on_credit(&mut self, id: LinkId, links: &mut Links, client: &mut Client) {
        links.wake(id.serial);
        if !self.unopened.is_empty()
            && links.engine.credit(id) > 0
            && let Some(source) = self.unopened.remove(&id.serial)
        {
            match Consumer::open(tag(id), source, client) {
                Ok(consumer) => links.add_consumer(id, consumer),
                Err(fault) => links.engine.lose(id, fault),
            }
        }
    }

    /// The client has detached a link. By closing it, it also gives up the link's durable.
    pub fn detach(&mut self, id: LinkId, closed: bool, links: &mut Links, client: &mut Client) {
        let durable = self.durables.remove(&id.serial).filter(|_| closed);
        links.take_leave(id.serial);
        self.remove(id, links, client);
        match durable {
            Some(name) => self.to_delete = Some((id, name)),
            None => links.engine.confirm_detach(id, closed, None),
        }
    }

    /// Frees what the links that the broker has detached held.
    pub fn remove_lost(&mut self, links: &mut Links, client: &mut Client) {
        while let Some((id, fault)) = links.engine.lost.pop() {
            if fault.condition == Condition::MessageSize {
                faults::count(client.connection(), fault);
            }
            self.remove(id, links, client);
        }
    }

    pub fn remove(&mut self, id: LinkId, links: &mut Links, client: &mut Client) {
        links.remove(id, client);
        self.targets.remove(&id.serial);
        self.temporaries.remove(&id.serial);
        self.durables.remove(&id.serial);
        self.unopened.remove(&id.serial);
    }
}

fn attach_coordinator(
    id: LinkId,
    attach: &Attach,
    links: &mut Links,
    client: &Client,
) -> Result<(), Fault> {
    let is_known = |capability: &[u8]| {
        TRANSACTION_CAPABILITIES.iter().any(|known| known.as_bytes() == capability)
    };
    if !attach.target.capabilities().all(is_known) {
        let fault =
            Fault::new(Condition::NotImplemented, "transactions are local: XA is not supported");
        return Err(faults::count(client.connection(), fault));
    }
    links.engine.accept(id, attach, None);
    Ok(())
}
