//! The commands that look after a running broker, through its `$TICKWELL` requests.

mod backup;
pub mod cache;
pub mod drain;
pub mod durable;
pub mod stats;

use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::{Client, Request};
use bytes::Bytes;
use indicatif::HumanCount;
use serde::de::DeserializeOwned;

use super::client::{self, Connection, Watch};

struct Admin {
    client: Client,
    watch: Watch,
}

impl Admin {
    async fn connect(connection: &Connection) -> Result<Self> {
        let (client, watch) = connection.open("tickwell admin").await?;
        Ok(Self { client, watch })
    }

    async fn ask<T: DeserializeOwned>(
        &mut self,
        operation: &str,
        body: impl Into<Bytes>,
    ) -> Result<T> {
        let (subject, request) =
            (format!("$TICKWELL.{operation}"), Request::new().payload(body.into()));
        let reply = self.watch.guard(client::ask(&self.client, subject, request)).await?;
        serde_json::from_value(client::answer(&reply)?)
            .context("cannot read the broker's answer; is it another version?")
    }
}

fn count(number: u64) -> String {
    HumanCount(number).to_string()
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// To the second, once it is that long.
fn age(milliseconds: u64) -> String {
    let rounded = if milliseconds < 1000 { milliseconds } else { milliseconds / 1000 * 1000 };
    humantime::format_duration(Duration::from_millis(rounded)).to_string()
}
