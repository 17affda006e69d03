//! Getting a command from any connection to a link of one connection.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::request::{Call, Request, Source};
use crate::broker::{Charge, Connection};

/// Commands that wait for one connection.
const MAX_WAITING: usize = 100_000;
/// Commands that a connection carries out before other connections have a turn.
const COMMANDS_PER_TURN: usize = 128;

#[derive(Clone)]
pub enum Command {
    /// Serve a program's request.
    Serve(Call),
    /// Put the broker's request to the publisher on this link.
    Ask(Request),
    /// The program on this link has answered a request for `subject`, so it publishes `source`.
    Listen { source: Source, subject: Vec<u8> },
    /// Another link of the connection now carries what this one did.
    Retire,
}

impl Command {
    pub fn footprint(&self) -> usize {
        size_of::<(u64, Self)>()
            + match self {
                Self::Serve(call) => call.heap_bytes(),
                Self::Ask(request) => request.heap_bytes(),
                Self::Listen { subject, .. } => subject.len(),
                Self::Retire => 0,
            }
    }
}

pub struct Mailbox {
    pub connection: Arc<Connection>,
    waiting: Mutex<Waiting>,
}

struct Waiting {
    /// Each with its link's number.
    commands: VecDeque<(u64, Command)>,
    charge: Charge,
}

impl Mailbox {
    pub fn new(connection: Arc<Connection>) -> Arc<Self> {
        let charge = Charge::new(&connection.shared.memory);
        let waiting = Mutex::new(Waiting { commands: VecDeque::new(), charge });
        Arc::new(Self { connection, waiting })
    }

    /// The commands for one turn. If more wait, the connection is woken again.
    pub fn take(&self) -> Vec<(u64, Command)> {
        let Waiting { commands, charge } = &mut *self.waiting.lock();
        let taken: Vec<_> = commands.drain(..commands.len().min(COMMANDS_PER_TURN)).collect();
        charge.remove(taken.iter().map(|(_, command)| command.footprint()).sum());
        if commands.is_empty() {
            commands.shrink_to(COMMANDS_PER_TURN);
        } else {
            self.connection.outbox.wake();
        }
        taken
    }
}

/// One link, as other connections know it.
#[derive(Clone)]
pub struct LinkHandle {
    pub mailbox: Arc<Mailbox>,
    pub number: u64,
}

impl PartialEq for LinkHandle {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number && Arc::ptr_eq(&self.mailbox, &other.mailbox)
    }
}

impl LinkHandle {
    pub fn connection(&self) -> &Connection {
        &self.mailbox.connection
    }

    /// A request past the limits is dropped, and whoever made it asks again in time.
    pub fn send(&self, command: Command) {
        let Waiting { commands, charge } = &mut *self.mailbox.waiting.lock();
        let is_request = matches!(command, Command::Serve(_) | Command::Ask(_));
        if is_request && (commands.len() >= MAX_WAITING || !charge.has_room()) {
            return count_dropped_request(self.connection());
        }
        charge.add(command.footprint());
        commands.push_back((self.number, command));
        self.connection().outbox.wake();
    }

    pub fn may_publish(&self, subject: &[u8]) -> bool {
        self.connection().account.rights.load().may_publish(subject)
    }
}

pub fn count_dropped_request(connection: &Connection) {
    connection.shared.monitor.limit("openmama_requests", || json!({"connection": connection.id}));
}
