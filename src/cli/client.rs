//! The connection that every client command makes.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_nats::{
    Client, ConnectErrorKind, ConnectOptions, Event, Message, Request, RequestErrorKind, ServerAddr,
};
use futures_util::StreamExt;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::moment::{BadMoment, Moment};
use crate::{nkey, subject};

pub const DEFAULT_SERVER: &str = "nats://127.0.0.1:4222";
/// Messages that the library holds for a subscription before it drops some. The commands run on
/// one thread and print as they read, so a slow pipe stops the socket long before this.
const LIBRARY_BACKLOG: usize = 1 << 22;

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The broker, or several with commas between; tls://HOST:PORT insists on TLS
    #[arg(short, long, global = true, value_name = "URL")]
    #[arg(env = "TICKWELL_SERVER", hide_env_values = true)]
    #[arg(default_value = DEFAULT_SERVER)]
    server: String,
    /// The user to log in as
    #[arg(long, global = true, env = "TICKWELL_USER", hide_env_values = true)]
    user: Option<String>,
    /// The user's password. Prefer the variable: other users can see a command line
    #[arg(long, global = true, env = "TICKWELL_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    /// Log in with this token. Prefer the variable, as for a password
    #[arg(long, global = true, env = "TICKWELL_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Log in with the nkey whose seed is in this file
    #[arg(long, global = true, value_name = "FILE", env = "TICKWELL_NKEY", hide_env_values = true)]
    nkey: Option<PathBuf>,
    /// Start TLS before the broker's INFO, as its tls.handshake_first asks
    #[arg(long, global = true, env = "TICKWELL_TLS_FIRST", hide_env_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    tls_first: bool,
    /// Use TLS, and trust the authority in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "TICKWELL_CA", hide_env_values = true)]
    ca: Option<PathBuf>,
    /// The longest wait for the connection, and for an answer to a request
    #[arg(long, global = true, value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

impl Connection {
    /// An anonymous connection to a broker in this process.
    pub fn local(server: String) -> Self {
        Self { server, timeout: Duration::from_secs(30), ..Self::default() }
    }

    /// Connects under `name`, which the broker lists with the sessions.
    pub async fn open(&self, name: &str) -> Result<(Client, Watch)> {
        let addresses = self.server.split(',').map(|url| url.trim().parse());
        let addresses: Vec<ServerAddr> = addresses.collect::<Result<_, _>>().context("--server")?;
        let (sender, events) = mpsc::channel(64);
        let mut options = ConnectOptions::new()
            .name(name)
            .retain_servers_order()
            .require_tls(addresses.iter().any(ServerAddr::tls_required))
            .subscription_capacity(LIBRARY_BACKLOG)
            .connection_timeout(self.timeout)
            .request_timeout(Some(self.timeout))
            .event_callback(move |event| {
                let sender = sender.clone();
                async move { drop(sender.send(event).await) }
            });
        options = self.with_login(options, &addresses[0])?;
        if self.tls_first {
            options = options.tls_first();
        }
        if let Some(ca) = &self.ca {
            std::fs::File::open(ca).with_context(|| format!("--ca {}", ca.display()))?;
            options = options.add_root_certificates(ca.clone()).require_tls(true);
        }
        let places: Vec<_> =
            addresses.iter().map(|at| format!("{}:{}", at.host(), at.port())).collect();
        let place = places.join(" or ");
        let client = options.connect(addresses).await.map_err(|error| match error.kind() {
            ConnectErrorKind::AuthorizationViolation => {
                anyhow!("{place} refused the login; check --user and the password, the token or the nkey")
            }
            _ => anyhow!("cannot connect to {place}: {error}"),
        })?;
        Ok((client, Watch { events }))
    }

    fn with_login(&self, options: ConnectOptions, address: &ServerAddr) -> Result<ConnectOptions> {
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = self.user.clone().or(address.username().map(decoded));
        let password = self.password.clone().or(address.password().map(decoded));
        Ok(match (user.zip(password), &self.token, &self.nkey) {
            (Some((user, password)), None, None) => options.user_and_password(user, password),
            (None, Some(token), None) => options.token(token.clone()),
            (None, None, Some(file)) => options.nkey(nkey::read_seed(file).context("--nkey")?),
            (None, None, None) if self.user.is_some() => {
                bail!("--user needs a password, in TICKWELL_PASSWORD or --password")
            }
            // NATS clients read a URL's user with no password as a token.
            (None, None, None) => match address.username() {
                Some(token) => options.token(decoded(token)),
                None => options,
            },
            _ => bail!(
                "give one of a password, --token and --nkey; the TICKWELL_ variables count too"
            ),
        })
    }
}

