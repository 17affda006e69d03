//! Finding a broker, and logging in to it.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::settings::{Server, Settings};
use crate::wire::{self, Frame, Info};

/// For a server to accept and greet. A machine that is down may never say so.
const GREETING_TIME: Duration = Duration::from_secs(2);
/// For TLS and the login. A broker that has restarted checks everyone's password at once.
const LOGIN_TIME: Duration = Duration::from_secs(30);
const MAX_ADVERTISED: usize = 256;

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// A broker's refusal of the login or of the options, which trying again will not mend.
#[derive(Debug)]
pub struct Refused(String);

impl std::fmt::Display for Refused {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "refused: {}", self.0)
    }
}

impl std::error::Error for Refused {}

pub struct Session {
    pub server: Server,
    pub stream: Box<dyn Stream>,
    /// What came after the login's answer.
    pub input: Vec<u8>,
    pub max_payload: usize,
}

pub struct Dialer {
    pub settings: Settings,
    advertised: RefCell<Vec<Server>>,
    /// Made when first needed, as a system may have no authorities and need none.
    tls: OnceCell<TlsConnector>,
}

impl Dialer {
    pub fn new(settings: Settings) -> Result<Self> {
        let dialer = Self { settings, advertised: RefCell::default(), tls: OnceCell::new() };
        if dialer.settings.requires_tls {
            dialer.tls()?;
        }
        Ok(dialer)
    }

    fn tls(&self) -> Result<&TlsConnector> {
        if let Some(tls) = self.tls.get() {
            return Ok(tls);
        }
        let tls = connector(&self.settings)?;
        Ok(self.tls.get_or_init(|| tls))
    }

    /// The servers in the order to try them. The one that was `lost` comes last.
    pub fn servers(&self, lost: Option<&Server>) -> Vec<Server> {
        let mut servers = self.settings.servers.clone();
        let is_listed = |server: &Server| {
            let mut listed = self.settings.servers.iter();
            listed.any(|listed| listed.host == server.host && listed.port == server.port)
        };
        servers
            .extend(self.advertised.borrow().iter().filter(|server| !is_listed(server)).cloned());
        servers.sort_by_key(|server| Some(server) == lost);
        servers
    }

    /// Notes the servers that `teller` advertises. Those of earlier INFOs are kept behind them, since
    /// a node that is down is not advertised, and may be the first to come back.
    pub fn learn(&self, teller: &Server, info: &Info) {
        let urls = info.connect_urls.iter().take(MAX_ADVERTISED);
        let mut servers: Vec<_> = urls.filter_map(|url| teller.advertised(url)).collect();
        let mut earlier = self.advertised.take();
        earlier.retain(|known| !servers.contains(known));
        servers.append(&mut earlier);
        servers.truncate(MAX_ADVERTISED);
        self.advertised.replace(servers);
    }

    pub async fn dial(&self, server: &Server) -> Result<Session> {
        let greeting = tokio::time::timeout(GREETING_TIME, greet(server));
        let (socket, info) = greeting.await.context("no greeting")??;
        ensure!(info.openmama >= wire::VERSION, "not a Tickwell broker that serves this bridge");
        ensure!(!info.is_draining, "it is draining");
        let login = tokio::time::timeout(LOGIN_TIME, self.log_in(server, socket, &info));
        let session = login.await.context("no answer to the login")??;
        self.learn(server, &info);
        Ok(session)
    }

    async fn log_in(&self, server: &Server, socket: TcpStream, info: &Info) -> Result<Session> {
        let mut stream: Box<dyn Stream> = if info.tls_required {
            let name = ServerName::try_from(server.certified_name.clone())?;
            Box::new(self.tls()?.connect(name, socket).await.context("TLS")?)
        } else {
            ensure!(!self.settings.requires_tls, "it offers no TLS");
            Box::new(socket)
        };
        let Settings { name, user, password, token, options, .. } = &self.settings;
        let connect = json!({
            "verbose": false, "protocol": 1, "name": format!("OpenMAMA transport {name}"),
            "user": user, "pass": password, "auth_token": token,
            "openmama": {"version": wire::VERSION, "options": options},
        });
        stream.write_all(format!("CONNECT {connect}\r\nPING\r\n").as_bytes()).await?;
        stream.flush().await?;
        let mut input = Vec::new();
        loop {
            match read_control(&mut stream, &mut input).await? {
                Frame::Pong => break,
                Frame::Info(info) => self.learn(server, &info),
                Frame::Error(text) if is_final(&text) => bail!(Refused(text)),
                Frame::Error(text) => bail!(text),
                Frame::Ping | Frame::Message(_) => {}
            }
        }
        Ok(Session { server: server.clone(), stream, input, max_payload: info.max_payload })
    }
}

fn is_final(error: &str) -> bool {
    error == "Authorization Violation" || error.starts_with("Invalid Options")
}

async fn greet(server: &Server) -> Result<(TcpStream, Info)> {
    let mut socket = TcpStream::connect((server.host.as_str(), server.port)).await?;
    socket.set_nodelay(true)?;
    match read_control(&mut socket, &mut Vec::new()).await? {
        Frame::Info(info) => Ok((socket, info)),
        _ => bail!("the server sent no INFO"),
    }
}

/// Reads a frame that is not a message.
async fn read_control(stream: &mut impl Stream, input: &mut Vec<u8>) -> Result<Frame<'static>> {
    loop {
        let mut rest = &input[..];
        let frame = match wire::take_frame(&mut rest)? {
            Some(Frame::Message(_)) => bail!("the server sent a message before the login"),
            Some(Frame::Info(info)) => Frame::Info(info),
            Some(Frame::Ping) => Frame::Ping,
            Some(Frame::Pong) => Frame::Pong,
            Some(Frame::Error(text)) => Frame::Error(text),
            None => {
                ensure!(stream.read_buf(input).await? > 0, "the server closed the connection");
                continue;
            }
        };
        input.drain(..input.len() - rest.len());
        return Ok(frame);
    }
}

fn connector(settings: &Settings) -> Result<TlsConnector> {
    let mut authorities = RootCertStore::empty();
    match &settings.ca {
        Some(path) => {
            let certificates = CertificateDer::pem_file_iter(path);
            let certificates = certificates.with_context(|| format!("ca: cannot read {path:?}"))?;
            authorities.add_parsable_certificates(certificates.flatten());
            ensure!(!authorities.is_empty(), "ca: {path:?} holds no certificate in PEM form");
        }
        None => {
            authorities.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
    }
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?;
    let config = builder.with_root_certificates(authorities).with_no_client_auth();
    Ok(Arc::new(config).into())
}
