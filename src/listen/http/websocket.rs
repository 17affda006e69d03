//! `/ws` and `/`: the NATS protocol as a stream of bytes in WebSocket messages, cut anywhere.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::ws::{Message, WebSocket};
use axum::extract::{RawQuery, Request, State, WebSocketUpgrade};
use axum::handler::Handler;
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_util::io::ReaderStream;

use super::error::ApiError;
use super::{Ends, Site, gate};
use crate::broker::Refusal;
use crate::listen::nats;

const BUFFER: usize = 32 << 10;
/// What a client may put in one WebSocket message besides a payload of the largest size.
const BATCH_ALLOWANCE: usize = 1 << 20;
/// How long a peer that does not read may keep a connection that the broker has ended.
const LINGER: Duration = Duration::from_secs(2);

/// Stock clients that are given only a host and a port ask for `/`, which is also the console's page.
pub async fn upgrade_at_root(
    State(site): State<Arc<Site>>,
    request: Request,
    next: Next,
) -> Response {
    let protocol = request.headers().get(header::UPGRADE);
    let wants_websocket =
        protocol.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"));
    if wants_websocket && request.uri().path() == "/" {
        return Handler::call(upgrade, request, site).await;
    }
    next.run(request).await
}

/// A page cannot give its WebSocket a header, so a request with no login logs in with its CONNECT.
/// With `?login=http` it is challenged instead, and a browser answers with the login that it has.
pub async fn upgrade(
    RawQuery(query): RawQuery,
    State(site): State<Arc<Site>>,
    Extension(ends): Extension<Ends>,
    headers: HeaderMap,
    upgrade: WebSocketUpgrade,
) -> Response {
    let mut account = None;
    if headers.contains_key(header::AUTHORIZATION) || query.as_deref() == Some("login=http") {
        match gate::log_in(&site, &headers, ends).await {
            Ok(logged_in) => account = Some(logged_in),
            Err(refused) => return gate::challenge(refused, &headers),
        }
    }
    let context = site.context.clone();
    let Some(seat) = context.broker.take_seat() else {
        return ApiError::from(Refusal::Limit("max_connections")).into_response();
    };
    let largest = context.broker.limits().max_payload as usize + BATCH_ALLOWANCE;
    let upgrade =
        upgrade.read_buffer_size(BUFFER).max_message_size(largest).max_frame_size(largest);
    upgrade.on_upgrade(async move |socket| {
        site.context.spawn(async move {
            let (near, far) = tokio::io::duplex(BUFFER);
            let speaking = async {
                nats::serve_stream(far, account, ends.local, ends.peer, &context).await;
                drop(seat);
                tokio::time::sleep(LINGER).await;
            };
            tokio::select! {
                () = speaking => {}
                () = carry(socket, near) => {}
            }
        });
    })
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