/// The news that the library gives aside from any call: refusals and a lost connection.
pub struct Watch {
    events: mpsc::Receiver<Event>,
}

impl Watch {
    pub async fn event(&mut self) -> Event {
        self.events.recv().await.unwrap_or(Event::Closed)
    }

    /// Runs `work` until it ends, the broker refuses something, or the connection is lost.
    pub async fn guard<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let trouble = async {
            loop {
                check(self.event().await)?;
            }
        };
        tokio::select! {
            biased;
            error = trouble => error,
            result = work => result,
        }
    }

    /// Closes the connection once the broker has acted on all that was sent, refusing none of it.
    pub async fn finish(&mut self, client: &Client) -> Result<()> {
        let inbox = client.new_inbox();
        match self.guard(round_trip(client, &inbox)).await {
            // Refusals come in order, so that of the probe proves as much as its answer.
            Err(error) if error.to_string().contains(&inbox) => return Ok(()),
            other => other?,
        }
        // An earlier refusal may still be in the library's queue; this event goes in behind it.
        client.drain().await?;
        loop {
            match self.event().await {
                Event::Draining => return Ok(()),
                other => check(other)?,
            }
        }
    }
}

/// Fails on an event after which a command cannot vouch for its work.
pub fn check(event: Event) -> Result<()> {
    match event {
        Event::ServerError(error) => {
            let text = error.to_string();
            // The protocol has only this wording for a request that is refused.
            let is_reading =
                ["\"$GET.", "\"$HISTORY."].iter().any(|request| text.contains(request));
            let hint =
                if is_reading { "; that takes the right to subscribe to the subject" } else { "" };
            bail!("the broker refused: {}{hint}", text.trim_start_matches("nats: "))
        }
        Event::Disconnected | Event::Closed => bail!("lost the connection to the broker"),
        Event::SlowConsumer(_) => bail!("fell behind and dropped messages"),
        _ => Ok(()),
    }
}

/// Returns once the server has read all that was sent before. The library's `flush` waits for no
/// PONG and it offers no PING, so this asks a question. There is no time limit, because the broker
/// may be holding this publisher for a slow subscriber.
pub async fn round_trip(client: &Client, inbox: &str) -> Result<()> {
    let mut answers = client.subscribe(inbox.to_owned()).await?;
    // No subscriber sees a `$GET`, and a plain nats-server answers that nobody listens.
    client.publish_with_reply(format!("$GET.{inbox}"), inbox.to_owned(), "".into()).await?;
    let is_nats_server = client.server_info().go.starts_with("go");
    if is_nats_server {
        if let Ok(Some(_)) = tokio::time::timeout(Duration::from_secs(2), answers.next()).await {
            return Ok(());
        }
        // Somebody there listens to `>`.
        client.publish(inbox.to_owned(), "".into()).await?;
    }
    answers.next().await.context("lost the connection to the broker")?;
    Ok(())
}

/// Sends a request that the broker itself answers.
pub async fn ask(client: &Client, subject: String, request: Request) -> Result<Message> {
    client.send_request(subject.clone(), request).await.map_err(|error| match error.kind() {
        RequestErrorKind::NoResponders => {
            anyhow!("nothing answers {subject}; is the server a Tickwell broker?")
        }
        RequestErrorKind::TimedOut => anyhow!("no answer to {subject} within --timeout"),
        _ => anyhow!("{error}"),
    })
}

/// The JSON of a reply, or the error that it holds.
pub fn answer(reply: &Message) -> Result<Value> {
    let value: Value = serde_json::from_slice(&reply.payload).context("the reply is not JSON")?;
    match value["error"]["message"].as_str() {
        Some(message) => {
            bail!("{message} ({})", value["error"]["code"].as_str().unwrap_or("error"))
        }
        None => Ok(value),
    }
}

pub fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    Some(message.headers.as_ref()?.get(name)?.as_str())
}

/// Parses an argument that must be a subject without wildcards.
pub fn literal(text: &str) -> Result<String, &'static str> {
    let complaint = "a subject is words joined by dots, with no space and no wildcard";
    subject::is_literal(text.as_bytes()).then(|| text.to_owned()).ok_or(complaint)
}

/// Parses an argument that may hold wildcards.
pub fn pattern(text: &str) -> Result<String, &'static str> {
    let complaint =
        "a pattern is words joined by dots, with * for one word and a last > for the rest";
    subject::is_pattern(text.as_bytes()).then(|| text.to_owned()).ok_or(complaint)
}

/// Parses an argument that names a time. The broker reads it again, by its own clock.
pub fn time(text: &str) -> Result<String, BadMoment> {
    text.parse::<Moment>().map(|_| text.to_owned())
}
