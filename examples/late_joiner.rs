//! Joins a feed late, and keeps a picture of its quotes and books.
//!
//!     cargo run --example late_joiner -- nats://127.0.0.1:4222 'md.demo.>'
//!
//! Each change prints its subject's best prices, or with --json after the pattern all that is held.

use std::collections::{HashMap, HashSet};

use async_nats::{Error, Message};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Deserialize)]
struct Update {
    #[serde(rename = "wPriceLevels", default)]
    levels: Vec<Level>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

#[derive(Deserialize)]
struct Level {
    #[serde(rename = "wPlSide")]
    side: char,
    #[serde(rename = "wPlPrice")]
    price: f64,
    #[serde(rename = "wPlSize")]
    size: f64,
}

#[derive(Default)]
struct Instrument {
    fields: Map<String, Value>,
    /// Prices with their sizes, in ascending order.
    bids: Vec<(f64, f64)>,
    asks: Vec<(f64, f64)>,
}

#[derive(Default)]
struct Picture {
    instruments: HashMap<String, Instrument>,
    suspect: HashSet<String>,
    /// Messages were dropped, and fresh images are on their way.
    mending: bool,
}

impl Picture {
    fn apply(&mut self, message: &Message) -> Result<(), Error> {
        let subject = message.subject.as_str();
        let header = |name: &str| Some(message.headers.as_ref()?.get(name)?.as_str());
        let Update { levels, fields } = serde_json::from_slice(&message.payload)?;
        if matches!(fields["MdMsgType"].as_str(), Some("INITIAL" | "BOOK_INITIAL" | "DELETE")) {
            self.instruments.remove(subject);
            if header("Tickwell-Cache") == Some("suspect") {
                self.suspect.insert(subject.into());
            } else if header("Tickwell-Reason") != Some("filter") {
                self.suspect.remove(subject);
            }
        }
        if fields["MdMsgType"] == "DELETE" {
            return Ok(());
        }
        let held = self.instruments.entry(subject.into()).or_default();
        held.fields.extend(fields);
        for Level { side, price, size } in levels {
            let side = if side == 'B' { &mut held.bids } else { &mut held.asks };
            let start = side.partition_point(|level| level.0 < price);
            let end = side.partition_point(|level| level.0 <= price);
            side.splice(start..end, (size > 0.0).then_some((price, size)));
        }
        Ok(())
    }

    fn hear(&mut self, event: &Value) -> Result<(), Error> {
        let subject = event["subject"].as_str().unwrap_or_default();
        match event["event"].as_str().unwrap_or_default() {
            // Also after each reconnection.
            "start" => *self = Self::default(),
            "suspect" => _ = self.suspect.insert(subject.into()),
            "ok" => _ = self.suspect.remove(subject),
            "loss" => self.mending = true,
            "mended" => self.mending = false,
            "refused" => return Err(event["reason"].to_string().into()),
            _ => {}
        }
        Ok(())
    }

    fn line(&self, subject: &str, as_json: bool) -> Option<String> {
        let Instrument { fields, bids, asks } = self.instruments.get(subject)?;
        let suspect = self.mending || self.suspect.contains(subject);
        if as_json {
            let whole = json!({"suspect": suspect, "fields": fields, "B": bids, "A": asks});
            return Some(format!("{subject} {whole}"));
        }
        let bid = bids.last().map_or(json!(fields.get("wBidPrice")), |level| level.0.into());
        let ask = asks.first().map_or(json!(fields.get("wAskPrice")), |level| level.0.into());
        Some(format!("{subject} {bid} / {ask}{}", if suspect { " SUSPECT" } else { "" }))
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let mut args = std::env::args().skip(1);
    let url = args.next().unwrap_or("nats://127.0.0.1:4222".into());
    let pattern = args.next().unwrap_or("md.demo.>".into());
    let as_json = args.next().is_some_and(|how| how == "--json");
    let client = async_nats::connect(url).await?;
    // With acknowledgements a backlog waits at the broker, and the library drops nothing.
    let options = "image,normal,format=json,ack=dups_ok";
    let mut messages = client.subscribe(format!("$SUB.{options}.{pattern}")).await?;
    let mut picture = Picture::default();
    while let Some(message) = messages.next().await {
        let line = if message.subject.as_str() == "$SUB.event" {
            let event: Value = serde_json::from_slice(&message.payload)?;
            picture.hear(&event)?;
            let subject = event["subject"].as_str().unwrap_or_default();
            picture.line(subject, as_json).unwrap_or(event.to_string())
        } else {
            picture.apply(&message)?;
            let line = picture.line(&message.subject, as_json);
            line.unwrap_or(format!("{} deleted", message.subject))
        };
        println!("{line}");
        if let Some(reply) = message.reply {
            client.publish(reply, "".into()).await?;
        }
    }
    Ok(())
}
