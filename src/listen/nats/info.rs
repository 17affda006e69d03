//! The INFO that a connection is greeted with, and those that follow when the cluster changes.

use std::net::SocketAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::broker::{Broker, Connection, Vpn};
use crate::clock::{self, Millis};

/// A client that has sent no PING this long after its login is not going to.
const HANDSHAKE_MS: Millis = 250;

/// What one connection is told of itself.
pub struct Greeting {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub client_id: u64,
    /// What a client with an nkey signs. Empty when there are no users.
    pub nonce: String,
    pub auth_required: bool,
    pub tls_required: bool,
    /// `None` on a WebSocket, as these are addresses of NATS listeners.
    pub connect_urls: Option<Vec<String>>,
}

impl Greeting {
    pub fn new(broker: &Broker, local: SocketAddr, peer: SocketAddr) -> Self {
        Self {
            local,
            peer,
            client_id: Connection::next_id(),
            nonce: if broker.has_users() { new_nonce() } else { String::new() },
            auth_required: broker.requires_login(),
            tls_required: false,
            connect_urls: None,
        }
    }

    pub fn info(&self, broker: &Broker) -> Value {
        let name = &broker.resources.node_name;
        let mut info = json!({
            "server_id": name, "server_name": name, "version": env!("CARGO_PKG_VERSION"), "proto": 1,
            // The version of Go that built the server, without which some clients do not connect.
            "go": "rust",
            "host": self.local.ip().to_canonical(), "port": self.local.port(),
            "headers": true, "openmama": super::mama::VERSION, "max_payload": broker.limits().max_payload,
            "client_id": self.client_id, "client_ip": self.peer.ip().to_canonical(),
            "auth_required": self.auth_required, "tls_required": self.tls_required,
        });
        if let Some(urls) = self.connect_urls.as_ref().filter(|urls| !urls.is_empty()) {
            info["connect_urls"] = json!(urls);
        }
        if !self.nonce.is_empty() {
            info["nonce"] = self.nonce.as_str().into();
        }
        info
    }

    pub fn line(&self, broker: &Broker) -> String {
        format!("INFO {}\r\n", self.info(broker))
    }
}

/// Tells a client of the other nodes as they come and go, and that this one is going.
pub struct Informer<'a> {
    greeting: &'a Greeting,
    vpn: Arc<Vpn>,
    news: Option<u64>,
    told: (Option<Vec<String>>, bool),
    logged_in: Millis,
}

impl<'a> Informer<'a> {
    pub fn new(greeting: &'a Greeting, vpn: Arc<Vpn>) -> Self {
        let told = (greeting.connect_urls.clone(), false);
        Self { greeting, vpn, news: None, told, logged_in: clock::now() }
    }

    /// The INFO that is due. Stock clients expect nothing between their CONNECT and the first PONG.
    #[inline]
    pub fn line(&mut self, broker: &Broker, has_pinged: bool) -> Option<String> {
        let news = Some(self.vpn.news());
        if news == self.news || (!has_pinged && clock::now() < self.logged_in + HANDSHAKE_MS) {
            return None;
        }
        self.news = news;
        let urls = self.greeting.connect_urls.as_ref().map(|_| self.vpn.neighbours());
        let state = (urls, broker.resources.draining.is_cancelled());
        if state == self.told {
            return None;
        }
        let mut info = self.greeting.info(broker);
        if let Some(urls) = &state.0 {
            info["connect_urls"] = json!(urls);
        }
        if state.1 {
            info["ldm"] = true.into();
        }
        self.told = state;
        Some(format!("INFO {info}\r\n"))
    }
}

fn new_nonce() -> String {
    let mut bytes = [0; 18];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}
