//! The NATS listener: the core client protocol, over TCP, TLS or the console's WebSocket.

pub mod connect;
mod info;
mod input;
mod login;
pub mod mama;
pub mod parse;
mod read;
mod silence;
mod write;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FusedFuture, FutureExt};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;

use self::info::{Greeting, Informer};
use self::input::Input;
use self::login::{LoggedIn, log_in};
use self::parse::ParseError;
use self::read::Reader;
use self::write::{Control, Writer};
use super::output::Output;
use super::socket::{Accepted, Context};
use crate::broker::{Account, Closed, Counter, Hello, LoginRefused};

/// How long a connection that is being closed gets to take its last bytes.
const LAST_WORDS_TIME: Duration = Duration::from_secs(2);

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
enum End {
    /// The peer has gone, so there is nobody to tell.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Protocol(#[from] ParseError),
    #[error("{}", refusal_text(*.0))]
    LoginRefused(#[from] LoginRefused),
    #[error("Authentication Timeout")]
    LoginTimeout,
    #[error("Maximum Connections Exceeded")]
    NoSeat,
    #[error("Invalid Options: {0}")]
    BadOptions(String),
    #[error("Stale Connection")]
    Silent,
    #[error(transparent)]
    Broker(Closed),
}

/// Clients know a refused login by its first two words, and some only if there are no more.
fn refusal_text(refused: LoginRefused) -> String {
    match refused {
        LoginRefused::Wrong => "Authorization Violation".into(),
        // That may pass, so clients should try again.
        LoginRefused::Unaudited => format!("Unavailable: {refused}"),
        LoginRefused::Jwt => format!("Authorization Violation: {refused}"),
    }
}

impl End {
    fn line(&self) -> String {
        match self {
            // After an error that they do not know, some clients never reconnect.
            Self::Io(_) | Self::Broker(Closed::Shutdown | Closed::Draining) => String::new(),
            _ => format!("-ERR '{self}'\r\n"),
        }
    }

