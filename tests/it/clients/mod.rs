//! The stock NATS clients for Rust, Python and JavaScript, and the examples written with them.

mod feed_handler;
mod large_books;

use std::path::Path;
use std::process::Command;

use async_nats::{HeaderMap, RequestErrorKind};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::support::{Broker, Process, repository, wait_until};

/// A path that `scripts/test` makes.
fn installed(path: &Path) -> &Path {
    assert!(path.exists(), "{} is missing; scripts/test makes it", path.display());
    path
}

pub fn python(script: &str) -> Command {
    let mut command = Command::new(installed(&repository(".venv/bin/python")));
    command.arg(repository(script));
    command
}

pub fn node(script: &str) -> Command {
    installed(&repository("node_modules"));
    let mut command = Command::new("node");
    command.arg(repository(script));
    command
}

pub fn rust(example: &str) -> Command {
    let binary = Path::new(env!("CARGO_BIN_EXE_tickwell"));
    Command::new(installed(&binary.with_file_name("examples").join(example)))
}

fn printed(process: &mut Process) -> Value {
    serde_json::from_str(&process.finish().success()).unwrap()
}

/// What each client must see of the same conversation.
fn conversation() -> Value {
    let image = json!({"MdMsgType": "INITIAL", "MdSeqNum": 2, "wBidPrice": 1.5, "wAskPrice": 2.5});
    json!({
        "message": ["core.a", "value", [0, 255, 13, 10]],
        "reply": "HELLO",
        "no_responders": true,
        "image": ["ok", image],
        "persistent": [{"ok": true, "durables": 1}, "buy"],
    })
}

#[test]
fn nats_py_holds_the_conversation() {
    let broker = Broker::start("");
    let mut client = Process::spawn(python("tests/it/clients/core.py").arg(broker.url()));
    assert_eq!(printed(&mut client), conversation());
}

#[test]
fn nats_core_holds_the_conversation() {
    let broker = Broker::start("");
    let mut python = Command::new(installed(&repository(".venv/core/bin/python")));
    python.arg(repository("tests/it/clients/nats_core.py")).arg(broker.url());
    assert_eq!(printed(&mut Process::spawn(&mut python)), conversation());
}

#[test]
fn the_javascript_client_holds_the_conversation() {
    let broker = Broker::start("");
    let mut client = Process::spawn(node("tests/it/clients/core.mjs").arg(broker.url()));
    assert_eq!(printed(&mut client), conversation());
}

#[tokio::test]
async fn async_nats_holds_the_conversation() {
    let broker = Broker::start("");
    let seen = tokio::time::timeout(crate::support::PATIENCE, converse(broker.url())).await;
    assert_eq!(seen.unwrap().unwrap(), conversation());
}

