use std::process::Command;

use super::*;
use crate::support::{Process, repository, wait_until};

/// A broker with a limit reached, a suspect subject and drops, so that every metric is there.
fn troubled() -> Broker {
    let broker = Broker::start(
        "audit.file = 'audit.jsonl'\n\
         limits = { max_disk = '1GiB', max_subscriptions = 1 }\n\
         flow = { max_connection_buffer_size = '4KiB', store_message_to_disk = false }",
    );
    let (mut feed, mut stalled) = (broker.client(), broker.client());
    feed.publish("md.UNLABELLED", quote("INITIAL", 1, 1.0));
    feed.publish("md.UNLABELLED", quote("QUOTE", 3, 1.0));
    stalled.subscribe("$SUB.window=1.ticks");
    stalled.send("SUB more 2\r\n");
    stalled.error();
    (0..100).for_each(|_| feed.publish("ticks", [b'x'; 1000]));
    feed.flush();
    wait_until("drops", || broker.metric("tickwell_messages_dropped_total") > 0.0);
    broker
}

#[test]
fn promtool_accepts_the_metrics_and_they_count_what_happened() {
    let broker = troubled();
    let text = broker.http_get("/metrics");
    let mut check = Command::new("promtool");
    Process::spawn_with_input(check.args(["check", "metrics"]), text.as_bytes()).finish().success();
    assert!(!text.contains("UNLABELLED"));
    for (metric, value) in [
        ("tickwell_messages_in_total{vpn=\"default\"}", 102.0),
        ("tickwell_cache_suspect_subjects{cache=\"md\"}", 1.0),
        ("tickwell_events_total{kind=\"suspect\"}", 1.0),
        ("tickwell_limit_refusals_total{limit=\"max_subscriptions\"}", 1.0),
        ("tickwell_serving", 1.0),
    ] {
        assert_eq!(broker.metric(metric), value, "{metric}");
    }
}

#[test]
fn the_rules_and_the_manual_name_the_metrics_that_exist() {
    let mut check = Command::new("promtool");
    let rules = repository("packaging/alerts.yml");
    Process::spawn(check.args(["check", "rules"]).arg(&rules)).finish().success();
    let text = troubled().http_get("/metrics");
    let types = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let served: Vec<_> = types.collect();
    let rules = std::fs::read_to_string(rules).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in words.filter(|word| word.starts_with("tickwell_")) {
        assert!(served.contains(&name), "the rules use {name}");
    }
    let manual = std::fs::read_to_string(repository("docs/monitoring.md")).unwrap();
    for name in served {
        let short = name.strip_prefix("tickwell_").unwrap();
        assert!(manual.contains(&format!("`{short}`")), "the manual lacks {name}");
    }
}
