//! `tickwell usage`.

use serde_json::json;

use super::*;
use crate::support::{repository, run, set_clock};

fn usage(file: &Path, flags: &[&str]) -> String {
    run(&[&["usage", file.to_str().unwrap()], flags].concat()).success()
}

#[test]
fn a_subscription_counts_on_each_day_that_it_delivers() {
    // On a busy machine midnight may come before the first delivery. Then it is given longer.
    let (mut broker, mut client) = ["23:59:57", "23:59:40", "23:58:00"]
        .into_iter()
        .find_map(|time| {
            let start = format!("2026-03-02 {time}");
            let broker = Broker::start_with(AUDITED, move |command| set_clock(command, &start));
            let mut client = broker.client();
            client.subscribe("md.A");
            (0..3).for_each(|_| client.publish("md.A", ""));
            assert_eq!(client.drain().len(), 3);
            let now = broker.http_json("/api/v1/stats")["unix_ms"].as_u64().unwrap();
            (now % 86_400_000 > 43_200_000).then_some((broker, client))
        })
        .unwrap();
    lines_after(&broker, 1, "tally");
    client.publish("md.A", "");
    client.message();
    broker.stop();
    let file = broker.dir().join("audit.jsonl");
    let header = "user,day,subject,subscriptions,requests,delivered\n";
    assert_eq!(
        usage(&file, &["--csv"]),
        format!("{header},2026-03-02,md.A,1,0,3\n,2026-03-03,md.A,1,0,1\n")
    );
    let in_new_york = usage(&file, &["--csv", "--zone", "America/New_York"]);
    assert_eq!(in_new_york, format!("{header},2026-03-02,md.A,1,0,4\n"));
}

#[test]
fn a_file_of_format_1_gives_the_same_report_however_it_was_saved() {
    let fixture = repository("tests/fixtures/audit-1.jsonl");
    let row = |subject, subscriptions, requests, delivered| {
        json!({"user": "ann", "day": "2027-01-01", "subject": subject,
            "subscriptions": subscriptions, "requests": requests, "delivered": delivered})
    };
    let report = usage(&fixture, &[]);
    assert_eq!(
        serde_json::from_str::<Value>(&report).unwrap(),
        json!([row("md.>", 1, 0, 2), row("md.IBM", 0, 1, 0)])
    );
    let twice = run(&["usage", fixture.to_str().unwrap(), fixture.to_str().unwrap()]);
    assert!(twice.failure().contains("would be counted twice"));
    let text = std::fs::read_to_string(&fixture).unwrap();
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, format!("\u{feff}{}", text.replace('\n', "\r\n\r\n"))).unwrap();
    assert_eq!(usage(saved.path(), &[]), report);

    std::fs::write(&saved, format!("{{\"time\":\"2027\n{text}")).unwrap();
    let damaged = run(&["usage", saved.path().to_str().unwrap()]);
    assert_eq!(damaged.stdout, report);
    assert!(damaged.failure().contains("line 1:"));
}

#[test]
fn users_text_drives_no_spreadsheet_and_no_terminal() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = json!({"time": "2026-03-02T10:00:00Z", "event": "request", "user": "=1+1", "subject": "a,\"b\u{1b}"});
    std::fs::write(&file, line.to_string()).unwrap();
    let row = r#"'=1+1,2026-03-02,"a,""b\u001b",0,1,0"#;
    assert_eq!(usage(file.path(), &["--csv"]).lines().nth(1), Some(row));
    assert!(usage(file.path(), &["--text"]).contains(r#"a,"b\u001b"#));
}
