//! The AMQP 1.0 listener, for ordinary clients and for OpenMAMA's stock qpid bridge.
//!
//! `protocol` turns bytes into events. A `connection` passes messages to `inbound`, and fills its
//! receiving `links` from their sessions. `ordinary` and `mama` translate for the two kinds of client.

mod connection;
mod inbound;
mod links;
mod login;
mod mama;
mod ordinary;
mod outlet;
mod protocol;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;

use self::login::Passes;
use self::mama::Exchange;
use self::protocol::{Condition, Fault};
use super::socket::{Accepted, Context};
use crate::broker::Refusal;
use crate::clock;

/// What the listener's connections share.
struct Listener {
    context: Context,
    /// By VPN.
    exchanges: BTreeMap<String, Arc<Exchange>>,
    passes: Arc<Passes>,
}

pub async fn serve(socket: TcpListener, context: Context) {
    let exchanges = context.broker.vpns().map(|vpn| (vpn.name.clone(), Exchange::new(vpn.clone())));
    let listener =
        Arc::new(Listener { exchanges: exchanges.collect(), context, passes: Arc::default() });
    listener.context.spawn_vital("the AMQP tick", keep_up(listener.clone()));
    loop {
        let accepted = listener.context.accept(&socket).await;
        listener.context.spawn(serve_socket(accepted, listener.clone()));
    }
}

async fn keep_up(listener: Arc<Listener>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        listener.exchanges.values().for_each(|exchange| exchange.tick(clock::now()));
    }
}

/// AMQP clients start TLS before they say anything else.
async fn serve_socket(Accepted { mut stream, address, seat }: Accepted, listener: Arc<Listener>) {
    let (Ok(local), acceptor) = (stream.local_addr(), listener.context.tls.acceptor()) else {
        return;
    };
    let ends = login::Ends {
        remote: address,
        local,
        is_secure: acceptor.is_some(),
        has_seat: seat.is_some(),
    };
    let Some(acceptor) = acceptor else {
        let (reader, writer) = stream.split();
        return connection::converse(reader, writer, ends, &listener).await;
    };
    // Boxed, so that connections without TLS do not carry its state.
    Box::pin(async {
        if let Some(Ok(stream)) = listener.context.within_login_time(acceptor.accept(stream)).await
        {
            let (reader, writer) = tokio::io::split(stream);
            connection::converse(reader, writer, ends, &listener).await;
        }
    })
    .await;
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        let condition = match refusal.code() {
            "not-permitted" => Condition::Unauthorized,
            "limit" => Condition::ResourceLimit,
            _ => Condition::InvalidField,
        };
        Self::new(condition, refusal.to_string())
    }
}

/// Reads `bytes` as a whole conversation, as one message, and as a payload for a stock client.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    protocol::fuzz(bytes);
    if let Ok(message) = protocol::Message::read(bytes) {
        _ = ordinary::headers_of(&message, &mut Vec::new());
        _ = mama::Envelope::read(&message);
    }
    mama::fuzz(bytes);
}
