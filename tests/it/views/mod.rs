//! Views: `normal`, `fields`, `depth`, `where` and `latest`, on every way in.

mod conflation;
mod examples;
mod filters;
mod requests;
mod shapes;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::support::{Broker, Client, Message};

/// A broker with a publisher that numbers each subject's messages.
struct Market {
    broker: Broker,
    feed: Client,
    numbers: std::collections::HashMap<String, u64>,
}

impl Market {
    fn start(toml: &str) -> Self {
        let broker = Broker::start(toml);
        Self { feed: broker.client(), broker, numbers: Default::default() }
    }

    /// Publishes `fields` under the subject's next number, unless they have one.
    fn send(&mut self, subject: &str, msg_type: impl Into<Value>, mut fields: Value) {
        let last = self.numbers.entry(subject.into()).or_default();
        *last = fields["MdSeqNum"].as_u64().unwrap_or(*last + 1);
        fields["MdMsgType"] = msg_type.into();
        fields["MdSeqNum"] = json!(*last);
        self.feed.publish(subject, fields.to_string());
    }

    /// A subscriber that has had its `start`, and the images and events that followed it.
    fn join(&mut self, options: &str, pattern: &str) -> (Client, Vec<Message>) {
        self.feed.flush();
        let mut client = self.broker.client();
        client.subscribe(&format!("$SUB.{options}.{pattern}"));
        let first = client.message();
        assert_eq!(first.event().as_deref(), Some("start"), "{first:?}");
        let has_images = ["image", "full", "snapshot"].iter().any(|mode| options.starts_with(mode));
        let images = has_images.then(|| client.messages_until_event("end-of-images"));
        (client, images.unwrap_or_default())
    }

    /// What a subscriber has been sent of all that was published.
    fn heard(&mut self, client: &mut Client) -> Vec<Message> {
        self.feed.flush();
        client.drain()
    }
}

fn filter(expression: &str) -> String {
    format!("where={}", utf8_percent_encode(expression, NON_ALPHANUMERIC))
}

fn bodies(messages: &[Message]) -> Vec<Value> {
    messages.iter().map(Message::json).collect()
}

/// Each message or event in a few words, such as `md.A QUOTE`, `md.A DELETE filter` or `md.A ok`.
fn outline(messages: &[Message]) -> Vec<String> {
    let line = |message: &Message| {
        let body = message.json();
        let subject = body["subject"].as_str().unwrap_or(&message.subject);
        let kind = body["event"].as_str().or(body["MdMsgType"].as_str()).unwrap_or("?");
        let reason = message.header("Tickwell-Reason").unwrap_or_default();
        format!("{subject} {kind} {reason}").trim_end().to_owned()
    };
    messages.iter().map(line).collect()
}

/// Levels as a feed sends them: side, price, action and size.
fn levels(levels: &[(&str, u32, &str, u32)]) -> Value {
    let level = |&(side, price, action, size): &(&str, u32, &str, u32)| json!({"wPlSide": side, "wPlPrice": price, "wPlAction": action, "wPlSize": size});
    json!({"wPriceLevels": levels.iter().map(level).collect::<Value>()})
}

/// A message's levels in a few words each, such as `B 10 A 5`.
fn ladder(message: &Value) -> Vec<String> {
    let line = |level: &Value| {
        let number = |name| level[name].as_f64().unwrap();
        let letter = |name| level[name].as_str().unwrap();
        let (price, size) = (number("wPlPrice"), number("wPlSize"));
        format!("{} {price} {} {size}", letter("wPlSide"), letter("wPlAction"))
    };
    message["wPriceLevels"].as_array().unwrap().iter().map(line).collect()
}
