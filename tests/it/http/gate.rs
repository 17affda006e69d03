use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::support::{Client, passwd, wait_until};

const UPGRADE: [&str; 4] = [
    "Connection: upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
];

fn basic(user: &str, password: &str) -> String {
    format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

fn every_route(broker: &Broker, headers: &[&str]) -> Vec<String> {
    let mut routes = operations(&request(broker, "GET /api/v1/openapi.json", headers).json());
    routes.retain(|route| route != "GET /healthz");
    let others = ["/", "/console/main.js", "/metrics", "/ws", "/api/v1/openapi.json", "/nothing"];
    routes.extend(others.map(|path| format!("GET {path}")));
    routes
}

#[test]
fn every_route_but_healthz_refuses_a_foreign_host_or_origin() {
    let broker = Broker::start("listen.http_hosts = ['Desk.example']");
    let foreign = ["Host: other.example", "Origin: null", "Origin: http://127.0.0.1:1"];
    for header in foreign {
        for route in every_route(&broker, &[]) {
            let reply = request(&broker, &route, &[&UPGRADE[..], &[header]].concat());
            assert_eq!(reply.refusal(), (403, "not-permitted".into()), "{route} with {header}");
        }
        assert_eq!(request(&broker, "GET /healthz", &[header]).json()["status"], "serving");
    }
    let own = ["Host: desk.example:1", "Origin: https://desk.example:1"];
    assert_eq!(request(&broker, "GET /", &own).status, 200);
}

#[test]
fn every_route_but_healthz_takes_a_login_and_every_change_an_admin() {
    let broker = Broker::start(&format!("users.ann.password = '{}'", passwd("p:é")));
    let ann = basic("ann", "p:é");
    for route in every_route(&broker, &[&ann]) {
        for header in ["Accept: */*", "Authorization: Basic !", "Authorization: Bearer x"] {
            let reply = request(&broker, &route, &[&UPGRADE[..], &[header]].concat());
            assert_eq!(reply.refusal().0, 401, "{route} with {header}");
            assert!(reply.header("www-authenticate").unwrap().starts_with("Basic"));
        }
        let takes_admin = !route.starts_with("GET") || route.ends_with("/events");
        assert_eq!(request(&broker, &route, &[&ann]).status == 403, takes_admin, "{route}");
    }
    assert_eq!(request(&broker, "GET /metrics", &[&basic("ann", "p")]).status, 401);
    let stats = request(&broker, "GET /api/v1/stats", &[&ann]).json();
    assert_eq!(stats["counters"]["logins_refused"], 1);
    assert_eq!(request(&broker, "GET /healthz", &[]).status, 200);
}

#[test]
fn no_report_or_change_reaches_past_the_callers_rights() {
    let broker = Broker::start(&format!(
        "flow = {{ max_connection_buffer_size = 4096, max_persistent_store_size = '64KiB' }}\n\
         users.ann.password = '{0}'\n\
         users.boss = {{ password = '{0}', admin = true, subscribe = 'md.open.>' }}",
        passwd("p")
    ));
    let (ann, boss) = (basic("ann", "p"), basic("boss", "p"));
    for route in ["POST /api/v1/recaps/md.closed.A", "DELETE /api/v1/images/md.closed.A"] {
        assert_eq!(request(&broker, route, &[&boss]).status, 403, "{route}");
    }

    let mut stalled = Client::login(broker.nats(), "ann", "p");
    stalled.subscribe("$SUB.window=1.ticks");
    let mut feed =
        Client::connect_with(broker.nats(), json!({"user": "boss", "pass": "p", "name": "hush"}));
    (0..10).for_each(|_| feed.publish("ticks", [b'x'; 9000]));
    let names_feed =
        |user: &str| request(&broker, "GET /api/v1/sessions", &[user]).body.contains("hush");
    wait_until("the publisher to wait", || names_feed(&boss));
    assert!(!names_feed(&ann));
}

#[test]
fn a_full_broker_refuses_websockets_and_can_still_be_watched() {
    let broker = Broker::start("limits.max_connections = 1");
    let _only = broker.client();
    assert_eq!(request(&broker, "GET /ws", &UPGRADE).refusal(), (503, "limit".into()));
    assert_eq!(broker.metric("tickwell_limit_refusals_total{limit=\"max_connections\"}"), 1.0);
}

#[test]
fn a_request_that_never_ends_or_is_too_large_costs_only_its_connection() {
    let broker = Broker::start("limits.login_timeout = '2s'");
    let mut unfinished = TcpStream::connect(broker.http()).unwrap();
    unfinished.set_read_timeout(Some(PATIENCE)).unwrap();
    unfinished.write_all(b"GET / HTTP/1.1\r\n").unwrap();
    let mut large = TcpStream::connect(broker.http()).unwrap();
    // The broker may close before it has read it all.
    _ = write!(large, "GET / HTTP/1.1\r\nX: {}", "x".repeat(1 << 20));
    wait_until("the limit", || broker.http_json("/api/v1/stats")["limits"]["http_head"] == 1);
    unfinished.read_to_end(&mut Vec::new()).unwrap();
}
