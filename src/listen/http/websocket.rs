//! `/ws`: the NATS protocol as a stream of bytes in WebSocket messages, cut anywhere.

use std::time::Duration;

use axum::Extension;
use axum::extract::WebSocketUpgrade;
use axum::extract::ws::{Message, WebSocket};
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_util::io::ReaderStream;

use super::Ends;
use super::api::Caller;
use super::error::ApiError;
use crate::broker::Refusal;
use crate::listen::nats;

const BUFFER: usize = 32 << 10;
/// What a client may put in one WebSocket message besides a payload of the largest size.
const BATCH_ALLOWANCE: usize = 1 << 20;
/// How long a peer that does not read may keep a connection that the broker has ended.
const LINGER: Duration = Duration::from_secs(2);

pub async fn upgrade(
    Caller { site, account }: Caller,
    Extension(ends): Extension<Ends>,
    upgrade: WebSocketUpgrade,
) -> Result<Response, ApiError> {
    let context = site.context.clone();
    let seat = context.broker.take_seat().ok_or(Refusal::Limit("max_connections"))?;
    let largest = context.broker.limits().max_payload as usize + BATCH_ALLOWANCE;
    let upgrade =
        upgrade.read_buffer_size(BUFFER).max_message_size(largest).max_frame_size(largest);
    Ok(upgrade.on_upgrade(async move |socket| {
        site.context.spawn(async move {
            let (near, far) = tokio::io::duplex(BUFFER);
            let speaking = async {
                nats::serve_stream(far, account, ends.peer.to_string(), &context).await;
                drop(seat);
                tokio::time::sleep(LINGER).await;
            };
            tokio::select! {
                () = speaking => {}
                () = carry(socket, near) => {}
            }
        });
    }))
}

/// Carries bytes both ways, neither waiting for the other, until the broker closes `pipe`.
async fn carry(socket: WebSocket, pipe: DuplexStream) {
    let (mut to_client, mut from_client) = socket.split();
    let (from_broker, mut to_broker) = tokio::io::split(pipe);
    let inbound = async {
        while let Some(Ok(message)) = from_client.next().await {
            let is_data = matches!(message, Message::Binary(_) | Message::Text(_));
            if is_data && to_broker.write_all(&message.into_data()).await.is_err() {
                break;
            }
        }
        _ = to_broker.shutdown().await;
        std::future::pending().await
    };
    let outbound = async {
        let mut chunks = ReaderStream::with_capacity(from_broker, BUFFER);
        while let Some(Ok(chunk)) = chunks.next().await {
            // Even when the client has gone, the broker must finish what it had sent.
            _ = to_client.send(Message::Binary(chunk)).await;
        }
        _ = to_client.close().await;
    };
    tokio::select! {
        () = inbound => {}
        () = outbound => {}
    }
}
