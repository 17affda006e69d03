//! Who gets in, and what becomes of secrets.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::durable::tree;
use crate::support::{PERSISTENT, passwd, tickwell, wait_until};

/// What a NATS client is told before it is cut off.
fn refusal(broker: &Broker, first: &str) -> Vec<Frame> {
    let mut client = Client::open(broker.nats());
    client.send(first);
    std::iter::repeat_with(|| client.frame()).take_while(|frame| *frame != Frame::Closed).collect()
}

fn connect(options: Value) -> String {
    format!("CONNECT {options}\r\nPING\r\n")
}

#[test]
fn an_unknown_user_gets_the_same_answer_as_a_wrong_password() {
    let broker = desk();
    assert_eq!(Client::open(broker.nats()).info["auth_required"], true);
    let answers = [("admin", "wrong"), ("nobody", "wrong"), ("admin", ""), ("", "")].map(|login| {
        let nats = refusal(&broker, &connect(json!({"user": login.0, "pass": login.1})));
        let http = http_with(
            &broker,
            "GET",
            "/api/v1/stats",
            &[("Authorization", &basic(login.0, login.1))],
        );
        (nats, http)
    });
    assert_eq!(answers[0].0, [Frame::Error("Authorization Violation".into())]);
    assert_eq!(answers[0].1.0, 401);
    assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");

    let send = |login| proton(&broker, login, None, &["send", "orders", "x"]).finish().success();
    assert!(send(("admin", "wrong")).starts_with("refused"));
    assert_eq!(send(("admin", "wrong")), send(("nobody", "wrong")));
    assert!(send(("", "")).starts_with("refused"));
}

#[test]
fn nothing_takes_effect_before_the_login_or_behind_a_failed_one() {
    let broker = desk();
    let mut watcher = login(&broker, "admin");
    watcher.subscribe("orders");
    let wrong = connect(json!({"user": "admin", "pass": "wrong"}));
    for before in ["", &connect(json!({})), &wrong] {
        let told = refusal(&broker, &format!("{before}{}", publication("orders", "", "early")));
        assert_eq!(told, [Frame::Error("Authorization Violation".into())]);
    }
    watcher.publish("orders", "late");
    assert_eq!(watcher.message().text(), "late");
}

#[test]
fn a_second_connect_gains_nothing() {
    let broker = desk();
    let mut watcher = login(&broker, "admin");
    watcher.subscribe("orders");
    let again = format!("CONNECT {}\r\n", json!({"user": "admin"}));
    exchange(&mut login(&broker, "reader"), &(again + &publication("orders", "", "early")));
    watcher.publish("orders", "late");
    assert_eq!(watcher.message().text(), "late");
}

#[test]
fn a_hash_from_passwd_lets_the_commands_in() {
    let broker = Broker::start(&format!("users.ann.password = '{}'", passwd("pass wörd\r\n")));
    let publish = |password| {
        let mut command = broker.command(&["pub", "orders", "x", "--user", "ann"]);
        Process::spawn(command.env("TICKWELL_PASSWORD", password)).finish()
    };
    publish("pass wörd").success();
    assert!(!publish("not this").failure().contains("not this"));
}

#[test]
fn no_secret_is_shown_anywhere() {
    let broker = Broker::start(&format!("{}\n[log]\nlevel = 'debug'", desk_settings()));
    let mut admin = login(&broker, "admin");
    admin.subscribe("$EVENT.>");
    let _trader = login(&broker, "trader");
    let mut shown = format!(
        "{:?}",
        refusal(&broker, &connect(json!({"user": "trader", "pass": "hush-wrong"})))
    );
    // A password typed where the name belongs, and logins that cannot be read.
    let others = [
        connect(json!({"user": "hush-misplaced", "pass": "trader"})),
        connect(json!({"user": "trader", "pass": "x", "verbose": "hush-mistyped"})),
        "CONNECT {\"user\":\"trader\",\"pass\":\"hush-cut\r\n".into(),
        "CONECT {\"pass\":\"hush-misspelt\"}\r\n".into(),
    ];
    others.iter().for_each(|first| shown += &format!("{:?}", refusal(&broker, first)));
    shown +=
        &proton(&broker, ("trader", "hush-amqp"), None, &["send", "a", "x"]).finish().success();
    shown +=
        &http_with(&broker, "GET", "/metrics", &[("Authorization", &basic("admin", "hush-http"))])
            .1;

    shown += &format!("{:?}{:?}", admin.message(), admin.drain());
    for path in ["/metrics", "/api/v1/stats", "/api/v1/sessions", "/api/v1/durables"] {
        let (status, body) = http(&broker, "admin", "GET", path);
        assert_eq!(status, 200, "{path}");
        shown += &body;
    }
    let mut config = tickwell();
    config.args(["config", "--config"]).arg(broker.dir().join("tickwell.toml"));
    shown += &(Process::spawn(&mut config).finish().success() + &broker.log() + &broker.stdout());
    let leaks: Vec<_> =
        shown.lines().filter(|line| line.contains("hush") || line.contains("$argon2")).collect();
    assert_eq!(leaks, [""; 0]);
}

#[test]
fn every_data_file_is_private_to_its_owner() {
    let mut broker = Broker::start("[flow]\nmax_connection_buffer_size = '16KiB'");
    let (mut stalled, mut feed) = (broker.client(), broker.client());
    stalled.subscribe("$SUB.window=1.ticks");
    stalled.subscribe("$SUB.durable=d.orders");
    feed.publish("md.IBM", image("IBM"));
    feed.request_with("orders", PERSISTENT, "buy");
    let before = tree(&broker.data_dir()).len();
    (0..100).for_each(|_| feed.publish("ticks", [b'x'; 10_000]));
    wait_until("a spill file", || tree(&broker.data_dir()).len() > before);

    let check = |broker: &Broker| {
        for path in tree(&broker.data_dir()).into_iter().chain([broker.data_dir()]) {
            let mode = path.metadata().unwrap().permissions().mode() & 0o777;
            assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
        }
    };
    check(&broker);
    broker.stop();
    check(&broker);
}
