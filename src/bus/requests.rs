//! `$GET` and `$CACHE` across nodes: requests from the bus, and local ones that need the bus.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_nats::message::OutboundMessage;
use async_nats::{StatusCode, Subject};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::link::{Link, TICK};
use super::patterns::{INTERNAL, is_internal, overlap};
use super::view::View;
use super::{Input, Shared, wire};
use crate::broker::options::Event;
use crate::broker::{Account, MAX_IMAGES, Message, ReplyPath, error_body, headers, is_reserved};
use crate::clock::{self, Millis};
use crate::subject;

/// How long a request looks for an instance that answers.
const PATIENCE: Duration = Duration::from_millis(1500);
/// The longest wait for an instance's first reply to a `$GET`, and for its next to a `$CACHE`.
const GET_TIMEOUT: Duration = Duration::from_millis(1000);
const IMAGES_TIMEOUT: Duration = Duration::from_millis(2000);
const SUBJECT_HEADER: &str = "Tickwell-Subject";

enum Asker {
    Client(ReplyPath, Arc<Account>),
    Bus(Subject),
}

pub struct Request {
    /// `$GET.<subject>` or `$CACHE.<name>`.
    subject: String,
    body: Bytes,
    asker: Asker,
    /// Another node chose this one for it, so it is not passed on again.
    forwarded: Option<Target>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Cluster(String),
    Node(String),
}

struct Reply {
    headers: Vec<u8>,
    payload: Bytes,
}

impl Reply {
    fn error(code: &str, message: &str) -> Self {
        Self { headers: Vec::new(), payload: error_body(code, message).into() }
    }

    /// The subject of one image among the replies to a `$CACHE` request. The last reply has none.
    fn subject(&self) -> Option<&str> {
        headers::get(&self.headers, SUBJECT_HEADER)
    }
}

impl Target {
    fn kind_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::Cluster(name) => ("cluster", name),
            Self::Node(name) => ("node", name),
        }
    }

    /// The numbers of this node's caches that it means.
    fn here(&self, shared: &Shared) -> Vec<usize> {
        let is_meant = |cache: &str| match self {
            Self::Cluster(name) => name == cache,
            Self::Node(name) => *name == shared.vpn.resources.node_name,
        };
        let caches = shared.vpn.caches().all.iter().enumerate();
        caches.filter(|(_, cache)| is_meant(&cache.name)).map(|(number, _)| number).collect()
    }

    fn answers_here(&self, shared: &Shared) -> bool {
        let here = self.here(shared);
        !here.is_empty() && here.into_iter().all(|number| shared.answers(number))
    }
}

/// Whom a `$CACHE` request for `name` and `pattern` must ask.
fn targets(shared: &Shared, view: &View, name: &str, pattern: &str) -> BTreeSet<Target> {
    let own = shared.vpn.caches().all.iter();
    let own = own.map(|c| (&c.name, &c.settings.distributed_cache, &c.settings.subjects));
    let peers = view.peers.iter().map(|peer| &peer.standing);
    let clusters = own.chain(peers.map(|s| (&s.cluster, &s.distributed_cache, &s.patterns)));
    let named =
        clusters.filter(|&(cluster, distributed, _)| name == cluster || name == distributed);
    let holding = named.filter(|(.., patterns)| patterns.iter().any(|p| overlap(p, pattern)));
    let mut targets: BTreeSet<_> =
        holding.map(|(name, ..)| Target::Cluster(name.clone())).collect();
    if name == shared.vpn.resources.node_name || view.peers.iter().any(|peer| peer.node == name) {
        targets.insert(Target::Node(name.into()));
    }
    targets
}

/// Whether a local client's request cannot be answered from this node's caches alone, now.
pub fn needs_the_bus(shared: &Shared, request: &[u8]) -> bool {
    let view = shared.view.load();
    if let Some(subject) = request.strip_prefix(b"$GET.") {
        return match shared.vpn.caches().finder().find(subject) {
            Some(number) => !shared.answers(number) && shared.carried.holds(subject),
            None => view.cluster_of(subject).is_some(),
        };
    }
    let name = subject::text(request.strip_prefix(b"$CACHE.").unwrap_or_default());
    !targets(shared, &view, &name, ">").iter().all(|target| target.answers_here(shared))
}

