//! Tokens, nkeys, `no_auth_user` and the WebSocket's CONNECT, each against each right.

use std::net::SocketAddr;

use nkeys::KeyPair;

use super::*;
use crate::support::{Signal, run, through_websocket, wait_until};

/// Of the subjects `md.open.A`, `md.open.denied` and `md.closed.A`, these allow only the first.
const RIGHTS: &str = "publish = ['md.open.>', '$QUEUE.open.>']\n\
    subscribe = ['md.open.>', '$QUEUE.open.>', '_INBOX.>']\ndeny = ['*.open.denied', '$QUEUE.open.denied']";
const SUBJECTS: [&str; 3] = ["md.closed.A", "md.open.denied", "md.open.A"];

/// A broker with a user of each kind, all with [`RIGHTS`].
struct Desk {
    broker: Broker,
    token: String,
    key: KeyPair,
}

/// A token, and its line in the settings.
fn new_token() -> (String, String) {
    let printed = run(&["token"]).success();
    let (token, digest) = printed.trim().split_once('\n').unwrap();
    (token.into(), format!("token = '{digest}'"))
}

impl Desk {
    fn start(more: &str) -> Self {
        let (token, token_line) = new_token();
        let key = KeyPair::new_user();
        let settings = [
            format!("{more}\n"),
            format!("[users.screen]\n{token_line}\n{RIGHTS}\n"),
            format!("[users.signer]\nnkey = '{}'\n{RIGHTS}\n", key.public_key()),
            user("ann", RIGHTS),
            user("admin", "admin = true"),
            "[cache.md]\nhistory = '1h'".into(),
        ];
        Self { broker: Broker::start(&settings.concat()), token, key }
    }

    fn with_guest() -> Self {
        Self::start(&format!("no_auth_user = 'guest'\n[users.guest]\n{RIGHTS}"))
    }

    fn signed(&self, client: &Client) -> Value {
        let signature = self.key.sign(client.info["nonce"].as_str().unwrap().as_bytes()).unwrap();
        json!({"nkey": self.key.public_key(), "sig": BASE64_URL_SAFE_NO_PAD.encode(signature)})
    }

    fn websocket(&self, path: &str, headers: &[&str]) -> SocketAddr {
        through_websocket(self.broker.http(), path, headers)
    }

    /// A connection by each way in.
    fn clients(&self) -> Vec<(String, Client)> {
        let bearer = format!("Authorization: Bearer {}", self.token);
        let by_header = Client::connect(self.websocket("/ws", &[&bearer]));
        let mut clients = vec![("Bearer".to_owned(), by_header)];
        for proof in ["password", "token", "nkey", "nothing"] {
            for (listener, address) in
                [("TCP", self.broker.nats()), ("/", self.websocket("/", &[]))]
            {
                let mut client = Client::open(address);
                let mut options = match proof {
                    "password" => json!({"user": "ann", "pass": password("ann")}),
                    "token" => json!({"auth_token": self.token}),
                    "nkey" => self.signed(&client),
                    _ => json!({}),
                };
                options["headers"] = true.into();
                assert_eq!(connect(&mut client, &options), None, "{proof} on {listener}");
                clients.push((format!("{proof} on {listener}"), client));
            }
        }
        clients
    }
}

/// The error that a CONNECT gets.
fn connect(client: &mut Client, options: &Value) -> Option<String> {
    exchange(client, &format!("CONNECT {options}\r\n")).1.pop()
}

fn publish_prices(broker: &Broker) {
    let mut feed = login(broker, "admin");
    SUBJECTS
        .iter()
        .for_each(|subject| feed.publish(subject, image(&format!("price of {subject}"))));
    feed.flush();
}

/// Sends `commands`, and requires the price of the one allowed subject and no other.
#[track_caller]
fn check_reading(way: &str, client: &mut Client, commands: &str) {
    let mut text = format!("{:?}", exchange(client, commands));
    wait_until(&format!("a price by {way} after {commands:?}"), || {
        text += &format!("{:?}", exchange(client, ""));
        text.contains("price of")
    });
    let prices = SUBJECTS.map(|subject| text.contains(&format!("price of {subject}")));
    assert_eq!(prices, [false, false, true], "{way}, {commands:?}: {text}");
}

/// A request about each subject, the allowed one last.
fn ask_each(prefix: &str, body: &str) -> String {
    SUBJECTS.map(|subject| publication(&format!("{prefix}{subject}"), "_INBOX.a", body)).concat()
}

