//! What a VPN knows of its OpenMAMA programs: who publishes each source, what is wanted of them,
//! and what they have been asked.
//!
//! Its lock is never held while calling the broker, so it may be taken inside a batch or a pull.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::json;

use super::address::DICTIONARY_REQUESTS;
use super::post::{Command, Directory, Post};
use super::request::{Content, Purpose, Request, source_of};
use crate::broker::Vpn;
use crate::cache::Reason;
use crate::clock::{self, Millis};

/// An unanswered request is not repeated for this long.
const ASK_SPACING: Millis = 5000;
const MAX_ASKS: usize = 200_000;
const MAX_DESKS: usize = 4096;
const MAX_FEEDERS: usize = 65_536;
/// A program on a single address is offered a few missing symbols each second, at these ages.
/// A subscriber has shown itself by then.
const PROBE_AGES: std::ops::Range<Millis> = 1000..10_000;
const PROBES_PER_DESK: usize = 3;

pub struct Exchange {
    pub vpn: Arc<Vpn>,
    pub directory: Mutex<Directory>,
    state: Mutex<State>,
    /// Saves publishers the lock while nothing is being asked.
    has_asks: AtomicBool,
}

#[derive(Default)]
struct State {
    /// By the subject of their requests, such as `_MD.NYSE`.
    desks: HashMap<Vec<u8>, Desk>,
    asks: HashMap<Vec<u8>, Ask>,
    /// Links on a single address whose programs have asked for no market data, with their
    /// addresses and times of arrival. Only an answer shows that such a program is a publisher.
    strangers: Vec<(Post, Vec<u8>, Millis)>,
    /// The connections on which OpenMAMA programs have published. So may any before the first.
    feeders: BTreeSet<u64>,
}

#[derive(Default)]
struct Desk {
    listeners: Vec<Post>,
    had_listener: bool,
    /// With the number of links that follow each subject.
    wanted: HashMap<Vec<u8>, (Content, usize)>,
}

struct Ask {
    request: Request,
    at: Millis,
    answered: bool,
    /// The connection on which an update came while the image was awaited.
    updated_on: Option<u64>,
}

/// What the cache holds of a subject.
#[derive(Clone, Copy)]
pub struct Held {
    pub is_book: bool,
    pub suspicion: Option<Reason>,
}

impl Exchange {
    pub fn new(vpn: Arc<Vpn>) -> Arc<Self> {
        // Without it dictionaries are served from the file, and the broker has counted why.
        _ = vpn.cache_pattern("_MDDD.>");
        Arc::new(Self {
            vpn,
            directory: Mutex::default(),
            state: Mutex::default(),
            has_asks: false.into(),
        })
    }

    pub fn is_cached(&self, subject: &[u8]) -> bool {
        self.vpn.caches().holding(subject).is_some()
    }

    pub fn held(&self, subject: &[u8]) -> Option<Held> {
        let (locked, slot) = self.vpn.caches().holding(subject)?.lock(subject);
        locked
            .image(slot?)
            .map(|image| Held { is_book: image.is_book(), suspicion: image.suspicion() })
    }

    pub fn would_cache(&self, source: &[u8]) -> bool {
        self.vpn.caches_named_sources()
            && !matches!(source, [] | [b'$', ..] | b"_MD" | b"_INBOX")
            && !source.starts_with(b"_INBOX.")
    }

    /// A program has named this source. Past the limit, which the broker counts, it is only relayed.
    pub fn name_source(&self, source: &[u8]) {
        if self.would_cache(source) && !self.is_cached(&[source, b".*"].concat()) {
            _ = self.vpn.cache_pattern(&format!("{}.>", String::from_utf8_lossy(source)));
        }
    }

