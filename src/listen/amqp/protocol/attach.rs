//! A client's attach with its two termini, and the broker's answer to it.

use super::types::{Outcome, descriptor, flag, optional, required, symbols};
use crate::market::binary::amqp::{Item, Malformed, Put, Reader};

/// The places of a source's fields. A target shares the first five.
mod field {
    pub const ADDRESS: usize = 0;
    pub const DURABLE: usize = 1;
    pub const EXPIRY_POLICY: usize = 2;
    pub const DYNAMIC: usize = 4;
    pub const DISTRIBUTION_MODE: usize = 6;
    pub const FILTERS: usize = 7;
    pub const DEFAULT_OUTCOME: usize = 8;
    pub const SOURCE_CAPABILITIES: usize = 10;
    pub const TARGET_CAPABILITIES: usize = 6;
    pub const COORDINATOR_CAPABILITIES: usize = 0;
    pub const COUNT: usize = 11;
}

/// How the sender on a link settles its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettleMode {
    Unsettled = 0,
    Settled = 1,
    Mixed = 2,
}

pub struct Attach<'a> {
    pub name: &'a [u8],
    pub(super) handle: u32,
    /// The client receives on this link.
    pub receives: bool,
    pub settle_mode: SettleMode,
    pub source: Terminus<'a>,
    pub target: Terminus<'a>,
    pub(super) initial_delivery_count: u32,
    /// The largest message that the client takes. Zero is any.
    pub(super) max_message_size: u64,
    desired_capabilities: Item<'a>,
}

/// One end of a link, as the client describes it.
#[derive(Clone, Copy)]
pub struct Terminus<'a> {
    descriptor: u8,
    /// A list whose fields have been checked, or null.
    list: Item<'a>,
}

