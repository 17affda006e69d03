//! Requests and answers on their way between the link and the tasks that deal with them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::patterns::{INTERNAL, is_internal};
use crate::broker::{
    Account, Charge, Memory, Message, ReplyPath, error_body, headers, is_reserved,
};
use crate::subject;

/// Requests that wait to be looked at, and as many again that wait for other nodes.
pub const MAX_REQUESTS: usize = 16_384;
/// A request with a longer body is taken only while `max_buffer_memory` has room.
const SMALL_BODY: usize = 1024;

pub enum Asker {
    Client(ReplyPath, Arc<Account>),
    /// A client of the bus, with this reply subject.
    Bus(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Cluster(String),
    Node(String),
}

impl Target {
    pub fn kind_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::Cluster(name) => ("cluster", name),
            Self::Node(name) => ("node", name),
        }
    }
}

pub struct Request {
    /// `$GET.<subject>` or `$CACHE.<name>`.
    pub subject: String,
    pub body: Vec<u8>,
    pub asker: Asker,
    /// Another node chose this one for it, so it is not passed on again.
    pub forwarded: Option<Target>,
}

impl Request {
    pub fn from_client(asked: &Message<'_>, account: &Arc<Account>, to: &ReplyPath) -> Self {
        Self {
            subject: subject::text(asked.subject).into(),
            body: asked.payload.into(),
            asker: Asker::Client(to.clone(), account.clone()),
            forwarded: None,
        }
    }

    /// `None` if it is no request, or has no reply subject that may be answered on.
    pub fn from_bus(message: &Message<'_>) -> Option<Self> {
        let reply = str::from_utf8(message.reply).ok()?;
        let is_inbox = reply.strip_prefix(INTERNAL).is_some_and(|rest| rest.starts_with(".inbox."));
        if !subject::is_literal(message.reply) || (is_internal(message.reply) && !is_inbox) {
            return None;
        }
        let whole = str::from_utf8(message.subject).ok()?;
        let (subject, forwarded) = match whole.splitn(6, '.').collect::<Vec<_>>()[..] {
            _ if is_reserved(message.subject) => (whole, None),
            [.., "cluster", name, subject] => (subject, Some(Target::Cluster(name.into()))),
            [.., "node", name, subject] => (subject, Some(Target::Node(name.into()))),
            _ => return None,
        };
        (subject.starts_with("$GET.") || subject.starts_with("$CACHE.")).then(|| Self {
            subject: subject.into(),
            body: message.payload.into(),
            asker: Asker::Bus(reply.into()),
            forwarded,
        })
    }
}

/// Something that counts against `max_buffer_memory` while it is held.
pub struct Charged<T>(pub T, pub Charge);

pub struct Reply {
    pub headers: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Reply {
    pub fn of(message: &Message<'_>) -> Self {
        Self { headers: message.headers.into(), payload: message.payload.into() }
    }

    pub fn error(code: &str, message: &str) -> Self {
        Self { headers: Vec::new(), payload: error_body(code, message) }
    }

    /// The subject of one image among the replies to a `$CACHE` request. The last reply has none.
    pub fn subject(&self) -> Option<&str> {
        headers::get(&self.headers, "Tickwell-Subject")
    }

    pub fn footprint(&self) -> usize {
        size_of::<Self>() + self.headers.len() + self.payload.len()
    }
}

pub struct Mail {
    memory: Arc<Memory>,
    requests: mpsc::Sender<Charged<Request>>,
    /// By the last token of their reply subjects.
    awaited: Mutex<foldhash::HashMap<u64, mpsc::UnboundedSender<Reply>>>,
    next_number: AtomicU64,
}

impl Mail {
    /// Also returns where the requests come out.
    pub fn new(memory: &Arc<Memory>) -> (Self, mpsc::Receiver<Charged<Request>>) {
        let (requests, receiver) = mpsc::channel(MAX_REQUESTS);
        let mail = Self {
            memory: memory.clone(),
            requests,
            awaited: Mutex::default(),
            next_number: AtomicU64::new(0),
        };
        (mail, receiver)
    }

    /// Gives the request back if too many wait.
    #[must_use]
    pub fn post(&self, request: Request) -> Option<Request> {
        let mut charge = Charge::new(&self.memory);
        charge.set(request.body.len());
        let fits = request.body.len() <= SMALL_BODY || charge.has_room();
        let Some(permit) = self.requests.try_reserve().ok().filter(|_| fits) else {
            return Some(request);
        };
        permit.send(Charged(request, charge));
        None
    }

    pub fn await_replies(&self) -> Replies<'_> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let number = self.next_number.fetch_add(1, Relaxed);
        self.awaited.lock().insert(number, sender);
        Replies { mail: self, number, receiver }
    }

    /// Passes a message that came to this node's inbox to whoever still waits for it.
    pub fn deliver(&self, message: &Message<'_>) {
        let last = subject::tokens(message.subject).last();
        let number = last.and_then(|token| str::from_utf8(token).ok()?.parse().ok());
        if let Some(sender) = number.and_then(|number| self.awaited.lock().get(&number).cloned()) {
            _ = sender.send(Reply::of(message));
        }
    }
}

/// The replies to one request. Its reader takes them as they come, and gives up at its limits.
pub struct Replies<'a> {
    mail: &'a Mail,
    pub number: u64,
    pub receiver: mpsc::UnboundedReceiver<Reply>,
}

impl Drop for Replies<'_> {
    fn drop(&mut self) {
        self.mail.awaited.lock().remove(&self.number);
    }
}
