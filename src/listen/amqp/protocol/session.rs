//! One AMQP session: its links, their credit, its window of frames, and what is unsettled.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::attach::{Attach, SettleMode};
use super::event::{Event, Head};
use super::frame::{self, Disposition, Flow, put_frame, put_performative};
use super::types::{LinkId, Outcome, Settlement};
use crate::market::binary::amqp::{Put, code};

/// The broker's own windows never close: TCP holds back a client that must wait.
pub const WINDOW: u32 = i32::MAX as u32;
/// Room for a frame's header and a transfer's fields.
const TRANSFER_OVERHEAD: usize = 64;

pub struct Link {
    pub id: LinkId,
    /// The client receives on this link.
    pub outgoing: bool,
    /// The broker has detached, and the client has not yet.
    pub detaching: bool,
    pub delivery_count: u32,
    pub credit: u32,
    pub drain: bool,
    pub partial: Option<Partial>,
    /// The client wants no message settled in advance.
    pub wants_unsettled: bool,
    /// The largest message that the client takes.
    pub max_message_size: u64,
    default_outcome: Outcome,
    /// Set while the link holds its name against others of the connection.
    pub name: Option<Box<[u8]>>,
    pub withheld: Option<Box<Withheld>>,
}

/// The broker's attach, in both forms, while it is not yet known whether the link can be had.
pub struct Withheld {
    pub acceptance: Vec<u8>,
    pub refusal: Vec<u8>,
}

impl Link {
    pub fn new(id: LinkId, attach: &Attach) -> Self {
        Self {
            id,
            outgoing: attach.receives,
            detaching: false,
            delivery_count: if attach.receives { 0 } else { attach.initial_delivery_count },
            credit: 0,
            drain: false,
            partial: None,
            wants_unsettled: attach.settle_mode == SettleMode::Unsettled,
            max_message_size: if attach.max_message_size == 0 {
                u64::MAX
            } else {
                attach.max_message_size
            },
            default_outcome: attach.source.default_outcome(),
            name: None,
            withheld: None,
        }
    }
}

/// The frames so far of a message that came split.
pub struct Partial {
    pub head: Head,
    pub bytes: Vec<u8>,
}

/// What is left of a message that the client's window closed on.
struct Remainder {
    handle: u32,
    bytes: Vec<u8>,
    sent: usize,
}

#[derive(Default)]
pub struct Session {
    channel: u16,
    /// The most payload in one outgoing frame.
    frame_room: usize,
    pub links: HashMap<u32, Link>,
    /// The broker has ended the session, and the client has not yet.
    pub ending: bool,
    pub next_incoming_id: u32,
    next_outgoing_id: u32,
    /// Frames that the client will still take.
    window: u32,
    /// Counts past 32 bits, so that `unsettled` stays in order when the wire's number wraps.
    next_delivery: u64,
    unsettled: BTreeMap<u64, (LinkId, u64)>,
    remainder: Option<Remainder>,
}

impl Session {
    pub fn new(channel: u16, max_frame_size: u32, next_incoming_id: u32, window: u32) -> Self {
        let frame_room = max_frame_size as usize - TRANSFER_OVERHEAD;
        Self { channel, frame_room, next_incoming_id, window, ..Self::default() }
    }

    pub fn link(&mut self, id: LinkId) -> &mut Link {
        self.links.get_mut(&id.handle).expect("the engine found the link attached")
    }

    /// Messages that may start now. Each takes a frame at least.
    pub fn room(&self) -> u32 {
        self.window
    }

    /// Whether a message on this link is only partly sent.
    pub fn is_sending(&self, handle: u32) -> bool {
        self.remainder.as_ref().is_some_and(|remainder| remainder.handle == handle)
    }

