//! The NATS listener: the core client protocol, over TCP, TLS or the console's WebSocket.

mod buffer;
mod input;
pub mod parse;
mod read;
mod silence;
mod write;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FusedFuture, FutureExt};
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;

use self::input::Input;
use self::parse::{Command, ParseError, Parsed, parse};
use self::read::Reader;
use self::write::{Control, Writer};
use super::output::Output;
use super::socket::{Accepted, Context};
use crate::broker::{Account, Broker, Closed, Counter, Hello};

/// How long a connection that is being closed gets to take its last bytes.
const LAST_WORDS_TIME: Duration = Duration::from_secs(2);

/// The options of a CONNECT.
#[derive(Deserialize)]
#[serde(default)]
struct Connect {
    verbose: bool,
    echo: bool,
    headers: bool,
    no_responders: bool,
    name: Option<String>,
    user: Option<String>,
    pass: Option<String>,
}

impl Default for Connect {
    fn default() -> Self {
        let (name, user, pass) = (None, None, None);
        Self { verbose: true, echo: true, headers: false, no_responders: false, name, user, pass }
    }
}

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
enum End {
    /// The peer has gone, so there is nobody to tell.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Protocol(#[from] ParseError),
    #[error("Authorization Violation")]
    LoginRefused,
    #[error("Authentication Timeout")]
    LoginTimeout,
    #[error("Maximum Connections Exceeded")]
    NoSeat,
    #[error(transparent)]
    Broker(Closed),
}

impl End {
    fn line(&self) -> String {
        match self {
            // After an error that they do not know, some clients never reconnect.
            Self::Io(_) | Self::Broker(Closed::Shutdown) => String::new(),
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

/// NATS clients read INFO in the clear, and start TLS when it tells them to.
async fn serve_socket(Accepted { mut stream, address, seat }: Accepted, context: Context) {
    let (acceptor, address) = (context.tls.acceptor(), address.to_string());
    let mut greeting = info(&context.broker, context.broker.requires_login(), acceptor.is_some());
    if seat.is_none() {
        greeting += &End::NoSeat.line();
    }
    if stream.write_all(greeting.as_bytes()).await.is_err() || seat.is_none() {
        return;
    }
    drop(greeting);
    let hello = Hello { protocol: "nats", address, ..Hello::default() };
    let Some(acceptor) = acceptor else {
        let (reader, writer) = stream.split();
        return converse(reader, writer, None, hello, &context).await;
    };
    // Boxed, so that connections without TLS do not carry its state.
    Box::pin(async {
        if let Some(Ok(stream)) = context.within_login_time(acceptor.accept(stream)).await {
            let (reader, writer) = tokio::io::split(stream);
            converse(reader, writer, None, hello, &context).await;
        }
    })
    .await;
}

/// Speaks the protocol on a stream whose user has logged in already, such as a WebSocket.
pub async fn serve_stream(
    stream: impl AsyncRead + AsyncWrite,
    account: Arc<Account>,
    address: String,
    context: &Context,
) {
    let (reader, mut writer) = tokio::io::split(stream);
    let greeting = info(&context.broker, false, false);
    if writer.write_all(greeting.as_bytes()).await.is_ok() && writer.flush().await.is_ok() {
        let hello = Hello { protocol: "websocket", address, ..Hello::default() };
        converse(reader, writer, Some(account), hello, context).await;
    }
}

fn info(broker: &Broker, auth_required: bool, tls_required: bool) -> String {
    let name = &broker.resources.node_name;
    let info = json!({
        "server_id": name, "server_name": name, "version": env!("CARGO_PKG_VERSION"), "proto": 1,
        "headers": true, "max_payload": broker.limits().max_payload,
        "auth_required": auth_required, "tls_required": tls_required,
    });
    format!("INFO {info}\r\n")
}

async fn converse(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    account: Option<Arc<Account>>,
    hello: Hello,
    context: &Context,
) {
    let (broker, mut input, address) = (&context.broker, Input::new(reader), hello.address.clone());
    let login = Box::pin(context.within_login_time(log_in(&mut input, account, &address, broker)));
    let (account, options, explicit) = match login.await.unwrap_or(Err(End::LoginTimeout)) {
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
    let Connect { verbose, echo, headers, no_responders, name, .. } = options;
    let name = name.unwrap_or_default();
    let hello = Hello { name, no_echo: !echo, no_responders: no_responders && headers, ..hello };
    let client = broker.connect(account, hello);
    let connection = client.connection().clone();
    let control = Control::new(&connection);
    let output = Output::new(writer, &client);
    input.charge_to(&connection.shared.memory);
    if verbose && explicit {
        control.send(b"+OK\r\n");
    }
    let max_payload = broker.limits().max_payload as usize;
    let mut reader =
        Reader { client, control: &control, verbose, max_payload, joining: &context.joining };
    let mut writing =
        std::pin::pin!(Writer { output, control: &control, headers, broker }.run().fuse());
    // One task does both halves, so a reply is written by the thread that made it. A failed write
    // does not end the reading, as a publisher that has left may still have messages on the way.
    let write_on = async {
        _ = writing.as_mut().await;
        control.discard_from_now();
        std::future::pending().await
    };
    let end = tokio::select! {
        biased;
        Err(end) = reader.run(&mut input) => end,
        closed = connection.outbox.closed() => End::Broker(closed),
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

/// Takes the CONNECT, and says whether there was one. It may be left out if no login is needed.
async fn log_in(
    input: &mut Input<impl AsyncRead + Unpin>,
    account: Option<Arc<Account>>,
    address: &str,
    broker: &Broker,
) -> Result<(Arc<Account>, Connect, bool), End> {
    let (options, explicit) = loop {
        match parse(input.unused(), 0) {
            Ok(Parsed::Incomplete(needed)) => input.fill(needed).await?,
            Ok(Parsed::Command(Command::Connect(json), len)) => {
                let options = serde_json::from_slice(json).or(Err(ParseError::Malformed))?;
                input.advance(len);
                break (options, true);
            }
            Ok(_) | Err(ParseError::PayloadTooLarge) => break (Connect::default(), false),
            Err(error) => return Err(error.into()),
        }
    };
    let account = match account {
        Some(account) => account,
        None => {
            let [user, pass] =
                [&options.user, &options.pass].map(|text| text.as_deref().unwrap_or(""));
            broker.login(user, pass, address).await.or(Err(End::LoginRefused))?
        }
    };
    Ok((account, options, explicit))
}
