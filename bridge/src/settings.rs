//! A transport's properties: `mama.tickwell.transport.NAME.*`.

use std::fmt;

use anyhow::{Context, Result, ensure};
use url::{Host, Url};

const DEFAULT_URL: &str = "nats://127.0.0.1:4222";
const DEFAULT_PORT: u16 = 4222;

pub struct Settings {
    pub name: String,
    pub servers: Vec<Server>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub token: Option<String>,
    /// A PEM file of the authorities that vouch for the brokers. Without it, the system's do.
    pub ca: Option<String>,
    pub requires_tls: bool,
    /// Such as `conflate`. The broker reads them.
    pub options: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub host: String,
    pub port: u16,
    /// The name that its certificate must have.
    pub certified_name: String,
}

impl Settings {
    pub fn read(name: &str, property: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let key = |key: &str| format!("mama.tickwell.transport.{name}.{key}");
        let value = |name: &str| property(&key(name)).filter(|value| !value.is_empty());
        let list = value("url").unwrap_or_else(|| DEFAULT_URL.into());
        let urls = list.split(',').map(str::trim).filter(|url| !url.is_empty()).map(parse_url);
        let urls: Vec<Url> = urls.collect::<Result<_>>().with_context(|| key("url"))?;
        ensure!(!urls.is_empty(), "{} names no broker", key("url"));
        let ca = value("ca");
        Ok(Self {
            name: name.into(),
            servers: urls.iter().map(Server::at).collect(),
            user: value("user"),
            password: value("password"),
            token: value("token"),
            requires_tls: ca.is_some() || urls.iter().any(|url| url.scheme() == "tls"),
            ca,
            options: value("options").unwrap_or_default(),
        })
    }
}

/// An error does not repeat the URL, which may hold a password.
fn parse_url(text: &str) -> Result<Url> {
    let url = if text.contains("://") { text.parse() } else { format!("nats://{text}").parse() };
    let url: Url = url.context("expected nats://HOST:PORT")?;
    let is_nats = matches!(url.scheme(), "nats" | "tls") && url.has_host();
    ensure!(is_nats, "expected nats://HOST:PORT or tls://HOST:PORT");
    let has_login = !url.username().is_empty() || url.password().is_some();
    ensure!(!has_login, "the login belongs in the properties .user and .password");
    Ok(url)
}

impl Server {
    fn at(url: &Url) -> Self {
        let host = match url.host() {
            Some(Host::Ipv6(address)) => address.to_string(),
            _ => url.host_str().unwrap_or_default().into(),
        };
        Self { certified_name: host.clone(), host, port: url.port().unwrap_or(DEFAULT_PORT) }
    }

    /// A server that this one advertises. Certificates seldom list addresses, so a server that is
    /// advertised by its address must have this one's name, as with other NATS clients.
    pub fn advertised(&self, text: &str) -> Option<Self> {
        let is_address = |host: &str| host.parse::<std::net::IpAddr>().is_ok();
        let mut server = Self::at(&parse_url(text).ok()?);
        if is_address(&server.host) && !is_address(&self.certified_name) {
            server.certified_name.clone_from(&self.certified_name);
        }
        Some(server)
    }
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_url(url: &str) -> Result<Settings> {
        Settings::read("t", |key| (key == "mama.tickwell.transport.t.url").then(|| url.into()))
    }

    #[test]
    fn urls_are_read_as_people_write_them() {
        let settings = with_url("NATS://a:1, b ,tls://[::1]:3,").unwrap();
        let servers: Vec<_> = settings.servers.iter().map(|s| (&s.host[..], s.port)).collect();
        assert_eq!(servers, [("a", 1), ("b", 4222), ("::1", 3)]);
        assert!(settings.requires_tls);
        assert_eq!(with_url("").unwrap().servers[0].to_string(), "127.0.0.1:4222");
    }

    #[test]
    fn a_bad_url_names_its_key_and_not_its_password() {
        for url in ["amqp://a:5672", "nats://a:port", "nats://me:secret@a", ","] {
            let error = format!("{:#}", with_url(url).err().unwrap());
            assert!(error.contains("transport.t.url") && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn a_server_advertised_by_address_has_the_name_of_the_one_that_told_of_it() {
        let told_by = &with_url("md.example").unwrap().servers[0];
        assert_eq!(told_by.advertised("10.0.0.8:4222").unwrap().certified_name, "md.example");
        assert_eq!(told_by.advertised("b.example:4222").unwrap().certified_name, "b.example");
    }
}
