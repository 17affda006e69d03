//! Reaching a nats-server: TCP, TLS and the login.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::percent_decode_str;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::protocol::{self, Operation, Parsed};
use crate::server_url::ServerUrl;
use crate::settings;

const RETRY_STEP: Duration = Duration::from_millis(50);
const MAX_RETRY_STEPS: u32 = 10;
const MAX_GREETING: usize = 64 << 10;

pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// What is needed of a server's `INFO`.
#[derive(Deserialize)]
pub struct Info {
    pub max_payload: usize,
    #[serde(default)]
    pub jetstream: bool,
    #[serde(default)]
    pub version: String,
    /// It is in its lame duck mode, and will soon close its connections.
    #[serde(default)]
    pub ldm: bool,
    #[serde(default)]
    headers: bool,
    #[serde(default)]
    tls_required: bool,
    #[serde(default)]
    nonce: String,
}

#[derive(Clone)]
pub struct Dialer {
    /// Whether its connections get the messages that they publish themselves.
    pub echoes: bool,
    settings: settings::Bus,
    servers: Vec<ServerUrl>,
    /// The index of the server that is tried next.
    next: usize,
    name: String,
}

impl Dialer {
    /// `name` is what the servers' monitoring shows.
    pub fn new(settings: &settings::Bus, name: String) -> anyhow::Result<Self> {
        let servers = settings.servers.iter().map(|url| url.0.parse().ok());
        let servers: Vec<ServerUrl> =
            servers.collect::<Option<_>>().context("bus.servers: expected URLs")?;
        // Files are read again for each connection, so that they can be renewed.
        settings.credentials.as_deref().map(Credentials::read).transpose()?;
        settings.nkey.as_deref().map(read_nkey).transpose()?;
        // Nodes with the same list spread over its servers.
        let next = fastrand::usize(..servers.len().max(1));
        Ok(Self { echoes: false, settings: settings.clone(), servers, next, name })
    }

    /// Tries each server once, after a pause that grows with the `failures` before. Returns the
    /// stream and the server's word on itself, or the last error.
    pub async fn connect(&mut self, failures: u32) -> anyhow::Result<(Stream, Info)> {
        tokio::time::sleep(RETRY_STEP * failures.min(MAX_RETRY_STEPS)).await;
        let mut result = Err(anyhow!("no server is listed"));
        for _ in 0..self.servers.len() {
            self.next = (self.next + 1) % self.servers.len();
            result = self.connect_to(&self.servers[self.next]).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Keeps trying for a server that is not in its lame duck mode, in the background.
    pub fn find_another(&self) -> AbortOnDropHandle<(Stream, Info)> {
        let mut dialer = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut failures = 0;
            loop {
                match dialer.connect(failures).await {
                    Ok((stream, info)) if !info.ldm => return (stream, info),
                    _ => failures = failures.saturating_add(1),
                }
            }
        }))
    }

    async fn connect_to(&self, server: &ServerUrl) -> anyhow::Result<(Stream, Info)> {
        let mut result = Err(anyhow!("the server's name has no address"));
        for address in tokio::net::lookup_host((server.host(), server.port())).await? {
            let attempt = async { self.log_in(server, TcpStream::connect(address).await?).await };
            let attempt = tokio::time::timeout(self.settings.connect_timeout, attempt).await;
            result = attempt.unwrap_or_else(|_| Err(anyhow!("timed out")));
            if result.is_ok() {
                break;
            }
        }
        result
    }

    async fn log_in(&self, server: &ServerUrl, tcp: TcpStream) -> anyhow::Result<(Stream, Info)> {
        tcp.set_nodelay(true)?;
        let mut stream = Stream::Left(tcp);
        let line = read_line(&mut stream).await?;
        let Parsed::Whole(Operation::Info(info), _) = protocol::parse(&line)? else {
            bail!(protocol::Malformed);
        };
        let info: Info = serde_json::from_slice(info).or(Err(protocol::Malformed))?;
        ensure!(info.headers, "the server does not carry headers");
        let settings::Bus { tls_ca, tls_cert, .. } = &self.settings;
        let asks_for_tls = self.servers.iter().any(ServerUrl::asks_for_tls);
        let uses_tls = info.tls_required || asks_for_tls || tls_ca.is_some() || tls_cert.is_some();
        let mut stream = match stream {
            Stream::Left(tcp) if uses_tls => {
                let name = ServerName::try_from(server.host().to_owned())?;
                let connector = TlsConnector::from(Arc::new(self.tls()?));
                Stream::Right(Box::new(connector.connect(name, tcp).await.context("TLS")?))
            }
            plain => plain,
        };
        let hello = self.hello(&info, uses_tls)?;
        stream.write_all(format!("CONNECT {hello}\r\nPING\r\n").as_bytes()).await?;
        stream.flush().await?;
        loop {
            match protocol::parse(&read_line(&mut stream).await?)? {
                Parsed::Whole(Operation::Pong, _) => return Ok((stream, info)),
                Parsed::Whole(Operation::Error(text), _) => {
                    bail!("{}", String::from_utf8_lossy(text).trim_matches('\'').to_lowercase())
                }
                _ => {}
            }
        }
    }

    /// The body of `CONNECT`.
    fn hello(&self, info: &Info, uses_tls: bool) -> anyhow::Result<Value> {
        let mut hello = json!({
            "name": self.name,
            "lang": "rust",
            "version": env!("CARGO_PKG_VERSION"),
            "protocol": 1,
            "verbose": false,
            "pedantic": false,
            "echo": self.echoes,
            "headers": true,
            "no_responders": true,
            "tls_required": uses_tls,
        });
        let decode = |text| json!(percent_decode_str(text).decode_utf8_lossy());
        let in_url = self.servers.iter().find_map(ServerUrl::login);
        match (&self.settings.user, &self.settings.password, in_url) {
            (Some(user), Some(password), _) => {
                hello["user"] = json!(user);
                hello["pass"] = json!(password.0);
            }
            (.., Some((user, Some(password)))) => {
                hello["user"] = decode(user);
                hello["pass"] = decode(password);
            }
            (.., Some((token, None))) => hello["auth_token"] = decode(token),
            _ => {}
        }
        if let Some(token) = &self.settings.token {
            hello["auth_token"] = json!(token.0);
        }
        if let Some(path) = &self.settings.credentials {
            let Credentials { jwt, key } = Credentials::read(path)?;
            hello["jwt"] = json!(jwt);
            hello["sig"] = json!(BASE64_URL_SAFE_NO_PAD.encode(key.sign(info.nonce.as_bytes())?));
        }
        if let Some(path) = &self.settings.nkey {
            let key = read_nkey(path)?;
            hello["nkey"] = json!(key.public_key());
            hello["sig"] = json!(BASE64_URL_SAFE_NO_PAD.encode(key.sign(info.nonce.as_bytes())?));
        }
        Ok(hello)
    }

    fn tls(&self) -> anyhow::Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.settings.tls_ca {
            Some(path) => certificates("tls_ca", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
        let provider = rustls::crypto::ring::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into());
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let (Some(cert), Some(key)) = (&self.settings.tls_cert, &self.settings.tls_key) else {
            return Ok(builder.with_no_client_auth());
        };
        // The parser's own words are left out, as they may quote the key.
        let no_key = |_| anyhow!("bus.tls_key: cannot read a key in PEM form from {key:?}");
        let key = PrivateKeyDer::from_pem_file(key).map_err(no_key)?;
        Ok(builder.with_client_auth_cert(certificates("tls_cert", cert)?, key)?)
    }
}