async fn converse(url: String) -> Result<Value, async_nats::Error> {
    let client = async_nats::ConnectOptions::new().request_timeout(None).connect(url).await?;
    let one = |name: &str, value: &str| -> Result<HeaderMap, async_nats::Error> {
        Ok([(name.parse()?, value.parse()?)].into_iter().collect())
    };
    let header = |message: &async_nats::Message, name: &str| {
        message.headers.as_ref().unwrap().get(name).unwrap().to_string()
    };
    let parsed = |payload: &[u8]| serde_json::from_slice::<Value>(payload).unwrap();

    let mut plain = client.subscribe("core.*").await?;
    client.publish_with_headers("core.a", one("Key", "value")?, b"\0\xff\r\n"[..].into()).await?;
    let message = plain.next().await.unwrap();

    let mut service = client.queue_subscribe("service", "workers".into()).await?;
    let (reply, served) = tokio::join!(client.request("service", "hello".into()), async {
        let request = service.next().await.unwrap();
        client.publish(request.reply.unwrap(), request.payload.to_ascii_uppercase().into()).await
    });
    served?;
    let nobody = client.request("nobody", "".into()).await.unwrap_err();

    client
        .publish("md.A", r#"{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":1.5}"#.into())
        .await?;
    client.publish("md.A", r#"{"MdMsgType":"QUOTE","MdSeqNum":2,"wAskPrice":2.5}"#.into()).await?;
    let image = client.request("$GET.md.A", "".into()).await?;

    let mut durable = client.subscribe("$SUB.durable=desk.orders.>").await?;
    durable.next().await.unwrap();
    let persistent = one("Delivery-Mode", "persistent")?;
    let stored = client.request_with_headers("orders.1", persistent, "buy".into()).await?;
    let order = durable.next().await.unwrap();
    Ok(json!({
        "message": [message.subject, header(&message, "Key"), message.payload.to_vec()],
        "reply": str::from_utf8(&reply?.payload)?,
        "no_responders": nobody.kind() == RequestErrorKind::NoResponders,
        "image": [header(&image, "Tickwell-Cache"), parsed(&image.payload)],
        "persistent": [parsed(&stored.payload), str::from_utf8(&order.payload)?],
    }))
}

fn joins_late(mut example: Command) {
    let mut broker = Broker::start_alone();
    let mut feed = broker.client();
    feed.publish("md.A", r#"{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":1.5,"wAskPrice":9.5}"#);
    feed.publish("md.A", r#"{"MdMsgType":"QUOTE","MdSeqNum":2,"wBidPrice":2.5}"#);
    feed.flush();
    let joiner = Process::spawn(example.args([&broker.url(), "md.>"]));
    wait_until("the images", || joiner.stdout().contains("end-of-images"));
    // More than one window, so the example must acknowledge.
    let mut expected = vec!["md.A 2.5 / 9.5".to_owned()];
    for number in 3..5000 {
        let ask = f64::from(number) + 0.5;
        let update = json!({"MdMsgType": "QUOTE", "MdSeqNum": number, "wAskPrice": ask});
        feed.publish("md.A", update.to_string());
        expected.push(format!("md.A 2.5 / {ask}"));
    }
    feed.publish("md.A", r#"{"MdMsgType":"DELETE"}"#);
    expected.push("md.A deleted".into());
    wait_until("the last update", || joiner.stdout().ends_with("deleted\n"));
    let output = joiner.stdout();
    assert_eq!(output.lines().filter(|line| !line.starts_with('{')).collect::<Vec<_>>(), expected);

    // A parting `-ERR` would make nats-py close for good.
    broker.restart_on_same_port();
    wait_until("a second start", || joiner.stdout().matches("end-of-images").count() == 2);
}

#[test]
fn the_rust_example_joins_late() {
    joins_late(rust("late_joiner"));
}

#[test]
fn the_python_example_joins_late() {
    joins_late(python("examples/late_joiner.py"));
}

#[test]
fn the_javascript_example_joins_late() {
    joins_late(node("examples/late_joiner.mjs"));
}

/// nats-py drops what is past 524,288 waiting messages.
#[test]
fn a_python_application_that_sleeps_in_its_handler_gets_everything() {
    const TOTAL: u32 = 700_000;
    let broker = Broker::start("");
    let published = broker.dir().join("published");
    let mut script = python("tests/it/clients/slow_handler.py");
    let mut application =
        Process::spawn(script.args([broker.url(), TOTAL.to_string()]).arg(&published));
    wait_until("the subscription", || application.stderr().contains("subscribed"));
    let mut feed = broker.client();
    for start in (0..TOTAL).step_by(1000) {
        let frames = (start..start + 1000).map(|n| format!("PUB load 128\r\n{n:0128}\r\n"));
        feed.send(frames.collect::<String>());
    }
    feed.flush();
    std::fs::write(published, "").unwrap();
    let expected = json!({"in_order": TOTAL, "out_of_order": 0, "errors": 0, "events": ["start"]});
    assert_eq!(printed(&mut application), expected);
}
