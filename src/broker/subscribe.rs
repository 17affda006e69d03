//! Making and ending subscriptions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};
use serde_json::json;

use super::access::Grant;
use super::client::Peer;
use super::options::{self, Event, Images, Options};
use super::outbox::Closed;
use super::record::Tag;
use super::routes::{Routes, Subscription};
use super::session::Session;
use super::{Client, Counter, Refusal, Vpn, is_set};
use crate::settings::Flow;
use crate::{clock, subject};

/// Tokens in a pattern, each of which may cost a node of the routes.
const MAX_TOKENS: usize = 64;

/// One connection's subscriptions. Its lock comes after the routes'.
#[derive(Default)]
pub struct Subscribed {
    plain: HashMap<Tag, Arc<Subscription>>,
    /// The sessions other than the plain one, by id.
    opened: HashMap<u64, Opened>,
    opened_by_tag: HashMap<Tag, u64>,
    /// Tags with an unsubscribe that waits for its count.
    counting_down: HashSet<Tag>,
    /// Patterns followed by opened sessions, beyond the first of each.
    further_patterns: usize,
}

struct Opened {
    session: Arc<Session>,
    by_pattern: HashMap<Box<[u8]>, Arc<Subscription>>,
}

impl Subscribed {
    pub fn count(&self) -> usize {
        self.plain.len() + self.opened.len() + self.further_patterns
    }

    pub fn session(&self, id: u64) -> Option<&Arc<Session>> {
        self.opened.get(&id).map(|opened| &opened.session)
    }

    pub fn plain_patterns(&self) -> impl Iterator<Item = &[u8]> {
        self.plain.values().map(|subscription| &*subscription.pattern)
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.plain
            .values()
            .chain(self.opened.values().flat_map(|opened| opened.by_pattern.values()))
    }

    fn is_spent(&self, tag: &[u8]) -> bool {
        let session = || self.session(*self.opened_by_tag.get(tag)?);
        self.plain.get(tag).is_some_and(|subscription| subscription.is_spent())
            || session().is_some_and(|session| session.is_spent())
    }

    fn remove(&mut self, tag: &[u8], routes: &mut Routes, last_word: Option<Event<'static>>) {
        self.counting_down.remove(tag);
        if let Some(subscription) = self.plain.remove(tag) {
            routes.remove(&subscription);
        }
        if let Some(opened) = self.opened_by_tag.remove(tag).and_then(|id| self.opened.remove(&id))
        {
            self.further_patterns -= opened.by_pattern.len().saturating_sub(1);
            opened.by_pattern.values().for_each(|subscription| routes.remove(subscription));
            opened.session.close(last_word);
        }
    }

    fn remove_spent(&mut self, routes: &mut Routes) {
        let spent: Vec<Tag> =
            self.counting_down.iter().filter(|tag| self.is_spent(tag)).cloned().collect();
        spent.iter().for_each(|tag| self.remove(tag, routes, None));
    }
}

impl Peer {
    /// The plain session, if it is in use, and the others.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        let subscribed = self.subscribed.lock();
        let in_use = !subscribed.plain.is_empty() || self.plain.gauges(0).messages > 0;
        let opened = subscribed.opened.values().map(|opened| &opened.session);
        in_use.then_some(&self.plain).into_iter().chain(opened).cloned().collect()
    }

    fn subscription(
        &self,
        tag: Tag,
        pattern: &[u8],
        session: &Arc<Session>,
    ) -> Result<Subscription, Refusal> {
        if !subject::is_pattern(pattern) || subject::tokens(pattern).count() > MAX_TOKENS {
            return Err(Refusal::BadSubject);
        }
        let grant = self.owner.account.rights.load().grant(pattern);
        if grant == Grant::Nothing {
            return Err(Refusal::NotPermitted);
        }
        let mut subscription = Subscription::new(tag, pattern, session.clone());
        subscription.restricted = (grant == Grant::Part).into();
        // A picture without the connection's own updates would be wrong.
        if self.hello.no_echo && !session.keeps_picture() {
            subscription.no_echo_from = self.id();
        }
        Ok(subscription)
    }
}

impl Client {
    /// Subscribes as a NATS client does: a pattern joins the connection's plain session, and a
    /// `$SUB` string gets a session of its own. A tag that is in use is left as it is.
    pub fn subscribe(
        &mut self,
        tag: Tag,
        subject: &[u8],
        group: Option<&[u8]>,
    ) -> Result<(), Refusal> {
        {
            let subscribed = self.peer.subscribed.lock();
            let known =
                subscribed.plain.contains_key(&tag) || subscribed.opened_by_tag.contains_key(&tag);
            if known && !subscribed.is_spent(&tag) {
                return Ok(());
            }
        }
        if !subject.starts_with(options::PREFIX) {
            let result = self.subscribe_plain(tag, subject, group);
            return self.count_refusal(subject, result);
        }
        let opened = match group {
            Some(_) => Err(Refusal::BadRequest("$SUB cannot be used in a queue group".into())),
            None => self.open_address(tag.clone(), subject),
        };
        let Err(refusal) = opened else { return Ok(()) };
        let (owner, flow) = (self.owner().clone(), self.vpn.flow.clone());
        let refused = Event::Refused { reason: refusal.to_string().into() };
        Session::new(owner, flow, tag, String::new(), Some(Options::default()))
            .close(Some(refused));
        if refusal == Refusal::NotPermitted { Err(refusal) } else { Ok(()) }
    }