fn read_nkey(path: &Path) -> anyhow::Result<nkeys::KeyPair> {
    Ok(nkeys::KeyPair::from_seed(&crate::nkey::read_seed(path).context("bus.nkey")?)?)
}

fn certificates(key: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let read = read.ok().filter(|certificates| !certificates.is_empty());
    read.with_context(|| format!("bus.{key}: cannot read a certificate in PEM form from {path:?}"))
}

/// Reads a byte at a time, so that nothing behind the line is taken from TLS or from the link.
async fn read_line(stream: &mut Stream) -> anyhow::Result<Vec<u8>> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        ensure!(line.len() < MAX_GREETING, protocol::Malformed);
        line.push(stream.read_u8().await.context("the server closed the connection")?);
    }
    Ok(line)
}

/// A `.creds` file: a user's JWT and then its seed, each on the line after a `BEGIN` line.
struct Credentials {
    jwt: String,
    key: nkeys::KeyPair,
}

impl Credentials {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let parse = |text: String| {
            let lines: Vec<_> = text.lines().map(str::trim).filter(|l| !l.is_empty()).collect();
            let begins = |line: &str| line.contains("---") && line.contains("BEGIN");
            let mut values = lines.array_windows().filter(|[line, _]| begins(line));
            let [_, jwt] = values.next().context("it holds no JWT")?;
            let [_, seed] = values.next().context("it holds no seed")?;
            let key = nkeys::KeyPair::from_seed(seed).ok().context("its seed is malformed")?;
            Ok(Self { jwt: (*jwt).to_owned(), key })
        };
        let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
        text.and_then(parse).with_context(|| format!("bus.credentials: cannot use {path:?}"))
    }
}

/// With nothing to write it flushes, as TLS may hold bytes back, and returns zero.
pub async fn write(writer: &mut (impl AsyncWrite + Unpin), output: &[u8]) -> io::Result<usize> {
    if output.is_empty() {
        return writer.flush().await.map(|()| 0);
    }
    match writer.write(output).await? {
        0 => Err(io::ErrorKind::WriteZero.into()),
        written => Ok(written),
    }
}