/// An answer for the bus. It names this node, which also keeps other nodes from caching it.
pub fn reply_on_bus(shared: &Shared, to: Subject, block: &[u8], body: &[u8]) -> OutboundMessage {
    let fits = block.len() + body.len() + 256 <= shared.connection.client.max_payload();
    let (mut headers, payload) = match fits {
        true => (wire::header_map(block), Bytes::copy_from_slice(body)),
        false => {
            shared.vpn.monitor().limit("bus_max_payload", || json!({}));
            let message = "an image is larger than the bus's max_payload";
            (Default::default(), error_body("too-large", message).into())
        }
    };
    headers.insert(wire::NODE, &*shared.vpn.resources.node_name);
    OutboundMessage { subject: to, reply: None, payload, headers: Some(headers) }
}

impl Link {
    pub(super) async fn answer(&mut self, requests: Vec<Request>, now: Millis) {
        // A client's request goes to the bus behind what that client published.
        let is_local = |request: &Request| matches!(request.asker, Asker::Client(..));
        if requests.iter().any(is_local) && self.shared.view.load().connected {
            self.export_all();
        }
        for request in requests {
            match (&request.asker, request.subject.strip_prefix("$GET.")) {
                (Asker::Bus(reply), Some(subject)) if self.holds_and_answers(subject) => {
                    let asked = Message::new(request.subject.as_bytes(), &request.body);
                    let asked = Message { reply: reply.as_bytes(), ..asked };
                    _ = self.client.batch(now, |batch| batch.publish(asked));
                }
                _ => request.start(&self.shared),
            }
        }
        if self.client.must_wait() {
            self.client.wait().await;
        }
    }

    fn holds_and_answers(&self, subject: &str) -> bool {
        let holder = self.shared.vpn.caches().finder().find(subject.as_bytes());
        self.shared.carried.holds(subject.as_bytes())
            && holder.is_some_and(|n| self.shared.answers(n))
    }
}

impl Request {
    pub fn from_client(asked: &Message<'_>, account: &Arc<Account>, to: &ReplyPath) -> Self {
        Self {
            subject: subject::text(asked.subject).into(),
            body: Bytes::copy_from_slice(asked.payload),
            asker: Asker::Client(to.clone(), account.clone()),
            forwarded: None,
        }
    }

    pub fn from_bus(message: async_nats::Message) -> Option<Self> {
        let is_inbox = |reply: &Subject| {
            reply.starts_with(&format!("{INTERNAL}.inbox.")) || !is_internal(reply.as_bytes())
        };
        let asker = Asker::Bus(message.reply.filter(is_inbox)?);
        let (subject, forwarded) = match message.subject.splitn(6, '.').collect::<Vec<_>>()[..] {
            _ if is_reserved(message.subject.as_bytes()) => (&*message.subject, None),
            [.., "cluster", name, subject] => (subject, Some(Target::Cluster(name.into()))),
            [.., "node", name, subject] => (subject, Some(Target::Node(name.into()))),
            _ => return None,
        };
        let is_request = subject.starts_with("$GET.") || subject.starts_with("$CACHE.");
        is_request.then(|| Self {
            subject: subject.into(),
            body: message.payload,
            asker,
            forwarded,
        })
    }

    /// Hands it to the link's task.
    pub fn queue(self, shared: &Shared) {
        match shared.inbox.try_reserve() {
            Ok(permit) => permit.send(Input::Request(self)),
            Err(_) => self.turn_away(shared),
        }
    }

    fn turn_away(&self, shared: &Shared) {
        shared.vpn.monitor().limit("bus_requests", || json!({}));
        self.reply(shared, &Reply::error("limit", "the limit bus_requests is reached"));
    }

