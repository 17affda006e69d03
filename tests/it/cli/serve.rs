//! `serve` as a process, the demo, and the commands that need no broker.

use serde_json::json;

use super::{assert_says, feed_user, json_lines};
use crate::support::{Broker, Client, Process, Signal, run, tickwell, wait_until};

#[test]
fn the_ready_line_names_the_open_listeners_and_an_interrupt_exits_cleanly() {
    let mut broker = Broker::start("listen.amqp = 'off'");
    let ready = format!("tickwell ready nats={} http={}\n", broker.nats(), broker.http());
    assert_eq!(broker.stdout(), ready);
    broker.signal(Signal::INT);
    broker.wait_for_log("shutting down");
    broker.stop();
    assert!(!broker.log().contains('\x1b'), "colour in a file");
}

#[test]
fn a_reload_takes_good_settings_and_keeps_the_old_ones_over_bad() {
    let broker = Broker::start("log.format = 'json'");
    broker.configure(&format!("log.format = 'json'\n{}", feed_user("")));
    broker.signal(Signal::HUP);
    broker.wait_for_log("reloaded the settings");
    broker.configure("flow.publish_wiat = '1s'");
    broker.signal(Signal::HUP);
    broker.wait_for_log("publish_wiat");
    let log = json_lines(&broker.log());
    assert_says(log.last().unwrap()["message"].as_str().unwrap(), "kept the old settings");
    Client::login(broker.nats(), "feed", "sesame");
    assert_says(&broker.run(&["pub", "a", "x"]).failure(), "refused the login");
}

#[test]
fn the_demo_tells_its_whole_story_and_keeps_nothing() {
    // A small buffer, because a loaded machine makes the feed slower.
    let mut broker = Broker::start_with("flow.max_connection_buffer_size = 65536", |command| {
        let here = command.get_current_dir().unwrap().to_owned();
        command.arg("--demo").env("TMPDIR", here);
    });
    let mut screen = broker.client();
    screen.subscribe("$SUB.image.md.demo.ALDER.book");
    let suspect = screen.messages_until_event("suspect");
    assert!(suspect.iter().any(|message| message.json()["MdMsgType"] == "BOOK_UPDATE"));
    screen.messages_until_event("ok");
    drop(screen);
    assert_says(&broker.stdout(), "SIMULATED");
    let quote = &json_lines(&broker.run(&["get", "md.demo.BIRCH"]).success())[0];
    assert_eq!(quote["MdFeedName"], json!("SIMULATED"));
    assert!(quote["wTradePrice"].is_number(), "{quote}");
    assert_says(&broker.run(&["get", "md.demo.BIRCH.book", "--text"]).success(), "PRICE");
    broker.wait_for_log("spill");
    wait_until("it to catch up", || broker.log().contains("messages, 0 dropped"));
    broker.stop();
    let left: Vec<_> = broker.dir().read_dir().unwrap().map(|it| it.unwrap().file_name()).collect();
    assert_eq!(left, ["tickwell.toml"]);
}

#[test]
fn the_demo_stays_off_a_bus() {
    let error = run(&["serve", "--demo", "--set", "bus.servers=['nats://127.0.0.1:1']"]).failure();
    assert_says(&error, "--demo runs without");
}

#[test]
fn config_prints_toml_with_each_source_and_no_secret() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("my.toml"), format!("name = 'one'\n{}", feed_user(""))).unwrap();
    let config = |args: &[&str]| {
        Process::spawn(tickwell().current_dir(&dir).args(["config", "my.toml"]).args(args)).finish()
    };
    let printed = config(&["--set", "flow.publish_wait=7ms"]).success();
    let source = |key| {
        let line = printed.lines().find(|line| line.starts_with(key)).unwrap();
        line.rsplit("# ").next().unwrap()
    };
    let keys = ["name =", "flow.publish_wait =", "data_dir ="];
    assert_eq!(keys.map(source), ["my.toml", "--set", "default"]);
    assert_eq!(printed.parse::<toml::Table>().unwrap()["name"].as_str(), Some("one"));
    assert!(!printed.contains("argon2"));
    assert_says(&config(&["--check", "--set", "nmae=two"]).failure(), "nmae");
    assert_says(&config(&["--check", "--set", "cache.md.plugin=x"]).failure(), "cache.md.plugin");
    assert_says(&config(&["--check", "--set", "cache.md.dictionary=absent"]).failure(), "absent");
}

#[test]
fn passwd_salts_and_refuses_an_empty_password() {
    assert_ne!(feed_user(""), feed_user(""));
    assert_says(&feed_user(""), "$argon2id$");
    assert_says(&run(&["passwd"]).failure(), "empty");
}

#[test]
fn completions_and_manual_pages_cover_the_commands() {
    assert_says(&run(&["completions", "bash"]).success(), "--durable");
    assert_says(&run(&["man"]).success(), "tickwell\\-replay");
    let dir = tempfile::tempdir().unwrap();
    run(&["man", "--out", dir.path().to_str().unwrap()]).success();
    assert_says(&std::fs::read_to_string(dir.path().join("tickwell-serve.1")).unwrap(), "demo");
}
