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
fn all_but_the_consoles_files_takes_a_login_and_every_change_an_admin() {
    let broker = Broker::start(&format!("users.ann.password = '{}'", passwd("p:é")));
    let ann = basic("ann", "p:é");
    let open = ["GET /", "GET /console/main.js", "GET /ws"];
    assert_eq!(open.map(|route| request(&broker, route, &[]).status), [200, 200, 400]);
    for route in every_route(&broker, &[&ann]).into_iter().filter(|route| !open.contains(&&**route))
    {
        for header in ["Accept: */*", "Authorization: Basic !"] {
            let reply = request(&broker, &route, &[&UPGRADE[..], &[header]].concat());
            assert_eq!(reply.refusal().0, 401, "{route} with {header}");
            assert!(reply.header("www-authenticate").unwrap().starts_with("Basic"));
        }
        let takes_admin = !route.starts_with("GET") || route.ends_with("/events");
        assert_eq!(request(&broker, &route, &[&ann]).status == 403, takes_admin, "{route}");
    }
    assert_eq!(request(&broker, "GET /metrics", &[&basic("ann", "p")]).status, 401);
    let wrong_token = [&UPGRADE[..], &["Authorization: Bearer x"]].concat();
    assert_eq!(request(&broker, "GET /ws", &wrong_token).refusal().0, 401);
    let stats = request(&broker, "GET /api/v1/stats", &[&ann]).json();
    assert_eq!(stats["counters"]["logins_refused"], 2);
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

#[test]
fn a_sign_in_page_is_refused_without_the_browsers_password_box() {
    let broker = Broker::start(&format!("users.ann.password = '{}'", passwd("p")));
    let reply = request(&broker, "GET /api/v1/user", &["X-Requested-With: a", &basic("ann", "q")]);
    assert_eq!(reply.refusal(), (401, "login-refused".into()));
    assert!(reply.header("www-authenticate").unwrap().starts_with("Bearer"));
}

#[test]
fn exactly_the_listed_origins_may_use_the_websocket_and_the_api() {
    let broker = Broker::start(&format!(
        "listen.http_origins = ['https://App.example:443/', 'http://[::1]:80']\n\
         users.ann.password = '{}'",
        passwd("p")
    ));
    let ann = basic("ann", "p");
    for origin in ["https://app.example", "http://[::1]"] {
        let header = format!("Origin: {origin}");
        let upgrade = [&UPGRADE[..], &[&header]].concat();
        for (route, headers, status) in [
            ("OPTIONS /api/v1/stats", &[&*header][..], 204),
            ("GET /api/v1/stats", &[&header], 401),
            ("GET /api/v1/stats", &[&header, &ann], 200),
            ("GET /ws", &upgrade, 101),
            ("GET /", &upgrade, 101),
        ] {
            let reply = request(&broker, route, headers);
            assert_eq!(
                (reply.status, reply.header("access-control-allow-origin")),
                (status, Some(origin)),
                "{route}"
            );
        }
    }
    for origin in [
        "http://app.example",
        "https://app.example:1",
        "https://a.app.example",
        "https://app.example.org",
    ] {
        for route in ["OPTIONS /api/v1/stats", "GET /api/v1/stats", "GET /"] {
            let reply = request(
                &broker,
                route,
                &[&UPGRADE[..], &[&format!("Origin: {origin}"), &ann]].concat(),
            );
            assert_eq!(
                (reply.status, reply.header("access-control-allow-origin")),
                (403, None),
                "{origin}"
            );
        }
    }
}
