//! The subjects on which the broker itself answers, and the way back to whoever asked.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use smallvec::SmallVec;

use super::admin::{Admin, operations};
use super::batch::Batch;
use super::client::Peer;
use super::ingest::Place;
use super::options::Event;
use super::recap::Asked;
use super::record::{Message, Record};
use super::routes::Subscription;
use super::session::{Renderings, Touched};
use super::{Client, Counter, Refusal, headers};
use crate::cache::{Cache, Image, Serving};
use crate::clock::{self, Millis, millis};
use crate::market::Encoding;
use crate::subject;

/// Followed by a session's id, a dot and the number of a delivery.
pub const ACK_PREFIX: &[u8] = b"$ACK.";
/// Images in the answer to one `$CACHE` request, which no acknowledgement paces.
pub const MAX_IMAGES: usize = 32_768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserved<'a> {
    Get(&'a [u8]),
    Cache(&'a [u8]),
    Ack(&'a [u8]),
    Admin(&'a [u8]),
    /// Only the broker publishes there.
    Voice,
}

impl<'a> Reserved<'a> {
    #[inline]
    pub fn of(subject: &'a [u8]) -> Option<Self> {
        let name = subject::tokens(subject.strip_prefix(b"$")?).next()?;
        let rest = subject.get(name.len() + 2..).unwrap_or_default();
        match name {
            b"GET" => Some(Self::Get(rest)),
            b"CACHE" => Some(Self::Cache(rest)),
            b"ACK" => Some(Self::Ack(rest)),
            b"TICKWELL" => Some(Self::Admin(rest)),
            b"SUB" | b"EVENT" | b"RECAP" => Some(Self::Voice),
            _ => None,
        }
    }
}

/// The asking connection's own subscriptions to its reply subject. Nobody else hears the answer.
#[derive(Clone, Default)]
pub struct ReplyPath {
    subject: SmallVec<[u8; 64]>,
    to: SmallVec<[Arc<Subscription>; 1]>,
}

impl ReplyPath {
    /// Sends a reply. This may be called from anywhere.
    pub fn send(&self, headers: &[u8], payload: &[u8]) {
        self.send_in(headers, payload, &mut Touched::by(0, true));
    }

    pub(super) fn send_in(&self, headers: &[u8], payload: &[u8], touched: &mut Touched) {
        let record = Record::live(Message { headers, ..Message::new(&self.subject, payload) });
        for to in self.to.iter().filter(|to| to.count(1)) {
            to.session.push(&to.tag, record, false, touched, 0);
        }
    }

    pub(super) fn send_error(&self, code: &str, message: &str, touched: &mut Touched) {
        self.send_in(&[], &error_body(code, message), touched);
    }

    pub(super) fn send_no_data(&self, subject: &[u8], touched: &mut Touched) {
        let body = error_body("no-data", &format!("no image of {}", subject::text(subject)));
        self.send_in(b"NATS/1.0\r\nTickwell-Cache: no-data\r\n\r\n", &body, touched);
    }
}

pub fn error_body(code: &str, message: &str) -> Vec<u8> {
    json!({"error": {"code": code, "message": message}}).to_string().into_bytes()
}

/// The body of a `$GET` or `$CACHE` request.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    format: Option<Encoding>,
    #[serde(default, deserialize_with = "duration")]
    max_age: Option<Duration>,
    subject: Option<String>,
}

fn duration<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let text = Option::<String>::deserialize(from)?;
    text.map(|text| humantime::parse_duration(&text).map_err(serde::de::Error::custom)).transpose()
}

/// The JSON body of a request, which may be left out.
pub fn read_body<T: Default + DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    if body.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(body).map_err(|error| Refusal::BadRequest(error.to_string()))
}

impl Query {
    fn accepts(&self, image: &Image, now: Millis) -> bool {
        self.max_age.is_none_or(|age| now.saturating_sub(image.updated) <= millis(age))
    }

    fn serving(&self) -> Serving {
        Serving { format: self.format, as_recap: false }
    }
}

/// A request that takes too long to be answered inside a batch.
pub enum Deferred {
    Images { name: String, query: Query, reply: ReplyPath },
    Admin { operation: String, body: Vec<u8>, reply: ReplyPath },
}