    fn start(self, shared: &Arc<Shared>) {
        let Ok(permit) = shared.pending.clone().try_acquire_owned() else {
            return self.turn_away(shared);
        };
        let task_shared = shared.clone();
        shared.context.spawn(async move {
            let (shared, _permit) = (task_shared, permit);
            let last = match self.subject.strip_prefix("$GET.") {
                Some(subject) => self.get(&shared, subject).await,
                None => self.images(&shared).await,
            };
            self.reply(&shared, &last);
        });
    }

    fn reply(&self, shared: &Shared, Reply { headers, payload }: &Reply) {
        match &self.asker {
            Asker::Client(path, _) => path.send(headers, payload),
            Asker::Bus(to) => {
                shared.connection.send_all([reply_on_bus(shared, to.clone(), headers, payload)]);
            }
        }
    }

    fn may_hear(&self, subject: &str) -> bool {
        match &self.asker {
            Asker::Client(_, account) => account.rights.load().may_hear(subject.as_bytes()),
            Asker::Bus(_) => true,
        }
    }

    /// What the bus does not carry, this node does not answer on it either.
    fn may_leave(&self, shared: &Shared, subject: &str) -> bool {
        matches!(self.asker, Asker::Client(..)) || shared.carried.holds(subject.as_bytes())
    }

    async fn get(&self, shared: &Shared, subject: &str) -> Reply {
        if !subject::is_literal(subject.as_bytes()) {
            return Reply::error("bad-request", "$GET takes one subject; $CACHE takes a pattern");
        }
        let held = shared.vpn.caches().holding(subject.as_bytes()).map(|cache| cache.name.clone());
        let cluster =
            held.or_else(|| shared.view.load().cluster_of(subject.as_bytes()).map(Into::into));
        let Some(cluster) = cluster.filter(|_| self.may_leave(shared, subject)) else {
            return Reply::error("not-found", "no cluster holds the subject");
        };
        self.ask(shared, &Target::Cluster(cluster), &self.subject).await.1
    }

    /// Sends the images, or none of them, and returns the end marker or the error.
    async fn images(&self, shared: &Shared) -> Reply {
        let _turn = match self.forwarded {
            // Two nodes that gather from each other must not wait for each other's turn.
            Some(_) => None,
            None => shared.gathering.acquire().await.ok(),
        };
        let query: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let (name, pattern) = (&self.subject["$CACHE.".len()..], query["subject"].as_str());
        let targets = match &self.forwarded {
            Some(target) => BTreeSet::from([target.clone()]),
            None => targets(shared, &shared.view.load(), name, pattern.unwrap_or(">")),
        };
        // Where nobody can hold an image, the query is still checked.
        if targets.is_empty() {
            let first = shared.vpn.caches().all.first().map(|cache| cache.name.clone());
            let request = format!("$CACHE.{}", first.unwrap_or_default());
            let (_, last) = ask_here(shared, &request, &self.body).await;
            return if is_end(&last) { end_of_images(0) } else { last };
        }
        let parts = targets.into_iter().map(|target| async move {
            self.ask(shared, &target, &format!("$CACHE.{}", target.kind_and_name().1)).await
        });
        let mut images = BTreeMap::new();
        for (part, last) in join_all(parts).await {
            if !is_end(&last) {
                return last;
            }
            for image in part {
                let subject = image.subject().filter(|subject| self.may_hear(subject));
                subject.map(str::to_owned).and_then(|subject| images.insert(subject, image));
            }
        }
        if images.len() > MAX_IMAGES {
            shared.vpn.monitor().limit("cache_request_images", || json!({}));
            let advice = "subscribe to $SUB.snapshot.<pattern> on a node of each cluster";
            let message = format!("more than {MAX_IMAGES} images match; {advice}");
            return Reply::error("too-many-images", &message);
        }
        for image in images.values() {
            while matches!(self.asker, Asker::Bus(_)) && !shared.connection.has_room() {
                sleep(Duration::from_millis(1)).await;
            }
            self.reply(shared, image);
        }
        end_of_images(images.len())
    }

