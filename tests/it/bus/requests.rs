//! `$GET` and `$CACHE` across nodes.

use std::collections::BTreeSet;

use super::*;

const EQUITIES: &str = "[cache.eq]\nsubjects = [\"md.eq.>\"]";
const CURRENCIES: &str = "[cache.fx]\nsubjects = [\"md.fx.>\"]";

#[test]
fn requests_on_the_bus_are_shared_and_answered_once_and_outlive_a_node() {
    let server = NatsServer::start();
    let [mut a, b] = start_nodes([(&*server.url(), ""); 2]);
    let mut direct = server.client();
    publish(&mut direct, "md.X", &quote(1));
    direct.subscribe("answers.*");
    let (mut nodes, mut answered) = (BTreeSet::new(), BTreeSet::new());
    for number in 0.. {
        direct.publish_with("$GET.md.X", Some(&format!("answers.{number}")), &[], "");
        let reply = direct.message();
        assert!(answered.insert(reply.subject.clone()), "answered twice: {reply:?}");
        nodes.extend(reply.header("Tickwell-Node").map(str::to_owned));
        if number >= 100 && nodes.len() == 2 {
            break;
        }
        assert!(number < 10_000, "only {nodes:?} answered");
    }
    a.kill();
    wait_until("a to be silent", || instances(&b)[0]["state"] == "silent");
    let reply = wait_for_image(&mut direct, "md.X", "ok", Some(1));
    assert_eq!(reply.header("Tickwell-Node"), Some("b"));
}

#[test]
fn a_wildcard_across_clusters_gives_each_image_once_or_names_the_missing_cluster() {
    let server = NatsServer::start();
    let url = &*server.url();
    let [a, _b, mut c] = start_nodes([(url, EQUITIES), (url, EQUITIES), (url, CURRENCIES)]);
    let all = ["md.eq.A", "md.eq.B", "md.fx.C"];
    for subject in all {
        publish(&mut server.client(), subject, &quote(1));
        wait_for_image(&mut a.client(), subject, "ok", Some(1));
    }
    let (equities, currencies) = all.split_at(2);
    for mut client in [server.client(), a.client(), c.client()] {
        for (name, body, expected) in [
            ("default", "", &all[..]),
            ("default", r#"{"subject":"md.*.C"}"#, currencies),
            ("default", r#"{"subject":"other.>"}"#, &[]),
            ("eq", "", equities),
            ("b", "", equities),
            ("c", "", currencies),
        ] {
            let (images, end) = gather(&mut client, name, body);
            let mut subjects: Vec<_> =
                images.iter().flat_map(|i| i.header("Tickwell-Subject")).collect();
            subjects.sort_unstable();
            assert_eq!(subjects, expected, "{name} {body}");
            assert_eq!(end.json(), json!({"event": "end-of-images", "images": expected.len()}));
        }
        assert_eq!(gather(&mut client, "default", "{").1.json()["error"]["code"], "bad-request");
        wait_for_image(&mut client, "md.fx.NONE", "no-data", None);
    }
    c.kill();
    for mut client in [server.client(), a.client()] {
        let (images, end) = gather(&mut client, "default", "");
        assert_eq!(images, []);
        assert_eq!(end.json()["error"]["message"], "the cluster fx did not answer");
        assert_eq!(gather(&mut client, "default", r#"{"subject":"md.eq.*"}"#).0.len(), 2);
    }
}

#[test]
fn a_cached_subject_that_the_bus_does_not_carry_is_not_answered_on_it() {
    let server = NatsServer::start();
    let [a] = start_nodes([(&server.url(), r#"subjects = ["md.open.>"]"#)]);
    let mut direct = server.client();
    for subject in ["md.private.X", "md.open.X"] {
        publish(&mut a.client(), subject, &quote(1));
    }
    wait_for_image(&mut direct, "md.open.X", "ok", Some(1));
    assert_eq!(direct.request("$GET.md.private.X", "").status, Some(503));
    assert_eq!(gather(&mut direct, "md", "").0.len(), 1);
    assert_eq!(gather(&mut a.client(), "md", "").0.len(), 2);
}

#[test]
fn a_forwarded_request_sees_what_its_client_published_and_keeps_to_its_rights() {
    let server = NatsServer::start();
    let user = user("u");
    let rights = r#"subscribe = ["md.fx.A", "_INBOX.>"]"#;
    let a = start_node(
        "a",
        &server.url(),
        &format!("subjects = [\"md.>\"]\n{EQUITIES}\n{user}{rights}"),
    );
    let b = start_node("b", &server.url(), CURRENCIES);
    wait_until_serving(&b, 2);
    let mut client = Client::login(a.nats(), "u", "pw");
    client.publish("md.fx.SECRET", quote(1));
    client.publish("md.fx.A", quote(1));
    wait_for_image(&mut client, "md.fx.A", "ok", Some(1));
    for seq in 2..50 {
        client.publish("md.fx.A", quote(seq));
        assert_eq!(client.request("$GET.md.fx.A", "").json()["MdSeqNum"], seq);
    }
    let (images, end) = gather(&mut client, "default", "");
    assert_eq!((images.len(), &end.json()["images"]), (1, &json!(1)));
    assert_eq!(images[0].header("Tickwell-Subject"), Some("md.fx.A"));
}

#[test]
fn a_view_is_applied_by_whichever_node_holds_the_image() {
    let server = NatsServer::start();
    let url = &*server.url();
    let [a, _b] = start_nodes([(url, EQUITIES), (url, CURRENCIES)]);
    for (subject, size) in [("md.eq.A", 2), ("md.fx.B", 1), ("md.fx.C", 2)] {
        let image = json!({"MdMsgType": "RECAP", "wBidPrice": 1, "size": size});
        publish(&mut server.client(), subject, &image.to_string());
        wait_for_image(&mut a.client(), subject, "ok", Some(1));
    }
    let bid = json!({"MdMsgType": "INITIAL", "wBidPrice": 1});
    for mut client in [server.client(), a.client()] {
        assert_eq!(client.request("$GET.md.fx.C", r#"{"fields":["wBidPrice"]}"#).json(), bid);
        let body = r#"{"fields":["wBidPrice"],"where":"size > 1"}"#;
        let (images, _) = gather(&mut client, "default", body);
        let mut subjects: Vec<_> =
            images.iter().flat_map(|i| i.header("Tickwell-Subject")).collect();
        subjects.sort_unstable();
        assert_eq!(subjects, ["md.eq.A", "md.fx.C"]);
        assert!(images.iter().all(|image| image.json() == bid));
    }
}
