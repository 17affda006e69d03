//! The stock bridge's receiving links by their addresses. Its programs send on one connection and
//! receive on another, and nothing ties the two but the reply address in a request.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::broker::{Charge, Connection, Memory};
use crate::clock::Millis;
use crate::listen::mama::mailbox::{Command, LinkHandle, count_dropped_request};
use crate::listen::mama::request::PATIENCE;

/// Commands that wait for links that have not attached yet.
const MAX_PARKED_BYTES: u64 = 32 << 20;

/// A user and a link's address. Nobody can direct messages to another user's link.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LinkName {
    user: String,
    address: Vec<u8>,
}

impl LinkName {
    pub fn new(connection: &Connection, address: &[u8]) -> Self {
        Self { user: connection.account.name.clone(), address: address.to_vec() }
    }

    fn footprint(&self, command: &Command) -> usize {
        command.footprint() + 2 * (size_of::<Self>() + self.user.len() + self.address.len())
    }
}

pub struct Directory {
    links: HashMap<LinkName, Vec<LinkHandle>>,
    /// A program's request can overtake the attach of the link that it names. Oldest first.
    parked: HashMap<LinkName, VecDeque<(Millis, Command)>>,
    /// When each parked command expires, earliest first.
    expiries: VecDeque<(Millis, LinkName)>,
    charge: Charge,
}

impl Directory {
    pub fn new(memory: &Arc<Memory>) -> Self {
        Self {
            links: HashMap::default(),
            parked: HashMap::default(),
            expiries: VecDeque::new(),
            charge: Charge::new(memory),
        }
    }

    pub fn add(&mut self, name: LinkName, link: LinkHandle) {
        for (_, command) in self.parked.remove(&name).unwrap_or_default() {
            self.charge.remove(name.footprint(&command));
            link.send(command);
        }
        self.links.entry(name).or_default().push(link);
    }

    pub fn remove(&mut self, name: &LinkName, link: &LinkHandle) {
        let Some(links) = self.links.get_mut(name) else { return };
        links.retain(|other| other != link);
        if links.is_empty() {
            self.links.remove(name);
        }
    }

    pub fn find(&self, name: &LinkName) -> &[LinkHandle] {
        self.links.get(name).map_or(&[], Vec::as_slice)
    }

    /// Sends to the links with this address, or else to the first that attaches soon. If the address
    /// `is_shared` by programs, the one that is meant may be yet to come although others are there.
    pub fn send(
        &mut self,
        from: &Connection,
        address: &[u8],
        is_shared: bool,
        command: Command,
        now: Millis,
    ) {
        let name = LinkName::new(from, address);
        let links = self.find(&name);
        for link in links {
            link.send(command.clone());
        }
        if !links.is_empty() && !is_shared {
            return;
        }
        if self.charge.fixed() >= MAX_PARKED_BYTES || !self.charge.has_room() {
            return count_dropped_request(from);
        }
        self.charge.add(name.footprint(&command));
        self.expiries.push_back((now + PATIENCE, name.clone()));
        self.parked.entry(name).or_default().push_back((now + PATIENCE, command));
    }

    /// Drops one command that has waited long enough. Returns false if there is none.
    pub fn expire_one(&mut self, now: Millis) -> bool {
        let Some((_, name)) = self.expiries.pop_front_if(|(due, _)| *due <= now) else {
            return false;
        };
        if let Some(commands) = self.parked.get_mut(&name) {
            if let Some((_, command)) = commands.pop_front_if(|(due, _)| *due <= now) {
                self.charge.remove(name.footprint(&command));
            }
            if commands.is_empty() {
                self.parked.remove(&name);
            }
        }
        true
    }
}
