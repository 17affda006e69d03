//! Making and ending subscriptions, several under one hold of the routes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{MutexGuard, RwLockWriteGuard};

use super::access::Grant;
use super::backlog::Rules;
use super::chores::ROUTES_AT_ONCE;
use super::connection::Connection;
use super::history::{Replay, Span};
use super::options::{self, Event, Images, Options, Role};
use super::outbox::{Closed, Session, SessionKey, Terms};
use super::record::{Pattern, Tag};
use super::refusal::Refusal;
use super::reserved::{RECAP_PREFIX, is_queue};
use super::router::{Group, Routes, Subscription, Way};
use super::subscriptions::{Entry, Following, Subscriptions};
use super::vpn::Vpn;
use super::work::Work;
use crate::clock::Millis;
use crate::settings::Flow;
use crate::subject;

/// Tokens in a pattern, each of which may cost a node of the routes.
const MAX_TOKENS: usize = 64;
/// Different options that a connection is expected to use by turns, as for quotes and books.
const REMEMBERED_TERMS: usize = 8;

/// What a connection's own task remembers of its subscribing.
#[derive(Default)]
pub struct Habits {
    /// The terms that it used lately, so that sessions with the same options share them.
    terms: Vec<Arc<Terms>>,
    /// The subjects for which it has listened to recap requests.
    pub feeds: Vec<Box<[u8]>>,
    /// It has joined a queue group, of which the bus may not know yet.
    pub has_joined_group: bool,
}

/// No publisher runs while this exists, so a session sees every change from the moment it starts.
pub struct Subscribing<'a> {
    vpn: &'a Vpn,
    connection: &'a Connection,
    habits: &'a mut Habits,
    routes: RwLockWriteGuard<'a, Routes>,
    table: MutexGuard<'a, Subscriptions>,
    /// Sessions that are owed images, and the pattern of each.
    joined: Vec<(Session, Pattern)>,
    listens_for_recaps: bool,
    work: Work,
}