    fn subscribe_plain(
        &mut self,
        tag: Tag,
        pattern: &[u8],
        group: Option<&[u8]>,
    ) -> Result<(), Refusal> {
        let (mut routes, mut subscribed) = (self.vpn.routes.write(), self.peer.subscribed.lock());
        let mut subscription = self.peer.subscription(tag.clone(), pattern, &self.peer.plain)?;
        subscription.group = group.map(Into::into);
        subscribed.remove(&tag, &mut routes, None);
        self.make_room(&mut subscribed, &mut routes)?;
        routes.add(subscribed.plain.entry(tag).insert_entry(Arc::new(subscription)).get());
        drop((routes, subscribed));
        self.note_recap_listener(pattern);
        Ok(())
    }

    fn make_room(&self, subscribed: &mut Subscribed, routes: &mut Routes) -> Result<(), Refusal> {
        let is_full = |subscribed: &Subscribed| {
            subscribed.count() as u64 >= self.vpn.resources.limits.max_subscriptions
        };
        if is_full(subscribed) {
            subscribed.remove_spent(routes);
        }
        if is_full(subscribed) { Err(Refusal::Limit("max_subscriptions")) } else { Ok(()) }
    }

    fn count_refusal<T>(&self, subject: &[u8], result: Result<T, Refusal>) -> Result<T, Refusal> {
        result.inspect_err(|refusal| self.vpn.count_refusal(&self.peer, subject, refusal))
    }

    /// Opens a session for one pattern or `$SUB` string.
    pub fn open_address(&mut self, tag: Tag, address: &[u8]) -> Result<Arc<Session>, Refusal> {
        let text = subject::text(address);
        let parsed = match address.starts_with(options::PREFIX) {
            true => Options::parse(&text[options::PREFIX.len()..])
                .map(|(o, pattern)| (Some(o), pattern)),
            false => Ok((None, &*text)),
        };
        let (options, pattern) =
            self.count_refusal(address, parsed.map_err(Refusal::BadRequest))?;
        let session = self.open(tag.clone(), &text, options, None)?;
        let started = self.add_pattern(&session, pattern.as_bytes(), true);
        started.inspect_err(|_| self.unsubscribe(&tag, None)).map(|()| session)
    }

    /// Opens a session that follows nothing yet, with other `flow` settings than the VPN's if given.
    pub fn open(
        &mut self,
        tag: Tag,
        label: &str,
        options: Option<Options>,
        flow: Option<Arc<Flow>>,
    ) -> Result<Arc<Session>, Refusal> {
        let (mut routes, mut subscribed) = (self.vpn.routes.write(), self.peer.subscribed.lock());
        subscribed.remove(&tag, &mut routes, None);
        self.count_refusal(label.as_bytes(), self.make_room(&mut subscribed, &mut routes))?;
        let flow = flow.unwrap_or_else(|| self.vpn.flow.clone());
        let session = Session::new(self.owner().clone(), flow, tag.clone(), label.into(), options);
        subscribed.opened_by_tag.insert(tag, session.id);
        let opened = Opened { session: session.clone(), by_pattern: HashMap::default() };
        subscribed.opened.insert(session.id, opened);
        Ok(session)
    }

    /// Adds a pattern to a session from [`Self::open`], with no `start` or `end-of-images` event.
    /// For a session that takes images it must be one subject, whose image is sent first, or again.
    pub fn follow(&mut self, session: &Arc<Session>, pattern: &[u8]) -> Result<(), Refusal> {
        if session.keeps_picture() && !subject::is_literal(pattern) {
            return self.count_refusal(pattern, Err(Refusal::BadSubject));
        }
        self.add_pattern(session, pattern, false)
    }

    fn add_pattern(
        &mut self,
        session: &Arc<Session>,
        pattern: &[u8],
        first: bool,
    ) -> Result<(), Refusal> {
        let added = self.add_pattern_locked(session, pattern, first);
        self.count_refusal(pattern, added)?;
        self.note_recap_listener(pattern);
        if session.keeps_picture() {
            let now = clock::now();
            session.refill(now);
            let cache = self.vpn.caches().holding(pattern).filter(|_| subject::is_literal(pattern));
            if cache.is_some_and(|cache| cache.lock(pattern).1.is_none()) {
                self.vpn.maintain(now, |batch| batch.ask_for_recap(pattern, "no-data"));
            }
        }
        Ok(())
    }

