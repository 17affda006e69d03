//! Logging in to the bus.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;

use super::*;

fn assert_joined(nodes: [(&str, &str); 2]) {
    let [a, b] = start_nodes(nodes);
    publish(&mut a.client(), "md.X", &quote(1));
    wait_for_image(&mut b.client(), "md.X", "ok", Some(1));
}

#[test]
fn with_a_token() {
    let server = NatsServer::start_with(&["--auth", "t0ken"]);
    assert_joined([
        (&server.url(), "token = \"t0ken\""),
        (&format!("nats://t0ken@{}", server.address), ""),
    ]);
}

#[test]
fn with_a_client_certificate() {
    let dir = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let [cert, key] = ["cert", "key"].map(|name| dir.path().join(name).display().to_string());
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let server = NatsServer::start_with(&[
        "--tlsverify",
        "--tlscert",
        &cert,
        "--tlskey",
        &key,
        "--tlscacert",
        &cert,
    ]);
    let settings = format!("tls_ca = {cert:?}\ntls_cert = {cert:?}\ntls_key = {key:?}");
    assert_joined([(&*server.url(), &*settings); 2]);
    // No authority of the system's has signed the server's certificate.
    start_node("c", &server.url(), "").wait_for_log("invalid peer certificate");
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, nats: Value) -> String {
    let claims = json!({"jti": "x", "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats});
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[test]
fn with_a_creds_file() {
    let [operator, account, user] =
        [KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_user()];
    let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "wildcards": true});
    let operator_jwt = jwt(&operator, &operator, json!({"type": "operator", "version": 2}));
    let account_jwt =
        jwt(&operator, &account, json!({"type": "account", "version": 2, "limits": limits}));
    let user_jwt = jwt(
        &account,
        &user,
        json!({"type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1}),
    );
    let dir = tempfile::tempdir().unwrap();
    let [config, creds] = ["conf", "creds"].map(|name| dir.path().join(name).display().to_string());
    let preload = format!("resolver_preload: {{ {}: {account_jwt:?} }}", account.public_key());
    std::fs::write(&config, format!("operator: {operator_jwt:?}\nresolver: MEMORY\n{preload}"))
        .unwrap();
    let section = |name, value| {
        format!("-----BEGIN {name}-----\r\n{value}\r\n------END {name}------\r\n\r\n")
    };
    let text =
        section("NATS USER JWT", user_jwt) + &section("USER NKEY SEED", user.seed().unwrap());
    std::fs::write(&creds, text).unwrap();
    let server = NatsServer::start_with(&["-c", &config]);
    let settings = format!("credentials = {creds:?}");
    assert_joined([(&*server.url(), &*settings); 2]);
    let refusal = Broker::refusal(&format!(
        "[bus]\nservers = [{:?}]\ncredentials = {config:?}",
        server.url()
    ));
    assert!(refusal.contains("bus.credentials"), "{refusal}");
}

#[test]
fn with_an_nkey() {
    let user = KeyPair::new_user();
    let dir = tempfile::tempdir().unwrap();
    let [config, seed] = ["conf", "seed"].map(|name| dir.path().join(name).display().to_string());
    let users = format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key());
    std::fs::write(&config, users).unwrap();
    std::fs::write(&seed, format!("\u{feff}\r\n{}\r\n\r\n", user.seed().unwrap())).unwrap();
    let server = NatsServer::start_with(&["-c", &config]);
    assert_joined([(&*server.url(), &*format!("nkey = {seed:?}")); 2]);
    let refusal =
        Broker::refusal(&node_settings("a", &[server.url()], &format!("nkey = {config:?}")));
    assert!(refusal.contains("bus.nkey: the file holds no user's seed"), "{refusal}");
}
