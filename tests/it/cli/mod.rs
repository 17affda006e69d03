//! The commands, as a user runs them.

mod admin;
mod messages;
mod recorded_feed;
mod replay;
mod serve;

use serde_json::Value;

use crate::support::passwd;

/// A user `feed` with the password `sesame`, and these more settings for it.
fn feed_user(rights: &str) -> String {
    format!("[users.feed]\npassword = '{}'\n{rights}", passwd("sesame\r\n"))
}

#[track_caller]
fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
