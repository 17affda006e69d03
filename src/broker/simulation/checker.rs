//! Holds one subscription to the broker's promise.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::feed::{Feed, State, apply};
use super::view::View;
use crate::broker::admin::Admin;
use crate::broker::options::Event;
use crate::broker::report::ImageSearch;
use crate::broker::{Delivery, DeliveryKind, headers};
use crate::subject;

struct Held {
    state: State,
    seq: u64,
    /// A loss was told since the last image, and is not mended yet.
    maybe_behind: bool,
}

#[derive(Default)]
pub struct Checker {
    /// The subscription's options.
    kind: String,
    view: View,
    pattern: String,
    held: BTreeMap<String, Held>,
    suspect: BTreeSet<String>,
    has_started: bool,
    /// A loss has been told, and `mended` has not.
    is_mending: bool,
    ends_of_images: u32,
    has_gone_live: bool,
    /// Without images: how far the feed's messages have been delivered or told as lost.
    position: usize,
}

impl Checker {
    pub fn new(kind: &str, view: View, pattern: &str, feed: &Feed) -> Self {
        let position = feed.published.len();
        Self { kind: kind.into(), view, pattern: pattern.into(), position, ..Self::default() }
    }

    fn is_live(&self) -> bool {
        self.kind.starts_with("live")
    }

    /// The payload of the feed's next message on the pattern.
    fn next_published<'a>(&mut self, feed: &'a Feed) -> Option<&'a str> {
        let matches = |subject: &str| subject::covers(self.pattern.as_bytes(), subject.as_bytes());
        let skipped =
            feed.published[self.position..].iter().position(|(subject, _)| matches(subject))?;
        self.position += skipped + 1;
        Some(&feed.published[self.position - 1].1)
    }

    /// Once nothing more is on its way, the picture must equal the cache.
    pub fn assert_final(&mut self, admin: &Admin, feed: &Feed) {
        let context = format!("{}.{}", self.kind, self.pattern);
        if self.is_live() {
            return assert_eq!(self.next_published(feed), None, "{context}");
        }
        assert_eq!((self.ends_of_images, self.is_mending), (1, false), "{context}");
        assert_eq!(self.has_gone_live, self.kind.contains("from="), "{context}");
        let search = ImageSearch { pattern: Some(self.pattern.clone()), ..ImageSearch::default() };
        let reports = admin.images(&search).unwrap().images;
        let suspect = reports.iter().filter(|report| report.suspect.is_some());
        let suspect = suspect.map(|report| report.subject.clone());
        assert_eq!(self.suspect, BTreeSet::from_iter(suspect), "{context}");

        let exact = |seq: u64| (!self.view.leaves_updates_out()).then_some(seq);
        let cached = reports.into_iter().filter_map(|report| {
            let mut state = State::new();
            let payload = admin.image_in(None, &report.subject, None).unwrap().unwrap().payloads;
            apply(&mut state, &serde_json::from_slice(&payload).unwrap());
            let shown = self.view.of(&report.subject, &state)?;
            Some((report.subject, exact(report.seq.unwrap()), shown))
        });
        let held = self.held.iter();
        let held =
            held.map(|(subject, held)| (subject.clone(), exact(held.seq), held.state.clone()));
        assert_eq!(Vec::from_iter(held), Vec::from_iter(cached), "{context}");
    }

    pub fn take(&mut self, delivery: &Delivery<'_>, feed: &Feed) {
        let message = delivery.message;
        if let DeliveryKind::Event(event) = delivery.kind {
            return self.take_event(event, feed);
        }
        assert!(self.has_started && subject::covers(self.pattern.as_bytes(), message.subject));
        if self.is_live() {
            return assert_eq!(Some(&*subject::text(message.payload)), self.next_published(feed));
        }
        let is_past = self.kind.contains("from=") && !self.has_gone_live;
        assert_eq!(
            headers::get(message.headers, "Tickwell-Time").is_some(),
            is_past,
            "{}",
            self.kind
        );
        let subject = subject::text(message.subject).into_owned();
        match headers::get(message.headers, "Tickwell-Cache") {
            Some("ok") => _ = self.suspect.remove(&subject),
            Some(_) => _ = self.suspect.insert(subject.clone()),
            None => {}
        }
        if headers::get(message.headers, "Tickwell-Reason") == Some("filter") {
            self.held.remove(&subject);
            return;
        }
        self.take_message(subject, &serde_json::from_slice(message.payload).unwrap(), feed);
    }

    fn take_event(&mut self, event: &Event<'_>, feed: &Feed) {
        let is_start = matches!(event, Event::Start { .. });
        assert_ne!(std::mem::replace(&mut self.has_started, true), is_start, "{event:?}");
        match event {
            Event::Start { .. } => {}
            Event::Live => assert!(!std::mem::replace(&mut self.has_gone_live, true)),
            Event::EndOfImages { .. } => self.ends_of_images += 1,
            &Event::Loss { dropped } if self.is_live() => {
                assert!((0..dropped).all(|_| self.next_published(feed).is_some()));
            }
            Event::Loss { .. } => {
                self.is_mending = true;
                self.held.values_mut().for_each(|held| held.maybe_behind = true);
            }
            Event::Mended => {
                assert!(std::mem::take(&mut self.is_mending));
                for (subject, held) in &mut self.held {
                    held.maybe_behind = false;
                    let truth = &feed.truth[&(subject.clone(), held.seq)];
                    let is_right = self.view.of(subject, truth).as_ref() == Some(&held.state);
                    assert!(is_right || self.suspect.contains(subject), "{}: {subject}", self.kind);
                }
            }
            Event::Suspect { subject, .. } => _ = self.suspect.insert(subject.to_string()),
            Event::Ok { subject } => _ = self.suspect.remove(&**subject),
            other => panic!("{other:?}"),
        }
    }

    fn take_message(&mut self, subject: String, message: &Value, feed: &Feed) {
        let msg_type = message["MdMsgType"].as_str().unwrap();
        if msg_type == "DELETE" {
            self.held.remove(&subject);
            self.suspect.remove(&subject);
            return;
        }
        let (seq, is_suspect) =
            (message["MdSeqNum"].as_u64().unwrap(), self.suspect.contains(&subject));
        let is_image = msg_type.ends_with("RECAP") || msg_type.ends_with("INITIAL");
        if is_image {
            let new = Held { state: State::new(), seq, maybe_behind: false };
            let old = self.held.insert(subject.clone(), new);
            assert!(old.is_none_or(|old| old.seq <= seq), "{}: {subject} went back", self.kind);
        }
        let Some(held) = self.held.get_mut(&subject) else {
            return assert!(
                self.is_mending,
                "{}: a delta of {subject} before its image",
                self.kind
            );
        };
        let follows = is_image || seq == held.seq + message["wConflateCount"].as_u64().unwrap_or(1);
        assert!(
            follows || is_suspect || held.maybe_behind,
            "{}: an untold gap in {subject}",
            self.kind
        );
        apply(&mut held.state, message);
        held.seq = seq;
        if !is_suspect && !held.maybe_behind {
            let truth = self.view.of(&subject, &feed.truth[&(subject.clone(), seq)]);
            assert_eq!(Some(&held.state), truth.as_ref(), "{}: {subject} {message}", self.kind);
        }
    }
}
