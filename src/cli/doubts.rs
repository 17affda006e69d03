//! Carries a recording's doubts to the broker that it is replayed to.
//!
//! A recording has only the messages that were applied, so that broker could not always tell that an
//! image is wrong. It is told as a feed would tell it, by an update with a stale status.

use std::collections::{BTreeSet, VecDeque};
use std::sync::LazyLock;

use super::recording::Record;
use crate::cache::Decoded;
use crate::clock::Micros;
use crate::market::dictionary::Dictionary;

const STALE: &str = r#"{"MdMsgType":"UPDATE","MdMsgStatus":"POSSIBLY_STALE"}"#;

#[derive(Default)]
pub struct Doubts {
    /// What is to be published next.
    pub ready: VecDeque<Record>,
    /// The subjects that have had market data. There are no more than the recording's cache held.
    subjects: BTreeSet<String>,
    last_time: Option<Micros>,
    /// The last line said that this subject is suspect, which may be the next message's doing.
    announced: Option<String>,
    /// That message has come. It may be an image, which clears a mark, so it is marked again unless `ok` follows.
    unsettled: Option<String>,
}

impl Doubts {
    pub fn take_message(&mut self, record: Record) {
        self.settle();
        self.unsettled = self.announced.take().filter(|subject| *subject == record.subject);
        if !self.subjects.contains(&record.subject) && is_market_data(&record.payload) {
            self.subjects.insert(record.subject.clone());
        }
        self.last_time = record.time;
        self.ready.push_back(record);
    }

    pub fn take_event(&mut self, event: &str, subject: Option<String>) {
        self.unsettled.take_if(|unsettled| event == "ok" && subject.as_ref() == Some(unsettled));
        self.settle();
        self.announced = subject.filter(|_| event == "suspect");
        if let Some(subject) = self.announced.clone() {
            self.mark(subject);
        } else if matches!(event, "loss" | "history-gap") {
            self.subjects.clone().into_iter().for_each(|subject| self.mark(subject));
        }
    }

    /// Also for the end of the recording.
    pub fn settle(&mut self) {
        if let Some(subject) = self.unsettled.take() {
            self.mark(subject);
        }
    }

    fn mark(&mut self, subject: String) {
        if self.subjects.contains(&subject) {
            self.ready.push_back(Record { subject, payload: STALE.into(), time: self.last_time });
        }
    }
}

/// Whether a payload has a message type, in any encoding.
fn is_market_data(payload: &[u8]) -> bool {
    static DICTIONARY: LazyLock<Dictionary> = LazyLock::new(Dictionary::standard);
    Decoded::read(payload, &DICTIONARY, &mut Vec::new())
        .is_ok_and(|it| it.header.msg_type.is_some())
}
