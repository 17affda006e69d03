//! An open connection: turns frames into events, and the broker's decisions into frames.

use std::borrow::Cow;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::attach::{Attach, Node};
use super::event::{Event, Head, Incoming};
use super::frame::{self, Flow, Frame, Open, Performative, Transfer, put_frame, put_performative};
use super::session::{Link, Partial, Session, WINDOW, Withheld};
use super::types::{Condition, Fault, LinkId, Settlement, TransactionId, descriptor};
use crate::market::binary::amqp::Put;

/// OpenMAMA opens a session for each link, and up to this many.
pub const MAX_CHANNEL: u16 = 32_767;
pub const MAX_LINKS: usize = 32_768;
/// Messages that a client may send on a link ahead of the broker's reading.
const CREDIT: u32 = 4096;
/// Split messages that are not yet whole may together take this many times the largest message.
const PARTIAL_MESSAGES: usize = 2;

pub struct Engine {
    /// Bytes for the client. The caller takes them.
    pub out: Vec<u8>,
    peer_max_frame_size: u32,
    max_message_size: usize,
    sessions: HashMap<u16, Session>,
    link_count: usize,
    next_serial: u64,
    partial_bytes: usize,
    /// The bytes of the messages that sessions' windows have closed on.
    unsent_bytes: usize,
    /// The links that hold a name: those on which the client sends, and those on which it receives.
    names: [HashMap<Box<[u8]>, LinkId>; 2],
    /// Links that the engine has detached outside [`Self::receive`], and why.
    pub lost: Vec<(LinkId, Fault)>,
}

fn illegal(text: &str) -> Fault {
    Fault::new(Condition::IllegalState, text)
}

impl Engine {
    /// Answers `open`. No idle timeout is announced, since OpenMAMA sends no heartbeats.
    pub fn new(mut out: Vec<u8>, container: &str, open: &Open, max_message_size: usize) -> Self {
        let mut fields = [Put::Null; 8];
        fields[0] = Put::String(container.as_bytes());
        fields[2..4].copy_from_slice(&[Put::Uint(frame::MAX_FRAME_SIZE), Put::Ushort(MAX_CHANNEL)]);
        fields[7] = Put::Symbols(&["ANONYMOUS-RELAY", "SHARED-SUBS", frame::SOLE_CONNECTION]);
        put_performative(&mut out, 0, frame::OPEN, &fields);
        Self {
            out,
            peer_max_frame_size: open
                .max_frame_size
                .clamp(frame::MIN_FRAME_SIZE, frame::MAX_FRAME_SIZE),
            max_message_size,
            sessions: HashMap::default(),
            link_count: 0,
            next_serial: 0,
            partial_bytes: 0,
            unsent_bytes: 0,
            names: Default::default(),
            lost: Vec::new(),
        }
    }

