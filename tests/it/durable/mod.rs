//! Persistent messages and durable subscriptions.

mod crash;
mod delivery;
mod fixture;
mod queues;
mod storage;
pub mod work;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Broker, Client, Message, PERSISTENT};

/// Subscribes with these options and pattern, and takes the `start` event.
#[track_caller]
pub fn attach(broker: &Broker, options_and_pattern: &str) -> Client {
    let mut client = broker.client();
    client.subscribe(&format!("$SUB.{options_and_pattern}"));
    let first = client.message();
    assert_eq!(first.event().as_deref(), Some("start"), "{first:?}");
    client
}

/// Ends a client's only subscription, and waits until the broker has seen that.
#[track_caller]
pub fn leave(mut client: Client) {
    client.unsubscribe("1");
    client.flush();
}

/// Makes a durable whose subscriber is away.
#[track_caller]
pub fn create(broker: &Broker, name: &str, pattern: &str) {
    leave(attach(broker, &format!("durable={name}.{pattern}")));
}

/// The broker's answer to one persistent message.
#[track_caller]
pub fn persist(client: &mut Client, subject: &str, payload: impl AsRef<[u8]>) -> Value {
    client.request_with(subject, PERSISTENT, payload).json()
}

/// Publishes without waiting, then requires each to be confirmed for one durable.
#[track_caller]
pub fn persist_all(broker: &Broker, subject: &str, payloads: &[impl AsRef<[u8]>]) {
    let mut client = broker.client();
    client.subscribe("_INBOX.confirmed");
    for payload in payloads {
        client.publish_with(subject, Some("_INBOX.confirmed"), PERSISTENT, payload);
    }
    for _ in payloads {
        assert_eq!(client.message().json(), json!({"ok": true, "durables": 1}));
    }
}

pub fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn is_flagged(message: &Message) -> bool {
    message.header("Tickwell-Redelivered") == Some("true")
}

#[track_caller]
pub fn acknowledge(client: &mut Client, message: &Message) {
    client.publish(message.reply.as_deref().unwrap(), "");
}

/// Takes and acknowledges all that a subscriber is owed, up to a plain message that this sends on
/// `subject`. A repeat is given with a `*` after it, and an event as its JSON.
#[track_caller]
pub fn drain(client: &mut Client, subject: &str) -> Vec<String> {
    client.publish(subject, "the end");
    let mut got = Vec::new();
    loop {
        let message = client.message();
        if message.event().is_none() {
            acknowledge(client, &message);
        }
        if message.text() == "the end" {
            client.flush();
            return got;
        }
        got.push(format!("{}{}", message.text(), if is_flagged(&message) { "*" } else { "" }));
    }
}

/// Everything under `dir`, folders too.
pub fn tree(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| tree(&path).into_iter().chain([path])).collect()
}
