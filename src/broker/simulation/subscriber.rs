//! A subscriber that holds the broker to its promise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use super::feed::{Feed, State, apply};
use crate::broker::admin::Admin;
use crate::broker::options::Event;
use crate::broker::report::ImageSearch;
use crate::broker::{Ack, Client, Delivery, DeliveryKind, Hello, Session, Vpn, headers};
use crate::subject;

struct Held {
    state: State,
    seq: u64,
    /// A loss was told since the last image.
    maybe_behind: bool,
}

#[derive(Default)]
struct View {
    kind: &'static str,
    held: BTreeMap<String, Held>,
    suspect: BTreeSet<String>,
    told_of_loss: bool,
    ends_of_images: u32,
    /// For `live`: the next of the feed's messages that must come.
    position: usize,
}

pub struct Subscriber {
    client: Client,
    session: Session,
    pattern: &'static str,
    view: View,
}

impl Subscriber {
    pub fn join(vpn: &Arc<Vpn>, kind: &'static str, pattern: &'static str, feed: &Feed) -> Self {
        let (mut client, address) =
            (Client::inside(vpn, Hello::default()), format!("$SUB.{kind}.{pattern}"));
        let session = client.open_address(b"1"[..].into(), address.as_bytes()).unwrap();
        Self {
            client,
            session,
            pattern,
            view: View { kind, position: feed.published.len(), ..View::default() },
        }
    }

    /// Reads only when the outbox says so, as a listener does. Returns whether it did.
    pub fn read(&mut self, mut most: usize, now: u64, feed: &Feed) -> bool {
        let Some(session) = self.client.connection().next_ready(now) else { return false };
        let mut acks = Vec::new();
        let more = session.pull(now, |delivery| {
            self.view.take(&delivery, feed);
            if let Ack::By(number) = delivery.ack {
                acks.push(number);
            }
            most -= 1;
            most > 0
        });
        if more {
            session.requeue();
        }
        acks.into_iter().rev().for_each(|number| session.acknowledge(number));
        true
    }

    pub fn assert_final(&self, admin: &Admin, feed: &Feed, seed: u64) {
        let (view, context) = (&self.view, format!("seed {seed}, {}", self.session.label()));
        if view.kind == "live" {
            return assert_eq!(view.position, feed.published.len(), "{context}");
        }
        assert_eq!(view.ends_of_images, 1, "{context}");
        let search = ImageSearch { pattern: Some(self.pattern.into()), ..ImageSearch::default() };
        let cached = admin.images(&search).unwrap().images.into_iter().map(|report| {
            let mut state = State::new();
            apply(
                &mut state,
                &serde_json::from_slice(&admin.image(&report.subject, None).unwrap().1).unwrap(),
            );
            (report.subject, report.seq.unwrap(), report.suspect.is_some(), state)
        });
        let held = view.held.iter().map(|(subject, held)| {
            (subject.clone(), held.seq, view.suspect.contains(subject), held.state.clone())
        });
        assert_eq!(Vec::from_iter(held), Vec::from_iter(cached), "{context}");
    }
}

impl View {
    fn take(&mut self, delivery: &Delivery<'_>, feed: &Feed) {
        let message = delivery.message;
        if let DeliveryKind::Event(event) = delivery.kind {
            return self.take_event(event.clone());
        } else if self.kind == "live" {
            assert_eq!(subject::text(message.payload), feed.published[self.position]);
            self.position += 1;
            return;
        }
        let subject = subject::text(message.subject).into_owned();
        match headers::get(message.headers, "Tickwell-Cache") {
            Some("ok") => _ = self.suspect.remove(&subject),
            Some(_) => _ = self.suspect.insert(subject.clone()),
            None => {}
        }
        self.take_message(subject, &serde_json::from_slice(message.payload).unwrap(), feed);
    }

    fn take_event(&mut self, event: Event<'_>) {
        match event {
            Event::Start { .. } => assert!(self.held.is_empty()),
            Event::EndOfImages { .. } => self.ends_of_images += 1,
            Event::Loss { dropped } => {
                self.position += dropped as usize;
                self.told_of_loss = true;
                self.held.values_mut().for_each(|held| held.maybe_behind = true);
            }
            Event::Suspect { subject, .. } => _ = self.suspect.insert(subject.into()),
            Event::Ok { subject } => _ = self.suspect.remove(&*subject),
            Event::Mended => assert!(self.told_of_loss),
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
                self.told_of_loss,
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
            assert_eq!(held.state, feed.truth[&(subject, seq)], "{}: {message}", self.kind);
        }
    }
}
