//! Joins a feed late: each quote's image, then every update, merged into a picture.
//!
//!     cargo run --example late_joiner -- nats://127.0.0.1:4222 'md.demo.*'

use std::collections::HashMap;

use futures_util::StreamExt;
use serde_json::{Map, Value};

#[tokio::main]
async fn main() -> Result<(), async_nats::Error> {
    let mut args = std::env::args().skip(1);
    let url = args.next().unwrap_or("nats://127.0.0.1:4222".into());
    let pattern = args.next().unwrap_or("md.demo.*".into());
    let client = async_nats::connect(url).await?;
    // With acknowledgements a backlog waits at the broker, and the library drops nothing.
    let mut messages =
        client.subscribe(format!("$SUB.image,format=json,ack=dups_ok.{pattern}")).await?;
    let mut quotes: HashMap<String, Map<String, Value>> = HashMap::new();
    while let Some(message) = messages.next().await {
        let subject = message.subject.to_string();
        let fields: Map<String, Value> = serde_json::from_slice(&message.payload)?;
        if subject == "$SUB.event" {
            // A new start follows each reconnection. A screen would also show `suspect` and `ok`.
            if fields["event"] == "start" {
                quotes.clear();
            }
            println!("{}", Value::Object(fields));
            continue;
        }
        let kind = fields.get("MdMsgType").and_then(Value::as_str).unwrap_or_default();
        if matches!(kind, "INITIAL" | "RECAP" | "SNAPSHOT" | "DELETE") {
            quotes.remove(&subject);
        }
        if kind == "DELETE" {
            println!("{subject} deleted");
        } else {
            let quote = quotes.entry(subject.clone()).or_default();
            quote.extend(fields);
            let field = |name| quote.get(name).unwrap_or(&Value::Null);
            println!("{subject} {} / {}", field("wBidPrice"), field("wAskPrice"));
        }
        if let Some(reply) = message.reply {
            client.publish(reply, "".into()).await?;
        }
    }
    Ok(())
}