    /// The bytes of the message that the window closed on, if there is one.
    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.remainder.as_ref().map_or(0, |remainder| remainder.bytes.len())
    }

    /// Drops all that is under way, and returns the links.
    pub fn clear(&mut self) -> impl Iterator<Item = Link> + use<> {
        self.remainder = None;
        self.unsettled.clear();
        std::mem::take(&mut self.links).into_values()
    }

    /// Drops what is under way on a link, and returns how many unsent bytes that frees.
    pub fn forget(&mut self, link: LinkId) -> usize {
        let remainder = self.remainder.take_if(|remainder| remainder.handle == link.handle);
        self.unsettled.retain(|_, (owner, _)| *owner != link);
        remainder.map_or(0, |remainder| remainder.bytes.len())
    }

    /// Stops listening for the outcomes of a link's receipts below `first_kept`.
    pub fn forget_receipts(&mut self, link: LinkId, first_kept: u64) {
        self.unsettled.retain(|_, (owner, receipt)| *owner != link || *receipt >= first_kept);
    }

    /// Tells the client this session's numbers, and those of the link with `handle`.
    pub fn put_flow(&self, handle: Option<u32>, out: &mut Vec<u8>) {
        let mut fields = [Put::Null; 9];
        fields[..4].copy_from_slice(
            &[self.next_incoming_id, WINDOW, self.next_outgoing_id, WINDOW].map(Put::Uint),
        );
        if let Some(link) =
            handle.and_then(|handle| self.links.get(&handle)).filter(|link| link.withheld.is_none())
        {
            fields[4..7].copy_from_slice(
                &[link.id.handle, link.delivery_count, link.credit].map(Put::Uint),
            );
            fields[8] = Put::Bool(link.drain);
        }
        put_performative(out, self.channel, frame::FLOW, &fields);
    }

    pub fn on_flow(&mut self, flow: &Flow, out: &mut Vec<u8>, events: &mut Vec<Event>) {
        let was_shut = self.window == 0;
        self.window = unused(flow.incoming_window, flow.next_incoming_id, self.next_outgoing_id);
        if let Some(mut remainder) = self.remainder.take() {
            remainder.sent +=
                self.put_frames(remainder.handle, None, &remainder.bytes[remainder.sent..], out);
            self.remainder = (remainder.sent < remainder.bytes.len()).then_some(remainder);
        }
        let link = flow
            .handle
            .and_then(|handle| self.links.get_mut(&handle))
            .filter(|link| !link.detaching);
        let handle = link.as_ref().map(|link| link.id.handle);
        if let (Some(link), Some(credit)) = (link.filter(|link| link.outgoing), flow.link_credit) {
            link.credit = unused(credit, flow.delivery_count, link.delivery_count);
            link.drain = flow.drain;
            events.push(Event::Credit(link.id));
        }
        if was_shut && self.remainder.is_none() {
            let waiting = self.links.values().filter(|link| link.outgoing && !link.detaching);
            events.extend(waiting.map(|link| Event::Credit(link.id)));
        }
        if flow.echo {
            self.put_flow(handle, out);
        }
    }

    /// Starts a message, for which there must be [`Self::room`].
    pub fn send(
        &mut self,
        link: LinkId,
        settlement: Settlement,
        message: &[u8],
        out: &mut Vec<u8>,
    ) {
        let delivery = self.next_delivery;
        self.next_delivery += 1;
        if let Settlement::Receipt(receipt) = settlement {
            self.unsettled.insert(delivery, (link, receipt));
        }
        let sent = self.put_frames(
            link.handle,
            Some((delivery as u32, settlement == Settlement::Settled)),
            message,
            out,
        );
        if sent < message.len() {
            self.remainder =
                Some(Remainder { handle: link.handle, bytes: message[sent..].to_vec(), sent: 0 });
        }
    }

    /// Writes as much of `bytes` as the window takes, and says how much. `first` is the number of
    /// a delivery that starts here, and whether it is settled.
    fn put_frames(
        &mut self,
        handle: u32,
        mut first: Option<(u32, bool)>,
        bytes: &[u8],
        out: &mut Vec<u8>,
    ) -> usize {
        let mut sent = 0;
        for chunk in bytes.chunks(self.frame_room).take(self.window as usize) {
            sent += chunk.len();
            let more = sent < bytes.len();
            put_frame(out, frame::TYPE_AMQP, self.channel, |out| {
                put_transfer(out, handle, first.take(), more);
                out.extend_from_slice(chunk);
            });
            self.window -= 1;
            self.next_outgoing_id = self.next_outgoing_id.wrapping_add(1);
        }
        sent
    }

    pub fn on_disposition(
        &mut self,
        disposition: &Disposition,
        out: &mut Vec<u8>,
        events: &mut Vec<Event>,
    ) {
        let Disposition { from_receiver, first, last, settled, state } = *disposition;
        if !from_receiver || !(settled || state.outcome.is_some()) {
            return;
        }
        let start = self
            .next_delivery
            .saturating_sub((self.next_delivery as u32).wrapping_sub(first).into());
        let range = start..=start + u64::from(last.wrapping_sub(first));
        for (_, (link, receipt)) in self.unsettled.extract_if(range, |_, _| true) {
            let outcome = state.outcome.unwrap_or_else(|| self.links[&link.handle].default_outcome);
            events.push(Event::Settled { link, receipt, outcome, transaction: state.transaction });
        }
        if !settled {
            let fields = [Put::Bool(false), Put::Uint(first), Put::Uint(last), Put::Bool(true)];
            put_performative(out, self.channel, frame::DISPOSITION, &fields);
        }
    }
}

/// Writes a transfer's fields. Every message needs them, so a first frame's are laid out by hand:
///
/// ```text
/// 00 53 14 | c0 size count | 70 handle(4) | 70 delivery(4) | a0 04 tag(4) | format 0 | settled | more
/// ```
#[inline]
fn put_transfer(out: &mut Vec<u8>, handle: u32, first: Option<(u32, bool)>, more: bool) {
    let Some((delivery, settled)) = first else {
        let mut fields = [Put::Null; 6];
        fields[0] = Put::Uint(handle);
        fields[5] = Put::Bool(more);
        return Put::Composite(frame::TRANSFER, &fields).write(out);
    };
    let flag = |value| if value { code::TRUE } else { code::FALSE };
    let mut bytes = *b"\0\x53\x14\xc0\x14\x06\x70____\x70____\xa0\x04____\x43__";
    bytes[7..11].copy_from_slice(&handle.to_be_bytes());
    bytes[12..16].copy_from_slice(&delivery.to_be_bytes());
    bytes[18..22].copy_from_slice(&delivery.to_be_bytes());
    bytes[23..].copy_from_slice(&[flag(settled), flag(more)]);
    out.extend_from_slice(&bytes);
}

/// What is left of an allowance that the client made when it had `seen` so many of those `sent`.
fn unused(allowed: u32, seen: u32, sent: u32) -> u32 {
    allowed.saturating_sub((sent.wrapping_sub(seen) as i32).max(0) as u32)
}
