//! An open connection: turns frames into events, and the broker's decisions into frames.

use std::borrow::Cow;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::frame::{
    self, Attach, Frame, Open, Performative, Transfer, put_frame, put_performative,
};
use super::session::{Link, Partial, Session, WINDOW};
use super::{Condition, Event, Fault, LinkId, Settlement};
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
        fields[7] = Put::Symbols(&["ANONYMOUS-RELAY"]);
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
        match Performative::read(body)? {
            Performative::Open(_) => return Err(illegal("the connection is already open")),
            Performative::Begin { next_outgoing_id, incoming_window } => {
                self.on_begin(channel, next_outgoing_id, incoming_window)?
            }
            Performative::Attach(attach) => {
                let link = self.on_attach(channel, &attach)?;
                match attach.node().unhonoured() {
                    None => events.push(Event::Attach(link, attach)),
                    Some(fault) => {
                        self.refuse(link, &attach, &fault);
                        events.push(Event::Detached(link, Some(fault)));
                    }
                }
            }
            Performative::Flow(flow) => {
                begun(&mut self.sessions, channel)?.on_flow(&flow, &mut self.out, events)
            }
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
        let delivery_count = if attach.receives { 0 } else { attach.initial_delivery_count };
        let outgoing = attach.receives;
        place.insert(Link {
            id,
            outgoing,
            detaching: false,
            delivery_count,
            credit: 0,
            drain: false,
            partial: None,
        });
        self.next_serial += 1;
        self.link_count += 1;
        Ok(id)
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
        let (unsettled, bytes) = match earlier {
            Some(Partial { unsettled, mut bytes }) => {
                self.partial_bytes -= bytes.len();
                bytes.extend_from_slice(transfer.payload);
                (unsettled, Cow::Owned(bytes))
            }
            None => {
                link.delivery_count = link.delivery_count.wrapping_add(1);
                link.credit = link.credit.saturating_sub(1);
                let delivery =
                    transfer.delivery_id.ok_or_else(|| illegal("a delivery has no number"))?;
                (Some(delivery), Cow::Borrowed(transfer.payload))
            }
        };
        let unsettled = unsettled.filter(|_| !transfer.settled);
        let limit = self.max_message_size;
        if bytes.len() > limit || self.partial_bytes + bytes.len() > PARTIAL_MESSAGES * limit {
            let fault =
                Fault::new(Condition::MessageSize, format!("a message may have {limit} bytes"));
            self.detach(id, &fault);
            return Ok(Some(Event::Detached(id, Some(fault))));
        }
        if transfer.more && !transfer.aborted {
            self.partial_bytes += bytes.len();
            link.partial = Some(Partial { unsettled, bytes: bytes.into_owned() });
            return Ok(None);
        }
        if link.credit < CREDIT / 2 {
            link.credit = CREDIT;
            session.put_flow(Some(id.handle), &mut self.out);
        }
        Ok((!transfer.aborted).then_some(Event::Message { link: id, unsettled, bytes }))
    }

    fn on_detach(
        &mut self,
        channel: u16,
        handle: u32,
        closed: bool,
        events: &mut Vec<Event>,
    ) -> Result<(), Fault> {
        let session = begun(&mut self.sessions, channel)?;
        let link =
            session.links.remove(&handle).ok_or_else(|| illegal("the handle is not attached"))?;
        if !link.detaching {
            session.forget(link.id);
            put_performative(
                &mut self.out,
                channel,
                frame::DETACH,
                &[Put::Uint(handle), Put::Bool(closed)],
            );
        }
        self.release(link, events);
        Ok(())
    }

    fn on_end(&mut self, channel: u16, events: &mut Vec<Event>) -> Result<(), Fault> {
        for link in std::mem::take(&mut begun(&mut self.sessions, channel)?.links).into_values() {
            self.release(link, events);
        }
        self.sessions.remove(&channel);
        put_performative(&mut self.out, channel, frame::END, &[]);
        Ok(())
    }

    fn release(&mut self, link: Link, events: &mut Vec<Event>) {
        self.link_count -= 1;
        self.partial_bytes -= link.partial.map_or(0, |partial| partial.bytes.len());
        events.extend((!link.detaching).then_some(Event::Detached(link.id, None)));
    }

    /// Completes an attach. `address` is that of the broker's end.
    pub fn accept(&mut self, id: LinkId, attach: &Attach, address: Option<&[u8]>) {
        let node = [address.map_or(Put::Null, Put::String)];
        self.put_attach(id, attach, Some(&node));
        if let Some(session) = attached(&mut self.sessions, id).filter(|_| !attach.receives) {
            session.link(id).credit = CREDIT;
            session.put_flow(Some(id.handle), &mut self.out);
        }
    }

    pub fn refuse(&mut self, id: LinkId, attach: &Attach, fault: &Fault) {
        self.put_attach(id, attach, None);
        self.detach(id, fault);
    }

    /// An attach with no `node` tells the client that a detach follows.
    fn put_attach(&mut self, id: LinkId, attach: &Attach, node: Option<&[Put]>) {
        let far_end = if attach.receives { attach.target } else { attach.source };
        let far_end = [far_end.address.map_or(Put::Null, Put::String)];
        let (source, target) =
            if attach.receives { (node, Some(&far_end[..])) } else { (Some(&far_end[..]), node) };
        let (settled, mixed, receiver_settles_first) = (1, 2, 0);
        let fields = [
            Put::String(attach.name),
            Put::Uint(id.handle),
            Put::Bool(!attach.receives),
            Put::Ubyte(if attach.presettled { settled } else { mixed }),
            Put::Ubyte(receiver_settles_first),
            source.map_or(Put::Null, |fields| Put::Composite(frame::SOURCE, fields)),
            target.map_or(Put::Null, |fields| Put::Composite(frame::TARGET, fields)),
            Put::Null,
            Put::Null,
            Put::Uint(0),
            if attach.receives { Put::Null } else { Put::Ulong(self.max_message_size as u64) },
        ];
        put_performative(&mut self.out, id.channel, frame::ATTACH, &fields);
    }

    pub fn detach(&mut self, id: LinkId, fault: &Fault) {
        let Some(session) = attached(&mut self.sessions, id) else { return };
        session.link(id).detaching = true;
        session.forget(id);
        let fields =
            [Put::Uint(id.handle), Put::Bool(true), Put::Composite(frame::ERROR, &fault.fields())];
        put_performative(&mut self.out, id.channel, frame::DETACH, &fields);
    }

    /// Accepts a client's message, or rejects it for a fault.
    pub fn settle(&mut self, id: LinkId, delivery: u32, fault: Option<&Fault>) {
        if attached(&mut self.sessions, id).is_none() {
            return;
        }
        let error = fault.map(Fault::fields);
        let error = error.as_ref().map(|fields| Put::Composite(frame::ERROR, fields));
        let outcome = Put::Composite(
            if fault.is_some() { frame::REJECTED } else { frame::ACCEPTED },
            error.as_slice(),
        );
        let fields = [Put::Bool(true), Put::Uint(delivery), Put::Null, Put::Bool(true), outcome];
        put_performative(&mut self.out, id.channel, frame::DISPOSITION, &fields);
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
        link.credit -= 1;
        link.delivery_count = link.delivery_count.wrapping_add(1);
        session.send(id, settlement, message, &mut self.out);
    }

    /// Nothing more can be sent on the link for now. A client that asked to drain gets its answer.
    pub fn ran_dry(&mut self, id: LinkId) {
        let Some(session) =
            attached(&mut self.sessions, id).filter(|session| !session.is_sending(id.handle))
        else {
            return;
        };
        let link = session.link(id);
        if link.drain {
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
        let error = fault.map(Fault::fields);
        let error = error.as_ref().map(|fields| Put::Composite(frame::ERROR, fields));
        put_performative(&mut self.out, 0, frame::CLOSE, error.as_slice());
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
