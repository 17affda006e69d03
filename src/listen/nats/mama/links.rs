//! The links of one connection from Tickwell's own bridge, each filled as far as its credit goes.

use std::sync::Arc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use serde_json::json;

use super::wire::{MESSAGE_COST, pattern_of, put_message};
use crate::broker::options::Options;
use crate::broker::{Client, Connection, Refusal};
use crate::clock::Millis;
use crate::listen::mama::{
    Carrier, Command, Envelope, Exchange, Kind, LinkHandle, Mailbox, READINESS, Receiver, Source,
};
use crate::listen::random_token;
use crate::market::binary::qpidmsg;
use crate::market::binary::topic::to_subject;

/// Bytes that a connection gathers for one write.
const ENOUGH: usize = 128 * 1024;
/// Answers need no credit, but with this much sent beyond it a link's requests are turned away.
const MAX_OVERDRAFT: i64 = 16 << 20;
const MAX_LINKS: usize = 32_768;

pub struct Links {
    /// Bytes for the program. The caller takes them.
    pub out: Vec<u8>,
    exchange: Arc<Exchange>,
    pub mailbox: Arc<Mailbox>,
    /// What the links' addresses begin with. Replies are routed by it, so nobody can guess it.
    address: String,
    options: Options,
    /// By number, as are the sets below.
    open: HashMap<u64, Link>,
    ready: IndexSet<u64, RandomState>,
    /// They have something to send, and no credit.
    starved: HashSet<u64>,
    /// They are looked at again at `next_tick`.
    waiting: HashSet<u64>,
    next_tick: Millis,
    payload: Vec<u8>,
}

struct Link {
    receiver: Receiver,
    /// In bytes.
    credit: i64,
    follows_replies: bool,
    /// A link with a wildcard has nothing else.
    has_wildcard: bool,
}

