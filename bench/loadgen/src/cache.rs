//! Checks that Tickwell merged the feed, as well as forwarding it.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::feed::Feed;
use crate::options::Options;
use crate::subscriber::contains;
use crate::wire::{self, Delivery, Frame};

/// Requires that each subject's image is ok, and shows the last of the `sent` messages on it.
pub fn check(options: &Options, feed: &dyn Feed, sent: u64) -> Result<()> {
    let mut scratch = Vec::new();
    let mut last_numbers = BTreeMap::new();
    for number in (0..sent).rev() {
        last_numbers.entry(feed.message(number, &mut scratch).subject).or_insert(number);
        if last_numbers.len() == feed.subjects().len() {
            break;
        }
    }
    let patience = Duration::from_secs(options.patience.get());
    let (mut socket, mut reader) = wire::connect(options.port, patience)?;
    let inbox = format!("_INBOX.{}", socket.local_addr()?.port());
    socket.write_all(format!("SUB {inbox} 0\r\n").as_bytes())?;
    for (subject, number) in last_numbers {
        let subject = &feed.subjects()[subject];
        socket.write_all(format!("PUB $GET.{subject} {inbox} 0\r\n\r\n").as_bytes())?;
        let deadline = Instant::now() + patience;
        loop {
            ensure!(Instant::now() < deadline, "$GET.{subject} was not answered");
            match reader.frame()? {
                Some(Frame::Delivery(image)) => {
                    let last = feed.message(number, &mut scratch).payload;
                    break shows(&image, last)
                        .with_context(|| format!("the image of {subject}"))?;
                }
                Some(Frame::Ping) => socket.write_all(b"PONG\r\n")?,
                Some(_) => {}
                None => _ = reader.fill()?,
            }
        }
    }
    Ok(())
}

/// Compares all fields but the type and a book's levels, which an image does not keep as they came.
fn shows(image: &Delivery, last: &[u8]) -> Result<()> {
    ensure!(contains(image.headers, b"Tickwell-Cache: ok"), "{}", image.headers.escape_ascii());
    let held: Value = serde_json::from_slice(image.payload)?;
    for (name, value) in serde_json::from_slice::<Map<String, Value>>(last)? {
        let is_kept = name != "MdMsgType" && name != "wPriceLevels";
        ensure!(!is_kept || held[&name] == value, "{name} is {}, not {value}", held[&name]);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_or_suspect_image_fails() {
        let payload = br#"{"MdMsgType":"INITIAL","MdSeqNum":2,"wBidSize":5}"#;
        let image = |headers| Delivery { subject: b"", sid: 0, headers, payload };
        let last = br#"{"MdMsgType":"QUOTE","MdSeqNum":2}"#;
        assert!(shows(&image(b"Tickwell-Cache: ok"), last).is_ok());
        assert!(shows(&image(b"Tickwell-Cache: suspect"), last).is_err());
        assert!(shows(&image(b"Tickwell-Cache: ok"), br#"{"MdSeqNum":2,"wBidSize":6}"#).is_err());
    }
}
