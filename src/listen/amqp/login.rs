//! Letting a client in.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::claims::{Claims, ClientId};
use super::protocol::{Condition, Engine, Fault, Handshake, Step};
use super::reply_url::{Passes, ReplyUrl};
use super::stream::{End, Ends, Input};
use crate::broker::{Account, Client, Hello, Tag};
use crate::listen::socket::Context;

/// Room in a message for its sections, beside the largest payload and the most headers.
const ENVELOPE_BYTES: usize = 128 * 1024;

/// What the listener's connections share.
pub struct Listener {
    pub context: Context,
    /// By VPN.
    claims: BTreeMap<String, Arc<Claims>>,
    passes: Arc<Passes>,
}

impl Listener {
    pub fn new(context: Context) -> Self {
        let claims = context.broker.vpns().map(|vpn| (vpn.name.clone(), Claims::new())).collect();
        Self { context, claims, passes: Arc::default() }
    }
}

pub struct LoggedIn {
    pub client: Client,
    pub client_id: ClientId,
    pub engine: Engine,
    pub reply_url: ReplyUrl,
    /// The client gives up after this much silence. Zero is never.
    pub idle_timeout_ms: u32,
}

/// Takes the client from its first byte to its `open`. After an error, `out` holds its last words.
/// `None` is a client that took too long.
pub async fn log_in(
    input: &mut Input<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
    out: &mut Vec<u8>,
    ends: Ends,
    listener: &Listener,
) -> Option<Result<LoggedIn, End>> {
    let user_is_known = Notify::new();
    let mut greeting = std::pin::pin!(greet(input, writer, out, ends, listener, &user_is_known));
    // The clock stops once a password is accepted. A stock program's sending connection runs only
    // while it sends, so its `open` may not come before its next message.
    let timed = listener.context.within_login_time(async {
        tokio::select! {
            done = &mut greeting => Some(done),
            () = user_is_known.notified() => None,
        }
    });
    match timed.await? {
        None => Some(greeting.await),
        done => done,
    }
}

async fn greet(
    input: &mut Input<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
    out: &mut Vec<u8>,
    ends: Ends,
    listener: &Listener,
    user_is_known: &Notify,
) -> Result<LoggedIn, End> {
    let (mut handshake, mut account) = (Handshake::default(), None);
    let fault = loop {
        let mut unread = input.unread();
        let step = handshake.step(&mut unread, out);
        let left = unread.len();
        match (step, &account) {
            (Ok(Step::NeedMore), _) => {
                input.leave(left);
                writer.write_all(&std::mem::take(out)).await?;
                writer.flush().await?;
                input.fill().await?;
                continue;
            }
            (Ok(Step::Login(credentials)), _) => {
                match check(credentials.unwrap_or_default(), ends, listener).await {
                    Ok(checked) => account = Some(checked),
                    Err(fault) => break fault,
                }
            }
            (Ok(Step::Open(open)), Some(account)) => {
                let client_id =
                    match listener.claims[&account.vpn].client_id(open.container, open.is_sole) {
                        Ok(client_id) => client_id,
                        Err(fault) => break fault,
                    };
                let broker = &listener.context.broker;
                let max_message_size = broker.limits().max_payload as usize + ENVELOPE_BYTES;
                let hello = Hello {
                    protocol: "amqp",
                    address: ends.remote.to_string(),
                    name: String::from_utf8_lossy(open.container).into(),
                    reply_tag: Some(Tag::new()),
                    ..Hello::default()
                };
                let client = match broker.connect(Arc::clone(account), hello).await {
                    Ok(client) => client,
                    Err(refused) => {
                        break Fault::new(Condition::ResourceLimit, refused.to_string());
                    }
                };
                let logged_in = LoggedIn {
                    client,
                    client_id,
                    engine: Engine::new(
                        std::mem::take(out),
                        &broker.resources.node_name,
                        &open,
                        max_message_size,
                    ),
                    reply_url: ReplyUrl::new(
                        open.hostname,
                        ends,
                        account.clone(),
                        listener.passes.clone(),
                    ),
                    idle_timeout_ms: open.idle_timeout_ms,
                };
                input.leave(left);
                return Ok(logged_in);
            }
            (Ok(Step::Open(_)), None) => break Fault::new(Condition::Unauthorized, "no login"),
            (Err(fault), _) => break fault,
        }
        if account.as_ref().is_some_and(|account| !account.name.is_empty()) {
            user_is_known.notify_one();
        }
        handshake.admit(out);
        input.leave(left);
    };
    handshake.refuse(&fault, out);
    let is_counted = matches!(fault.condition, Condition::Unauthorized | Condition::ResourceLimit);
    Err(if is_counted { End::Told(fault) } else { End::Protocol(fault) })
}

async fn check(
    (user, password): (&str, &str),
    ends: Ends,
    listener: &Listener,
) -> Result<Arc<Account>, Fault> {
    if !ends.has_seat {
        return Err(Fault::new(Condition::ResourceLimit, "the limit max_connections is reached"));
    }
    if let Some(account) = listener.passes.account_for(user, password) {
        return Ok(account);
    }
    let account = listener.context.broker.login(user, password, &ends.remote.to_string()).await;
    account.map_err(|refused| Fault::new(Condition::Unauthorized, refused.to_string()))
}
