//! `$GET` and `$CACHE` across nodes: requests from the bus, and local ones that need the bus.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::asking::Asking;
use super::inside;
use super::mail::{Asker, Charged, MAX_REQUESTS, Reply, Request, Target};
use super::shared::Shared;
use crate::broker::options::Event;
use crate::broker::parcel::{ItemKind, Parcel};
use crate::broker::{Charge, MAX_IMAGES, Message, Vpn};
use crate::settings::USUAL_TIMEOUT;
use crate::{clock, subject};

/// How long a request looks for an instance that answers, and how often. This wait and the next two
/// are those at the usual `bus.timeout`, and grow with it.
const PATIENCE: Duration = Duration::from_millis(1500);
const RETRY: Duration = Duration::from_millis(50);
/// The longest wait for an instance's first reply to a `$GET`, and for its next to a `$CACHE`.
const GET_TIMEOUT: Duration = Duration::from_millis(1000);
const IMAGES_TIMEOUT: Duration = Duration::from_millis(2000);
/// `$CACHE` requests that gather their images at one time.
const MAX_GATHERING: usize = 16;
const SNAPSHOT_ADVICE: &str = "subscribe to $SUB.snapshot.<pattern> on a node of each cluster";

/// Deals with a node's requests until it is dropped.
pub async fn serve(
    vpn: Arc<Vpn>,
    shared: Arc<Shared>,
    mut requests: mpsc::Receiver<Charged<Request>>,
) {
    let asking = Asking { vpn: &vpn, shared: &shared };
    let mut client = inside::connect(&vpn);
    let outbox = client.connection().outbox.clone();
    let replying = async {
        loop {
            outbox.wait().await;
            shared.outgoing.wait_for_room_for_replies().await;
            outbox.pull_all(clock::now(), |delivery| {
                asking.reply_on_bus(delivery.message);
                shared.outgoing.has_room_for_replies()
            });
            tokio::task::consume_budget().await;
        }
    };
    let taking = async {
        let gathering = Arc::new(Semaphore::new(MAX_GATHERING));
        let mut tasks = JoinSet::new();
        while let Some(Charged(request, charge)) = requests.recv().await {
            while tasks.try_join_next().is_some() {}
            if let Some(asked) = as_plain_get(&request, asking) {
                _ = client.batch(clock::now(), |batch| batch.publish(asked));
                client.wait().await;
            } else if tasks.len() >= MAX_REQUESTS {
                asking.turn_away(&request);
            } else {
                tasks.spawn(answer(
                    vpn.clone(),
                    shared.clone(),
                    gathering.clone(),
                    request,
                    charge,
                ));
            }
        }
    };
    tokio::select! {
        () = replying => {}
        () = taking => {}
    }
}

/// A `$GET` from the bus that this node's own cache answers now, as a message to the broker.
fn as_plain_get<'a>(
    request: &'a Request,
    Asking { vpn, shared }: Asking<'_>,
) -> Option<Message<'a>> {
    let Asker::Bus(reply) = &request.asker else { return None };
    let subject = request.subject.strip_prefix("$GET.")?.as_bytes();
    let holder = vpn.caches().finder().find(subject)?;
    let asked = Message::new(request.subject.as_bytes(), &request.body);
    let is_ours = shared.carried.holds(subject) && shared.answers(holder, clock::nanos());
    is_ours.then_some(Message { reply: reply.as_bytes(), ..asked })
}

async fn answer(
    vpn: Arc<Vpn>,
    shared: Arc<Shared>,
    gathering: Arc<Semaphore>,
    request: Request,
    charge: Charge,
) {
    let asking = Asking { vpn: &vpn, shared: &shared };
    let inquiry =
        Inquiry { asking, held: Mutex::new((request.body.len(), charge)), request: &request };
    let last = match request.subject.strip_prefix("$GET.") {
        Some(subject) => inquiry.get(subject).await,
        None => {
            // Two nodes that gather from each other must not wait for each other's turn.
            let _turn = match request.forwarded {
                Some(_) => None,
                None => gathering.acquire().await.ok(),
            };
            inquiry.images().await
        }
    };
    inquiry.reply(&last).await;
}

/// The images that an instance sent, and its last reply, which may be an error.
struct Answer {
    images: Vec<Reply>,
    last: Reply,
}

