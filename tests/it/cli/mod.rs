//! The commands, as a user runs them.

mod admin;
mod messages;
mod recorded_feed;
mod replay;
mod serve;

use serde_json::Value;

/// On a loaded machine, an unoptimised build can take longer than the default to check a password.
const PATIENT: &str = "limits.login_timeout = '60s'\n";

/// A user `feed` with the password `sesame`, and these more settings for it.
fn feed_user(rights: &str) -> String {
    use crate::support::{Process, tickwell};
    let hash =
        Process::spawn_with_input(tickwell().arg("passwd"), b"sesame\r\n").finish().success();
    format!("{PATIENT}[users.feed]\npassword = '{}'\n{rights}", hash.trim())
}

#[track_caller]
fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
