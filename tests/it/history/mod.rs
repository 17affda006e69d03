//! History: images as they were, past messages, subscriptions that begin in the past, and exports.

mod asking;
mod export;
mod holes;
mod joining;

use serde_json::{Value, json};

use crate::cache::send;
use crate::support::{Broker, Client, Message};

pub const KEEPS: &str = "[cache.md]\nhistory = '1h'\n";

/// The broker's time: after all that `client` has published, and before all that it publishes next.
/// `subject` is one that history keeps, and that the test has no other use for.
pub fn now_by(client: &mut Client, subject: &str) -> String {
    send(client, subject, "INITIAL", 1, json!({}));
    let image = client.request(&format!("$GET.{subject}"), r#"{"at":"-0s"}"#);
    image.header("Tickwell-Time").unwrap_or_else(|| panic!("{image:?}")).into()
}

pub fn now(client: &mut Client) -> String {
    now_by(client, "md.clock")
}

/// An INITIAL at 1, or else a QUOTE. The price is the number.
fn quote(client: &mut Client, subject: &str, seq: u64) {
    send(
        client,
        subject,
        if seq == 1 { "INITIAL" } else { "QUOTE" },
        seq,
        json!({"wBidPrice": seq}),
    );
}

pub fn at(client: &mut Client, subject: &str, time: &str) -> Message {
    client.request(&format!("$GET.{subject}"), json!({"at": time}).to_string())
}

/// The whole answer, down to its end or its error.
pub fn history(client: &mut Client, subject: &str, question: Value) -> Vec<Message> {
    let sid = client.subscribe("_INBOX.history");
    client.publish_with(
        &format!("$HISTORY.{subject}"),
        Some("_INBOX.history"),
        &[],
        question.to_string(),
    );
    let mut answer = vec![client.message()];
    while let Some(last) = answer.last()
        && (last.header("Tickwell-Time").is_some()
            || last.json()["event"].as_str().is_some_and(|it| it != "end-of-history"))
    {
        answer.push(client.message());
    }
    client.unsubscribe(&sid);
    answer
}

/// Each message's number or type, and each event's or error's name.
pub fn outline(messages: &[Message]) -> String {
    let words = messages.iter().map(Message::json).map(|body| {
        let words = [&body["event"], &body["error"]["code"], &body["MdSeqNum"], &body["MdMsgType"]];
        words.into_iter().find(|word| !word.is_null()).unwrap().to_string().replace('"', "")
    });
    Vec::from_iter(words).join(" ")
}

/// A time as an option of `$SUB` takes it.
pub fn option(time: &str) -> String {
    time.replace('.', "%2E")
}

/// All that a subscription is sent, up to the event `end`.
pub fn replay(broker: &Broker, subscription: &str, end: &str) -> (Client, Vec<Message>) {
    let mut client = broker.client();
    client.subscribe(&format!("$SUB.{subscription}"));
    let mut messages = vec![client.message()];
    while messages.last().unwrap().event().is_none_or(|event| event != end && event != "refused") {
        messages.push(client.message());
    }
    (client, messages)
}