impl Answer {
    fn error(code: &str, message: &str) -> Self {
        Self { images: Vec::new(), last: Reply::error(code, message) }
    }

    fn ends_images(&self) -> bool {
        matches!(serde_json::from_slice(&self.last.payload), Ok(Event::EndOfImages { .. }))
    }

    /// Whether no image went missing before the end marker.
    fn is_complete(&self) -> bool {
        !self.ends_images() || self.last.payload == end_of_images(self.images.len()).payload
    }
}

fn end_of_images(images: usize) -> Reply {
    Reply { headers: Vec::new(), payload: Event::EndOfImages { images: images as u64 }.to_json() }
}

/// One request while it is being answered.
struct Inquiry<'a> {
    asking: Asking<'a>,
    request: &'a Request,
    /// The bytes of the request and of the replies gathered for it.
    held: Mutex<(usize, Charge)>,
}

impl Inquiry<'_> {
    async fn reply(&self, reply: &Reply) {
        if matches!(self.request.asker, Asker::Bus(_)) {
            self.asking.shared.outgoing.wait_for_room_for_replies().await;
        }
        self.asking.reply(self.request, reply);
        tokio::task::consume_budget().await;
    }

    fn may_hear(&self, subject: &str) -> bool {
        match &self.request.asker {
            Asker::Client(_, account) => account.rights.load().may_hear(subject.as_bytes()),
            Asker::Bus(_) => true,
        }
    }

    /// What the bus does not carry, this node does not answer on it either.
    fn may_leave(&self, subject: &str) -> bool {
        matches!(self.request.asker, Asker::Client(..))
            || self.asking.shared.carried.holds(subject.as_bytes())
    }

    async fn get(&self, subject: &str) -> Reply {
        let Asking { vpn, shared } = self.asking;
        if !subject::is_literal(subject.as_bytes()) {
            return Reply::error("bad-request", "$GET takes one subject; $CACHE takes a pattern");
        }
        let held = vpn.caches().holding(subject.as_bytes()).map(|cache| cache.name.clone());
        let cluster =
            held.or_else(|| shared.view.load().cluster_of(subject.as_bytes()).map(Into::into));
        let Some(cluster) = cluster.filter(|_| self.may_leave(subject)) else {
            return Reply::error("not-found", "no cluster holds the subject");
        };
        self.ask(&Target::Cluster(cluster), &self.request.subject).await.last
    }

    /// Sends the images, or none of them, and returns the end marker or the error.
    async fn images(&self) -> Reply {
        let vpn = self.asking.vpn;
        let query: Value = serde_json::from_slice(&self.request.body).unwrap_or_default();
        let name = &self.request.subject["$CACHE.".len()..];
        let targets = match &self.request.forwarded {
            Some(target) => BTreeSet::from([target.clone()]),
            None => self.asking.targets(name, query["subject"].as_str().unwrap_or(">")),
        };
        // Where nobody can hold an image, the query is still checked.
        if targets.is_empty() {
            let first = vpn.caches().all.first().map(|cache| cache.name.clone());
            let answer = self.ask_here(&format!("$CACHE.{}", first.unwrap_or_default())).await;
            return if answer.ends_images() { end_of_images(0) } else { answer.last };
        }
        let parts = targets.into_iter().map(|target| async move {
            self.ask(&target, &format!("$CACHE.{}", target.kind_and_name().1)).await
        });
        let mut images = BTreeMap::new();
        for answer in join_all(parts).await {
            if !answer.ends_images() {
                return answer.last;
            }
            for image in answer.images {
                if let Some(subject) = image.subject().filter(|subject| self.may_hear(subject)) {
                    images.insert(subject.to_owned(), image);
                }
                tokio::task::consume_budget().await;
            }
        }
        let count = images.len();
        if count > MAX_IMAGES {
            vpn.monitor().limit("cache_request_images", || json!({}));
            let message = format!("more than {MAX_IMAGES} images match; {SNAPSHOT_ADVICE}");
            return Reply::error("too-many-images", &message);
        }
        for image in images.into_values() {
            self.reply(&image).await;
        }
        end_of_images(count)
    }

    /// Asks one instance of `target`: this node's if that answers. If none does, the answer is an
    /// error that names the target.
    async fn ask(&self, target: &Target, request: &str) -> Answer {
        let Asking { vpn, shared } = self.asking;
        let scaled =
            |wait: Duration| wait.mul_f64(shared.timeout as f64 / USUAL_TIMEOUT.as_nanos() as f64);
        let deadline = Instant::now() + scaled(PATIENCE);
        let (kind, name) = target.kind_and_name();
        loop {
            if self.asking.answers_for(target) {
                let mut answer = self.ask_here(request).await;
                // The same name may be a distributed cache's too, with other clusters in it.
                let here = self.asking.caches_of(target);
                let finder = vpn.caches().finder();
                answer.images.retain(|image| {
                    let subject = image.subject().filter(|subject| self.may_leave(subject));
                    let holder = subject.and_then(|subject| finder.find(subject.as_bytes()));
                    holder.is_some_and(|number| here.contains(&number))
                });
                return answer;
            }
            if self.request.forwarded.is_none() && shared.view.load().is_on_the_bus {
                let subject = shared.internal(format_args!("ask.{kind}.{name}.{request}"));
                let wait = if request.starts_with("$GET.") { GET_TIMEOUT } else { IMAGES_TIMEOUT };
                if let Some(answer) = self.ask_the_bus(&subject, scaled(wait)).await {
                    return answer;
                }
            }
            if Instant::now() >= deadline {
                return Answer::error("unavailable", &format!("the {kind} {name} did not answer"));
            }
            sleep(RETRY).await;
        }
    }

    /// Adds a reply to `images`, or returns the answer that it ends.
    fn gather(&self, reply: Reply, images: &mut Vec<Reply>) -> Option<Answer> {
        if reply.subject().is_none() {
            return Some(Answer { images: std::mem::take(images), last: reply });
        }
        let (held, charge) = &mut *self.held.lock();
        if !charge.has_room() {
            self.asking.vpn.monitor().limit("max_buffer_memory", || json!({}));
            let message = format!("the images do not fit max_buffer_memory; {SNAPSHOT_ADVICE}");
            return Some(Answer::error("limit", &message));
        }
        *held += reply.footprint();
        charge.set(*held);
        images.push(reply);
        None
    }

    async fn ask_here(&self, request: &str) -> Answer {
        let mut client = inside::connect(self.asking.vpn);
        let outbox = client.connection().outbox.clone();
        let asked =
            Message { reply: b"here", ..Message::new(request.as_bytes(), &self.request.body) };
        _ = client.batch(clock::now(), |batch| batch.publish(asked));
        let answering = async {
            client.wait().await;
            std::future::pending().await
        };
        let reading = async {
            let mut images = Vec::new();
            let mut answer = None;
            while answer.is_none() {
                timeout(IMAGES_TIMEOUT, outbox.wait()).await.ok()?;
                outbox.pull_all(clock::now(), |delivery| {
                    answer = self.gather(Reply::of(&delivery.message), &mut images);
                    answer.is_none()
                });
                tokio::task::consume_budget().await;
            }
            answer.filter(Answer::is_complete)
        };
        let answer = tokio::select! {
            answer = answering => answer,
            answer = reading => answer,
        };
        answer.unwrap_or_else(|| Answer::error("limit", "the images did not fit a session's queue"))
    }

    /// `None` if nobody answered in full.
    async fn ask_the_bus(&self, subject: &str, wait: Duration) -> Option<Answer> {
        let Asking { vpn, shared } = self.asking;
        let mut replies = shared.mail.await_replies();
        let inbox = shared.inbox(replies.number);
        let asked = Message {
            reply: inbox.as_bytes(),
            ..Message::new(subject.as_bytes(), &self.request.body)
        };
        if asked.payload.len() > shared.admission.load().max_payload {
            return Some(Answer::error(
                "too-large",
                "the request is larger than the bus's max_payload",
            ));
        }
        // It goes to the bus behind what its client has published.
        shared.send(Parcel::of(ItemKind::Request, asked), vpn.monitor());
        let mut images = Vec::new();
        while images.len() <= MAX_IMAGES {
            let reply = timeout(wait, replies.receiver.recv()).await.ok()??;
            if reply.headers.starts_with(b"NATS/1.0 503") {
                break;
            } else if let Some(answer) = self.gather(reply, &mut images) {
                return Some(answer).filter(Answer::is_complete);
            }
        }
        None
    }
}
