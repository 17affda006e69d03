//! Messages of JMS links, to and from the broker's.
//!
//! Whoever else subscribes gets a plain payload and text headers. One more header keeps the rest,
//! so that a message between JMS links arrives as it was sent.

mod annotation;
mod body;
mod incoming;
mod outgoing;
mod values;

pub use incoming::{destination_of, read, reply_subject_of};
pub use outgoing::write;

/// Whatever is read as a JMS message can be written again, and so can any forged note.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    use super::protocol::Message as Sections;

    let (mut headers, mut payload, mut out) = (Vec::new(), Vec::new(), Vec::new());
    if let Ok(sections) = Sections::read(bytes)
        && read(bytes, &sections, b"client", 0, &mut headers, &mut payload).is_ok()
    {
        let message =
            crate::broker::Message { headers: &headers, payload: &payload, ..Default::default() };
        write(message, 1, &mut out);
        Sections::read(&out).expect("the broker writes sound messages");
    }
    let (note, payload) = bytes.split_at(bytes.len() / 2);
    _ = body::restore(note, payload, &mut out);
}