/// One entry of a source's filter set.
#[derive(Debug, PartialEq, Eq)]
pub enum Filter<'a> {
    Selector(&'a [u8]),
    NoLocal,
    /// Any other, by its key.
    Unknown(&'a [u8]),
}

/// What the broker says of its own end of a link.
#[derive(Clone, Copy)]
pub(super) enum Node<'a> {
    /// There is none, and a detach follows.
    Refused,
    /// It is as the client described it, at this address.
    AsAsked(Option<&'a [u8]>),
    /// It is a durable subscription to this address, which the client named without describing it.
    Durable(&'a [u8]),
}

impl<'a> Attach<'a> {
    pub(super) fn read(list: Item<'a>) -> Result<Self, Malformed> {
        let [name, handle, role, settle_mode, _, source, target, rest @ ..] =
            list.fields::<13>()?;
        let [_, _, count, max_message_size, _, desired_capabilities] = rest;
        Ok(Self {
            name: name.bytes().ok_or(Malformed)?,
            handle: required(handle)?,
            receives: role.boolean().ok_or(Malformed)?,
            settle_mode: match optional(settle_mode)? {
                Some(0) => SettleMode::Unsettled,
                Some(1) => SettleMode::Settled,
                _ => SettleMode::Mixed,
            },
            source: Terminus::read(source)?,
            target: Terminus::read(target)?,
            initial_delivery_count: optional(count)?.unwrap_or(0),
            max_message_size: max_message_size.unsigned().unwrap_or(0),
            desired_capabilities,
        })
    }

    /// The broker's end of the link.
    pub fn node(&self) -> Terminus<'a> {
        if self.receives { self.source } else { self.target }
    }

    pub fn desires(&self, capability: &str) -> bool {
        symbols(self.desired_capabilities).any(|desired| desired == capability.as_bytes())
    }

    /// Passes the fields of the broker's attach to `write`.
    pub(super) fn answer(&self, node: Node, max_message_size: usize, write: impl FnOnce(&[Put])) {
        let asked = self.node();
        let mut fields = asked.fields().map(Put::Item);
        match node {
            Node::AsAsked(Some(address)) => fields[field::ADDRESS] = Put::String(address),
            Node::Durable(address) => {
                let unsettled_state = 2;
                fields[field::ADDRESS] = Put::String(address);
                fields[field::DURABLE] = Put::Uint(unsettled_state);
                fields[field::EXPIRY_POLICY] = Put::Symbol("never");
            }
            Node::AsAsked(None) | Node::Refused => {}
        }
        let near_end = match node {
            Node::Refused => Put::Null,
            _ if self.receives => Put::Composite(descriptor::SOURCE, &fields),
            _ if asked.is_coordinator() => {
                Put::Composite(descriptor::COORDINATOR, &[Put::Symbols(&TRANSACTION_CAPABILITIES)])
            }
            _ => Put::Composite(descriptor::TARGET, &fields[..=field::TARGET_CAPABILITIES]),
        };
        let far_end = if self.receives { self.target } else { self.source };
        let far_end = [far_end.address().map_or(Put::Null, Put::String)];
        let (source, target) = match self.receives {
            true => (near_end, Put::Composite(descriptor::TARGET, &far_end)),
            false => (Put::Composite(descriptor::SOURCE, &far_end), near_end),
        };
        let receiver_settles_first = 0;
        write(&[
            Put::String(self.name),
            Put::Uint(self.handle),
            Put::Bool(!self.receives),
            Put::Ubyte(self.settle_mode as u8),
            Put::Ubyte(receiver_settles_first),
            source,
            target,
            Put::Null,
            Put::Null,
            Put::Uint(0),
            if self.receives { Put::Null } else { Put::Ulong(max_message_size as u64) },
        ]);
    }
}

/// What the broker's transaction coordinator can do.
pub const TRANSACTION_CAPABILITIES: [&str; 3] =
    ["amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn"];

impl<'a> Terminus<'a> {
    fn read(item: Item<'a>) -> Result<Self, Malformed> {
        if item.is_null() {
            return Ok(Self { descriptor: 0, list: Item::NULL });
        }
        let (descriptor, list) = item.composite()?;
        let fields = list.fields::<{ field::COUNT }>()?;
        let filters = fields[field::FILTERS];
        match descriptor {
            descriptor::SOURCE if !filters.is_null() => {
                filters.elements()?.try_for_each(|item| item.map(drop))?;
            }
            descriptor::SOURCE | descriptor::TARGET | descriptor::COORDINATOR => {}
            _ => return Err(Malformed),
        }
        Ok(Self { descriptor, list })
    }

    fn fields(&self) -> [Item<'a>; field::COUNT] {
        self.list.fields().unwrap_or([Item::NULL; field::COUNT])
    }

    pub fn is_absent(&self) -> bool {
        self.list.is_null()
    }

    pub fn is_coordinator(&self) -> bool {
        self.descriptor == descriptor::COORDINATOR
    }

    pub fn address(&self) -> Option<&'a [u8]> {
        self.fields()[field::ADDRESS].bytes().filter(|_| !self.is_coordinator())
    }

    /// The client asks the broker to make up an address.
    pub fn is_dynamic(&self) -> bool {
        flag(self.fields()[field::DYNAMIC])
    }

    /// The client wants this end to outlive its link, and a restart.
    pub fn is_durable(&self) -> bool {
        self.fields()[field::DURABLE].unsigned().is_some_and(|level| level > 0)
    }

    /// The client wants a source's messages left in place for others.
    pub fn copies(&self) -> bool {
        self.fields()[field::DISTRIBUTION_MODE].bytes() == Some(b"copy")
    }

    pub fn capabilities(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let place = match self.descriptor {
            descriptor::SOURCE => field::SOURCE_CAPABILITIES,
            descriptor::TARGET => field::TARGET_CAPABILITIES,
            _ => field::COORDINATOR_CAPABILITIES,
        };
        symbols(self.fields()[place])
    }

    /// A source's filters. Clients choose their own keys, so each is known by its descriptor.
    pub fn filters(&self) -> impl Iterator<Item = Filter<'a>> + use<'a> {
        let mut items = self.fields()[field::FILTERS].elements().into_iter().flatten().flatten();
        let entries = std::iter::from_fn(move || Some((items.next()?, items.next()?)));
        entries.filter(|(_, value)| !value.is_null()).map(|(key, value)| {
            Filter::read(value).unwrap_or(Filter::Unknown(key.bytes().unwrap_or_default()))
        })
    }

    /// What it means when the client settles a message of this source without an outcome.
    pub(super) fn default_outcome(&self) -> Outcome {
        let outcome = Outcome::read(self.fields()[field::DEFAULT_OUTCOME]);
        outcome.ok().flatten().unwrap_or(Outcome::Accepted)
    }
}

impl<'a> Filter<'a> {
    fn read(described: Item<'a>) -> Option<Self> {
        described.composite().ok()?;
        let mut reader = Reader(described.body);
        let descriptor = reader.item().ok()?;
        match (descriptor.unsigned(), descriptor.bytes()) {
            (Some(0x0000_468C_0000_0004), _) | (_, Some(b"apache.org:selector-filter:string")) => {
                reader.item().ok()?.bytes().map(Self::Selector)
            }
            (Some(0x0000_468C_0000_0003), _) | (_, Some(b"apache.org:no-local-filter:list")) => {
                Some(Self::NoLocal)
            }
            _ => None,
        }
    }
}