    /// Takes one frame off `input`, if a whole one is there. After a fault, [`Self::close`].
    pub fn receive<'a>(
        &mut self,
        input: &mut &'a [u8],
        events: &mut Vec<Event<'a>>,
    ) -> Result<bool, Fault> {
        let Some(Frame { kind, channel, body }) = Frame::take(input, frame::MAX_FRAME_SIZE)? else {
            return Ok(false);
        };
        if kind != frame::TYPE_AMQP {
            return Err(Fault::new(Condition::Framing, "a frame is not of the AMQP type"));
        }
        if body.is_empty() {
            return Ok(true);
        }
        let performative = Performative::read(body)?;
        let is_last = matches!(performative, Performative::End | Performative::Close);
        if !is_last && self.sessions.get(&channel).is_some_and(|session| session.ending) {
            return Ok(true);
        }
        match performative {
            Performative::Open(_) => return Err(illegal("the connection is already open")),
            Performative::Begin { next_outgoing_id, incoming_window } => {
                self.on_begin(channel, next_outgoing_id, incoming_window)?
            }
            Performative::Attach(attach) => {
                events.push(Event::Attach(self.on_attach(channel, &attach)?, attach))
            }
            Performative::Flow(flow) => self.on_flow(channel, &flow, events)?,
            Performative::Transfer(transfer) => {
                events.extend(self.on_transfer(channel, &transfer)?)
            }
            Performative::Disposition(disposition) => begun(&mut self.sessions, channel)?
                .on_disposition(&disposition, &mut self.out, events),
            Performative::Detach { handle, closed } => {
                self.on_detach(channel, handle, closed, events)?
            }
            Performative::End => self.on_end(channel, events)?,
            Performative::Close => events.push(Event::Closed),
        }
        Ok(true)
    }

    fn on_begin(&mut self, channel: u16, next_incoming_id: u32, window: u32) -> Result<(), Fault> {
        if channel > MAX_CHANNEL {
            return Err(Fault::new(
                Condition::ResourceLimit,
                format!("channel {channel} is past {MAX_CHANNEL}"),
            ));
        }
        let Entry::Vacant(place) = self.sessions.entry(channel) else {
            return Err(illegal("the channel is in use"));
        };
        place.insert(Session::new(channel, self.peer_max_frame_size, next_incoming_id, window));
        let fields = [Put::Ushort(channel), Put::Uint(0), Put::Uint(WINDOW), Put::Uint(WINDOW)];
        put_performative(&mut self.out, channel, frame::BEGIN, &fields);
        Ok(())
    }

    fn on_attach(&mut self, channel: u16, attach: &Attach) -> Result<LinkId, Fault> {
        if self.link_count == MAX_LINKS {
            return Err(Fault::new(
                Condition::ResourceLimit,
                format!("a connection may have {MAX_LINKS} links"),
            ));
        }
        let Entry::Vacant(place) = begun(&mut self.sessions, channel)?.links.entry(attach.handle)
        else {
            return Err(illegal("the handle is in use"));
        };
        let id = LinkId { channel, handle: attach.handle, serial: self.next_serial };
        place.insert(Link::new(id, attach));
        self.next_serial += 1;
        self.link_count += 1;
        Ok(id)
    }

    fn on_flow(&mut self, channel: u16, flow: &Flow, events: &mut Vec<Event>) -> Result<(), Fault> {
        let session = begun(&mut self.sessions, channel)?;
        if flow.handle.is_none_or(|handle| session.links.contains_key(&handle)) {
            self.unsent_bytes -= session.unsent_bytes();
            session.on_flow(flow, &mut self.out, events);
            self.unsent_bytes += session.unsent_bytes();
            return Ok(());
        }
        session.ending = true;
        let fault = Fault::new(Condition::UnattachedHandle, "a flow names no attached link");
        self.end(channel, Some(&fault), events)
    }

    fn on_transfer<'a>(
        &mut self,
        channel: u16,
        transfer: &Transfer<'a>,
    ) -> Result<Option<Event<'a>>, Fault> {
        let session = begun(&mut self.sessions, channel)?;
        session.next_incoming_id = session.next_incoming_id.wrapping_add(1);
        let link = session.links.get_mut(&transfer.handle).filter(|link| !link.outgoing);
        let link = link.ok_or_else(|| illegal("a transfer came on no sending link"))?;
        if link.detaching {
            return Ok(None);
        }
        let (id, earlier) = (link.id, link.partial.take());
        let (mut head, bytes) = match earlier {
            Some(Partial { head, mut bytes }) => {
                self.partial_bytes -= bytes.len();
                bytes.extend_from_slice(transfer.payload);
                (head, Cow::Owned(bytes))
            }
            None => {
                link.delivery_count = link.delivery_count.wrapping_add(1);
                link.credit = link.credit.saturating_sub(1);
                let delivery =
                    transfer.delivery_id.ok_or_else(|| illegal("a delivery has no number"))?;
                let head = Head {
                    link: id,
                    unsettled: Some(delivery),
                    transaction: None,
                    format: transfer.format,
                };
                (head, Cow::Borrowed(transfer.payload))
            }
        };
        head.unsettled = head.unsettled.filter(|_| !transfer.settled);
        head.transaction = head.transaction.or(transfer.state.transaction);
        let limit = self.max_message_size;
        if bytes.len() > limit || self.partial_bytes + bytes.len() > PARTIAL_MESSAGES * limit {
            let fault =
                Fault::new(Condition::MessageSize, format!("a message may have {limit} bytes"));
            self.detach(id, &fault);
            return Ok(Some(Event::Oversize(head, fault)));
        }
        if transfer.more && !transfer.aborted {
            self.partial_bytes += bytes.len();
            link.partial = Some(Partial { head, bytes: bytes.into_owned() });
            return Ok(None);
        }
        if link.credit < CREDIT / 2 {
            link.credit = CREDIT;
            session.put_flow(Some(id.handle), &mut self.out);
        }
        Ok((!transfer.aborted).then_some(Event::Message(Incoming { head, bytes })))
    }

    fn on_detach(
        &mut self,
        channel: u16,
        handle: u32,
        closed: bool,
        events: &mut Vec<Event>,
    ) -> Result<(), Fault> {
        let session = begun(&mut self.sessions, channel)?;
        let mut link =
            session.links.remove(&handle).ok_or_else(|| illegal("the handle is not attached"))?;
        if let Some(withheld) = link.withheld.take() {
            self.out.extend(withheld.acceptance);
        }
        if !link.detaching {
            self.unsent_bytes -= session.forget(link.id);
            events.push(Event::Detached { link: link.id, closed });
        }
        self.release(link);
        Ok(())
    }

    fn on_end(&mut self, channel: u16, events: &mut Vec<Event>) -> Result<(), Fault> {
        if !begun(&mut self.sessions, channel)?.ending {
            self.end(channel, None, events)?;
        }
        self.sessions.remove(&channel);
        Ok(())
    }

    /// Ends the broker's side of a session, and its links with it.
    fn end(
        &mut self,
        channel: u16,
        fault: Option<&Fault>,
        events: &mut Vec<Event>,
    ) -> Result<(), Fault> {
        let session = begun(&mut self.sessions, channel)?;
        self.unsent_bytes -= session.unsent_bytes();
        for link in session.clear() {
            if !link.detaching {
                events.push(Event::Ended(link.id));
            }
            self.release(link);
        }
        self.put_with_error(channel, frame::END, &[], fault);
        Ok(())
    }

    fn release(&mut self, link: Link) {
        self.link_count -= 1;
        self.partial_bytes -= link.partial.map_or(0, |partial| partial.bytes.len());
        if let Some(name) = link.name {
            self.names[usize::from(link.outgoing)].remove(&name);
        }
    }

    /// Gives a link its name. Another link of that name and direction is stolen: see [`Self::lost`].
    pub fn take_name(&mut self, id: LinkId, name: &[u8]) {
        let Some(session) = attached(&mut self.sessions, id) else { return };
        let link = session.link(id);
        link.name = Some(name.into());
        if let Some(earlier) = self.names[usize::from(link.outgoing)].insert(name.into(), id) {
            let session = self.sessions.get_mut(&earlier.channel).expect("its link has a name");
            session.link(earlier).name = None;
            self.lose(earlier, Fault::new(Condition::Stolen, "another link took this one's name"));
        }
    }

    /// Detaches a link, and leaves it in [`Self::lost`] for whoever holds its other state.
    #[cold]
    pub fn lose(&mut self, id: LinkId, fault: Fault) {
        if attached(&mut self.sessions, id).is_some() {
            self.detach(id, &fault);
            self.lost.push((id, fault));
        }
    }

    /// Completes an attach. The broker's end is as the client described it, at `address`.
    pub fn accept(&mut self, id: LinkId, attach: &Attach, address: Option<&[u8]>) {
        self.put_attach(id, attach, Node::AsAsked(address));
        if let Some(session) = attached(&mut self.sessions, id).filter(|_| !attach.receives) {
            session.link(id).credit = CREDIT;
            session.put_flow(Some(id.handle), &mut self.out);
        }
    }

    /// Completes an attach that had no source, with the durable subscription that it named.
    pub fn accept_durable(&mut self, id: LinkId, attach: &Attach, address: &[u8]) {
        self.put_attach(id, attach, Node::Durable(address));
    }

    /// Prepares the answer to a receiver's attach. [`Self::confirm_attach`] or [`Self::lose`] sends it.
    pub fn accept_later(&mut self, id: LinkId, attach: &Attach, address: &[u8]) {
        let [acceptance, refusal] = [Node::AsAsked(Some(address)), Node::Refused].map(|node| {
            let start = self.out.len();
            self.put_attach(id, attach, node);
            self.out.split_off(start)
        });
        if let Some(session) = attached(&mut self.sessions, id) {
            session.link(id).withheld = Some(Box::new(Withheld { acceptance, refusal }));
        }
    }

    pub fn confirm_attach(&mut self, id: LinkId) {
        let session = attached(&mut self.sessions, id);
        if let Some(withheld) = session.and_then(|session| session.link(id).withheld.take()) {
            self.out.extend(withheld.acceptance);
        }
    }

    pub fn refuse(&mut self, id: LinkId, attach: &Attach, fault: &Fault) {
        self.put_attach(id, attach, Node::Refused);
        self.detach(id, fault);
    }

    fn put_attach(&mut self, id: LinkId, attach: &Attach, node: Node) {
        attach.answer(node, self.max_message_size, |fields| {
            put_performative(&mut self.out, id.channel, frame::ATTACH, fields)
        });
    }

    fn detach(&mut self, id: LinkId, fault: &Fault) {
        let Some(session) = attached(&mut self.sessions, id) else { return };
        session.link(id).detaching = true;
        if let Some(withheld) = session.link(id).withheld.take() {
            self.out.extend(withheld.refusal);
        }
        self.unsent_bytes -= session.forget(id);
        self.confirm_detach(id, true, Some(fault));
    }

    /// Answers [`Event::Detached`], which must be done before the next frame is received.
    pub fn confirm_detach(&mut self, id: LinkId, closed: bool, fault: Option<&Fault>) {
        let fields = [Put::Uint(id.handle), Put::Bool(closed)];
        self.put_with_error(id.channel, frame::DETACH, &fields, fault);
    }

    /// Writes a performative whose last field is an error.
    fn put_with_error(
        &mut self,
        channel: u16,
        descriptor: u8,
        fields: &[Put],
        fault: Option<&Fault>,
    ) {
        let error = fault.map(Fault::fields);
        let error = error.as_ref().map(|fields| Put::Composite(descriptor::ERROR, fields));
        put_performative(&mut self.out, channel, descriptor, &[fields, error.as_slice()].concat());
    }

    /// Accepts a client's message, or rejects it for a fault, unless it came settled.
    #[inline]
    pub fn settle(&mut self, message: Head, fault: Option<&Fault>) {
        if message.unsettled.is_none() {
            return;
        }
        let error = fault.map(Fault::fields);
        let error = error.as_ref().map(|fields| Put::Composite(descriptor::ERROR, fields));
        let kind = if fault.is_some() { descriptor::REJECTED } else { descriptor::ACCEPTED };
        let outcome = Put::Composite(kind, error.as_slice());
        match message.transaction {
            None => self.put_state(message, outcome),
            Some(TransactionId(id)) => {
                let fields = [Put::Binary(&id.to_be_bytes()), outcome];
                self.put_state(message, Put::Composite(descriptor::TRANSACTIONAL_STATE, &fields));
            }
        }
    }

    /// Answers the message that asked for a new transaction.
    pub fn declared(&mut self, message: Head, TransactionId(id): TransactionId) {
        self.put_state(
            message,
            Put::Composite(descriptor::DECLARED, &[Put::Binary(&id.to_be_bytes())]),
        );
    }

    fn put_state(&mut self, message: Head, state: Put) {
        let Some(delivery) = message.unsettled else { return };
        if attached(&mut self.sessions, message.link).is_some() {
            let fields = [Put::Bool(true), Put::Uint(delivery), Put::Null, Put::Bool(true), state];
            put_performative(&mut self.out, message.link.channel, frame::DISPOSITION, &fields);
        }
    }

    /// Messages that may be sent now. Ask again after each, which may use up the session's window.
    pub fn credit(&mut self, id: LinkId) -> u32 {
        attached(&mut self.sessions, id)
            .map_or(0, |session| session.room().min(session.link(id).credit))
    }

    /// Sends a message, for which there must be [`Self::credit`].
    pub fn send(&mut self, id: LinkId, settlement: Settlement, message: &[u8]) {
        let Some(session) = attached(&mut self.sessions, id) else { return };
        let link = session.link(id);
        if message.len() as u64 > link.max_message_size {
            let text = format!("a message of {} bytes is over the link's limit", message.len());
            return self.lose(id, Fault::new(Condition::MessageSize, text));
        }
        let settlement = match settlement {
            Settlement::Settled if link.wants_unsettled => Settlement::Unsettled,
            other => other,
        };
        link.credit -= 1;
        link.delivery_count = link.delivery_count.wrapping_add(1);
        session.send(id, settlement, message, &mut self.out);
        self.unsent_bytes += session.unsent_bytes();
    }

    /// Whether so much waits for sessions' windows that no more messages should be begun.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.unsent_bytes > PARTIAL_MESSAGES * self.max_message_size
    }

    /// The bytes of output, and of messages that are partly received or partly sent.
    pub fn held_bytes(&self) -> usize {
        self.out.len() + self.partial_bytes + self.unsent_bytes
    }

    /// Whether the client waits to be told that nothing more is there.
    pub fn is_draining(&mut self, id: LinkId) -> bool {
        attached(&mut self.sessions, id).is_some_and(|session| session.link(id).drain)
    }

    /// Stops listening for the outcomes of a link's receipts below `first_kept`.
    pub fn forget_receipts(&mut self, id: LinkId, first_kept: u64) {
        if let Some(session) = attached(&mut self.sessions, id) {
            session.forget_receipts(id, first_kept);
        }
    }

    /// Nothing more can be sent on the link for now. A client that asked to drain gets its answer.
    ///
    /// While only the session's window holds messages back, the link keeps its credit.
    pub fn ran_dry(&mut self, id: LinkId) {
        let Some(session) =
            attached(&mut self.sessions, id).filter(|session| !session.is_sending(id.handle))
        else {
            return;
        };
        let is_shut = session.room() == 0;
        let link = session.link(id);
        if link.drain && !(is_shut && link.credit > 0) {
            link.delivery_count =
                link.delivery_count.wrapping_add(std::mem::take(&mut link.credit));
            session.put_flow(Some(id.handle), &mut self.out);
            session.link(id).drain = false;
        }
    }

    pub fn heartbeat(&mut self) {
        put_frame(&mut self.out, frame::TYPE_AMQP, 0, |_| {});
    }

    pub fn close(&mut self, fault: Option<&Fault>) {
        self.put_with_error(0, frame::CLOSE, &[], fault);
    }
}

fn begun(sessions: &mut HashMap<u16, Session>, channel: u16) -> Result<&mut Session, Fault> {
    sessions.get_mut(&channel).ok_or_else(|| illegal("a frame came on a channel with no session"))
}

/// The session of a link that both ends still hold.
fn attached(sessions: &mut HashMap<u16, Session>, id: LinkId) -> Option<&mut Session> {
    let session = sessions.get_mut(&id.channel)?;
    session
        .links
        .get(&id.handle)
        .is_some_and(|link| link.id == id && !link.detaching)
        .then_some(session)
}
