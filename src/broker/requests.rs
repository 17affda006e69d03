//! The requests that the broker itself answers: `$GET`, `$CACHE`, `$HISTORY` and `$TICKWELL`.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::admin::{Admin, operations, read_body};
use super::connection::Connection;
use super::headers;
use super::history::{Found, Question, Search};
use super::monitor::Counter;
use super::options::Event;
use super::outbox::{Publisher, Touched};
use super::pause::Pause;
use super::picture::Renderings;
use super::record::Message;
use super::refusal::{Refusal, error_body};
use super::reserved::Reserved;
use super::router::{Asked, LockedImage, ReplyPath, Router};
use super::vpn::Vpn;
use crate::cache::{Cache, Image, Serving};
use crate::clock::{self, Millis, millis};
use crate::market::Encoding;
use crate::market::view::View;
use crate::moment::Moment;
use crate::subject;

/// Images in the answer to one `$CACHE` request, which no acknowledgement paces.
pub const MAX_IMAGES: usize = 32_768;

/// The body of a `$GET` or `$CACHE` request.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    format: Option<Encoding>,
    #[serde(default, deserialize_with = "duration")]
    max_age: Option<Duration>,
    at: Option<Moment>,
    subject: Option<String>,
    #[serde(default)]
    normal: bool,
    fields: Option<Vec<String>>,
    depth: Option<usize>,
    #[serde(rename = "where")]
    filter: Option<String>,
    /// What the four above ask for.
    #[serde(skip)]
    view: Option<Arc<View>>,
}

fn duration<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let text = Option::<String>::deserialize(from)?;
    text.map(|text| humantime::parse_duration(&text).map_err(serde::de::Error::custom)).transpose()
}

impl Query {
    fn read(body: &[u8]) -> Result<Self, Refusal> {
        let mut query = read_body::<Self>(body)?;
        let Self { normal, fields, depth, filter, .. } = &query;
        query.view = View::if_asked(*normal, fields.as_deref(), *depth, filter.as_deref())
            .map_err(|error| Refusal::BadRequest(error.to_string()))?;
        Ok(query)
    }

    fn admits(&self, cache: &Cache, image: &Image) -> bool {
        self.view.as_ref().is_none_or(|view| image.is_in(view, cache.dictionary(image.subject())))
    }

    fn accepts(&self, image: &Image, now: Millis) -> bool {
        self.max_age.is_none_or(|age| now.saturating_sub(image.updated) <= millis(age))
    }

    fn serving(&self) -> Serving {
        Serving { format: self.format, as_recap: false }
    }
}

/// One request, as it comes in a batch.
pub struct Request<'a> {
    pub vpn: &'a Vpn,
    pub connection: &'a Connection,
    pub message: Message<'a>,
    pub reply: ReplyPath,
}

/// A request that takes too long to be answered inside a batch.
pub struct Deferred {
    what: Slow,
    reply: ReplyPath,
}

enum Slow {
    Images { name: String, query: Box<Query> },
    PastImage { subject: Vec<u8>, at: Moment, query: Box<Query> },
    History { subject: Vec<u8>, question: Question },
    Admin { operation: String, body: Vec<u8> },
}

