//! Users, rights, VPNs, TLS and limits.

mod limits;
mod login;
mod operators;
mod reload;
mod rights;
mod surroundings;
pub mod tls;
mod voice;
mod ways_in;

use std::path::Path;
use std::process::Command;

use argon2::password_hash::PasswordHasher;
use argon2::{Algorithm, Argon2, Params, Version};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::{Broker, Client, Frame, Message, PATIENCE, Process, repository};

pub fn password(user: &str) -> String {
    format!("hush-{user}-7")
}

/// The cheapest hash that there is, since these tests log in often in a debug build.
fn hash(password: &str) -> String {
    let hasher =
        Argon2::new(Algorithm::Argon2id, Version::V0x13, Params::new(8, 1, 1, None).unwrap());
    hasher.hash_password(password.as_bytes()).unwrap().to_string()
}

/// A user's table, with more `settings` in it.
pub fn user(name: &str, settings: &str) -> String {
    format!("[users.{name}]\npassword = '{}'\n{settings}\n", hash(&password(name)))
}

/// A broker with one user of each kind.
fn desk() -> Broker {
    Broker::start(&desk_settings())
}

fn desk_settings() -> String {
    let tables = [
        user("admin", "admin = true"),
        user("trader", ""),
        user("reader", "publish = []\nsubscribe = ['md.open.>', '_INBOX.>']"),
        user("writer", "publish = ['md.open.>']\nsubscribe = ['_INBOX.>']"),
        user("outsider", "vpn = 'other'\nadmin = true"),
        "[cache.md]\nhistory = '1h'\n[vpn.other.cache.md]\nhistory = '1h'".into(),
    ];
    tables.concat()
}

#[track_caller]
pub fn login(broker: &Broker, user: &str) -> Client {
    Client::login(broker.nats(), user, &password(user))
}

pub fn image(text: &str) -> String {
    json!({"MdMsgType": "INITIAL", "MdSeqNum": 1, "wSymbol": text}).to_string()
}

/// Sends `commands`, and gives the messages and errors that come before the answer to a PING.
#[track_caller]
pub fn exchange(client: &mut Client, commands: &str) -> (Vec<Message>, Vec<String>) {
    client.send(format!("{commands}PING\r\n"));
    let (mut messages, mut errors) = (Vec::new(), Vec::new());
    loop {
        match client.frame() {
            Frame::Message(message) => messages.push(message),
            Frame::Error(text) => errors.push(text),
            Frame::Pong | Frame::Closed => return (messages, errors),
            _ => {}
        }
    }
}

fn publication(subject: &str, reply: &str, payload: &str) -> String {
    format!("PUB {subject} {reply} {}\r\n{payload}\r\n", payload.len())
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// The status and body of a request with these headers.
#[track_caller]
fn http_with(broker: &Broker, method: &str, path: &str, headers: &[(&str, &str)]) -> (u16, String) {
    let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
    let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
    let request = ureq::http::Request::builder()
        .method(method)
        .uri(format!("http://{}{path}", broker.http()));
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let mut response = agent.run(request.body("").unwrap()).unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

#[track_caller]
pub fn http(broker: &Broker, user: &str, method: &str, path: &str) -> (u16, String) {
    http_with(broker, method, path, &[("Authorization", &basic(user, &password(user)))])
}

/// Starts `proton_client.py`, which says what its arguments are.
pub fn proton(broker: &Broker, login: (&str, &str), ca: Option<&Path>, action: &[&str]) -> Process {
    let mut command = Command::new("/usr/bin/python3");
    command.arg(repository("tests/it/access/proton_client.py"));
    command.args([&broker.amqp().port().to_string(), login.0, login.1]);
    Process::spawn(command.arg(ca.unwrap_or(Path::new(""))).args(action))
}
