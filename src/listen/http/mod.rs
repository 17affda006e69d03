//! The HTTP listener: the console, the API, the metrics, and the NATS protocol over WebSocket.

mod api;
mod assets;
mod clients;
mod error;
mod gate;
mod history;
mod metrics;
mod origins;
mod page;
mod websocket;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::routing::get;
use axum::{Extension, Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::socket::Context;
use crate::settings::Listen;

/// Apart from `max_connections`, so that a full broker can still be watched.
const MAX_CONNECTIONS: usize = 1024;
/// Bytes in a request's line and headers. No route reads a body.
const MAX_HEAD: usize = 64 << 10;
/// Reports that are made at once. Each may take a core for a walk over every subject.
const MAX_REPORTS: usize = 2;

/// What every route shares.
struct Site {
    context: Context,
    hosts: origins::Hosts,
    reports: Arc<Semaphore>,
}

/// The two ends of a request's connection.
#[derive(Clone, Copy)]
struct Ends {
    local: SocketAddr,
    peer: SocketAddr,
}

pub async fn serve(listener: TcpListener, context: Context, listen: Listen) {
    let (hosts, reports) = (origins::Hosts::new(&listen), Semaphore::new(MAX_REPORTS).into());
    let routes = routes(Arc::new(Site { context: context.clone(), hosts, reports }));
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (stream, peer) = context.accept_http(&listener).await;
        let Ok(place) = places.clone().try_acquire_owned() else {
            context.broker.monitor().limit("http_connections", || json!({}));
            continue;
        };
        let serving = serve_socket(stream, peer, routes.clone(), context.clone());
        context.spawn(async move {
            serving.await;
            drop(place);
        });
    }
}

fn routes(site: Arc<Site>) -> Router {
    Router::new()
        .merge(api::routes())
        .route("/metrics", get(metrics::metrics))
        .fallback(error::no_such_path)
        // Each layer covers all that is above it, so a new route is closed unless it is put below.
        .layer(middleware::from_fn_with_state(site.clone(), gate::admit))
        .merge(assets::routes())
        .route("/ws", get(websocket::upgrade))
        .layer(middleware::from_fn_with_state(site.clone(), websocket::upgrade_at_root))
        .layer(middleware::from_fn_with_state(site.clone(), origins::screen))
        .route("/healthz", get(api::health))
        .layer(middleware::map_response(error::in_one_shape))
        .layer(middleware::map_response(origins::confine))
        .with_state(site)
}

async fn serve_socket(stream: TcpStream, peer: SocketAddr, routes: Router, context: Context) {
    let Ok(local) = stream.local_addr() else { return };
    let routes = routes.layer(Extension(Ends { local, peer }));
    let Some(acceptor) = context.tls.acceptor() else {
        return converse(stream, routes, &context).await;
    };
    if let Some(Ok(stream)) = context.within_login_time(acceptor.accept(stream)).await {
        converse(stream, routes, &context).await;
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    context: &Context,
) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(context.broker.limits().login_timeout)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    // hyper has answered a malformed request already, and other errors are the peer going away.
    if connection.with_upgrades().await.is_err_and(|error| error.is_parse_too_large()) {
        context.broker.monitor().limit("http_head", || json!({}));
    }
}
