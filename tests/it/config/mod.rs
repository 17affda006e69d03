//! Settings as the binary takes them, their manual, and the Debian package.

mod package;

use crate::support::{Broker, repository, run};

#[test]
fn start_up_stops_at_a_bad_setting_and_names_it() {
    for (toml, named) in [
        ("flow.publish_wiat = '1s'", "flow.publish_wiat"),
        ("limits.max_payload = -1", "limits.max_payload"),
        ("cache.md.plugin = 'other'", "plugin"),
    ] {
        let error = Broker::refusal(toml);
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn the_legacy_files_reach_the_running_broker() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name, text| std::fs::write(dir.path().join(name), text).unwrap();
    write("mama.properties", "mama.solace.cacheplugin.update.update_before_initial = cache\r\n");
    write("cache.conf", "CACHE_INSTANCE_NAME ny.1\r\nSESSION_PASSWORD hunter2\r\n");
    let broker = Broker::start_in(dir, "", |serve| {
        serve.env("WOMBAT_PATH", ".").args(["--solcache-config=cache.conf", "--cache=NYSE.>"]);
    });
    let mut client = broker.client();
    assert_eq!(client.info["server_name"], "ny-1");
    client.publish("NYSE.IBM", r#"{"MdMsgType":"QUOTE","wBidPrice":1.5}"#);
    assert_eq!(client.request("$GET.NYSE.IBM", "").json()["wBidPrice"], 1.5);
    broker.wait_for_log("ignored SESSION_PASSWORD");
    assert!(!broker.log().contains("hunter2"));
}

#[test]
fn every_log_level_of_a_cache_instance_is_taken() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let nearest = [("EMERGENCY", "error"), ("ALERT", "error"), ("CRITICAL", "error")];
    for (theirs, ours) in [&nearest[..], &[("Warning", "warn"), ("NOTICE", "info")]].concat() {
        std::fs::write(&file, format!("CACHE_LOG_LEVEL {theirs}\n")).unwrap();
        let shown = run(&["config", "--solcache-config", file.path().to_str().unwrap()]).success();
        assert!(shown.contains(&format!("log.level = \"{ours}\"")), "{theirs}: {shown}");
    }
}

#[test]
fn a_pattern_that_looks_like_a_mistake_is_warned_of_and_the_broker_starts() {
    let broker = Broker::start_with("", |serve| {
        serve.args(["--cache=md.>,fx.>", "--cache=NYSE/>", "--cache=ARCA.>"]);
    });
    broker.wait_for_log(r#""md.>,fx.>" is likely to match nothing: it is one pattern"#);
    broker.wait_for_log(r#""NYSE/>" is likely to match nothing: * and > are wildcards only"#);
    assert!(!broker.log().contains("ARCA"));
}

#[test]
fn a_dictionary_with_comments_loads_and_a_doubtful_line_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let lines = b"# fid|name|type, Z\xfcrich\n#9002|Old|8\n9001|Desk|8 # ours\nOld|9002|8\n";
    std::fs::write(dir.path().join("fields"), lines).unwrap();
    let broker = Broker::start_in(dir, "cache.md.dictionary = 'fields'", |_| {});
    broker.wait_for_log("line 4: passed over");
    let mut client = broker.client();
    client.publish("md.A", r#"{"MdMsgType":"INITIAL","Desk":"ours","Old":"unlisted"}"#);
    let omnm = client.request("$GET.md.A", r#"{"format":"omnm"}"#).payload;
    let has_fid = |fid: u16| omnm.windows(2).any(|bytes| bytes == fid.to_le_bytes());
    assert_eq!([9001, 9002].map(has_fid), [true, false]);
}

#[test]
fn the_manual_names_every_key_and_the_sample_shows_the_defaults() {
    let manual = std::fs::read_to_string(repository("docs/configuration.md")).unwrap();
    let defaults = run(&["config"]).success();
    for (key, _) in defaults.lines().filter_map(|line| line.split_once(" = ")) {
        let last = key.trim().rsplit('.').next().unwrap();
        assert!(manual.contains(&format!("{last}` |")), "the manual lacks {key}");
    }

    // The sample's defaults are commented out with no space after the mark, and its examples with one.
    let sample = std::fs::read_to_string(repository("packaging/tickwell.toml")).unwrap();
    let lines = sample.lines().filter(|line| !line.starts_with("# "));
    let enabled: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, enabled.join("\n")).unwrap();
    let path = file.path().to_str().unwrap();
    let shown = run(&["config", "--config", path, "--set=data_dir=tickwell-data"]).success();
    assert_eq!(shown.parse::<toml::Table>().unwrap(), defaults.parse().unwrap());
}
