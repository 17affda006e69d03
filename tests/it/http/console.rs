use std::process::Command;

use crate::support::repository;

fn run(file: &str) {
    let mut node = Command::new("node");
    node.args(["--experimental-websocket", "--test"]);
    node.arg(repository(&format!("tests/console/{file}.test.js")));
    // Each of its tests has a time limit of its own.
    let output = node.env("TICKWELL", env!("CARGO_BIN_EXE_tickwell")).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_console_shows_the_market_in_chromium() {
    run("market");
}

#[test]
fn the_console_helps_an_operator_in_chromium() {
    run("operating");
}

#[test]
fn the_console_signs_in_and_out_in_chromium() {
    run("signing-in");
}

#[test]
fn the_example_page_works_in_chromium() {
    run("example");
}
