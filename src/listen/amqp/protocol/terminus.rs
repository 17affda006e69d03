//! One end of a link, as a client describes it in an attach.

use super::frame::{COORDINATOR, SOURCE, TARGET};
use super::{Condition, Fault};
use crate::market::binary::amqp::{Item, Malformed, code};

#[derive(Clone, Copy, Default)]
pub struct Terminus<'a> {
    pub address: Option<&'a [u8]>,
    /// The client asks the broker to make up an address.
    pub dynamic: bool,
    /// A transaction coordinator.
    pub foreign: bool,
    /// The client wants a subscription that outlives its link.
    durable: bool,
    has_filters: bool,
    capabilities: Option<Item<'a>>,
}

impl<'a> Terminus<'a> {
    pub(super) fn read(item: Item<'a>) -> Result<Self, Malformed> {
        if item.is_null() {
            return Ok(Self::default());
        }
        let (descriptor, list) = item.composite()?;
        let fields: [Item; 11] = list.fields()?;
        let is_source = descriptor == SOURCE;
        Ok(Self {
            address: fields[0].bytes().filter(|_| descriptor != COORDINATOR),
            dynamic: fields[4].boolean() == Some(true),
            foreign: !matches!(descriptor, SOURCE | TARGET),
            durable: is_source && fields[1].unsigned().is_some_and(|level| level > 0),
            has_filters: is_source && fields[7].elements().is_ok_and(|map| map.count() > 0),
            capabilities: Some(fields[if is_source { 10 } else { 6 }]),
        })
    }

    /// What the client asks of this end that the broker would not do. Clients do not compare the
    /// broker's attach with their own, so the link must be refused.
    pub(super) fn unhonoured(&self) -> Option<Fault> {
        let address = String::from_utf8_lossy(self.address.unwrap_or_default());
        let names_durable = address.starts_with("$SUB.") && address.contains("durable=");
        let capability = self.capabilities.into_iter().flat_map(symbols).find(|c| c != b"topic");
        let what = if self.has_filters {
            "a selector or another filter".into()
        } else if let Some(capability) = capability {
            format!("the capability {:?}", String::from_utf8_lossy(capability))
        } else if self.durable && !names_durable {
            "a durable source without $SUB.durable=NAME".into()
        } else {
            return None;
        };
        Some(Fault::new(Condition::NotImplemented, format!("{what} is not supported")))
    }
}

/// The symbols of a field that holds none, one, or an array of them.
pub fn symbols(item: Item<'_>) -> impl Iterator<Item = &[u8]> {
    let is_array = matches!(item.code, code::ARRAY8 | code::ARRAY32);
    let array = item.array().ok().filter(|_| is_array);
    let elements = array.into_iter().flat_map(|(code, count, mut bodies)| {
        (0..count).map_while(move |_| bodies.body_of(code).ok()?.bytes())
    });
    item.bytes().into_iter().chain(elements)
}
