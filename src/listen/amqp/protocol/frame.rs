//! Frames, and the performatives that a client sends in them.
//!
//! ```text
//! size(4) data-offset(1, in words) type(1) channel(2) extension* performative payload*
//! ```

use super::attach::Attach;
use super::types::{Condition, Fault, State, flag, optional, required, symbols};
use crate::market::binary::amqp::{Item, Malformed, Put, Reader};

pub const HEADER_LEN: usize = 8;
/// The largest frame that a client may send. A larger message comes in several.
pub const MAX_FRAME_SIZE: u32 = 1 << 20;
/// The frame size that the standard obliges every peer to take.
pub const MIN_FRAME_SIZE: u32 = 512;

pub const SOLE_CONNECTION: &str = "sole-connection-for-container";

pub const TYPE_AMQP: u8 = 0;
pub const TYPE_SASL: u8 = 1;

pub const OPEN: u8 = 0x10;
pub const BEGIN: u8 = 0x11;
pub const ATTACH: u8 = 0x12;
pub const FLOW: u8 = 0x13;
pub const TRANSFER: u8 = 0x14;
pub const DISPOSITION: u8 = 0x15;
pub const DETACH: u8 = 0x16;
pub const END: u8 = 0x17;
pub const CLOSE: u8 = 0x18;
pub const SASL_MECHANISMS: u8 = 0x40;
pub const SASL_INIT: u8 = 0x41;
pub const SASL_CHALLENGE: u8 = 0x42;
pub const SASL_RESPONSE: u8 = 0x43;
pub const SASL_OUTCOME: u8 = 0x44;

pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    /// Empty in a heartbeat.
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `input`, or nothing if it has not all arrived.
    pub fn take(input: &mut &'a [u8], max_size: u32) -> Result<Option<Self>, Fault> {
        let Some(&[a, b, c, d, words, kind, high, low]) = input.first_chunk() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes([a, b, c, d]);
        let offset = usize::from(words) * 4;
        if size > max_size {
            let text = format!("a frame of {size} bytes is over the limit of {max_size}");
            return Err(Fault::new(Condition::Framing, text));
        }
        if offset < HEADER_LEN || offset > size as usize {
            return Err(Fault::new(Condition::Framing, "a frame's data offset lies outside it"));
        }
        let frame = input.split_off(..size as usize);
        Ok(frame.map(|frame| Self {
            kind,
            channel: u16::from_be_bytes([high, low]),
            body: &frame[offset..],
        }))
    }
}

/// Writes a frame around whatever `body` writes.
pub fn put_frame(out: &mut Vec<u8>, kind: u8, channel: u16, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0, 0, 0, 0, 2, kind]);
    out.extend(channel.to_be_bytes());
    body(out);
    let size = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
}

pub fn put_performative(out: &mut Vec<u8>, channel: u16, descriptor: u8, fields: &[Put]) {
    let kind = if descriptor >= SASL_MECHANISMS { TYPE_SASL } else { TYPE_AMQP };
    put_frame(out, kind, channel, |out| Put::Composite(descriptor, fields).write(out));
}

pub enum Performative<'a> {
    Open(Open<'a>),
    Begin { next_outgoing_id: u32, incoming_window: u32 },
    Attach(Box<Attach<'a>>),
    Flow(Flow),
    Transfer(Transfer<'a>),
    Disposition(Disposition),
    Detach { handle: u32, closed: bool },
    End,
    Close,
}

pub struct Open<'a> {
    pub container: &'a [u8],
    pub hostname: &'a [u8],
    pub max_frame_size: u32,
    pub idle_timeout_ms: u32,
    /// No other connection may have this container's name, which is then a JMS client id.
    pub is_sole: bool,
}

pub struct Flow {
    pub next_incoming_id: u32,
    pub incoming_window: u32,
    pub handle: Option<u32>,
    pub delivery_count: u32,
    pub link_credit: Option<u32>,
    pub drain: bool,
    pub echo: bool,
}

pub struct Transfer<'a> {
    pub handle: u32,
    pub delivery_id: Option<u32>,
    pub format: u32,
    pub state: State,
    pub settled: bool,
    pub more: bool,
    pub aborted: bool,
    pub payload: &'a [u8],
}

pub struct Disposition {
    pub from_receiver: bool,
    pub first: u32,
    pub last: u32,
    pub settled: bool,
    pub state: State,
}

impl<'a> Performative<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(body);
        let (descriptor, list) = reader.composite()?;
        Ok(match descriptor {
            OPEN => Self::Open(Open::read(list)?),
            BEGIN => {
                let [_, next, window] = list.fields()?;
                Self::Begin {
                    next_outgoing_id: required(next)?,
                    incoming_window: required(window)?,
                }
            }
            ATTACH => Self::Attach(Box::new(Attach::read(list)?)),
            FLOW => Self::Flow(Flow::read(list)?),
            TRANSFER => Self::Transfer(Transfer::read(list, reader.0)?),
            DISPOSITION => Self::Disposition(Disposition::read(list)?),
            DETACH => {
                let [handle, closed] = list.fields()?;
                Self::Detach { handle: required(handle)?, closed: flag(closed) }
            }
            END => Self::End,
            CLOSE => Self::Close,
            _ => return Err(Malformed),
        })
    }
}

impl<'a> Open<'a> {
    fn read(list: Item<'a>) -> Result<Self, Malformed> {
        let [container, hostname, max_frame_size, _, idle_timeout, _, _, _, desired] =
            list.fields()?;
        Ok(Self {
            container: container.bytes().unwrap_or_default(),
            hostname: hostname.bytes().unwrap_or_default(),
            max_frame_size: optional(max_frame_size)?.unwrap_or(u32::MAX),
            idle_timeout_ms: optional(idle_timeout)?.unwrap_or(0),
            is_sole: symbols(desired).any(|capability| capability == SOLE_CONNECTION.as_bytes()),
        })
    }
}

impl Flow {
    fn read(list: Item) -> Result<Self, Malformed> {
        let [next_id, window, _, _, handle, count, credit, _, drain, echo] = list.fields()?;
        // A client that has not yet seen the broker's numbers leaves them out. Both start at 0.
        Ok(Self {
            next_incoming_id: optional(next_id)?.unwrap_or(0),
            incoming_window: required(window)?,
            handle: optional(handle)?,
            delivery_count: optional(count)?.unwrap_or(0),
            link_credit: optional(credit)?,
            drain: flag(drain),
            echo: flag(echo),
        })
    }
}

impl<'a> Transfer<'a> {
    fn read(list: Item, payload: &'a [u8]) -> Result<Self, Malformed> {
        let [handle, delivery_id, _, format, settled, more, _, state, _, aborted] =
            list.fields()?;
        Ok(Self {
            handle: required(handle)?,
            delivery_id: optional(delivery_id)?,
            format: optional(format)?.unwrap_or(0),
            state: State::read(state)?,
            settled: flag(settled),
            more: flag(more),
            aborted: flag(aborted),
            payload,
        })
    }
}

impl Disposition {
    fn read(list: Item) -> Result<Self, Malformed> {
        let [role, first, last, settled, state] = list.fields()?;
        let first = required(first)?;
        Ok(Self {
            from_receiver: role.boolean().ok_or(Malformed)?,
            first,
            last: optional(last)?.unwrap_or(first),
            settled: flag(settled),
            state: State::read(state)?,
        })
    }
}
