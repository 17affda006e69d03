//! What an embedding program sees when a vital part of the server dies.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

use super::Server;

/// The tick logs the broker's events, so a log that panics at a warning kills it.
struct Panicking;

impl<S: tracing::Subscriber> Layer<S> for Panicking {
    fn on_event(&self, event: &tracing::Event<'_>, _: layer::Context<'_, S>) {
        assert!(*event.metadata().level() != tracing::Level::WARN, "a faulty log");
    }
}

#[tokio::test]
async fn a_dead_tick_closes_the_connections_and_is_reported() {
    let _log = tracing::subscriber::set_default(tracing_subscriber::registry().with(Panicking));
    let dir = tempfile::tempdir().unwrap();
    let listen = "listen = { nats = '127.0.0.1:0', amqp = 'off', http = 'off' }";
    let settings = format!("data_dir = {:?}\n{listen}", dir.path());
    let server = Server::builder(&settings).start().await.unwrap();
    let mut client = TcpStream::connect(server.nats_address().unwrap()).await.unwrap();
    let image = "PUB md.A 15\r\n{\"MdMsgType\":1}\r\n";
    let unreadable = "PUB md.B 1\r\n?\r\n";
    client.write_all(format!("CONNECT {{}}\r\n{image}{unreadable}").as_bytes()).await.unwrap();

    // Clients are let go although the program is not watching for a failure.
    client.read_to_end(&mut Vec::new()).await.unwrap();
    assert_eq!(server.failed().await.to_string(), "the tick died: a faulty log");
    assert_eq!(server.shutdown().await.unwrap_err().to_string(), "the tick died: a faulty log");
    assert!(!dir.path().join("images").exists());
}
