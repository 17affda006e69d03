//! `tickwell pub`.

use anyhow::{Context, Result, ensure};
use async_nats::{HeaderMap, HeaderName, HeaderValue, Request};
use bytes::Bytes;
use tokio::io::AsyncReadExt;

use super::client::{self, Connection};
use super::text;

#[derive(clap::Args)]
pub struct Publish {
    /// Such as md.NYSE.IBM
    #[arg(value_parser = client::literal)]
    subject: String,
    /// The message, sent as it is; without it, standard input
    payload: Option<String>,
    /// Wait until the message is synced to disk for every durable subscription that wants it
    #[arg(long)]
    persistent: bool,
    /// Add a header; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME:VALUE", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    #[command(flatten)]
    connection: Connection,
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("a header is NAME:VALUE")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

impl Publish {
    pub async fn run(self) -> Result<()> {
        let (client, mut watch) = self.connection.open("tickwell pub").await?;
        let payload = match self.payload {
            Some(text) => text.into(),
            None => read_input(client.max_payload()).await?,
        };
        let mut headers: HeaderMap = self.headers.into_iter().collect();
        if self.persistent {
            headers.insert("Delivery-Mode", "persistent");
            let request = Request::new().headers(headers).payload(payload);
            let reply = watch.guard(client::ask(&client, self.subject, request)).await?;
            let confirmation = client::answer(&reply)?;
            ensure!(confirmation["ok"] == true, "the reply is no confirmation: {confirmation}");
            return Ok(text::json_line(&confirmation)?);
        }
        client.publish_with_headers(self.subject, headers, payload).await?;
        watch.finish(&client).await
    }
}

async fn read_input(limit: usize) -> Result<Bytes> {
    let mut payload = Vec::new();
    tokio::io::stdin().take(limit as u64 + 1).read_to_end(&mut payload).await?;
    ensure!(payload.len() <= limit, "the input is above the broker's max_payload of {limit} bytes");
    Ok(payload.into())
}
