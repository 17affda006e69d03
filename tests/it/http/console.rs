use std::process::Command;

use crate::support::repository;

#[test]
fn the_console_works_in_chromium() {
    let mut node = Command::new("node");
    node.args(["--experimental-websocket", "--test"])
        .arg(repository("tests/console/console.test.js"));
    // Each of its tests has a time limit of its own.
    let output = node.env("TICKWELL", env!("CARGO_BIN_EXE_tickwell")).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
}