impl Batch<'_> {
    pub(super) fn reply_path(&self, reply: &[u8]) -> ReplyPath {
        let mut path = ReplyPath { subject: reply.into(), to: SmallVec::new() };
        let Some(peer) = self.peer.filter(|_| !reply.is_empty()) else { return path };
        path.to.extend(peer.all_replies.clone());
        if path.to.is_empty() {
            self.outlet.routes.subscriptions.matches(reply, &mut |node| {
                let own = node.all().filter(|to| to.session.owner.connection == peer.id());
                path.to.extend(own.filter(|to| to.wants(reply, 0)).cloned());
            });
        }
        path
    }

    /// Tells a requester that asked to be told when nobody will hear its request.
    pub(super) fn check_responders(&mut self, request: Message<'_>) {
        let Some(peer) = self.peer.filter(|peer| peer.hello.no_responders) else { return };
        if !self
            .nodes
            .iter()
            .flat_map(|node| node.all())
            .any(|to| to.wants(request.subject, peer.id()))
        {
            self.flush(false);
            self.reply_path(request.reply).send_in(
                b"NATS/1.0 503\r\n\r\n",
                &[],
                &mut self.outlet.touched,
            );
        }
    }

    pub(super) fn request(
        &mut self,
        reserved: Reserved<'_>,
        message: Message<'_>,
    ) -> Result<(), Refusal> {
        let peer = match (reserved, self.peer) {
            (Reserved::Voice, _) if self.is_trusted() && subject::is_pattern(message.subject) => {
                self.announce(message);
                return Ok(());
            }
            (Reserved::Voice, _) | (_, None) => return Err(Refusal::ReservedSubject),
            (Reserved::Ack(numbers), Some(peer)) => {
                return self.acknowledge(peer, numbers, message.reply);
            }
            (_, Some(peer)) => peer,
        };
        self.flush(false);
        let reply = self.reply_path(message.reply);
        let result = self.answer(peer, reserved, message, &reply);
        if let Err(refusal) = &result {
            reply.send_error(refusal.code(), &refusal.to_string(), &mut self.outlet.touched);
        }
        // A client expects to hear of missing rights as it does for any subject.
        result
            .or_else(|refusal| if refusal == Refusal::NotPermitted { Err(refusal) } else { Ok(()) })
    }

    fn answer(
        &mut self,
        peer: &Peer,
        reserved: Reserved<'_>,
        message: Message<'_>,
        reply: &ReplyPath,
    ) -> Result<(), Refusal> {
        let account = &peer.owner.account;
        let remote = self.outlet.vpn.remote.get().filter(|_| !peer.hello.is_bus);
        let is_taken =
            || remote.is_some_and(|remote| remote.take_request(&message, account, reply));
        match reserved {
            Reserved::Get(subject) => {
                if !subject::is_literal(subject) {
                    return Err(Refusal::BadRequest(
                        "$GET takes one subject; $CACHE takes a pattern".into(),
                    ));
                } else if !self.may_hear(subject) {
                    return Err(Refusal::NotPermitted);
                }
                let query = read_body::<Query>(message.payload)?;
                if !is_taken() {
                    self.get(subject, &query, reply);
                }
            }
            Reserved::Cache(name) => {
                let query = read_body::<Query>(message.payload)?;
                Admin::check_pattern(account, query.subject.as_deref().unwrap_or(">"))?;
                if !is_taken() {
                    let (name, reply) = (subject::text(name).into(), reply.clone());
                    self.pause.request = Some(Deferred::Images { name, query, reply });
                }
            }
            Reserved::Admin(operation) => {
                let (operation, body) = (subject::text(operation).into(), message.payload.to_vec());
                self.pause.request =
                    Some(Deferred::Admin { operation, body, reply: reply.clone() });
            }
            Reserved::Ack(_) | Reserved::Voice => {}
        }
        Ok(())
    }

    /// Only the connection's own sessions are searched, so nobody can acknowledge for another.
    fn acknowledge(&mut self, peer: &Peer, numbers: &[u8], reply: &[u8]) -> Result<(), Refusal> {
        let mut numbers =
            subject::tokens(numbers).map(|token| str::from_utf8(token).ok()?.parse().ok());
        let (Some(Some(id)), Some(Some(number))) = (numbers.next(), numbers.next()) else {
            return Err(Refusal::BadSubject);
        };
        if let Some(session) = peer.subscribed.lock().session(id) {
            session.acknowledge(number, &mut self.outlet.touched);
        }
        if !reply.is_empty() {
            self.reply_path(reply).send_in(&[], &[], &mut self.outlet.touched);
        }
        Ok(())
    }

    fn get(&mut self, subject: &[u8], query: &Query, reply: &ReplyPath) {
        let (vpn, now) = (self.outlet.vpn, self.outlet.now);
        if let Some(cache_number) = self.finder.find(subject) {
            let (mut locked, slot) = vpn.caches().all[cache_number].lock(subject);
            slot.into_iter()
                .for_each(|slot| self.age(Place { cache_number, locked: &mut locked, slot }));
            if let Some(image) =
                slot.and_then(|slot| locked.image(slot)).filter(|i| query.accepts(i, now))
            {
                vpn.monitor().add(Counter::CacheHits, 1);
                let image = self.scratch.made.image(locked.cache, image, query.serving()).message;
                return reply.send_in(image.headers, image.payload, &mut self.outlet.touched);
            }
            let asked =
                matches!(self.ask_for_recap(subject, "no-data"), Asked::Now | Asked::Recently);
            if asked && self.outlet.wait_for_image(subject, reply, query.format) {
                return;
            }
        }
        vpn.monitor().add(Counter::CacheMisses, 1);
        reply.send_no_data(subject, &mut self.outlet.touched);
    }
}

