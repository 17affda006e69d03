//! What a program sends through the stock bridge, and which link each request is for.

use std::sync::Arc;

use super::address::is_single;
use crate::broker::{Batch, Client, Connection, Refusal};
use crate::listen::mama::{self, Command, Envelope, Exchange, Kind, Sender};
use crate::market::binary::topic::from_subject;

pub struct StockSender {
    sender: Sender,
    exchange: Arc<Exchange>,
    connection: Arc<Connection>,
}

/// Work that cannot be done inside a batch, for [`StockSender::finish`].
pub struct Deferred {
    work: mama::Deferred,
    /// The address of the program's receiving link, if the message tells.
    link: Option<Vec<u8>>,
}

impl StockSender {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>) -> Self {
        Self { sender: Sender::new(exchange.clone(), connection.clone()), exchange, connection }
    }

    /// Takes a message that was sent to `address`. It is routed by its topic alone, since one topic
    /// goes to several addresses.
    #[inline]
    pub fn take(
        &mut self,
        batch: &mut Batch<'_, '_>,
        envelope: Envelope<'_>,
        address: &[u8],
        payload: &[u8],
    ) -> Result<Option<Box<Deferred>>, Refusal> {
        let single_link = is_single(address).then_some(address);
        let Some(work) = self.sender.take(batch, envelope, single_link, payload)? else {
            return Ok(None);
        };
        let link = match envelope.kind {
            Kind::Request { reply_to, .. } => Some(reply_to),
            _ => single_link,
        };
        Ok(Some(Box::new(Deferred { work, link: link.map(<[u8]>::to_vec) })))
    }

    pub fn finish(&mut self, Deferred { work, link }: Deferred, client: &mut Client) {
        let Some(call) = self.sender.finish(work, client) else { return };
        // A request that names no link is for those of its source, which programs share.
        let is_shared = link.is_none();
        let address = link
            .unwrap_or_else(|| [b"MAMA/", &*from_subject(call.request.source.prefix())].concat());
        self.exchange.send_to_link(&self.connection, &address, is_shared, Command::Serve(call));
    }
}
