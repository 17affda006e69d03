//! A message in the queue `dead`, whose headers say where it came from and why.

use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::headers;
use super::record::{Message, Record, Records};
use crate::store::journal::{DEAD_QUEUE, DeadLetter, DeadReason, Filter};

const SUBJECT: &str = "Tickwell-Dead-Subject";
const REASON: &str = "Tickwell-Dead-Reason";
/// The name of its durable or queue, which may hold any character.
const FROM: &str = "Tickwell-Dead-From";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

/// The record of `message` as a dead letter. `from` is empty if no durable held it.
pub fn label(message: Message<'_>, from: &str, reason: DeadReason) -> Vec<u8> {
    let reason = match reason {
        DeadReason::MaxDeliveries => "max-deliveries",
        DeadReason::Rejected => "rejected",
    };
    let mut block = message.headers.to_vec();
    headers::append(&mut block, SUBJECT, message.subject);
    headers::append(&mut block, REASON, reason.as_bytes());
    let from = utf8_percent_encode(from, ESCAPED).to_string();
    // A record's headers have 16 bits of length, which only the longest of everything would pass.
    if !from.is_empty() && block.len() + FROM.len() + from.len() + 4 <= usize::from(u16::MAX) {
        headers::append(&mut block, FROM, from.as_bytes());
    }
    record_of(Message { subject: DEAD_QUEUE.as_bytes(), headers: &block, ..message })
}

/// [`label`] for a message that the journal holds.
pub fn label_stored(DeadLetter { body, from, reason }: DeadLetter<'_>) -> Vec<u8> {
    Records(body).next().map_or_else(|| body.to_vec(), |record| label(record.message, from, reason))
}

/// The subject that a message in `dead` was published on.
pub fn first_subject<'a>(message: &Message<'a>) -> &'a [u8] {
    headers::get(message.headers, SUBJECT).map_or(message.subject, str::as_bytes)
}

/// The durable or queue that a dead letter left, and its record as it was there.
pub fn unlabel(body: &[u8]) -> Option<(String, Vec<u8>)> {
    let message = Records(body).next()?.message;
    let from = percent_decode_str(headers::get(message.headers, FROM)?).decode_utf8().ok()?;
    let labels = memchr::memmem::rfind(message.headers, format!("\r\n{SUBJECT}: ").as_bytes())?;
    let mut block = [&message.headers[..labels], b"\r\n\r\n"].concat();
    if block == b"NATS/1.0\r\n\r\n" {
        block.clear();
    }
    let subject = first_subject(&message);
    Some((from.into_owned(), record_of(Message { subject, headers: &block, ..message })))
}

/// Accepts the dead letters of one durable or queue.
pub fn from_only(name: &str) -> Filter {
    let name = name.to_owned();
    Arc::new(move |body| unlabel(body).is_some_and(|(from, _)| from == name))
}

fn record_of(message: Message<'_>) -> Vec<u8> {
    let mut record = Vec::with_capacity(message.record_len());
    Record::live(message).put(&mut record);
    record
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_label_comes_off_whatever_the_durable_is_called(
            name in "(.|\r|\n|%| ){1,20}",
            block in "(NATS/1[.]0(\r\nA: b){1,2}\r\n\r\n)?",
        ) {
            let message = Message { headers: block.as_bytes(), ..Message::new(b"orders.buy", b"1") };
            let dead = label(message, &name, DeadReason::Rejected);
            let labelled = Records(&dead).next().unwrap().message;
            proptest::prop_assert!(headers::Instructions::read(labelled.headers, true).is_ok());
            proptest::prop_assert_eq!(unlabel(&dead), Some((name, record_of(message))));
        }
    }
}
