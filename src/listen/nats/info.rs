//! The INFO that a connection is greeted with.

use std::net::SocketAddr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::broker::{Broker, Connection};

/// What one connection is told of itself.
pub struct Greeting {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub client_id: u64,
    /// What a client with an nkey signs. Empty when there are no users.
    pub nonce: String,
    pub auth_required: bool,
    pub tls_required: bool,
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
        }
    }

    pub fn info(&self, broker: &Broker) -> Value {
        let name = &broker.resources.node_name;
        let mut info = json!({
            "server_id": name, "server_name": name, "version": env!("CARGO_PKG_VERSION"), "proto": 1,
            // The version of Go that built the server, without which some clients do not connect.
            "go": "rust",
            "host": self.local.ip().to_canonical(), "port": self.local.port(),
            "headers": true, "max_payload": broker.limits().max_payload,
            "client_id": self.client_id, "client_ip": self.peer.ip().to_canonical(),
            "auth_required": self.auth_required, "tls_required": self.tls_required,
        });
        if !self.nonce.is_empty() {
            info["nonce"] = self.nonce.as_str().into();
        }
        info
    }

    pub fn line(&self, broker: &Broker) -> String {
        format!("INFO {}\r\n", self.info(broker))
    }
}

fn new_nonce() -> String {
    let mut bytes = [0; 18];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}