impl Links {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>, options: Options) -> Self {
        Self {
            out: Vec::new(),
            exchange,
            mailbox: Mailbox::new(connection),
            address: format!("bridge/{}/", random_token()),
            options,
            open: HashMap::default(),
            ready: IndexSet::default(),
            starved: HashSet::default(),
            waiting: HashSet::default(),
            next_tick: 0,
            payload: Vec::new(),
        }
    }

    pub fn address_of(&self, number: u64) -> Vec<u8> {
        format!("{}{number}", self.address).into_bytes()
    }

    pub fn open(&mut self, number: u64) -> Result<(), Refusal> {
        if self.open.len() >= MAX_LINKS {
            let detail = || json!({"connection": self.mailbox.connection.id});
            self.exchange.vpn.monitor().limit("openmama_links", detail);
            return Err(Refusal::Limit("openmama_links"));
        }
        let handle = LinkHandle { mailbox: self.mailbox.clone(), number };
        let address = self.address_of(number);
        self.open.entry(number).or_insert_with(|| Link {
            receiver: Receiver::new(self.exchange.clone(), handle, &address, self.options.clone()),
            credit: 0,
            follows_replies: false,
            has_wildcard: false,
        });
        Ok(())
    }

    pub fn close(&mut self, number: u64, client: &mut Client) {
        self.starved.remove(&number);
        self.waiting.remove(&number);
        if let Some(mut link) = self.open.remove(&number) {
            link.receiver.close(client);
        }
    }

    /// The link, which is then looked at in the next gathering.
    fn link(&mut self, number: u64) -> Result<&mut Link, Refusal> {
        let link = self.open.get_mut(&number).ok_or(Refusal::NotFound("link"))?;
        self.ready.insert(number);
        Ok(link)
    }

    pub fn grant(&mut self, number: u64, bytes: u32) -> Result<(), Refusal> {
        let link = self.link(number)?;
        link.credit = link.credit.saturating_add(bytes.into());
        Ok(())
    }

    /// Begins a basic subscription. One to a source's requests makes the program its publisher.
    pub fn follow(
        &mut self,
        number: u64,
        topic: &[u8],
        client: &mut Client,
    ) -> Result<(), Refusal> {
        let receiver = &mut self.link(number)?.receiver;
        match Source::of_topic(topic) {
            Some(source) => receiver.listen(source, client),
            None => receiver.follow(&to_subject(topic), client),
        }
    }

    pub fn follow_wildcard(
        &mut self,
        number: u64,
        topic: &[u8],
        client: &mut Client,
    ) -> Result<(), Refusal> {
        let link = self.link(number)?;
        link.has_wildcard = true;
        link.receiver.follow(&pattern_of(topic), client)
    }

    pub fn leave(&mut self, number: u64, topic: &[u8], client: &mut Client) -> Result<(), Refusal> {
        let link = self.link(number)?;
        match Source::of_topic(topic) {
            _ if link.has_wildcard => link.receiver.leave(&pattern_of(topic), client),
            Some(source) => link.receiver.stop_listening(&source, client),
            None => link.receiver.leave(&to_subject(topic), client),
        }
        Ok(())
    }

    /// Gets a link ready for the replies to a request that it is about to send.
    pub fn expect_replies(&mut self, number: u64, client: &mut Client) -> Result<(), Refusal> {
        let link = self.link(number)?;
        if !link.follows_replies {
            link.receiver.follow_replies(client)?;
            link.follows_replies = true;
        }
        Ok(())
    }

    /// Tells the program that it will not get a topic.
    pub fn refuse(&mut self, number: u64, topic: &[u8], refusal: &Refusal) {
        let code = if *refusal == Refusal::BadSubject { "bad-subject" } else { refusal.code() };
        if let Some(link) = self.open.get_mut(&number) {
            link.credit -= (MESSAGE_COST + code.len()) as i64;
            put_message(&mut self.out, "$MAMA.refused.", topic, number, &[], code.as_bytes());
        }
    }

    pub fn obey(&mut self, number: u64, command: Command, client: &mut Client) {
        if let Some(Link { receiver, credit, .. }) = self.open.get_mut(&number) {
            let mut carrier =
                BridgeCarrier { number, credit, out: &mut self.out, payload: &mut self.payload };
            receiver.obey(command, client, &mut carrier);
            self.ready.insert(number);
        }
    }

    /// Whether deliveries would go out at once, if the socket took them.
    pub fn all_have_credit(&self) -> bool {
        self.starved.is_empty()
    }

    /// When [`Self::gather`] has work that nothing will announce.
    pub fn next_turn(&self, now: Millis) -> Option<Millis> {
        if self.ready.is_empty() {
            (!self.waiting.is_empty()).then_some(self.next_tick)
        } else {
            Some(now)
        }
    }

    /// Fills `out` from the links that have something to send, each in its turn.
    pub fn gather(&mut self, now: Millis) {
        while let Some(session) = self.mailbox.connection.next_ready(now) {
            self.ready.extend(session.tag.first_chunk().copied().map(u64::from_le_bytes));
        }
        if now >= self.next_tick {
            self.next_tick = now + READINESS;
            self.ready.extend(self.waiting.drain());
        }
        let mut turns = std::mem::take(&mut self.ready).into_iter();
        let mut unfinished = Vec::new();
        while self.out.len() < ENOUGH
            && let Some(number) = turns.next()
        {
            if self.fill(number, now) {
                unfinished.push(number);
            }
        }
        self.ready.extend(turns.chain(unfinished));
    }

    /// Returns whether the link could send more at once.
    fn fill(&mut self, number: u64, now: Millis) -> bool {
        let Some(Link { receiver, credit, .. }) = self.open.get_mut(&number) else { return false };
        let mut carrier =
            BridgeCarrier { number, credit, out: &mut self.out, payload: &mut self.payload };
        let has_more = receiver.fill(&mut carrier, now);
        if receiver.is_waiting() {
            self.waiting.insert(number);
        }
        if has_more && *credit <= 0 {
            self.starved.insert(number);
            return false;
        }
        self.starved.remove(&number);
        has_more
    }
}

struct BridgeCarrier<'a> {
    number: u64,
    credit: &'a mut i64,
    out: &'a mut Vec<u8>,
    payload: &'a mut Vec<u8>,
}

impl Carrier for BridgeCarrier<'_> {
    #[inline]
    fn has_room(&mut self) -> bool {
        *self.credit > 0 && self.out.len() < ENOUGH
    }

    fn is_full(&self) -> bool {
        *self.credit < -MAX_OVERDRAFT || self.out.len() as i64 > MAX_OVERDRAFT
    }

    #[inline]
    fn send(&mut self, Envelope { topic, kind }: Envelope<'_>, fields: impl FnOnce(&mut Vec<u8>)) {
        self.payload.extend_from_slice(qpidmsg::PREFIX);
        fields(self.payload);
        let (prefix, name, inbox) = match kind {
            Kind::Publish => ("", topic, &[][..]),
            Kind::Request { inbox, .. } => ("", topic, inbox),
            Kind::Reply { inbox } => ("$MAMA.reply.", inbox, &[][..]),
            Kind::Image { inbox } => ("$MAMA.image.", topic, inbox),
        };
        put_message(self.out, prefix, name, self.number, inbox, self.payload);
        *self.credit -= (MESSAGE_COST + self.payload.len()) as i64;
        self.payload.clear();
        self.payload.shrink_to(ENOUGH);
    }
}
