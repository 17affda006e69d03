use super::*;
use crate::support::wait_until;

#[test]
fn an_image_is_served_with_its_mark() {
    let broker = Broker::start("");
    let mut feed = broker.client();
    feed.publish("md.BTC/USD", quote("INITIAL", 1, 10.0));
    feed.publish("md.BTC/USD", quote("QUOTE", 2, 10.5));
    feed.flush();
    let good = request(&broker, "GET /api/v1/images/md.BTC/USD", &[]);
    assert_eq!((good.header("tickwell-cache"), good.header("tickwell-reason")), (Some("ok"), None));
    assert_eq!(good.json(), feed.request("$GET.md.BTC/USD", "").json());

    feed.publish("md.BTC/USD", quote("QUOTE", 9, 11.0));
    feed.flush();
    let suspect = request(&broker, "GET /api/v1/images/md.BTC%2FUSD", &[]);
    assert_eq!(suspect.header("tickwell-cache"), Some("suspect"));
    assert_eq!(suspect.header("tickwell-reason"), Some("sequence-gap"));
    assert_eq!(suspect.json()["MdMsgStatus"], "POSSIBLY_STALE");
    assert_eq!(request(&broker, "GET /api/v1/images/md.X", &[]).refusal(), (404, "no-data".into()));
}

#[test]
fn a_raw_payload_is_never_served_as_a_page() {
    let broker = Broker::start("cache.md.plugin = 'raw'");
    let mut feed = broker.client();
    feed.publish("md.X", "<script>");
    feed.flush();
    let reply = request(&broker, "GET /api/v1/images/md.X", &[]);
    assert_eq!(reply.body, "<script>");
    assert_eq!(reply.header("content-type"), Some("application/octet-stream"));
    assert_eq!(reply.header("x-content-type-options"), Some("nosniff"));
}

/// One field of every item of a list, fetched 7 at a time.
fn walk(broker: &Broker, query: &str, field: &str) -> Vec<Value> {
    let (mut found, mut after) = (Vec::new(), String::new());
    loop {
        let page = broker.http_json(&format!("/api/v1/{query}limit=7{after}"));
        found.extend(page["items"].as_array().unwrap().iter().map(|item| item[field].clone()));
        match page["next"].as_str() {
            Some(next) => after = format!("&after={next}"),
            None => {
                assert_eq!(page["total"], found.len());
                return found;
            }
        }
    }
}

#[test]
fn pages_hold_each_item_once() {
    let broker = Broker::start("");
    let mut client = broker.client();
    let subjects: Vec<_> =
        (10..31).map(|n| format!("md.S{n}.{}", ["even", "odd"][n % 2])).collect();
    for subject in &subjects {
        client.publish(subject, quote("INITIAL", 1, 1.0));
        client.subscribe(&format!("$SUB.live.{subject}"));
    }
    client.publish("md.S12.even", quote("QUOTE", 5, 1.0));
    client.flush();
    assert_eq!(walk(&broker, "images?", "subject"), subjects);
    assert_eq!(walk(&broker, "images?pattern=md.*.odd&", "subject").len(), 10);
    assert_eq!(walk(&broker, "images?contains=s3&", "subject"), ["md.S30.even"]);
    assert_eq!(walk(&broker, "images?suspect=true&", "subject"), ["md.S12.even"]);
    let subscriptions: Vec<_> = subjects.iter().map(|s| format!("$SUB.live.{s}")).collect();
    assert_eq!(walk(&broker, "sessions?", "subscription"), subscriptions);
}

#[test]
fn a_bad_request_gets_the_one_error_shape_with_its_cause() {
    let broker = Broker::start("");
    for (line, status, cause) in [
        ("GET /api/v1/nothing", 404, "no such path"),
        ("PUT /api/v1/stats", 405, "method not allowed"),
        ("GET /api/v1/sessions?limit=0", 400, "limit"),
        ("GET /api/v1/images?limit=10001", 400, "limit"),
        ("GET /api/v1/durables?limit=many", 400, "limit"),
        ("GET /api/v1/events?after=x", 400, "after"),
        ("GET /api/v1/images?patern=x", 400, "patern"),
        ("GET /api/v1/images?pattern=a..b", 400, "subject"),
        ("GET /api/v1/images/a%20b", 400, "subject"),
        ("GET /api/v1/images/%ff", 400, "UTF-8"),
        ("DELETE /api/v1/sessions/x", 400, "`x`"),
        ("DELETE /api/v1/sessions/99", 404, "no such session"),
        ("DELETE /api/v1/durables/..%2Fx", 404, "no such durable"),
        ("GET /console/../../Cargo.toml", 404, "no such path"),
        ("GET /ws", 400, "upgrade"),
    ] {
        let reply = request(&broker, line, &[]);
        assert_eq!(reply.refusal().0, status, "{line}");
        assert!(reply.body.contains(cause), "{line}: {}", reply.body);
    }
}

#[test]
fn an_admin_deletes_asks_and_closes() {
    let broker = Broker::start("");
    let (mut feed, mut screen) = (broker.client(), broker.client());
    feed.publish("md.A", quote("INITIAL", 1, 1.0));
    assert_eq!(request(&broker, "POST /api/v1/recaps/md.B", &[]).json(), json!({"heard": false}));
    feed.subscribe("$RECAP.md.A");
    assert_eq!(request(&broker, "POST /api/v1/recaps/md.A", &[]).json(), json!({"heard": true}));
    assert_eq!(feed.message().subject, "$RECAP.md.A");

    screen.subscribe("$SUB.image.md.A");
    screen.messages_until_event("end-of-images");
    assert_eq!(request(&broker, "DELETE /api/v1/images/md.A", &[]).json(), json!({"deleted": 1}));
    assert_eq!(screen.message().json()["MdMsgType"], "DELETE");

    screen.subscribe("$SUB.durable=blotter.orders");
    wait_until("the durable", || walk(&broker, "durables?", "name") == ["blotter"]);
    let sessions = broker.http_json("/api/v1/sessions");
    let mut sessions = sessions["items"].as_array().unwrap().iter();
    let id = &sessions.find(|session| session["subscription"] == "$SUB.image.md.A").unwrap()["id"];
    assert_eq!(request(&broker, &format!("DELETE /api/v1/sessions/{id}"), &[]).status, 204);
    screen.wait_until_closed();
    assert_eq!(request(&broker, "DELETE /api/v1/durables/blotter", &[]).status, 204);
    assert_eq!(broker.http_json("/api/v1/durables")["total"], 0);
    assert_eq!(walk(&broker, "events?", "action")[0], "delete-durable");
}

#[test]
fn the_description_names_only_routes_and_schemas_that_exist() {
    let broker = Broker::start("");
    let description = broker.http_json("/api/v1/openapi.json");
    assert_eq!(operations(&description).len(), 19);
    for operation in operations(&description) {
        let reply = request(&broker, &operation, &[]);
        assert!(reply.status != 405 && !reply.body.contains("no such path"), "{operation}");
    }
    for reference in description.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(description.pointer(pointer).is_some(), "{pointer}");
    }
}
