//! Past each limit the refusal is clear, and another client carries on.

use std::io::Read;
use std::net::TcpStream;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::*;
use crate::support::{PERSISTENT, wait_until};

/// A client that was there first, and must still be served afterwards.
struct Bystander(Client);

impl Bystander {
    fn new(broker: &Broker) -> Self {
        let mut client = broker.client();
        client.subscribe("bystander");
        Self(client)
    }

    #[track_caller]
    fn carries_on(&mut self) {
        self.0.publish("bystander", "here");
        assert_eq!(self.0.message().text(), "here");
    }
}

fn set_limit(broker: &Broker, resource: Resource, limit: u64) {
    let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
    prlimit(Pid::from_raw(broker.pid() as i32), resource, limit).unwrap();
}

fn is_served(broker: &Broker) -> bool {
    let mut line = [0; 5];
    let mut socket = TcpStream::connect(broker.nats()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    std::io::Write::write_all(&mut socket, b"CONNECT {\"verbose\":false}\r\nPING\r\n").ok();
    socket.read_exact(&mut line).is_ok() && {
        let lines = std::io::BufRead::lines(std::io::BufReader::new(socket));
        lines.map_while(Result::ok).any(|line| line == "PONG")
    }
}

#[test]
fn oversize_frames_are_refused_before_they_arrive_under_a_cap_on_memory() {
    let broker = Broker::start("[limits]\nmax_payload = '1KiB'");
    set_limit(&broker, Resource::Data, 512 << 20);
    let mut bystander = Bystander::new(&broker);
    let cases = [
        ("PUB a 1025\r\n".to_owned(), "Maximum Payload"),
        ("PUB a 4000000000\r\n".to_owned(), "Maximum Payload"),
        ("HPUB a 1025 1025\r\n".to_owned(), "Maximum Payload"),
        ("HPUB a 20 2\r\nab\r\n".to_owned(), "Parser Error"),
        ("PUB a 99999999999999999999999\r\n".to_owned(), "Maximum Payload"),
        (format!("SUB {}", "a".repeat(70_000)), "Maximum Control Line"),
        (format!("PUB {} 0\r\n\r\n", "a".repeat(1025)), "invalid subject"),
        (format!("SUB {} 1\r\n", "a".repeat(1025)), "invalid subject"),
    ];
    for (frame, refusal) in cases {
        let mut client = broker.client();
        client.send(&frame);
        let error = client.error();
        assert!(error.contains(refusal), "{:.30}: {error}", frame);
        bystander.carries_on();
    }
    assert_eq!(exchange(&mut broker.client(), &publication("a", "", &"x".repeat(1024))).1, [""; 0]);
}

#[test]
fn many_large_payloads_that_never_come_take_no_memory() {
    let broker = Broker::start("[limits]\nmax_payload = '256MiB'");
    set_limit(&broker, Resource::Data, 512 << 20);
    let mut bystander = Bystander::new(&broker);
    let mut clients: Vec<_> = (0..20).map(|_| broker.client()).collect();
    for client in &mut clients {
        client.send("PING\r\nPUB a 268435456\r\nonly this");
        assert_eq!(client.frame(), Frame::Pong);
    }
    bystander.carries_on();
}

#[test]
fn subscriptions_of_every_kind_count_and_unsubscribing_makes_room() {
    let broker = Broker::start("[limits]\nmax_subscriptions = 3");
    let mut bystander = Bystander::new(&broker);
    let mut client = broker.client();
    assert_eq!(exchange(&mut client, "SUB a 1\r\nSUB b q 2\r\nSUB $SUB.live.c 3\r\n").1, [""; 0]);
    let (_, errors) = exchange(&mut client, "SUB d 4\r\n");
    assert!(errors[0].to_lowercase().contains("maximum subscriptions"), "{errors:?}");
    let (messages, errors) = exchange(&mut client, "UNSUB 1\r\nSUB d 4\r\nPUB d 0\r\n\r\n");
    assert!(errors.is_empty() && messages.iter().any(|message| message.subject == "d"));
    bystander.carries_on();
}

#[test]
fn connections_are_limited_across_listeners_and_leaving_makes_room() {
    let broker = Broker::start("[limits]\nmax_connections = 2");
    let (mut bystander, second) = (Bystander::new(&broker), broker.client());
    let mut told = String::new();
    TcpStream::connect(broker.nats()).unwrap().read_to_string(&mut told).unwrap();
    assert!(told.to_lowercase().contains("maximum connections"), "{told}");
    let told = proton(&broker, ("", ""), None, &["send", "a", "x"]).finish().success();
    assert!(told.starts_with("refused"), "{told}");
    bystander.carries_on();
    drop(second);
    wait_until("room for a connection", || is_served(&broker));
}

#[test]
fn a_connection_that_never_logs_in_is_closed_on_every_listener() {
    let broker = Broker::start(&(user("ann", "") + "[limits]\nlogin_timeout = '2s'"));
    let mut early = login(&broker, "ann");
    let sockets =
        [broker.nats(), broker.amqp(), broker.http()].map(|at| TcpStream::connect(at).unwrap());
    let told = sockets.map(|mut socket| {
        let mut told = Vec::new();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.read_to_end(&mut told).unwrap();
        String::from_utf8_lossy(&told).into_owned()
    });
    assert!(told[0].contains("Authentication Timeout"), "{told:?}");
    early.flush();
}

#[test]
fn running_out_of_file_descriptors_is_survived() {
    let broker = Broker::start("");
    let mut bystander = Bystander::new(&broker);
    let mut durable = broker.client();
    durable.subscribe("$SUB.durable=d.orders");
    durable.messages_until_event("start");
    // Fewer than are open already, as when an embedding program has used them all.
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let pid = Pid::from_raw(broker.pid() as i32);
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    let _waiting = TcpStream::connect(broker.nats()).unwrap();
    broker.wait_for_log("Too many open files");

    bystander.carries_on();
    assert_eq!(
        bystander.0.request_with("orders", PERSISTENT, "refused").json()["error"]["code"],
        "disk-error"
    );
    prlimit(pid, Resource::Nofile, limit).unwrap();
    wait_until("new connections", || is_served(&broker));
    wait_until("the journal", || {
        bystander.0.request_with("orders", PERSISTENT, "stored").json()["ok"] == true
    });
    assert_eq!(durable.message().text(), "stored");
    assert!(broker.log().lines().count() < 100);
}