    /// No publisher runs while the routes are locked for writing, so the session sees every
    /// change from the moment that it starts.
    fn add_pattern_locked(
        &self,
        session: &Arc<Session>,
        pattern: &[u8],
        first: bool,
    ) -> Result<(), Refusal> {
        let (mut routes, mut subscribed) = (self.vpn.routes.write(), self.peer.subscribed.lock());
        let subscription =
            Arc::new(self.peer.subscription(session.tag.clone(), pattern, session)?);
        let gone = Refusal::NotFound("session");
        let patterns = &subscribed.opened.get(&session.id).ok_or(gone.clone())?.by_pattern;
        let (is_new, is_further) = (!patterns.contains_key(pattern), !patterns.is_empty());
        if is_new && is_further {
            self.make_room(&mut subscribed, &mut routes)?;
            subscribed.further_patterns += 1;
        }
        let options = session.options.as_ref();
        if let Some(name) = options.and_then(|options| options.durable.as_ref()) {
            self.vpn.durables.attach(name, &subject::text(pattern), session, &mut routes)?;
        }
        if first && options.is_some() {
            session.start(&subject::text(pattern));
        } else if session.keeps_picture() {
            session.join(pattern);
        }
        if is_new && options.is_none_or(|options| options.images != Some(Images::Only)) {
            routes.add(&subscription);
            subscribed
                .opened
                .get_mut(&session.id)
                .ok_or(gone)?
                .by_pattern
                .insert(pattern.into(), subscription);
        }
        Ok(())
    }

    /// Ends the subscription or session with this tag: now, or once it has had `after` messages
    /// in all. A session of its own loses its backlog.
    pub fn unsubscribe(&self, tag: &[u8], after: Option<u64>) {
        let Some(limit) = after else {
            let mut routes = self.vpn.routes.write();
            return self.peer.subscribed.lock().remove(tag, &mut routes, None);
        };
        let subscribed = &mut *self.peer.subscribed.lock();
        if let Some(subscription) = subscribed.plain.get(tag) {
            subscription.limit.store(limit, Relaxed);
        } else if let Some(opened) =
            subscribed.opened_by_tag.get(tag).map(|id| &subscribed.opened[id])
        {
            opened.session.limit_deliveries(limit);
        } else {
            return;
        }
        subscribed.counting_down.insert(tag.into());
        self.vpn.counting_down.lock().insert(self.id(), self.peer.clone());
    }
}

impl Vpn {
    pub(super) fn count_refusal(&self, peer: &Peer, subject: &[u8], refusal: &Refusal) {
        let detail = || {
            let subject = subject::text(&subject[..subject.len().min(subject::MAX_LEN)]);
            json!({"connection": peer.id(), "user": peer.owner.account.name, "subject": subject,
                "reason": refusal.to_string()})
        };
        if let Refusal::Limit(limit) = refusal {
            return self.monitor().limit(limit, detail);
        }
        self.monitor().add(Counter::Denied, 1);
        self.monitor().raise("refused", detail);
    }

    pub(super) fn unsubscribe_all(&self, peer: &Peer) {
        let subscribed = std::mem::take(&mut *peer.subscribed.lock());
        if subscribed.all().next().is_some() {
            let mut routes = self.routes.write();
            subscribed.all().for_each(|subscription| routes.remove(subscription));
        }
        subscribed.opened.values().for_each(|opened| opened.session.close(None));
        peer.plain.close(None);
    }

    /// Takes subscriptions that have had their count out of the routes.
    pub(super) fn remove_spent(&self) {
        let peers = std::mem::take(&mut *self.counting_down.lock());
        for peer in peers.into_values() {
            let mut routes = self.routes.write();
            let subscribed = &mut *peer.subscribed.lock();
            subscribed.remove_spent(&mut routes);
            if !subscribed.counting_down.is_empty() {
                self.counting_down.lock().insert(peer.id(), peer.clone());
            }
        }
    }

    /// Holds connections to their users' rights after a reload.
    pub(super) fn apply_rights(&self) {
        for peer in self.peers() {
            let account = &peer.owner.account;
            let revision = account.revision.load(Relaxed);
            if is_set(&account.revoked) {
                peer.owner.outbox.close(Closed::Revoked);
            } else if peer.rights_revision.swap(revision, Relaxed) != revision {
                let (_no_publishers, rights) = (self.routes.write(), account.rights.load());
                for subscription in peer.subscribed.lock().all() {
                    let restricted = rights.grant(&subscription.pattern) != Grant::All;
                    if subscription.restricted.swap(restricted, Relaxed) || restricted {
                        subscription.session.rights_changed(&subscription.pattern);
                    }
                }
            }
        }
    }
}
