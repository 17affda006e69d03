//! Tickwell's own OpenMAMA bridge: in a stand-in for OpenMAMA, and in OpenMAMA's programs.

mod connection;
mod host;
mod messages;
mod programs;

use serde_json::json;

use crate::support::Client;

const CACHED: &str = "cache.md.subjects = ['TEST.>']";

const INITIAL: u64 = 1;
const RECAP: u64 = 6;
const QUOTE: u64 = 13;
const MISC: u64 = 100;
const OK: u64 = 0;
const STALE: u64 = 7;
const POSSIBLY_STALE: u64 = 11;
const BID: u16 = 237;

/// A message whose price is its number.
fn market(kind: &str, seq: u64) -> String {
    json!({"MdMsgType": kind, "MdSeqNum": seq, "wBidPrice": seq}).to_string()
}

fn publish(feed: &mut Client, symbol: &str, kind: &str, seq: u64) {
    feed.publish(&format!("TEST.{symbol}"), market(kind, seq));
    feed.flush();
}
