//! The operators' commands and routes, against each right and each VPN.

use super::*;
use crate::support::Finished;

fn run(broker: &Broker, user: &str, args: &[&str]) -> Finished {
    broker.run(&[args, &["--user", user, "--password", &password(user)]].concat())
}

/// A desk at which `trader` has a durable on a subject that has an image.
fn busy_desk() -> (Broker, Client) {
    let broker = desk();
    let mut trader = login(&broker, "trader");
    trader.publish("md.closed.A", image("A"));
    trader.subscribe("$SUB.durable=blotter.md.closed.A");
    (broker, trader)
}

#[test]
fn lists_show_nothing_of_another_vpn_or_of_subjects_out_of_reach() {
    let (broker, _trader) = busy_desk();
    let users = ["admin", "reader", "outsider"];
    for path in ["/api/v1/sessions", "/api/v1/durables", "/api/v1/images"] {
        let shows = |user| http(&broker, user, "GET", path).1.contains("md.closed.A");
        assert_eq!(users.map(shows), [true, false, false], "{path}");
    }
    for args in [&["stats"][..], &["durable"], &["cache", "list"], &["cache", "backup", "FILE"]] {
        let shows = |user: &str| {
            let file = broker.dir().join(user);
            let with_file =
                |&arg: &&'static str| if arg == "FILE" { file.to_str().unwrap() } else { arg };
            let printed =
                run(&broker, user, &args.iter().map(with_file).collect::<Vec<_>>()).success();
            let written = std::fs::read(&file).unwrap_or_default();
            (printed + &String::from_utf8_lossy(&written)).contains("md.closed.A")
        };
        assert_eq!(users.map(shows), [true, false, false], "{args:?}");
    }
    let shows = |user| http(&broker, user, "GET", "/metrics").1.contains("blotter");
    assert!(!shows("reader") && !shows("outsider"));
}

#[test]
fn changes_take_an_admin_of_the_same_vpn() {
    let (broker, mut trader) = busy_desk();
    let backup = broker.dir().join("backup");
    let backup = backup.to_str().unwrap();
    run(&broker, "admin", &["cache", "backup", backup]).success();
    let sessions: Value =
        serde_json::from_str(&http(&broker, "admin", "GET", "/api/v1/sessions").1).unwrap();
    let session = format!("/api/v1/sessions/{}", sessions["items"][0]["id"]);
    let paths = ["/api/v1/images/md.closed.A", "/api/v1/durables/blotter", &session];
    for path in paths {
        let statuses = ["trader", "outsider"].map(|user| http(&broker, user, "DELETE", path).0);
        assert_eq!(statuses, [403, 404], "{path}");
    }
    run(&broker, "trader", &["cache", "delete", "md.>"]).failure();
    assert_eq!(trader.request("$GET.md.closed.A", "").header("Tickwell-Cache"), Some("ok"));

    run(&broker, "admin", &["cache", "delete", "md.>"]).success();
    run(&broker, "trader", &["cache", "restore", backup]).failure();
    run(&broker, "outsider", &["cache", "restore", backup]).success();
    assert_eq!(trader.request("$GET.md.closed.A", "").header("Tickwell-Cache"), Some("no-data"));
}