    fn count(&self, monitor: &crate::broker::Monitor, address: &str) {
        let Self::Protocol(error) = self else { return };
        let detail = || json!({"address": address, "error": error.to_string()});
        monitor.add(Counter::ProtocolErrors, 1);
        match error {
            ParseError::PayloadTooLarge => monitor.limit("max_payload", detail),
            ParseError::ControlLineTooLong => monitor.limit("control_line", detail),
            _ => monitor.raise("protocol-error", detail),
        }
    }
}

pub async fn serve(listener: TcpListener, context: Context) {
    loop {
        let accepted = context.accept(&listener).await;
        context.spawn(serve_socket(accepted, context.clone()));
    }
}

/// NATS clients read INFO in the clear and start TLS when it tells them to, unless both ends are
/// set to begin with the handshake.
async fn serve_socket(Accepted { mut stream, address, seat }: Accepted, context: Context) {
    let Ok(local) = stream.local_addr() else { return };
    let acceptor = context.tls.acceptor();
    let mut greeting = Greeting::new(&context.broker, local, address);
    greeting.tls_required = acceptor.is_some();
    // Its own VPN is known only after the login, and a later INFO puts that right.
    greeting.connect_urls = Some(context.broker.default_vpn().neighbours());
    let is_handshake_first = acceptor.is_some() && context.tls.is_handshake_first();
    if !is_handshake_first && !greet(&mut stream, &greeting, seat.is_some(), &context).await {
        return;
    }
    let Some(acceptor) = acceptor else {
        let (reader, writer) = stream.split();
        return converse(reader, writer, None, "nats", &greeting, &context).await;
    };
    // Boxed, so that connections without TLS do not carry its state.
    Box::pin(async {
        let Some(Ok(mut stream)) = context.within_login_time(acceptor.accept(stream)).await else {
            return;
        };
        if !is_handshake_first || greet(&mut stream, &greeting, seat.is_some(), &context).await {
            let (reader, writer) = tokio::io::split(stream);
            converse(reader, writer, None, "nats", &greeting, &context).await;
        }
    })
    .await;
}

/// Speaks the protocol on a WebSocket, whose request may have logged in as `account` already.
pub async fn serve_stream(
    stream: impl AsyncRead + AsyncWrite,
    account: Option<Arc<Account>>,
    local: SocketAddr,
    peer: SocketAddr,
    context: &Context,
) {
    let (reader, mut writer) = tokio::io::split(stream);
    let mut greeting = Greeting::new(&context.broker, local, peer);
    greeting.auth_required &= account.is_none();
    if greet(&mut writer, &greeting, true, context).await {
        converse(reader, writer, account, "websocket", &greeting, context).await;
    }
}

/// Sends INFO. Returns whether the connection goes on.
async fn greet(
    writer: &mut (impl AsyncWrite + Unpin),
    greeting: &Greeting,
    has_seat: bool,
    context: &Context,
) -> bool {
    let mut lines = greeting.line(&context.broker);
    if !has_seat {
        lines += &End::NoSeat.line();
    }
    writer.write_all(lines.as_bytes()).await.is_ok() && writer.flush().await.is_ok() && has_seat
}

async fn converse(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    account: Option<Arc<Account>>,
    protocol: &'static str,
    greeting: &Greeting,
    context: &Context,
) {
    let broker = &context.broker;
    let address = greeting.peer.to_string();
    let mut input = Input::new(reader);
    let login = Box::pin(async {
        let LoggedIn { account, options, sent_connect } =
            log_in(&mut input, &mut writer, account, greeting, context).await?;
        let hello = Hello {
            id: Some(greeting.client_id),
            protocol,
            address: address.clone(),
            name: options.name.clone(),
            no_echo: !options.echo,
            no_responders: options.hears_of_no_responders(),
            ..Hello::default()
        };
        Ok::<_, End>((broker.connect(account, hello).await?, options, sent_connect))
    });
    let (client, options, sent_connect) = match login.await {
        Ok(logged_in) => logged_in,
        Err(end) => {
            end.count(broker.monitor(), &address);
            let said = async {
                writer.write_all(end.line().as_bytes()).await.and(writer.shutdown().await)
            };
            _ = tokio::time::timeout(LAST_WORDS_TIME, said).await;
            return linger(input).await;
        }
    };
    let connection = client.connection().clone();
    let control = Control::new(&connection);
    let output = Output::new(writer, &client);
    input.charge_to(&connection.shared.memory);
    let informer = Informer::new(greeting, client.vpn.clone());
    if let Some(request) = &options.openmama {
        let serving = mama::serve(request, context, informer, client, &mut input, output);
        Box::pin(serving).await.count(&connection.shared.monitor, &address);
        return linger(input).await;
    }
    control.set_options(&options);
    if options.verbose && sent_connect {
        control.send(b"+OK\r\n");
    }
    let max_payload = broker.limits().max_payload as usize;
    let mut reader = Reader { client, control: &control, options, max_payload, greeting, context };
    let mut writing =
        std::pin::pin!(Writer { output, control: &control, broker, informer }.run().fuse());
    // One task does both halves, so a reply is written by the thread that made it. A failed write
    // does not end the reading, as a publisher that has left may still have messages on the way.
    let write_on = async {
        _ = writing.as_mut().await;
        control.discard_from_now();
        std::future::pending().await
    };
    let closing = async {
        let closed = connection.outbox.closed().await;
        if closed == Closed::Draining {
            // The client sees the end of its input, while the reading goes on to the end of ours.
            control.finish(b"");
            Box::pin(tokio::time::sleep(LAST_WORDS_TIME)).await;
        }
        closed
    };
    let end = tokio::select! {
        biased;
        Err(end) = reader.run(&mut input) => end,
        closed = closing => End::Broker(closed),
        never = write_on => never,
    };
    end.count(&connection.shared.monitor, &address);
    control.finish(end.line().as_bytes());
    // The writer's first turn still sees the sessions, and after it they are freed at once.
    _ = writing.as_mut().now_or_never();
    drop(reader);
    if !writing.is_terminated() {
        _ = tokio::time::timeout(LAST_WORDS_TIME, writing).await;
    }
    linger(input).await;
}

/// Closing a socket with unread bytes resets it, and the peer might then miss the error.
async fn linger(mut input: Input<impl AsyncRead + Unpin>) {
    let discard = async {
        loop {
            input.advance(input.unused().len());
            if input.fill(1).await.is_err() {
                break;
            }
        }
    };
    _ = tokio::time::timeout(LAST_WORDS_TIME, discard).await;
}
