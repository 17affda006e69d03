//! TLS on every listener, with stock clients.

use std::fs;
use std::path::PathBuf;

use futures_util::StreamExt;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::*;
use crate::support::{Finished, Signal, wait_until};

/// Writes a new `cert.pem` and `key.pem` for loopback, and their authority's file under `name`.
pub fn issue(dir: &Path, name: &str) -> PathBuf {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
    fs::write(dir.join("cert.pem"), names.signed_by(&key, &authority).unwrap().pem()).unwrap();
    fs::write(dir.join("key.pem"), key.serialize_pem()).unwrap();
    fs::write(dir.join(name), authority.pem()).unwrap();
    dir.join(name)
}

fn start() -> (Broker, PathBuf) {
    start_with("")
}

fn start_with(more: &str) -> (Broker, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let ca = issue(dir.path(), "ca.pem");
    let settings =
        user("ann", "admin = true") + "[tls]\ncert = 'cert.pem'\nkey = 'key.pem'\n" + more;
    (Broker::start_in(dir, &settings, |_| {}), ca)
}

fn publishes(broker: &Broker, ca: &Path) -> bool {
    publish(broker, ca).status.success()
}

fn publish(broker: &Broker, ca: &Path) -> Finished {
    let mut command = broker.command(&["pub", "orders", "x", "--user", "ann"]);
    Process::spawn(command.arg("--ca").arg(ca).env("TICKWELL_PASSWORD", password("ann"))).finish()
}

#[tokio::test]
async fn nats_and_amqp_clients_meet_with_a_password_over_tls() {
    let (broker, ca) = start();
    let options = async_nats::ConnectOptions::with_user_and_password("ann".into(), password("ann"));
    let options = options.require_tls(true).add_root_certificates(ca.clone());
    let nats = options.connect(broker.url()).await.unwrap();
    let mut orders = nats.subscribe("orders").await.unwrap();
    nats.request("$GET.nothing", "".into()).await.unwrap();

    let login = ("ann", &*password("ann"));
    proton(&broker, login, Some(&ca), &["send", "orders", "buy"]).finish().success();
    let order = tokio::time::timeout(PATIENCE, orders.next()).await.unwrap().unwrap();
    assert_eq!(order.payload, "buy");

    let mut receiver = proton(&broker, login, Some(&ca), &["receive", "trades"]);
    wait_until("the receiver", || receiver.stdout().contains("ready"));
    let large = format!("{}the end", "x".repeat(1 << 20));
    nats.publish("trades", large.clone().into()).await.unwrap();
    nats.flush().await.unwrap();
    assert!(receiver.finish().success() == format!("ready\n{large}\n"));
}

#[test]
fn the_http_listener_speaks_https() {
    let (broker, ca) = start();
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--cacert"]).arg(ca);
    curl.args(["--user", &format!("ann:{}", password("ann"))]);
    let body = Process::spawn(curl.arg(format!("https://{}/api/v1/stats", broker.http()))).finish();
    assert!(serde_json::from_str::<Value>(&body.success()).unwrap().is_object());
}

#[test]
fn a_client_that_does_not_start_tls_gets_nowhere() {
    let (broker, ca) = start();
    let mut client = Client::open(broker.nats());
    assert_eq!(client.info["tls_required"], true);
    client.send(format!("CONNECT {}\r\nPING\r\n", json!({"user": "ann", "pass": password("ann")})));
    let mut answer = Vec::new();
    std::io::Read::read_to_end(&mut client.socket(), &mut answer).ok();
    assert!(!answer.ends_with(b"PONG\r\n") && answer.len() < 100);

    let told = proton(&broker, ("ann", &password("ann")), None, &["send", "orders", "x"]).finish();
    assert!(told.success().starts_with("refused"));
    assert!(publishes(&broker, &ca));
}

#[test]
fn sighup_takes_a_new_certificate_but_not_a_broken_one() {
    let (broker, old) = start();
    publish(&broker, &old).success();
    let new = issue(broker.dir(), "new-ca.pem");
    assert!(!publishes(&broker, &new));
    broker.signal(Signal::HUP);
    wait_until("the new certificate", || publishes(&broker, &new));
    assert!(!publishes(&broker, &old));

    fs::write(broker.dir().join("key.pem"), "hush, not a key").unwrap();
    broker.signal(Signal::HUP);
    broker.wait_for_log("key.pem");
    assert!(publishes(&broker, &new) && !broker.log().contains("hush"));
}

#[test]
fn with_handshake_first_nothing_is_sent_in_the_clear() {
    let (broker, ca) = start_with("handshake_first = true");
    let mut command = broker.command(&["pub", "orders", "x", "--user", "ann", "--tls-first"]);
    command.arg("--ca").arg(ca).env("TICKWELL_PASSWORD", password("ann"));
    Process::spawn(&mut command).finish().success();

    let mut plain = std::net::TcpStream::connect(broker.nats()).unwrap();
    std::io::Write::write_all(&mut plain, b"PING\r\n").unwrap();
    let mut answer = Vec::new();
    std::io::Read::read_to_end(&mut plain, &mut answer).ok();
    assert!(!answer.starts_with(b"INFO"));
}