/// Lets `edit` change a connection's subscriptions, and then begins to send their images.
pub fn edit<T>(
    vpn: &Vpn,
    connection: &Connection,
    habits: &mut Habits,
    now: Millis,
    edit: impl FnOnce(&mut Subscribing<'_>) -> T,
) -> T {
    let mut subscribing = Subscribing::lock(vpn, connection, habits);
    let result = edit(&mut subscribing);
    let Subscribing { routes, table, joined, listens_for_recaps, .. } = subscribing;
    drop((table, routes));
    if listens_for_recaps {
        vpn.routing.recaps.listener_arrived(now);
        if let Some(remote) = vpn.remote.get().filter(|_| !connection.hello.is_bus) {
            remote.note_recap_listener();
        }
    }
    let mut work = Work::default();
    let mut missing = Vec::new();
    for (session, pattern) in &joined {
        session.refill(now, &mut work);
        let cache = vpn.caches().holding(pattern).filter(|_| subject::is_literal(pattern));
        if cache.is_some_and(|cache| cache.lock(pattern).1.is_none()) {
            missing.push(pattern);
        }
    }
    if !missing.is_empty() {
        vpn.maintain(now, |router| {
            for subject in missing {
                router.ask_for_recap(subject, "no-data");
            }
        });
    }
    result
}

impl<'a> Subscribing<'a> {
    fn lock(vpn: &'a Vpn, connection: &'a Connection, habits: &'a mut Habits) -> Self {
        let routes = vpn.routing.routes.write();
        let table = connection.subscriptions.lock();
        let (joined, work) = Default::default();
        Self { vpn, connection, habits, routes, table, joined, listens_for_recaps: false, work }
    }

    /// Whether it is time to let publishers run again.
    pub fn is_enough(&self) -> bool {
        self.work.is_enough()
    }

    /// Subscribes as a NATS client does: a pattern joins the connection's plain session, and a
    /// `$SUB` string gets a session of its own. A tag that is in use is left as it is.
    pub fn subscribe(
        &mut self,
        tag: Tag,
        subject: &[u8],
        group: Option<&[u8]>,
    ) -> Result<(), Refusal> {
        self.work.add_subscription();
        if self.table.get(&tag).is_some_and(|entry| !self.is_spent(entry)) {
            return Ok(());
        }
        let result = match group {
            _ if !subject.starts_with(options::PREFIX) => self.subscribe_plain(tag, subject, group),
            Some(_) => Err(Refusal::BadRequest("$SUB cannot be used in a queue group".into())),
            None => self.open_on_pattern(tag, subject, true).map(drop),
        };
        self.counted(subject, result)
    }

    fn counted<T>(&self, subject: &[u8], result: Result<T, Refusal>) -> Result<T, Refusal> {
        result.inspect_err(|refusal| self.connection.count_refusal(subject, refusal))
    }

    fn is_spent(&self, entry: &Entry) -> bool {
        match entry.session() {
            Some(key) => self.session(key).is_none_or(|session| session.is_spent()),
            None => entry.routes().any(|plain| plain.is_spent()),
        }
    }

    fn session(&self, key: SessionKey) -> Option<Session> {
        Session::of(&self.connection.outbox, key)
    }

    fn subscribe_plain(
        &mut self,
        tag: Tag,
        pattern: &[u8],
        group: Option<&[u8]>,
    ) -> Result<(), Refusal> {
        let grant = self.check(pattern)?;
        refuse_queue(pattern)?;
        self.remove(&tag);
        self.make_room()?;
        let mut subscription = self.subscription(self.connection.plain, tag, pattern, grant);
        subscription.is_plain = true;
        subscription.group = group.map(|name| {
            let on_the_bus = self.vpn.remote.get().and_then(|bus| bus.join_group(pattern, name));
            Box::new(Group { name: name.into(), on_the_bus })
        });
        self.habits.has_joined_group |=
            subscription.group.as_ref().is_some_and(|group| group.on_the_bus.is_some());
        let subscription = Arc::new(subscription);
        self.routes.add(&subscription, if group.is_some() { Way::Group } else { Way::Run });
        self.connection.audit(|ledger| ledger.subscribe(&subscription, None, ""));
        self.table.insert(Entry::One(subscription));
        self.note_recap_listener(pattern);
        Ok(())
    }

    fn check(&self, pattern: &[u8]) -> Result<Grant, Refusal> {
        if !subject::is_pattern(pattern) || subject::tokens(pattern).count() > MAX_TOKENS {
            return Err(Refusal::BadSubject);
        } else if self.connection.ledger.as_ref().is_some_and(|ledger| ledger.file().is_failing()) {
            return Err(Refusal::Unaudited);
        }
        match self.connection.account.rights.load().grant(pattern) {
            Grant::Nothing => Err(Refusal::NotPermitted),
            grant => Ok(grant),
        }
    }

    fn make_room(&mut self) -> Result<(), Refusal> {
        let most = self.vpn.resources.limits.max_subscriptions;
        if self.table.count() as u64 >= most {
            self.remove_spent();
        }
        if self.table.count() as u64 >= most { Err(Refusal::TooManySubscriptions) } else { Ok(()) }
    }

    fn subscription(
        &self,
        session: SessionKey,
        tag: Tag,
        pattern: &[u8],
        grant: Grant,
    ) -> Subscription {
        let mut subscription = Subscription::new(&self.connection.outbox, session, tag, pattern);
        subscription.is_restricted = (grant == Grant::Part).into();
        subscription.no_echo = self.connection.no_echo.load(Relaxed);
        subscription
    }

    /// Makes the route of one of a session's patterns. One that `is_followed` may not be its only one.
    fn route(
        &mut self,
        session: &Session,
        pattern: &[u8],
        grant: Grant,
        is_followed: bool,
    ) -> Arc<Subscription> {
        let options = session.options();
        let mut subscription = self.subscription(session.key, session.tag.clone(), pattern, grant);
        // A picture without the connection's own updates would be wrong.
        subscription.no_echo &= options.images.is_none();
        // So would the other members' share of a durable.
        subscription.no_echo &= options.membership.role != Role::Shares;
        subscription.reads_fields = options.reads_fields();
        subscription.latest = options.latest;
        subscription.is_metered = is_followed && self.connection.ledger.is_some();
        let subscription = Arc::new(subscription);
        // One that begins in history is routed once it has caught up.
        if options.images != Some(Images::Only) && options.from.is_none() && !is_queue(pattern) {
            self.routes.add_for(&subscription, session);
        }
        self.note_recap_listener(pattern);
        let own_session = (!is_followed).then(|| session.clone());
        self.connection
            .audit(|ledger| ledger.subscribe(&subscription, own_session, session.prefix()));
        subscription
    }

    /// Opens a session for one pattern or `$SUB` string, which is pulled by itself.
    pub fn open_address(&mut self, tag: Tag, address: &[u8]) -> Result<Session, Refusal> {
        let opened = self.open_on_pattern(tag, address, false);
        self.counted(address, opened)
    }

    /// As [`Self::open_address`], with options that no address can hold. In reports, the session
    /// is called by `prefix` and its pattern.
    pub fn open_with(
        &mut self,
        tag: Tag,
        prefix: String,
        options: Options,
        pattern: &[u8],
    ) -> Result<Session, Refusal> {
        let terms = Terms::new(prefix, Some(options), &self.vpn.rules);
        let opened = self.open_on_terms(tag, terms, pattern, false);
        self.counted(pattern, opened)
    }

    fn open_on_pattern(
        &mut self,
        tag: Tag,
        address: &[u8],
        may_share: bool,
    ) -> Result<Session, Refusal> {
        let terms = self.terms_of(address)?;
        let pattern = &address[terms.prefix.len()..];
        self.open_on_terms(tag, terms, pattern, may_share)
    }

    fn open_on_terms(
        &mut self,
        tag: Tag,
        terms: Arc<Terms>,
        pattern: &[u8],
        may_share: bool,
    ) -> Result<Session, Refusal> {
        if terms.options.durable.is_none() {
            refuse_queue(pattern)?;
        }
        let grant = self.check(pattern)?;
        self.remove(&tag);
        self.make_room()?;
        let outbox = &self.connection.outbox;
        let Options { durable, from, to, .. } = &terms.options;
        let shared = &self.vpn.routing.shared;
        let span = from.map(|from| Span::of(shared, pattern, from, *to)).transpose()?;
        let shares =
            may_share && subject::is_literal(pattern) && durable.is_none() && from.is_none();
        let session = Session::open(outbox, tag, terms, pattern, shares);
        if session.options().durable.is_some() {
            let attached = self.vpn.durables.attach(&session, &subject::text(pattern));
            attached.inspect_err(|_| outbox.remove(session.key))?;
        }
        let subscription = self.route(&session, pattern, grant, false);
        self.table.insert(Entry::One(subscription.clone()));
        if let Some(span) = span {
            self.vpn.new_replays.lock().push(Replay::new(span, session.clone(), subscription));
            shared.has_chores.notify_one();
        } else if session.options().images.is_some() {
            self.joined.push((session.clone(), Pattern::from_slice(pattern)));
        }
        Ok(session)
    }

    /// The terms that an address starts with. What follows their prefix is its pattern.
    fn terms_of(&mut self, address: &[u8]) -> Result<Arc<Terms>, Refusal> {
        let Some(rest) = address.strip_prefix(options::PREFIX) else {
            return Ok(Terms::plain(&self.vpn.rules));
        };
        let known = &mut self.habits.terms;
        // A queue's terms hold its name, and so are not told by their prefix.
        let fits = |terms: &&Arc<Terms>| {
            address.strip_prefix(terms.prefix.as_bytes()).is_some_and(|pattern| !is_queue(pattern))
        };
        if let Some(terms) = known.iter().find(fits) {
            return Ok(terms.clone());
        }
        let rest = str::from_utf8(rest).or(Err(Refusal::BadSubject))?;
        let (options, pattern) = Options::parse(rest).map_err(Refusal::BadRequest)?;
        let prefix = subject::text(&address[..address.len() - pattern.len()]).into_owned();
        let terms = Terms::new(prefix, Some(options), &self.vpn.rules);
        if !is_queue(pattern.as_bytes()) {
            known.truncate(REMEMBERED_TERMS - 1);
            known.insert(0, terms.clone());
        }
        Ok(terms)
    }

    /// Opens a session that follows nothing yet, with other `flow` settings than the VPN's if given.
    pub fn open(
        &mut self,
        tag: Tag,
        label: &str,
        options: Option<Options>,
        flow: Option<Flow>,
    ) -> Result<Session, Refusal> {
        self.remove(&tag);
        let room = self.make_room();
        self.counted(label.as_bytes(), room)?;
        let rules = flow.map_or_else(|| self.vpn.rules.clone(), Rules::new);
        let terms = Terms::new(label.into(), options, &rules);
        let session = Session::open(&self.connection.outbox, tag.clone(), terms, &[], false);
        let following = Following { tag, session: session.key, by_pattern: Default::default() };
        self.table.insert(Entry::Following(Box::new(following)));
        Ok(session)
    }

    /// Adds a pattern to a session from [`Self::open`], with no `start` or `end-of-images` event.
    /// For a session that takes images it must be one subject, whose image is sent first, or again.
    pub fn follow(&mut self, session: &Session, pattern: &[u8]) -> Result<(), Refusal> {
        let followed = self.try_follow(session, pattern);
        self.counted(pattern, followed)
    }

    fn try_follow(&mut self, session: &Session, pattern: &[u8]) -> Result<(), Refusal> {
        self.work.add_subscription();
        let keeps_picture = session.options().images.is_some();
        if keeps_picture && !subject::is_literal(pattern) {
            return Err(Refusal::BadSubject);
        }
        let grant = self.check(pattern)?;
        refuse_queue(pattern)?;
        let known = match self.table.get(&session.tag) {
            Some(Entry::Following(known)) if known.session == session.key => &known.by_pattern,
            _ => return Err(Refusal::NotFound("session")),
        };
        if !known.contains_key(pattern) {
            if !known.is_empty() {
                self.make_room()?;
            }
            let subscription = self.route(session, pattern, grant, true);
            let has_image = || {
                self.vpn
                    .caches()
                    .holding(pattern)
                    .is_some_and(|cache| cache.lock(pattern).1.is_some())
            };
            if subscription.is_metered && keeps_picture && has_image() {
                subscription.count(1);
            }
            self.table.change(&session.tag, |known| {
                known.by_pattern.insert(pattern.into(), subscription)
            });
        }
        if keeps_picture {
            session.join(pattern);
            self.joined.push((session.clone(), Pattern::from_slice(pattern)));
        }
        Ok(())
    }

    /// Takes a pattern from a session. What is queued for it is still delivered.
    pub fn unfollow(&mut self, session: &Session, pattern: &[u8]) {
        self.work.add_subscription();
        let old = self.table.change(&session.tag, |known| known.by_pattern.remove(pattern));
        if let Some(subscription) = old.flatten() {
            self.connection.audit(|ledger| ledger.unsubscribe(&subscription));
            self.routes.remove(&subscription);
        }
    }

    /// Ends the subscription or session with this tag: now, or once it has had `after` messages
    /// in all. A session of its own loses its backlog.
    pub fn unsubscribe(&mut self, tag: &[u8], after: Option<u64>) {
        self.work.add_subscription();
        let goes_on =
            self.table.get(tag).zip(after).is_some_and(|(entry, total)| match entry.session() {
                Some(key) => {
                    self.session(key).is_some_and(|session| session.limit_deliveries(total))
                }
                None => entry.routes().all(|plain| plain.limit_deliveries(total)),
            });
        if !goes_on {
            self.remove(tag);
        }
    }

    fn remove(&mut self, tag: &[u8]) {
        let Some(entry) = self.table.remove(tag) else { return };
        self.connection.audit(|ledger| entry.routes().for_each(|route| ledger.unsubscribe(route)));
        if let Some(session) = entry.session() {
            self.connection.outbox.remove(session);
        }
        let mut routes = entry.into_routes().peekable();
        for subscription in routes.by_ref().take(ROUTES_AT_ONCE) {
            self.routes.remove(&subscription);
        }
        if routes.peek().is_some() {
            self.vpn.chores.remove_routes(routes);
            self.connection.shared.has_chores.notify_one();
        }
    }

    /// Removes some of the subscriptions that have had their count. Returns whether there were any.
    fn remove_spent(&mut self) -> bool {
        let tags = self.connection.outbox.take_spent();
        for tag in &tags {
            if self.table.get(tag).is_some_and(|entry| self.is_spent(entry)) {
                self.remove(tag);
            }
        }
        !tags.is_empty()
    }

    fn note_recap_listener(&mut self, pattern: &[u8]) {
        const MAX_FEEDS: usize = 1024;
        let Some(subjects) = pattern.strip_prefix(RECAP_PREFIX) else { return };
        self.listens_for_recaps = true;
        let feeds = &mut self.habits.feeds;
        if feeds.len() == MAX_FEEDS {
            *feeds = vec![b">"[..].into()];
        }
        self.work.add_lookups(feeds.len());
        if !feeds.iter().any(|feed| subject::covers(feed, subjects)) {
            feeds.push(subjects.into());
        }
    }

    /// Holds a subscription to its user's rights as they are now.
    fn apply_rights(&mut self, subscription: &Arc<Subscription>) {
        let grant = self.connection.account.rights.load().grant(&subscription.pattern);
        let is_restricted = grant != Grant::All;
        let was_restricted = subscription.is_restricted.swap(is_restricted, Relaxed);
        let has_changed = (is_restricted || was_restricted) && self.table.contains(subscription);
        let session =
            self.session(subscription.session).filter(|_| has_changed && !subscription.is_plain);
        let Some(session) = session else { return };
        if session.is_replaying() {
            return session.close(Event::refused("not-permitted", "the user's rights changed"));
        }
        let Options { images, view, .. } = session.options();
        if images.map_or(view.is_some(), |images| images != Images::Only) {
            // Whether it may go through a channel depends on its rights.
            self.routes.remove(subscription);
            self.routes.add_for(subscription, &session);
        }
        session.rights_changed(&subscription.pattern);
    }
}

/// A subscription that does not acknowledge would never hear a queue.
fn refuse_queue(pattern: &[u8]) -> Result<(), Refusal> {
    match is_queue(pattern) {
        true => {
            Err(Refusal::BadRequest("a queue is consumed with $SUB.ack=each.$QUEUE.<name>".into()))
        }
        false => Ok(()),
    }
}

/// Takes some subscriptions that have had their count out of the routes. Returns whether more may have.
pub fn remove_spent(vpn: &Vpn) -> bool {
    let with_spent = &vpn.routing.shared.with_spent_subscriptions;
    let Some(id) = with_spent.lock().pop_first() else { return false };
    let connection = vpn.connections.lock().get(&id).cloned();
    let remove = |connection: Arc<Connection>| {
        Subscribing::lock(vpn, &connection, &mut Habits::default()).remove_spent()
    };
    if connection.is_some_and(remove) {
        with_spent.lock().insert(id);
    }
    true
}

/// Holds connections to their users' rights after a reload.
pub fn apply_rights(vpn: &Vpn) {
    for connection in vpn.connections() {
        let account = &connection.account;
        let revision = account.revision.load(Relaxed);
        if account.revoked.load(Relaxed) {
            connection.outbox.close(Closed::Revoked);
        } else if connection.rights_revision.swap(revision, Relaxed) != revision {
            let all: Vec<_> = connection.subscriptions.lock().routes().cloned().collect();
            for some in all.chunks(ROUTES_AT_ONCE) {
                let mut habits = Habits::default();
                let mut subscribing = Subscribing::lock(vpn, &connection, &mut habits);
                some.iter().for_each(|subscription| subscribing.apply_rights(subscription));
            }
            let rights = account.rights.load();
            let is_withdrawn =
                |it: &Arc<Subscription>| it.is_plain && rights.grant(&it.pattern) == Grant::Nothing;
            *connection.withdrawn.lock() = all.into_iter().filter(is_withdrawn).collect();
            connection.outbox.wake();
        }
    }
}
