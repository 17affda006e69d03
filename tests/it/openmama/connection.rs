//! How the bridge finds a broker, and what it does when that one goes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::host::{Host, INBOX};
use super::*;
use crate::access::tls::issue;
use crate::bus::moving::advertised_node;
use crate::support::{Broker, NatsServer, Signal, passwd, run, wait_until};

const CACHED_ON_A_BUS: &str = "[cache.md]\nsubjects = ['TEST.>']";

fn with_image(seq: u64) -> Broker {
    let broker = Broker::start(CACHED);
    publish(&mut broker.client(), "IBM", "INITIAL", seq);
    broker
}

fn following(url: &str) -> Host {
    let mut host = Host::start(url, &[]);
    host.follow(0, 0, "IBM");
    assert_eq!(host.message(INBOX).header()[..2], [INITIAL, OK]);
    host
}

#[test]
fn across_a_crash_subscriptions_turn_stale_and_the_publishers_image_restores_them() {
    let mut broker = Broker::start_alone();
    let mut publisher = Host::start(&broker.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    let mut host = Host::start(&broker.url(), &[]);
    host.run("subscribe 1 0 basic news -");
    host.follow(0, 0, "IBM");
    let inbox = publisher.message(0).inbox;
    publisher.run(&format!("reply {inbox} {}", market("INITIAL", 1)));
    host.message(INBOX);

    broker.kill();
    assert_eq!(host.message(0).header()[..2], [MISC, POSSIBLY_STALE]);
    publisher.line("transport disconnect");
    publisher.run(&format!("send - TEST IBM - {}", market("QUOTE", 2)));
    publisher.line("dropped ");

    broker.restart_on_same_port();
    let request = publisher.message(0);
    assert_eq!(request.fields[&71], "IBM");
    publisher.run(&format!("reply {} {}", request.inbox, market("INITIAL", 2)));
    while host.message(0).header() != [RECAP, OK, 2] {}
    host.line("transport reconnect");
    host.flush();
    publisher.run(r#"send - - news - {"wBidPrice":5}"#);
    assert_eq!(host.message(1).fields[&BID], 5.0);
}

#[test]
fn a_relayed_subscription_is_asked_for_until_its_publisher_is_back() {
    let mut first = Broker::start("cache.md.subjects = ['md.>']");
    let second = Broker::start("cache.md.subjects = ['md.>']");
    let mut host = Host::start(&format!("{},{}", first.url(), second.url()), &[]);
    let mut publisher = Host::start(&first.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    publisher.flush();
    host.run("subscribe 0 0 group TEST CHAIN");
    host.ask(0, 0, "CHAIN", 1, 0);
    let inbox = publisher.message(0).inbox;
    publisher.run(&format!("reply {inbox} {}", market("INITIAL", 1)));
    host.message(INBOX);

    first.kill();
    host.line("stale 0");
    host.line("transport reconnect");
    host.flush();
    let mut publisher = Host::start(&second.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    let inbox = publisher.message(0).inbox;
    publisher.run(&format!("reply {inbox} {}", market("INITIAL", 8)));
    assert_eq!(host.message(0).header()[2], 8);
}

#[test]
fn a_broker_that_falls_silent_is_left_for_the_next_in_the_list() {
    let [first, second] = [with_image(1), with_image(9)];
    let mut host = following(&format!("{},{}", first.url(), second.url()));
    first.signal(Signal::STOP);
    assert_eq!(host.message(0).header()[..2], [MISC, POSSIBLY_STALE]);
    assert_eq!(host.message(0).header(), [RECAP, OK, 9]);
    assert!(host.has_printed("fell silent"));
}

#[test]
fn a_publisher_that_falls_silent_is_missed_and_is_asked_again_when_it_wakes() {
    let broker = Broker::start("");
    let mut publisher = Host::start(&broker.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    let mut host = Host::start(&broker.url(), &[]);
    host.follow(0, 0, "IBM");
    let inbox = publisher.message(0).inbox;
    publisher.run(&format!("reply {inbox} {}", market("INITIAL", 1)));
    host.message(INBOX);

    publisher.signal(Signal::STOP);
    assert_eq!(host.message(0).header()[..2], [MISC, POSSIBLY_STALE]);
    publisher.signal(Signal::CONT);
    publisher.line("transport reconnect");
    let inbox = publisher.message(0).inbox;
    publisher.run(&format!("reply {inbox} {}", market("INITIAL", 5)));
    assert_eq!(host.message(0).header(), [RECAP, OK, 5]);
}

#[test]
fn a_program_may_start_before_its_broker() {
    let mut broker = Broker::start_alone();
    broker.kill();
    let mut host = Host::start(&broker.url(), &[]);
    host.line("transport connect-failed");
    host.follow(0, 0, "IBM");
    broker.restart_on_same_port();
    let mut publisher = Host::start(&broker.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    let inbox = publisher.message(0).inbox;
    publisher.run(&format!("reply {inbox} {}", market("INITIAL", 1)));
    let image = host.line("message ");
    assert!(image.starts_with(&format!("{INBOX} ")), "{image}");
}

#[test]
fn an_advertised_broker_takes_over() {
    let broker = with_image(4);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("nats://{}", listener.local_addr().unwrap());
    let later_info = json!({"connect_urls": [broker.nats()]});
    let first = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        write!(socket, "INFO {}\r\n", json!({"openmama": 1, "max_payload": 1024})).unwrap();
        let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map(Result::unwrap);
        assert!(lines.next().unwrap().contains(r#""protocol":1"#));
        assert_eq!(lines.next().unwrap(), "PING");
        write!(socket, "PONG\r\nINFO {later_info}\r\nPING\r\n").unwrap();
        lines.find(|line| line == "PONG").unwrap();
    });
    let mut host = Host::start(&url, &[]);
    first.join().unwrap();
    host.line("transport reconnect");
    host.follow(0, 0, "IBM");
    assert_eq!(host.message(INBOX).header(), [INITIAL, OK, 4]);
}

#[test]
fn a_plain_nats_server_is_passed_over() {
    let server = NatsServer::start();
    let broker = with_image(1);
    let host = following(&format!("{},{}", server.url(), broker.url()));
    assert!(host.has_printed("not a Tickwell broker"));
}

#[test]
fn a_login_goes_over_tls_to_a_broker_that_the_authority_vouches_for() {
    let dir = tempfile::tempdir().unwrap();
    let [other, ca] = ["other.pem", "ca.pem"].map(|name| issue(dir.path(), name));
    let [other, ca] = [&other, &ca].map(|path| path.to_str().unwrap());
    let user = format!("users.ann.password = {:?}", passwd("secret"));
    let broker = Broker::start_in(
        dir,
        &format!("{user}\n[tls]\ncert = 'cert.pem'\nkey = 'key.pem'"),
        |_| {},
    );
    let start = |broker: &Broker, password, ca| {
        Host::try_start(&broker.url(), &[("user", "ann"), ("password", password), ("ca", ca)])
    };
    let (mut host, _) = start(&broker, "secret", ca);
    host.flush();
    host.finish();

    let (host, status) = start(&broker, "wrong", ca);
    assert!(status != 0 && host.has_printed("Authorization Violation"));
    assert!(start(&broker, "secret", other).0.has_printed("invalid peer certificate"));
    assert!(start(&Broker::start(&user), "secret", ca).0.has_printed("offers no TLS"));
    let (host, status) = start(&broker, "secret", "absent.pem");
    assert!(status != 0 && host.has_printed("absent.pem"));
}

#[test]
fn a_draining_node_is_left_for_the_one_that_it_names() {
    let server = NatsServer::start();
    let [mut a, b] = ["a", "b"].map(|name| advertised_node(name, &server, CACHED_ON_A_BUS));
    wait_until("b's address", || a.client().info["connect_urls"].is_array());
    let mut feed = b.client();
    publish(&mut feed, "IBM", "INITIAL", 1);
    let mut host = following(&a.url());
    a.signal(Signal::USR2);
    assert_eq!(host.message(0).header()[..2], [MISC, POSSIBLY_STALE]);
    assert_eq!(host.message(0).header(), [RECAP, OK, 1]);
    a.finish();
    publish(&mut feed, "IBM", "QUOTE", 2);
    assert_eq!(host.message(0).header(), [QUOTE, OK, 2]);
}

#[test]
fn another_node_does_not_call_a_groups_first_member_its_image() {
    let server = NatsServer::start();
    let [a, b] = ["a", "b"].map(|name| advertised_node(name, &server, CACHED_ON_A_BUS));
    wait_until("b's address", || a.client().info["connect_urls"].is_array());
    let mut publisher = Host::start(&a.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    publisher.flush();
    let mut host = Host::start(&a.url(), &[]);
    host.run("subscribe 0 0 group TEST CHAIN");
    host.ask(0, 0, "CHAIN", 1, 0);
    publisher.message(0);
    for (member, mark) in [("A", "ok"), ("B", "suspect")] {
        let image = json!({"MdMsgType": "INITIAL", "wIssueSymbol": member});
        publisher.run(&format!("send - TEST CHAIN - {image}"));
        wait_until(mark, || {
            b.client().request("$GET.TEST.CHAIN", "").header("Tickwell-Cache") == Some(mark)
        });
    }
}

#[test]
fn a_token_logs_in() {
    let made = run(&["token"]).success();
    let mut words = made.split(['"', ' ', '\n']);
    let hash = words.clone().find(|word| word.starts_with("sha256:")).unwrap();
    let token = words.find(|word| word.len() > 30 && *word != hash).unwrap();
    let broker = Broker::start(&format!("users.ann.token = '{hash}'"));
    Host::start(&broker.url(), &[("token", token)]).flush();
    assert_ne!(Host::try_start(&broker.url(), &[("token", "wrong")]).1, 0);
}