impl Request<'_> {
    /// Answers it, or returns what is left to do. A refusal is answered too.
    pub fn answer(
        self,
        reserved: Reserved<'_>,
        router: &mut Router<'_>,
    ) -> Result<Option<Deferred>, Refusal> {
        match self.try_answer(reserved, router) {
            Ok(slow) => Ok(slow.map(|what| Deferred { what, reply: self.reply })),
            Err(refusal) => {
                self.reply.send_error(
                    refusal.code(),
                    &refusal.to_string(),
                    &mut router.fanout.touched,
                );
                // A client expects to hear of missing rights as it does for any subject.
                if refusal == Refusal::NotPermitted { Err(refusal) } else { Ok(None) }
            }
        }
    }

    fn try_answer(
        &self,
        reserved: Reserved<'_>,
        router: &mut Router<'_>,
    ) -> Result<Option<Slow>, Refusal> {
        let account = &self.connection.account;
        let body = self.message.payload;
        match reserved {
            Reserved::Get(subject) => {
                if !subject::is_literal(subject) {
                    let advice = "$GET takes one subject; $CACHE takes a pattern";
                    return Err(Refusal::BadRequest(advice.into()));
                } else if !account.rights.load().may_hear(subject) {
                    return Err(Refusal::NotPermitted);
                }
                let query = Query::read(body)?;
                if query.filter.is_some() {
                    return Err(Refusal::BadRequest("$GET takes no where; $CACHE does".into()));
                }
                self.connection.audit_request("get", subject);
                if let Some(at) = query.at {
                    if query.max_age.is_some() {
                        return Err(Refusal::BadRequest("at cannot go with max_age".into()));
                    }
                    return Ok(Some(Slow::PastImage {
                        subject: subject.into(),
                        at,
                        query: query.into(),
                    }));
                }
                if !self.is_taken_by_bus() {
                    self.get(subject, &query, router);
                }
                Ok(None)
            }
            Reserved::Cache(name) => {
                let query = Query::read(body)?;
                if query.at.is_some() {
                    return Err(Refusal::BadRequest(
                        "$CACHE takes no at; $SUB.snapshot takes from".into(),
                    ));
                }
                let pattern = query.subject.as_deref().unwrap_or(">");
                Admin::check_pattern(account, pattern)?;
                self.connection.audit_request("cache", pattern.as_bytes());
                let name = subject::text(name).into();
                Ok((!self.is_taken_by_bus()).then_some(Slow::Images { name, query: query.into() }))
            }
            Reserved::History(subject) if !account.rights.load().may_hear(subject) => {
                Err(Refusal::NotPermitted)
            }
            Reserved::History(subject) => {
                let question = read_body(body)?;
                self.connection.audit_request("history", subject);
                Ok(Some(Slow::History { subject: subject.into(), question }))
            }
            Reserved::Admin(operation) => {
                let operation = subject::text(operation).into();
                Ok(Some(Slow::Admin { operation, body: body.to_vec() }))
            }
            Reserved::Ack(_) | Reserved::Announcement => Err(Refusal::ReservedSubject),
        }
    }

    fn is_taken_by_bus(&self) -> bool {
        let remote = self.vpn.remote.get().filter(|_| !self.connection.hello.is_bus);
        remote.is_some_and(|bus| {
            bus.take_request(&self.message, &self.connection.account, &self.reply)
        })
    }

    fn get(&self, subject: &[u8], query: &Query, router: &mut Router<'_>) {
        let monitor = self.vpn.monitor();
        let now = router.now();
        if let Some(cache_number) = router.finder.find(subject) {
            let (mut locked, slot) = self.vpn.caches().all[cache_number].lock(subject);
            if let Some(slot) = slot {
                router.age(LockedImage { cache_number, locked: &mut locked, slot });
            }
            let image = slot.and_then(|slot| locked.image(slot));
            if let Some(image) = image.filter(|image| query.accepts(image, now)) {
                monitor.add(Counter::CacheHits, 1);
                let made = &mut router.scratch.made;
                made.image_in(query.view.as_deref(), locked.cache, image, query.serving());
                drop(locked);
                return send_made(made, &self.reply, &mut router.fanout.touched);
            }
            if let Asked::Now | Asked::Recently = router.ask_for_recap(subject, "no-data") {
                let view = query.view.clone();
                if self.vpn.routing.recaps.wait(subject, &self.reply, query.format, view, now) {
                    return;
                }
                monitor.limit("pending_requests", || json!({}));
            }
        }
        monitor.add(Counter::CacheMisses, 1);
        self.reply.send_no_data(subject, &mut router.fanout.touched);
    }
}

/// Replies with the image that was last made.
fn send_made(made: &mut Renderings, reply: &ReplyPath, touched: &mut Touched) {
    touched.work.add_rendered(std::mem::take(&mut made.bytes_made));
    reply.send_in(&made.headers, &made.payloads, touched);
}

impl Deferred {
    pub async fn finish(self, vpn: &Arc<Vpn>, connection: &Connection) {
        let Self { what, reply } = self;
        let admin = Admin::new(vpn.clone(), connection.account.clone());
        let result = match what {
            Slow::PastImage { subject, at, query } => {
                admin.image_at(&subject, at).await.map(|past| {
                    match past.serve(query.view.as_deref(), query.serving()) {
                        Some(made) => reply.send(&made.headers, &made.payloads),
                        None => reply.send_no_data(&subject, &mut Touched::by_broker()),
                    }
                })
            }
            Slow::History { subject, question } => {
                match admin.search_history(&subject, &question).await {
                    Ok(search) => {
                        send_found(vpn, connection, &search, &reply).await;
                        Ok(())
                    }
                    Err(refusal) => Err(refusal),
                }
            }
            Slow::Images { name, query } => {
                send_images(vpn, connection, name, &query, &reply).await
            }
            Slow::Admin { operation, body } => {
                let answer =
                    off_routing_threads(move || operations::answer(&admin, &operation, &body));
                match answer.await {
                    Ok(body) => {
                        let mut touched = paced(connection);
                        reply.send_in(&[], &body, &mut touched);
                        keep_pace(touched, vpn, connection).await;
                        Ok(())
                    }
                    Err(refusal) => Err(refusal),
                }
            }
        };
        if let Err(refusal) = result {
            reply.send(&[], &error_body(refusal.code(), &refusal.to_string()));
        }
    }
}

/// For answers that wait for their connection's writer and for the disk.
fn paced(connection: &Connection) -> Touched {
    Touched::new(Publisher { connection: connection.id, never_backs_off: true }, clock::now())
}