    /// Asks one instance of `target`: this node's if that answers. Returns its images and its last
    /// reply, which is an error that names the target if none answered.
    async fn ask(&self, shared: &Shared, target: &Target, request: &str) -> (Vec<Reply>, Reply) {
        let (deadline, here) = (Instant::now() + PATIENCE, target.here(shared));
        let (kind, name) = target.kind_and_name();
        loop {
            if target.answers_here(shared) {
                let (mut images, last) = ask_here(shared, request, &self.body).await;
                // The same name may be a distributed cache's too, with other clusters in it.
                let finder = shared.vpn.caches().finder();
                let holder = |image: &Reply| {
                    finder.find(image.subject().filter(|s| self.may_leave(shared, s))?.as_bytes())
                };
                images.retain(|image| holder(image).is_some_and(|number| here.contains(&number)));
                return (images, last);
            }
            if self.forwarded.is_none() && shared.view.load().connected {
                let subject = shared.internal(format_args!("ask.{kind}.{name}.{request}"));
                let wait = if request.starts_with("$GET.") { GET_TIMEOUT } else { IMAGES_TIMEOUT };
                if let Some(replies) = ask_the_bus(shared, subject, &self.body, wait).await {
                    return replies;
                }
            }
            if Instant::now() >= deadline {
                let message = format!("the {kind} {name} did not answer");
                return (Vec::new(), Reply::error("unavailable", &message));
            }
            sleep(TICK).await;
        }
    }
}

fn is_end(reply: &Reply) -> bool {
    matches!(serde_json::from_slice(&reply.payload), Ok(Event::EndOfImages { .. }))
}

fn end_of_images(images: usize) -> Reply {
    let payload = Event::EndOfImages { images: images as u64 }.to_json().into();
    Reply { headers: Vec::new(), payload }
}

async fn ask_here(shared: &Shared, request: &str, body: &[u8]) -> (Vec<Reply>, Reply) {
    let (mut client, mut replies) = (shared.connect_inside(), Vec::<Reply>::new());
    let asked = Message { reply: b"here", ..Message::new(request.as_bytes(), body) };
    _ = client.batch(clock::now(), |batch| batch.publish(asked));
    client.wait().await;
    let outbox = &client.connection().outbox;
    loop {
        while let Some(session) = client.connection().next_ready(clock::now()) {
            session.pull(clock::now(), |delivery| {
                let Message { headers, payload, .. } = delivery.message;
                replies.push(Reply { headers: headers.into(), payload: payload.to_vec().into() });
                true
            });
        }
        let last = replies.pop_if(|last| last.subject().is_none());
        if let Some(last) = last.filter(|last| is_complete(&replies, last)) {
            return (replies, last);
        } else if timeout(IMAGES_TIMEOUT, outbox.wait()).await.is_err() {
            return (Vec::new(), Reply::error("limit", "the images did not fit a session's queue"));
        }
    }
}

/// Whether no image went missing before the end marker.
fn is_complete(images: &[Reply], last: &Reply) -> bool {
    !is_end(last) || last.payload == end_of_images(images.len()).payload
}

/// `None` if nobody answered in full.
async fn ask_the_bus(
    shared: &Shared,
    subject: String,
    body: &Bytes,
    wait: Duration,
) -> Option<(Vec<Reply>, Reply)> {
    let (connection, mut images) = (&shared.connection, Vec::new());
    let inbox = Subject::from(connection.client.new_inbox());
    let mut replies = timeout(wait, connection.client.subscribe(inbox.clone())).await.ok()?.ok()?;
    let (subject, payload) = (subject.into(), body.clone());
    connection.send_all([OutboundMessage { subject, reply: Some(inbox), payload, headers: None }]);
    while images.len() <= MAX_IMAGES {
        let message = timeout(wait, replies.next()).await.ok()??;
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            break;
        }
        let headers = message.headers.as_ref().map(wire::header_block).unwrap_or_default();
        match (Reply { headers, payload: message.payload }) {
            image if image.subject().is_some() => images.push(image),
            last => return is_complete(&images, &last).then_some((images, last)),
        }
    }
    None
}
