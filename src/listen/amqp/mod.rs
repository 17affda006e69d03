//! The AMQP 1.0 listener, for ordinary clients, JMS programs and OpenMAMA's stock qpid bridge.
//!
//! `protocol` turns bytes into events. A `connection` passes them to `inbound`, which publishes
//! messages and has `nodes` attach links, and it fills its receiving `links` from their sessions.
//! `ordinary`, `jms` and `mama` translate for the three kinds of client.

mod asker;
mod claims;
mod connection;
mod consumer;
mod coordinator;
mod destination;
mod faults;
mod inbound;
mod jms;
mod links;
mod login;
mod mama;
mod nodes;
mod ordinary;
mod outlet;
mod protocol;
mod reply_url;
mod source;
mod stream;
mod transactions;
mod translator;
mod unsettled;

use std::sync::Arc;

use tokio::net::TcpListener;

use self::login::Listener;
use super::socket::{Accepted, Context};

pub async fn serve(socket: TcpListener, context: Context) {
    let listener = Arc::new(Listener::new(context));
    loop {
        let accepted = listener.context.accept(&socket).await;
        listener.context.spawn(serve_socket(accepted, listener.clone()));
    }
}

/// AMQP clients start TLS before they say anything else.
async fn serve_socket(Accepted { mut stream, address, seat }: Accepted, listener: Arc<Listener>) {
    let (Ok(local), acceptor) = (stream.local_addr(), listener.context.tls.acceptor()) else {
        return;
    };
    let ends = stream::Ends {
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

/// Reads `bytes` as a whole conversation, as one message, and as a payload for a stock client.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    protocol::fuzz(bytes);
    if let Ok(message) = protocol::Message::read(bytes) {
        _ = ordinary::headers_of(&message, &mut Vec::new());
        _ = mama::read_envelope(&message);
    }
    jms::fuzz(bytes);
    mama::fuzz(bytes);
}