async fn keep_pace(mut touched: Touched, vpn: &Vpn, connection: &Connection) {
    let pause = Pause::new(touched.take_slow().collect());
    drop(touched);
    pause.run(connection, &vpn.rules.flow).await;
}

/// Lets the connection's writer and other tasks run, if it is time for that.
async fn take_breath(touched: Touched, vpn: &Vpn, connection: &Connection) -> Touched {
    if !touched.must_wait() && !touched.work.is_enough() {
        return touched;
    }
    keep_pace(touched, vpn, connection).await;
    tokio::task::yield_now().await;
    paced(connection)
}

async fn send_found(vpn: &Vpn, connection: &Connection, search: &Search, reply: &ReplyPath) {
    let mut touched = paced(connection);
    for found in search.found() {
        match found {
            Found::Message(message) => {
                reply.send_in(message.headers, message.payload, &mut touched)
            }
            Found::Event(event) => reply.send_in(&[], event.to_string().as_bytes(), &mut touched),
        }
        touched = take_breath(touched, vpn, connection).await;
    }
}

async fn send_images(
    vpn: &Arc<Vpn>,
    connection: &Connection,
    name: String,
    query: &Query,
    reply: &ReplyPath,
) -> Result<(), Refusal> {
    let pattern = query.subject.as_deref().unwrap_or(">").into();
    let (subjects, mut suspect) =
        find_subjects(vpn.clone(), connection, name, pattern, query.clone()).await?;
    if subjects.len() > MAX_IMAGES {
        vpn.monitor().limit("cache_request_images", || json!({"connection": connection.id}));
        let message =
            format!("more than {MAX_IMAGES} images match; subscribe to $SUB.snapshot.<pattern>");
        reply.send(&[], &error_body("too-many-images", &message));
        return Ok(());
    }
    let mut images = 0;
    let mut made = Renderings::default();
    let mut touched = paced(connection);
    for subject in &subjects {
        match make_image(vpn, subject, query, touched.now, &mut made) {
            Made::Image => {
                headers::append(&mut made.headers, "Tickwell-Subject", subject);
                send_made(&mut made, reply, &mut touched);
                images += 1;
            }
            Made::FilteredOutWhileSuspect => suspect += 1,
            Made::Nothing => {}
        }
        touched = take_breath(touched, vpn, connection).await;
    }
    let end = match suspect {
        0 => Event::EndOfImages { images }.to_json(),
        _ => json!({"event": "end-of-images", "images": images, "suspect": suspect})
            .to_string()
            .into(),
    };
    reply.send_in(&[], &end, &mut touched);
    Ok(())
}

/// The subjects of `pattern` in the caches called `name`. It stops one past [`MAX_IMAGES`].
/// Returns also how many suspect ones the filter has left out, perhaps wrongly.
async fn find_subjects(
    vpn: Arc<Vpn>,
    connection: &Connection,
    name: String,
    pattern: Vec<u8>,
    query: Query,
) -> Result<(Vec<Vec<u8>>, u64), Refusal> {
    let is_node = name == vpn.resources.node_name;
    let is_named = move |cache: &Cache| {
        is_node || cache.name == name || cache.settings.distributed_cache == name
    };
    if !is_node && !vpn.caches().all.iter().any(&is_named) {
        return Err(Refusal::NotFound("distributed cache, cluster or instance"));
    }
    if subject::is_literal(&pattern) {
        let is_held = vpn.caches().holding(&pattern).is_some_and(is_named);
        return Ok((Vec::from_iter(is_held.then_some(pattern)), 0));
    }
    let rights = connection.account.rights.load_full();
    off_routing_threads(move || {
        let mut subjects = Vec::new();
        let mut suspect = 0;
        vpn.caches().walk(Default::default(), |cache, image| {
            let subject = image.subject();
            if subject::covers(&pattern, subject) && is_named(cache) && rights.may_hear(subject) {
                if query.admits(cache, image) {
                    subjects.push(subject.to_vec());
                } else if image.suspicion().is_some() {
                    suspect += 1;
                }
            }
            subjects.len() <= MAX_IMAGES
        });
        Ok((subjects, suspect))
    })
    .await
}

enum Made {
    Image,
    FilteredOutWhileSuspect,
    Nothing,
}

fn make_image(
    vpn: &Vpn,
    subject: &[u8],
    query: &Query,
    now: Millis,
    made: &mut Renderings,
) -> Made {
    let Some((locked, Some(slot))) = vpn.caches().holding(subject).map(|cache| cache.lock(subject))
    else {
        return Made::Nothing;
    };
    match locked.image(slot).filter(|image| query.accepts(image, now)) {
        Some(image) if query.admits(locked.cache, image) => {
            made.image_in(query.view.as_deref(), locked.cache, image, query.serving());
            Made::Image
        }
        Some(image) if image.suspicion().is_some() => Made::FilteredOutWhileSuspect,
        _ => Made::Nothing,
    }
}

pub async fn off_routing_threads<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|error| Err(Refusal::BadRequest(error.to_string())))
}
