//! `tickwell cache delete` on one node of several.

use super::proxy::Proxy;
use super::*;

fn fill(from: &Broker, to: &Broker) {
    for subject in ["md.old.A", "md.old.B", "md.kept"] {
        publish(&mut from.client(), subject, &quote(1));
    }
    wait_for_image(&mut to.client(), "md.kept", "ok", Some(1));
}

fn delete(node: &Broker) {
    node.run(&["cache", "delete", "md.old.>"]).success();
}

#[track_caller]
fn wait_for_subjects(node: &Broker, name: &str, expected: &[&str]) {
    wait_until(&format!("{name} to hold just {expected:?}"), || {
        let (images, _) = gather(&mut node.client(), name, "");
        let mut held: Vec<_> = images.iter().flat_map(|i| i.header("Tickwell-Subject")).collect();
        held.sort_unstable();
        held == expected
    });
}

#[test]
fn it_reaches_the_other_nodes_subscribers_and_spares_what_is_published_next() {
    let server = NatsServer::start();
    let [mut a, b] = start_nodes([(&*server.url(), ""); 2]);
    fill(&a, &b);
    let mut reader = b.client();
    reader.subscribe("$SUB.image.md.old.B");
    reader.messages_until_event("end-of-images");
    delete(&a);
    publish(&mut a.client(), "md.old.A", &recap(2));
    assert_eq!(reader.message().json()["MdMsgType"], "DELETE");
    wait_for_image(&mut b.client(), "md.old.A", "ok", Some(2));
    a.stop();
    a.restart();
    a.wait_for_log("copied from a peer");
    wait_for_subjects(&a, "a", &["md.kept", "md.old.A"]);
}

#[test]
fn it_reaches_a_node_that_was_cut_off_and_keeps_that_nodes_backlog_out() {
    let server = NatsServer::start();
    let proxy = Proxy::to(server.address);
    let settings = "[cache.md]\nstop_on_lost_message = false";
    let [a, b] = start_nodes([(&server.url(), settings), (&proxy.url(), settings)]);
    fill(&a, &b);
    proxy.cut();
    b.wait_for_log("disconnected");
    publish(&mut b.client(), "md.old.C", &quote(1));
    wait_until("b to be silent", || instances(&a)[1]["state"] == "silent");
    delete(&a);
    publish(&mut b.client(), "md.last", &quote(1));
    proxy.mend();
    wait_for_subjects(&a, "a", &["md.kept", "md.last"]);
    wait_for_subjects(&b, "b", &["md.kept", "md.last"]);
}

#[test]
fn it_outlives_the_node_that_it_was_made_on_and_reaches_one_that_was_down() {
    let server = NatsServer::start();
    let [mut a, mut b] = start_nodes([(&*server.url(), ""); 2]);
    fill(&a, &b);
    b.stop();
    a.stop();
    a.restart();
    delete(&a);
    a.kill();
    b.restart();
    wait_for_subjects(&b, "b", &["md.kept", "md.old.A", "md.old.B"]);
    a.restart();
    wait_for_subjects(&b, "b", &["md.kept"]);
    wait_for_subjects(&a, "a", &["md.kept"]);
}

#[test]
fn it_is_refused_where_other_nodes_would_delete_what_is_denied_to_the_admin() {
    let server = NatsServer::start();
    let a =
        start_node("a", &server.url(), &format!("{}admin = true\ndeny = ['md.kept']", user("ann")));
    let b = start_node("b", &server.url(), "");
    wait_until_serving(&b, 2);
    fill(&b, &b);
    let delete = |pattern| a.run(&["cache", "delete", pattern, "--user=ann", "--password=pw"]);
    assert!(delete("md.>").failure().contains("not permitted"));
    delete("md.old.>").success();
    wait_for_subjects(&b, "b", &["md.kept"]);
}
