//! Getting a command from one connection to a link of another.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::json;

use super::PATIENCE;
use super::request::Request;
use crate::broker::Connection;
use crate::clock::Millis;
use crate::listen::amqp::protocol::LinkId;

/// Commands that wait for one connection.
const MAX_WAITING: usize = 100_000;
/// Commands that wait for links that have not attached yet.
const MAX_PARKED_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub enum Command {
    /// Serve a program's request. `payload` is kept where only a publisher can answer it.
    Serve { request: Request, inbox: Option<Vec<u8>>, payload: Option<Vec<u8>> },
    /// Put the broker's request to the publisher on this link.
    Ask(Request),
    /// The program on this link has answered this request, so it publishes for that desk.
    Listen(Request),
    /// Another link of the connection now carries what this one did.
    Retire,
}

impl Command {
    fn footprint(&self) -> usize {
        let Self::Serve { request, inbox, payload } = self else { return size_of::<Self>() };
        let parts = [inbox, payload].map(|part| part.as_ref().map_or(0, Vec::len));
        size_of::<Self>() + request.desk.len() + request.subject.len() + parts[0] + parts[1]
    }
}

pub struct Mailbox {
    pub connection: Arc<Connection>,
    commands: Mutex<Vec<(LinkId, Command)>>,
}

impl Mailbox {
    pub fn new(connection: Arc<Connection>) -> Arc<Self> {
        Arc::new(Self { connection, commands: Mutex::default() })
    }

    pub fn take(&self) -> Vec<(LinkId, Command)> {
        std::mem::take(&mut self.commands.lock())
    }
}

/// One link, as other connections know it.
#[derive(Clone)]
pub struct Post {
    pub mailbox: Arc<Mailbox>,
    pub link: LinkId,
}

impl PartialEq for Post {
    fn eq(&self, other: &Self) -> bool {
        self.link == other.link && Arc::ptr_eq(&self.mailbox, &other.mailbox)
    }
}

impl Post {
    /// A command past the limit is dropped, and whoever sent it asks again in time.
    pub fn send(&self, command: Command) {
        let (connection, mut commands) = (&self.mailbox.connection, self.mailbox.commands.lock());
        if commands.len() == MAX_WAITING {
            return too_many_requests(connection);
        }
        commands.push((self.link, command));
        connection.outbox.wake();
    }

    pub fn may_publish(&self, subject: &[u8]) -> bool {
        self.mailbox.connection.account.rights.load().may_publish(subject)
    }
}

pub fn too_many_requests(connection: &Connection) {
    connection.shared.monitor.limit("openmama_requests", || json!({"connection": connection.id}));
}

/// A user and a link's address. Nobody can direct messages to another user's link.
pub type Name = (String, Vec<u8>);

/// The receiving links by name.
#[derive(Default)]
pub struct Directory {
    links: HashMap<Name, Vec<Post>>,
    /// A program's request can overtake the attach of the link that it names.
    parked: HashMap<Name, Vec<(Millis, Command)>>,
    parked_bytes: usize,
}

impl Directory {
    pub fn add(&mut self, name: Name, post: Post) {
        for (_, command) in self.parked.remove(&name).unwrap_or_default() {
            self.parked_bytes -= command.footprint() + name.1.len();
            post.send(command);
        }
        self.links.entry(name).or_default().push(post);
    }

    pub fn remove(&mut self, name: &Name, post: &Post) {
        let Some(posts) = self.links.get_mut(name) else { return };
        posts.retain(|other| other != post);
        if posts.is_empty() {
            self.links.remove(name);
        }
    }

    /// Sends to the links with this address, or else to the first that attaches soon. If programs
    /// `share` the address, the one that is meant may be yet to come although others are there.
    pub fn send(
        &mut self,
        from: &Connection,
        address: &[u8],
        share: bool,
        command: Command,
        now: Millis,
    ) {
        let name = (from.account.name.clone(), address.to_vec());
        let posts = self.links.get(&name).map_or(&[][..], Vec::as_slice);
        posts.iter().for_each(|post| post.send(command.clone()));
        if !posts.is_empty() && !share {
            return;
        }
        let bytes = command.footprint() + address.len();
        if self.parked_bytes + bytes > MAX_PARKED_BYTES {
            too_many_requests(from);
        } else {
            self.parked_bytes += bytes;
            self.parked.entry(name).or_default().push((now + PATIENCE, command));
        }
    }

    pub fn expire(&mut self, now: Millis) {
        self.parked.retain(|name, commands| {
            let expired = commands.extract_if(.., |(until, _)| *until <= now);
            self.parked_bytes -=
                expired.map(|(_, command)| command.footprint() + name.1.len()).sum::<usize>();
            !commands.is_empty()
        });
    }
}
