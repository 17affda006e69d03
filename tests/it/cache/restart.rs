use serde_json::json;

use super::{quality, send};
use crate::support::{Broker, run, wait_until};

fn broker_with_an_image(toml: &str) -> Broker {
    let broker = Broker::start(toml);
    let mut client = broker.client();
    send(&mut client, "md.X", "INITIAL", 1, json!({"p": 1.5}));
    client.flush();
    broker
}

#[test]
fn an_image_comes_back_suspect_until_its_next_update() {
    let mut broker = broker_with_an_image("");
    broker.stop();
    broker.restart();
    let mut client = broker.client();
    assert_eq!(quality(&mut client, "md.X"), "restart");
    send(&mut client, "md.X", "QUOTE", 2, json!({}));
    let image = client.request("$GET.md.X", "").json();
    assert_eq!(image, json!({"MdMsgType": "INITIAL", "MdSeqNum": 2, "p": 1.5}));
}

#[test]
fn a_periodic_save_survives_a_kill() {
    let mut broker = broker_with_an_image("save_interval = \"50ms\"");
    wait_until("the images are saved", || broker.data_dir().join("images").exists());
    broker.kill();
    broker.restart();
    assert_eq!(quality(&mut broker.client(), "md.X"), "restart");
}

#[test]
fn after_a_crash_only_an_image_clears_the_mark() {
    let mut broker = broker_with_an_image("");
    broker.stop();
    broker.restart();
    let mut feed = broker.client();
    send(&mut feed, "md.X", "SEC_STATUS", 0, json!({"wSecurityStatus": "Halted"}));
    feed.flush();
    broker.kill();
    // Nor does a clean shutdown that follows the crash make the image whole.
    broker.restart();
    broker.stop();
    broker.restart();
    let mut feed = broker.client();
    send(&mut feed, "md.X", "QUOTE", 2, json!({}));
    assert_eq!(quality(&mut feed, "md.X"), "restart");
    send(&mut feed, "md.X", "RECAP", 1, json!({}));
    assert_eq!(quality(&mut feed, "md.X"), "ok");
}

#[test]
fn a_halt_that_a_kill_loses_is_not_hidden_by_the_next_number() {
    let mut broker = broker_with_an_image("save_interval = '20ms'");
    wait_until("a save", || broker.data_dir().join("images").exists());
    broker.kill();
    broker.configure("save_interval = 0");
    broker.restart();
    let mut feed = broker.client();
    send(&mut feed, "md.X", "RECAP", 1, json!({"wSecurityStatus": "Normal"}));
    feed.publish("md.X", r#"{"MdMsgType":"SEC_STATUS","wSecurityStatus":"Halted"}"#);
    assert_eq!(quality(&mut feed, "md.X"), "ok");
    broker.kill();
    broker.restart();
    let mut feed = broker.client();
    send(&mut feed, "md.X", "QUOTE", 2, json!({}));
    assert_eq!(quality(&mut feed, "md.X"), "restart");
}

#[test]
fn an_older_file_in_place_of_the_last_counts_as_a_crash() {
    let mut broker = broker_with_an_image("");
    broker.stop();
    let path = broker.data_dir().join("images");
    let older = std::fs::read(&path).unwrap();
    broker.restart();
    let mut feed = broker.client();
    send(&mut feed, "md.X", "SEC_STATUS", 0, json!({"wSecurityStatus": "Halted"}));
    feed.flush();
    broker.stop();
    std::fs::write(&path, older).unwrap();
    broker.restart();
    let mut feed = broker.client();
    send(&mut feed, "md.X", "QUOTE", 2, json!({}));
    assert_eq!(quality(&mut feed, "md.X"), "restart");
}

#[test]
fn a_damaged_file_is_set_aside_and_a_newer_one_is_refused() {
    let mut broker = broker_with_an_image("");
    broker.stop();
    let path = broker.data_dir().join("images");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[8] = 2;
    std::fs::write(&path, &bytes).unwrap();
    let config = broker
        .serve_command()
        .get_args()
        .map(|arg| arg.to_str().unwrap().to_owned())
        .collect::<Vec<_>>();
    let error = run(&config.iter().map(String::as_str).collect::<Vec<_>>()).failure();
    assert!(error.contains("images") && error.contains("format version 2"), "{error}");

    (bytes[8], bytes[30]) = (1, !bytes[30]);
    std::fs::write(&path, &bytes).unwrap();
    broker.restart();
    broker.wait_for_log("images.damaged-");
    assert_eq!(quality(&mut broker.client(), "md.X"), "no-data");
    let files = std::fs::read_dir(broker.data_dir()).unwrap();
    assert!(
        files
            .map(|file| std::fs::read(file.unwrap().path()))
            .any(|kept| kept.is_ok_and(|kept| kept == bytes))
    );
}
