//! Letting a client in, and telling an OpenMAMA publisher how to come back with a reply.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::Listener;
use super::connection::{End, Input};
use super::protocol::{Condition, Engine, Fault, Handshake, Step};
use crate::broker::{Account, Client, Hello, Tag};

/// Room in a message for its sections, beside the largest payload and the most headers.
const ENVELOPE_BYTES: usize = 128 * 1024;
const PASS_USER: &str = "tickwell-reply";

#[derive(Clone, Copy)]
pub struct Ends {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub is_secure: bool,
    /// False past `max_connections`.
    pub has_seat: bool,
}

pub struct LoggedIn {
    pub client: Client,
    pub engine: Engine,
    pub reply_url: ReplyUrl,
    /// The client gives up after this much silence. Zero is never.
    pub idle_timeout_ms: u32,
}

/// Passwords that the broker has made up, with the account that each stands for.
#[derive(Default)]
pub struct Passes(Mutex<HashMap<String, Arc<Account>>>);

/// The broker's URL, as one client can reach it.
///
/// A stock program sends a reply by connecting afresh to the URL in the request. With users, that
/// URL must hold a login, and a real password is never sent. So it holds a random one, which
/// stands for this connection's user for as long as the connection lasts.
pub struct ReplyUrl {
    scheme: &'static str,
    host_and_port: String,
    account: Arc<Account>,
    passes: Arc<Passes>,
    pass: OnceLock<String>,
}

impl ReplyUrl {
    fn new(hostname: &[u8], ends: Ends, account: Arc<Account>, passes: Arc<Passes>) -> Self {
        let is_name = |name: &&str| {
            name.len() < 256
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        };
        let host = str::from_utf8(hostname).ok().filter(is_name).filter(|name| !name.is_empty());
        let host_and_port =
            host.map_or(ends.local.to_string(), |host| format!("{host}:{}", ends.local.port()));
        let scheme = if ends.is_secure { "amqps" } else { "amqp" };
        Self { scheme, host_and_port, account, passes, pass: OnceLock::new() }
    }

    pub fn of(&self, address: &[u8]) -> Vec<u8> {
        let login = if self.account.name.is_empty() {
            String::new()
        } else {
            format!("{PASS_USER}:{}@", self.pass())
        };
        [format!("{}://{login}{}/", self.scheme, self.host_and_port).as_bytes(), address].concat()
    }

    fn pass(&self) -> &str {
        self.pass.get_or_init(|| {
            let pass = random_token();
            self.passes.0.lock().insert(pass.clone(), self.account.clone());
            pass
        })
    }
}

impl Drop for ReplyUrl {
    fn drop(&mut self) {
        self.pass.get().map(|pass| self.passes.0.lock().remove(pass));
    }
}

pub fn random_token() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    format!("{:032x}", u128::from_ne_bytes(bytes))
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
                let broker = &listener.context.broker;
                let max_message_size = broker.limits().max_payload as usize + ENVELOPE_BYTES;
                let hello = Hello {
                    protocol: "amqp",
                    address: ends.remote.to_string(),
                    name: String::from_utf8_lossy(open.container).into(),
                    reply_tag: Some(Tag::new()),
                    ..Hello::default()
                };
                let logged_in = LoggedIn {
                    client: broker.connect(Arc::clone(account), hello),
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
    if user == PASS_USER
        && let Some(account) = listener.passes.0.lock().get(password)
    {
        return Ok(account.clone());
    }
    let account = listener.context.broker.login(user, password, &ends.remote.to_string()).await;
    account.map_err(|refused| Fault::new(Condition::Unauthorized, refused.to_string()))
}