    fn desk<'a>(&self, state: &'a mut State, desk: &[u8]) -> Option<&'a mut Desk> {
        if state.desks.len() == MAX_DESKS && !state.desks.contains_key(desk) {
            self.vpn.monitor().limit("openmama_sources", || json!({}));
            return None;
        }
        Some(state.desks.entry(desk.to_vec()).or_default())
    }

    pub fn want(&self, request: &Request) {
        if let Some(desk) = self.desk(&mut self.state.lock(), &request.desk) {
            let wanted = desk.wanted.entry(request.subject.clone()).or_insert((request.content, 0));
            *wanted = (
                if request.content == Content::Book { Content::Book } else { wanted.0 },
                wanted.1 + 1,
            );
        }
    }

    pub fn stop_wanting(&self, desk: &[u8], subject: &[u8]) {
        let mut state = self.state.lock();
        let Some(wanted) = state.desks.get_mut(desk).map(|desk| &mut desk.wanted) else { return };
        if wanted
            .get_mut(subject)
            .is_some_and(|(_, links)| std::mem::replace(links, *links - 1) == 1)
        {
            wanted.remove(subject);
        }
    }

    /// Asks the desk's publishers for an image, unless they have just been asked. Returns whether
    /// an answer may come. `content` counts where no subscriber or image says what the subject is.
    pub fn ask(&self, desk_name: &[u8], subject: &[u8], content: Content) -> bool {
        let (held, now, state) = (self.held(subject), clock::now(), &mut *self.state.lock());
        let is_good = held.is_some_and(|held| held.suspicion.is_none());
        if state
            .asks
            .get(subject)
            .is_some_and(|ask| now < ask.at + ASK_SPACING && (!ask.answered || is_good))
        {
            return true;
        }
        let desk = state.desks.get(desk_name);
        let wanted = desk.and_then(|desk| desk.wanted.get(subject)).map(|wanted| wanted.0);
        let content =
            held.filter(|held| held.is_book).map(|_| Content::Book).or(wanted).unwrap_or(content);
        let is_running = held.is_some_and(|held| {
            !matches!(held.suspicion, Some(Reason::PublisherGone | Reason::Restart))
        });
        let request = Request::to_publisher(
            desk_name,
            subject,
            content,
            if is_running { Purpose::Recap } else { Purpose::Subscribe },
        );
        let listeners = desk.map_or(&[][..], |desk| &desk.listeners);
        let may_publish = |stranger: &&(_, _, Millis)| {
            listeners.is_empty() && now >= stranger.2 + PROBE_AGES.start
        };
        let strangers = state.strangers.iter().filter(may_publish).map(|stranger| &stranger.0);
        let posts: Vec<Post> = listeners.iter().chain(strangers).cloned().collect();
        self.put(request, &posts, state, now)
    }

    fn put(&self, request: Request, posts: &[Post], state: &mut State, now: Millis) -> bool {
        if posts.is_empty() {
            return false;
        } else if state.asks.len() >= MAX_ASKS {
            self.vpn.monitor().limit("openmama_requests", || json!({}));
            return false;
        }
        // Before the publisher is woken, or its answer could pass unnoticed.
        self.has_asks.store(true, Relaxed);
        let allowed = posts.iter().filter(|post| post.may_publish(&request.subject));
        let is_asked = allowed.map(|post| post.send(Command::Ask(request.clone()))).count() > 0;
        if is_asked {
            state.asks.insert(
                request.subject.clone(),
                Ask { request, at: now, answered: false, updated_on: None },
            );
        }
        is_asked
    }

    /// Notes a message that was published on `connection`. `is_image` is asked only if it matters.
    ///
    /// An image sent as a reply may travel on another connection than the updates, and fall behind
    /// them. The cache has then lost those updates, so a recap is asked for, which comes among them.
    pub fn note_published(&self, subject: &[u8], connection: u64, is_image: impl FnOnce() -> bool) {
        if !self.has_asks.load(Relaxed) {
            return;
        }
        let state = &mut *self.state.lock();
        let Some(ask) = state.asks.get_mut(subject).filter(|ask| !ask.answered) else { return };
        ask.answered = is_image();
        if !ask.answered {
            ask.updated_on = Some(connection);
        } else if ask.updated_on.is_some_and(|other| other != connection) {
            let request = Request { purpose: Purpose::Recap, ..ask.request.clone() };
            let posts = state.desks.get(&request.desk).map(|desk| desk.listeners.clone());
            self.put(request, &posts.unwrap_or_default(), state, clock::now());
        }
    }

    /// A publisher that has just started knows no symbol, so it is asked for all that are wanted.
    /// Returns false if there are too many sources.
    pub fn add_listener(&self, desk_name: &[u8], post: &Post, except: Option<&[u8]>) -> bool {
        let (state, now) = (&mut *self.state.lock(), clock::now());
        let Some(desk) = self.desk(state, desk_name) else { return false };
        desk.listeners.push(post.clone());
        desk.had_listener = true;
        let wanted: Vec<_> = desk
            .requests(desk_name)
            .filter(|request| Some(&request.subject[..]) != except)
            .collect();
        state
            .asks
            .retain(|subject, ask| ask.request.desk != desk_name || Some(&subject[..]) == except);
        for request in wanted {
            self.put(request, std::slice::from_ref(post), state, now);
        }
        true
    }

    pub fn remove_listener(&self, desk_name: &[u8], post: &Post) {
        let mut state = self.state.lock();
        let Some(desk) = state.desks.get_mut(desk_name) else { return };
        desk.listeners.retain(|other| other != post);
        if desk.listeners.is_empty() {
            let feeders = state.feeders.clone();
            drop(state);
            let forgotten_below =
                feeders.first().copied().filter(|_| feeders.len() == MAX_FEEDERS).unwrap_or(0);
            self.abandon(&[desk_name.to_vec()], |publisher| {
                publisher < forgotten_below || feeders.contains(&publisher)
            });
        }
    }

    pub fn add_feeder(&self, connection: u64) {
        let feeders = &mut self.state.lock().feeders;
        feeders.insert(connection);
        if feeders.len() > MAX_FEEDERS {
            feeders.pop_first();
        }
    }

    /// A publisher's last image may be read after its listening link has gone, and clear the mark.
    pub fn feeder_left(&self, connection: u64) {
        let state = self.state.lock();
        let abandoned =
            state.desks.iter().filter(|(_, desk)| desk.had_listener && desk.listeners.is_empty());
        let abandoned: Vec<_> = abandoned.map(|(name, _)| name.clone()).collect();
        drop(state);
        self.abandon(&abandoned, |publisher| publisher == connection);
    }

    fn abandon(&self, desks: &[Vec<u8>], was_fed_by: impl Fn(u64) -> bool) {
        if !desks.is_empty() && !self.vpn.resources.stopping.load(Relaxed) {
            let is_under = |subject: &[u8], desk| {
                subject.strip_prefix(source_of(desk)).is_some_and(|rest| rest.starts_with(b"."))
            };
            self.vpn.mark_suspect(Reason::PublisherGone, |_, image| {
                was_fed_by(image.publisher)
                    && desks.iter().any(|desk| is_under(image.subject(), desk))
            });
        }
    }

    pub fn add_stranger(&self, post: Post, address: &[u8]) {
        self.state.lock().strangers.push((post, address.to_vec(), clock::now()));
    }

    pub fn remove_stranger(&self, post: &Post) {
        self.state.lock().strangers.retain(|stranger| stranger.0 != *post);
    }

    /// The program on this single address has answered for `subject`, so it publishes that source.
    pub fn recognise(&self, user: &str, address: &[u8], subject: &[u8]) {
        let state = self.state.lock();
        let is_it = |(post, its, _): &&(Post, Vec<u8>, _)| {
            its == address && post.mailbox.connection.account.name == user
        };
        if let Some(((post, ..), ask)) =
            state.strangers.iter().find(is_it).zip(state.asks.get(subject))
        {
            post.send(Command::Listen(ask.request.clone()));
        }
    }

    /// To be called each second.
    pub fn tick(&self, now: Millis) {
        self.directory.lock().expire(now);
        let mut state = self.state.lock();
        // An answer may be slow in coming, and is still expected then.
        state
            .asks
            .retain(|_, ask| now < ask.at + if ask.answered { 1000 } else { 6 * ASK_SPACING });
        self.has_asks.store(!state.asks.is_empty(), Relaxed);
        state.desks.retain(|_, desk| desk.had_listener || !desk.wanted.is_empty());
        let young = state
            .strangers
            .iter()
            .filter(|stranger| PROBE_AGES.contains(&now.saturating_sub(stranger.2)));
        let young: Vec<Post> = young.map(|stranger| stranger.0.clone()).collect();
        let unserved = state.desks.iter().filter(|(name, desk)| {
            !young.is_empty() && desk.listeners.is_empty() && !name.starts_with(DICTIONARY_REQUESTS)
        });
        let wanted: Vec<Vec<_>> =
            unserved.map(|(name, desk)| desk.requests(name).collect()).collect();
        drop(state);
        let is_missing = |request: &Request| {
            self.held(&request.subject).is_none_or(|held| held.suspicion.is_some())
        };
        for request in wanted
            .into_iter()
            .flat_map(|requests| requests.into_iter().filter(is_missing).take(PROBES_PER_DESK))
        {
            self.put(request, &young, &mut self.state.lock(), now);
        }
    }
}

impl Desk {
    fn requests(&self, name: &[u8]) -> impl Iterator<Item = Request> {
        self.wanted.iter().map(|(subject, (content, _))| {
            Request::to_publisher(name, subject, *content, Purpose::Subscribe)
        })
    }
}