#[test]
fn each_way_in_reads_only_what_is_allowed_and_not_denied() {
    let desk = Desk::with_guest();
    for (number, (way, mut client)) in desk.clients().into_iter().enumerate() {
        let group = format!("md.> group{number}");
        for pattern in ["md.>", "md.open.*", &group, "$SUB.live.md.open.>", "$SUB.conflate.*.*.*"] {
            exchange(&mut client, &format!("SUB {pattern} 1\r\n"));
            publish_prices(&desk.broker);
            check_reading(&way, &mut client, "");
            exchange(&mut client, "UNSUB 1\r\n");
        }
        for commands in [
            "SUB $SUB.snapshot.md.open.> 2\r\n".into(),
            "SUB $SUB.image.> 2\r\n".into(),
            ask_each("$GET.", ""),
            ask_each("$GET.", r#"{"at":"-0s"}"#),
            ask_each("$HISTORY.", r#"{"last":1}"#),
            "SUB $SUB.image,from=earliest.md.> 2\r\n".into(),
            publication("$CACHE.md", "_INBOX.a", r#"{"subject":"md.open.>"}"#),
        ] {
            exchange(&mut client, "SUB _INBOX.a 1\r\n");
            check_reading(&way, &mut client, &commands);
            exchange(&mut client, "UNSUB 2\r\n");
        }
        for pattern in ["md.open.denied", "$RECAP.md.open.denied", "$EVENT.>"] {
            let (_, errors) = exchange(&mut client, &format!("SUB {pattern} 3\r\n"));
            assert_eq!(errors.len(), 1, "{way}, {pattern}");
        }
    }
}

#[test]
fn each_way_in_publishes_only_what_is_allowed_and_not_denied() {
    let desk = Desk::with_guest();
    let mut watcher = login(&desk.broker, "admin");
    watcher.subscribe("md.>");
    let mut heard = || watcher.drain().into_iter().map(|got| got.subject).collect::<Vec<_>>();
    for (way, mut client) in desk.clients() {
        let (_, errors) = exchange(&mut client, &ask_each("", "x"));
        assert_eq!((errors.len(), heard()), (2, vec!["md.open.A".into()]), "{way}");
    }
    for login in [("screen", &*desk.token), ("", "")] {
        let send =
            |subject| proton(&desk.broker, login, None, &["send", subject, "x"]).finish().success();
        assert_eq!(
            SUBJECTS.map(|subject| send(subject).starts_with("refused")),
            [true, true, false]
        );
        assert_eq!(heard(), ["md.open.A"]);
    }
}

#[test]
fn each_way_in_uses_only_the_queues_that_are_allowed_and_not_denied() {
    let desk = Desk::with_guest();
    let queues = SUBJECTS.map(|subject| subject.replace("md.", "$QUEUE."));
    for (way, mut client) in desk.clients() {
        for (queue, refusals) in queues.iter().zip([2, 2, 0]) {
            let commands =
                format!("SUB $SUB.ack=each.{queue} 1\r\n{}", publication(queue, "", &way));
            let (mut messages, errors) = exchange(&mut client, &commands);
            assert_eq!(errors.len(), refusals, "{way}, {queue}");
            messages.retain(|message| message.event().is_none());
            while refusals == 0 && messages.is_empty() {
                messages.extend(Some(client.message()).filter(|message| message.event().is_none()));
            }
            assert_eq!(
                Vec::from_iter(messages.iter().map(Message::text)),
                [&way][..usize::from(refusals == 0)]
            );
            messages.iter().for_each(|job| client.publish(job.reply.as_ref().unwrap(), ""));
            exchange(&mut client, "UNSUB 1\r\n");
        }
    }
}

#[test]
fn http_takes_a_token_or_no_login_and_holds_them_to_their_rights() {
    let desk = Desk::with_guest();
    publish_prices(&desk.broker);
    let (bearer, as_password) = (format!("bearer {}", desk.token), basic("screen", &desk.token));
    for (user, headers) in [
        ("screen", &[("Authorization", &*bearer)][..]),
        ("screen", &[("Authorization", &as_password)]),
        ("guest", &[]),
    ] {
        let get = |path: &str| http_with(&desk.broker, "GET", &format!("/api/v1/{path}"), headers);
        assert!(get("user").1.contains(user));
        assert_eq!(SUBJECTS.map(|subject| get(&format!("images/{subject}")).0), [403, 403, 200]);
        assert_eq!(SUBJECTS.map(|subject| get("images").1.contains(subject)), [false, false, true]);
        assert_eq!(SUBJECTS.map(|subject| get(&format!("history/{subject}")).0), [403, 403, 200]);
        assert_eq!(get("events").0, 403);
    }
    for wrong in ["Bearer wrong", "Basic !", &basic("ann", &desk.token), &basic("guest", "")] {
        assert_eq!(http_with(&desk.broker, "GET", "/metrics", &[("Authorization", wrong)]).0, 401);
    }
}

#[test]
fn a_wrong_proof_is_refused_even_where_none_is_needed() {
    let desk = Desk::with_guest();
    let for_another_connection = desk.signed(&Client::open(desk.broker.nats()));
    for options in [
        json!({"auth_token": "wrong"}),
        json!({"user": "ann", "pass": "wrong"}),
        json!({"user": "signer", "pass": password("ann")}),
        json!({"nkey": desk.key.public_key()}),
        json!({"nkey": "U", "sig": "é"}),
        for_another_connection,
    ] {
        for address in [desk.broker.nats(), desk.websocket("/ws", &[])] {
            let error = connect(&mut Client::open(address), &options);
            assert_eq!(error.as_deref(), Some("Authorization Violation"), "{options}");
        }
    }
    let error = connect(&mut Client::open(desk.broker.nats()), &json!({"jwt": "e30", "sig": "AA"}));
    assert!(error.unwrap().starts_with("Authorization Violation: JWTs are not supported"));
}

#[test]
fn a_websocket_with_no_login_anywhere_gets_nothing() {
    let desk = Desk::start("");
    for first in ["CONNECT {}\r\n", "SUB > 1\r\n", ""] {
        let mut client = Client::open(desk.websocket("/", &[]));
        assert_eq!(client.info["auth_required"], true);
        assert_eq!(exchange(&mut client, first).1, ["Authorization Violation"]);
    }
}

#[test]
fn a_guest_may_still_log_in_after_a_ping_but_not_once_it_has_begun() {
    let desk = Desk::with_guest();
    let admin = json!({"user": "admin", "pass": password("admin")});
    let mut client = Client::open(desk.broker.nats());
    client.flush();
    assert_eq!(connect(&mut client, &admin), None);
    client.subscribe("$EVENT.>");
    assert!(connect(&mut desk.broker.client(), &admin).is_some());
}

#[test]
fn a_refused_login_names_its_user_if_there_is_such_a_user() {
    let desk = Desk::start("");
    let mut admin = login(&desk.broker, "admin");
    admin.subscribe("$EVENT.login-refused");
    for (options, named) in [
        (json!({"user": "ann", "pass": "wrong"}), "ann"),
        (json!({"nkey": desk.key.public_key()}), "signer"),
        (json!({"user": "hush", "pass": "ann"}), ""),
    ] {
        connect(&mut Client::open(desk.broker.nats()), &options).unwrap();
        let event = admin.message();
        assert!(event.text().contains(&format!(r#""user":"{named}""#)), "{event:?}");
    }
}

#[test]
fn the_commands_log_in_with_a_token_or_an_nkey() {
    let desk = Desk::start("");
    let seed = desk.broker.dir().join("signer.nk");
    std::fs::write(&seed, format!("\u{feff}{}\r\n", desk.key.seed().unwrap())).unwrap();
    let publish = |flag, value: &str| desk.broker.run(&["pub", "md.open.A", "x", flag, value]);
    publish("--token", &desk.token).success();
    publish("--nkey", seed.to_str().unwrap()).success();
    let url = format!("nats://{}@{}", desk.token, desk.broker.nats());
    run(&["pub", "md.open.A", "x", "--server", &url]).success();
    for (flag, secret) in [("--token", "hush".into()), ("--nkey", desk.key.seed().unwrap())] {
        assert!(!publish(flag, &secret).failure().contains(&secret));
    }
}

#[test]
fn sighup_applies_a_deny_list_and_closes_those_whose_way_in_has_gone() {
    let (token, token_line) = new_token();
    let broker = Broker::start(&format!("no_auth_user = 'a'\n[users.a]\n[users.b]\n{token_line}"));
    let mut guest = broker.client();
    let mut screen = Client::connect_with(broker.nats(), json!({"auth_token": token}));
    screen.subscribe("md.>");
    let admin = user("admin", "");
    broker.configure(&format!(
        "{}{admin}[users.b]\n{token_line}\ndeny = 'md.*.denied'",
        user("a", "")
    ));
    broker.signal(Signal::HUP);
    broker.wait_for_log("reloaded the settings");
    guest.wait_until_closed();
    publish_prices(&broker);
    let heard: Vec<_> = screen.drain().into_iter().map(|got| got.subject).collect();
    assert_eq!(heard, ["md.closed.A", "md.open.A"]);
}

#[test]
fn settings_that_let_the_wrong_client_in_are_refused() {
    let (token, line) = new_token();
    let key = KeyPair::new_user();
    let seed = key.seed().unwrap();
    for (toml, named) in [
        (format!("users.a.token = '{token}'"), "users.a.token"),
        (format!("users.a.nkey = '{seed}'"), "users.a.nkey"),
        (format!("users.a.{line}\nusers.b.{line}"), "is also that of the user \"a\""),
        (format!("users.a.{line}\nusers.a.nkey = '{}'", key.public_key()), "cannot go with token"),
        ("no_auth_user = 'a'".into(), "no_auth_user"),
        ("listen.http_origins = ['*']".into(), "http_origins"),
        ("listen.http_origins = ['https://a.example/app']".into(), "http_origins"),
    ] {
        let error = Broker::refusal(&toml);
        assert!(
            error.contains(named) && !error.contains(&token) && !error.contains(&seed),
            "{error}"
        );
    }
}