impl Client {
    pub(super) async fn finish(&mut self, request: Deferred) {
        let admin = Admin::new(self.vpn.clone(), self.owner().account.clone());
        let (result, reply) = match request {
            Deferred::Images { name, query, reply } => {
                (self.send_images(name, query, &reply).await, reply)
            }
            Deferred::Admin { operation, body, reply } => {
                let result =
                    off_routing_threads(move || operations::answer(&admin, &operation, &body))
                        .await;
                (result.map(|body| reply.send(&[], &body)), reply)
            }
        };
        if let Err(refusal) = result {
            reply.send(&[], &error_body(refusal.code(), &refusal.to_string()));
        }
    }

    async fn send_images(
        &mut self,
        name: String,
        query: Query,
        reply: &ReplyPath,
    ) -> Result<(), Refusal> {
        let (vpn, account) = (self.vpn.clone(), self.owner().account.clone());
        let is_node = name == vpn.resources.node_name;
        let named = move |cache: &Cache| {
            is_node || cache.name == name || cache.settings.distributed_cache == name
        };
        if !is_node && !vpn.caches().all.iter().any(&named) {
            return Err(Refusal::NotFound("distributed cache, cluster or instance"));
        }
        let pattern = query.subject.clone().unwrap_or_else(|| ">".into()).into_bytes();
        let subjects = off_routing_threads(move || {
            if subject::is_literal(&pattern) {
                return Ok(Vec::from_iter(
                    vpn.caches().holding(&pattern).is_some_and(named).then_some(pattern),
                ));
            }
            let (rights, mut subjects) = (account.rights.load(), Vec::new());
            vpn.caches().walk(Default::default(), |cache, image| {
                let subject = image.subject();
                if subject::covers(&pattern, subject) && named(cache) && rights.may_hear(subject) {
                    subjects.push(subject.to_vec());
                }
                subjects.len() <= MAX_IMAGES
            });
            Ok(subjects)
        });
        let subjects = subjects.await?;
        if subjects.len() > MAX_IMAGES {
            self.vpn.monitor().limit("cache_request_images", || json!({"connection": self.id()}));
            let message = format!(
                "more than {MAX_IMAGES} images match; subscribe to $SUB.snapshot.<pattern>"
            );
            reply.send(&[], &error_body("too-many-images", &message));
            return Ok(());
        }
        let (mut images, mut made) = (0, Renderings::default());
        for subjects in subjects.chunks(16) {
            let mut touched = Touched::by(self.id(), true);
            for subject in subjects {
                images +=
                    u64::from(self.send_image(subject, &query, reply, &mut made, &mut touched));
            }
            let sessions = touched.to_wait_for.drain(..).map(|(_, session)| session).collect();
            drop(touched);
            self.wait_for(sessions).await;
            tokio::task::consume_budget().await;
        }
        reply.send(&[], &Event::EndOfImages { images }.to_json());
        Ok(())
    }

    fn send_image(
        &self,
        subject: &[u8],
        query: &Query,
        reply: &ReplyPath,
        made: &mut Renderings,
        touched: &mut Touched,
    ) -> bool {
        let Some((locked, Some(slot))) =
            self.vpn.caches().holding(subject).map(|cache| cache.lock(subject))
        else {
            return false;
        };
        let Some(image) = locked.image(slot).filter(|image| query.accepts(image, clock::now()))
        else {
            return false;
        };
        made.image(locked.cache, image, query.serving());
        headers::append(&mut made.headers, "Tickwell-Subject", subject);
        reply.send_in(&made.headers, &made.payloads, touched);
        true
    }
}

async fn off_routing_threads<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|error| Err(Refusal::BadRequest(error.to_string())))
}
