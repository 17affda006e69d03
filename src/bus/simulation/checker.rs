//! What every node should hold, worked out from what was published and deleted, and when.
//!
//! It knows nothing of stamps, clocks or copies: only the true order of events.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::clock::{MILLISECOND, Nanos};

/// An image this close to a deletion may be taken to be on either side of it.
const DELETION_DOUBT: Nanos = 60 * MILLISECOND;

/// An image as a node serves it.
#[derive(Debug)]
pub struct Held {
    pub is_ok: bool,
    pub fields: Map<String, Value>,
}

#[derive(Default)]
struct Subject {
    /// All its messages merged in the order of their publishing. `None` after a DELETE.
    fields: Option<Map<String, Value>>,
    /// The highest number published, where lines repeat each other.
    highest: u64,
    imaged_at: Nanos,
    deleted_at: Option<Nanos>,
}

#[derive(Default)]
pub struct Checker {
    subjects: BTreeMap<String, Subject>,
    pub is_arbitrated: bool,
}

/// The fields that are the market's, and not the message's.
fn market_fields(mut fields: Map<String, Value>) -> Map<String, Value> {
    fields.retain(|name, _| name.starts_with('w'));
    fields
}

impl Checker {
    /// `state` is all that the publisher knows of the subject once it has sent `message`.
    pub fn note_published(
        &mut self,
        subject: &str,
        message: &Value,
        state: &Map<String, Value>,
        now: Nanos,
    ) {
        let subject = self.subjects.entry(subject.into()).or_default();
        let fields = market_fields(message.as_object().unwrap().clone());
        let kind = message["MdMsgType"].as_str().unwrap();
        if kind == "RECAP" {
            subject.imaged_at = now;
        }
        if self.is_arbitrated {
            let number = message["MdSeqNum"].as_u64().unwrap();
            if number >= subject.highest {
                subject.highest = number;
                subject.fields = Some(state.clone());
            }
            return;
        }
        match kind {
            "RECAP" => subject.fields = Some(fields),
            "DELETE" => subject.fields = None,
            _ => subject.fields.iter_mut().for_each(|merged| merged.extend(fields.clone())),
        }
    }

    pub fn note_deleted(&mut self, subject: &str, now: Nanos) {
        self.subjects.entry(subject.into()).or_default().deleted_at = Some(now);
    }

    /// The rule for a quiet subject: whoever calls it `ok` holds the last that was published.
    pub fn check(&self, subject: &str, held: Option<Held>) -> Result<(), String> {
        let (Some(truth), Some(held)) = (self.subjects.get(subject), held) else { return Ok(()) };
        if truth.deleted_at.is_some_and(|deleted| deleted > truth.imaged_at + DELETION_DOUBT)
            && held.is_ok
        {
            return Err(format!("{subject} was deleted, but is held as {held:?}"));
        }
        let fields = market_fields(held.fields);
        if held.is_ok && Some(&fields) != truth.fields.as_ref() {
            return Err(format!("{subject} is ok as {fields:?}, but should be {:?}", truth.fields));
        }
        Ok(())
    }

    /// Whether every node must come to hold an image of the subject.
    pub fn is_live(&self, subject: &str) -> bool {
        self.subjects.get(subject).is_some_and(|truth| {
            truth.fields.is_some()
                && truth.deleted_at.is_none_or(|deleted| deleted + DELETION_DOUBT < truth.imaged_at)
        })
    }
}

#[test]
fn the_checker_refuses_an_old_or_deleted_image_that_is_called_ok() {
    use serde_json::json;
    let image = |price: u64| json!({"MdMsgType": "RECAP", "wBidPrice": price});
    let held =
        |price, is_ok| Some(Held { is_ok, fields: image(price).as_object().unwrap().clone() });
    let mut checker = Checker::default();
    checker.note_published("a", &image(2), &Map::new(), 1);
    checker.note_published("a", &image(3), &Map::new(), 2);
    let passes = [(3, true), (2, false), (2, true)]
        .map(|(price, ok)| checker.check("a", held(price, ok)).is_ok());
    assert_eq!(passes, [true, true, false]);
    checker.note_deleted("a", 1000 * MILLISECOND);
    assert!(checker.check("a", held(3, true)).is_err());
}
