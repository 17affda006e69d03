//! Finding a subject's subscriptions, and handing them its messages and changes.
//!
//! Consecutive messages for the same subscriptions are collected into a run, which each session
//! then takes under one hold of its outbox's lock, and shares with the others if it is long.

use std::sync::Arc;

use smallvec::SmallVec;

use super::channel::Channel;
use super::routes::{Node, Routes};
use super::subscription::{Subscription, Way};
use super::viewers::Viewers;
use crate::broker::outbound::Carrier;
use crate::broker::outbox::Touched;
use crate::broker::picture::{Change, Renderings, Trace, Viewing};
use crate::broker::record::{Message, Record, Records, Run, RunBuffer};
use crate::cache::{Cache, Effect, Image, Position};
use crate::prefetch::prefetch_value;

/// How far down a list of subscriptions they are fetched before they are offered a change.
const FETCHED_AHEAD: usize = 4;

type Nodes<'a> = SmallVec<[&'a Node; 4]>;

/// Which kinds of subscription some nodes have.
#[derive(Clone, Copy, Default)]
struct Takers {
    of_runs: bool,
    of_changes: bool,
    conflating: bool,
    viewing: bool,
}

impl Takers {
    #[inline(always)]
    fn with(self, node: &Node) -> Self {
        let viewing = !node.views().is_empty();
        let conflating = node.has(Way::Conflated) || (viewing && node.has(Way::ConflatedView));
        Self {
            of_runs: self.of_runs || node.has(Way::Run) || node.has(Way::Group),
            of_changes: self.of_changes
                || conflating
                || viewing
                || node.has(Way::Change)
                || node.has(Way::Channel),
            conflating: self.conflating || conflating,
            viewing: self.viewing || viewing,
        }
    }
}

/// The subscriptions that match one subject.
#[derive(Clone, Default)]
pub struct Audience<'a> {
    by_pattern: Nodes<'a>,
    by_subject: Option<&'a Node>,
    pattern_takers: Takers,
    takers: Takers,
}

impl<'a> Audience<'a> {
    pub fn of(routes: &'a Routes, subject: &[u8]) -> Self {
        let mut nodes = Nodes::new();
        routes.patterns.matches(subject, &mut |node| nodes.push(node));
        let mut audience = Self::of_patterns(nodes);
        audience.set_subject(routes.of_subject(subject));
        audience
    }

    /// For one of the broker's own subjects, which a bare wildcard does not match.
    pub fn of_reserved(routes: &'a Routes, subject: &[u8]) -> Self {
        let mut nodes = Nodes::new();
        routes.patterns.matches_by_name(subject, &mut |node| nodes.push(node));
        Self::of_patterns(nodes)
    }

    fn of_patterns(by_pattern: Nodes<'a>) -> Self {
        let takers = by_pattern.iter().fold(Takers::default(), |takers, node| takers.with(node));
        Self { by_pattern, by_subject: None, pattern_takers: takers, takers }
    }

    #[inline(always)]
    fn set_subject(&mut self, node: Option<&'a Node>) {
        self.by_subject = node;
        self.takers = node.map_or(self.pattern_takers, |node| self.pattern_takers.with(node));
    }

    #[inline(always)]
    fn nodes(&self) -> impl Iterator<Item = &'a Node> {
        self.by_pattern.iter().copied().chain(self.by_subject)
    }

    pub fn subscriptions(&self) -> impl Iterator<Item = &'a Arc<Subscription>> {
        self.nodes().flat_map(Node::all)
    }

    pub fn group_members(&self) -> impl Iterator<Item = &'a Subscription> {
        self.nodes().flat_map(|node| node.list(Way::Group)).map(|member| &**member)
    }

    #[inline]
    pub fn has_groups(&self) -> bool {
        self.takers.of_runs && self.nodes().any(|node| node.has(Way::Group))
    }

    /// Whether any of them looks at what the cache made of a message, or inside it.
    #[inline(always)]
    pub fn takes_changes(&self) -> bool {
        self.takers.of_changes
    }

    /// Whether any of them converts, conflates or filters.
    pub fn reads_fields(&self) -> bool {
        let reads = |node: &Node| {
            node.has(Way::Conflated)
                || node.list(Way::Change).iter().any(|to| to.reads_fields)
                || node.channels().iter().any(|channel| channel.style.converts())
        };
        self.has_views() || self.nodes().any(reads)
    }

    #[inline(always)]
    pub fn conflates(&self) -> bool {
        self.takers.conflating
    }

    /// Whether any of them has a view, so that a change must be traced.
    #[inline(always)]
    pub fn has_views(&self) -> bool {
        self.takers.viewing
    }
}

pub struct Fanout<'a> {
    pub routes: &'a Routes,
    pub touched: Touched,
    /// Of the subject that is being published, and of the run.
    pub audience: Audience<'a>,
    /// The publisher backed off last time, so its next message is passed on alone.
    pub is_careful: bool,
    /// It chooses the members of queue groups for the subjects that it carries.
    pub groups_via: Option<&'a dyn Carrier>,
    /// Of the change that is being offered, if its audience has views.
    trace: Option<Box<Trace>>,
    run: &'a mut RunBuffer,
    run_size: usize,
    /// They have been offered changes, which they must pass on before the batch ends.
    channels: Vec<&'a Channel>,
}

impl<'a> Fanout<'a> {
    pub fn new(
        routes: &'a Routes,
        touched: Touched,
        run: &'a mut RunBuffer,
        run_size: usize,
    ) -> Self {
        let audience = Audience::default();
        let (trace, channels) = Default::default();
        Self {
            routes,
            touched,
            audience,
            is_careful: false,
            groups_via: None,
            trace,
            run,
            run_size,
            channels,
        }
    }

    pub fn trace(&mut self) -> &mut Trace {
        self.trace.get_or_insert_default()
    }

    /// Finds the wildcards that match `subject`. Returns what [`crate::trie::Trie::matches`] does.
    pub fn find_patterns(&mut self, subject: &[u8]) -> usize {
        // The next subject usually has the same subscribers, and then the run goes on.
        let mut known = self.audience.by_pattern.iter();
        let mut is_same = true;
        let deciding_len = self.routes.patterns.matches(subject, &mut |node| {
            is_same &= known.next().is_some_and(|known| std::ptr::eq(*known, node));
        });
        if !is_same || known.next().is_some() {
            self.set_audience(Audience::of(self.routes, subject));
        }
        deciding_len
    }

    /// Finds the subscriptions to exactly `subject`.
    #[inline(always)]
    pub fn find_subject(&mut self, subject: &[u8]) {
        let new = self.routes.of_subject(subject);
        if let Some(node) = new {
            expect_first(node.list(Way::Change));
        }
        let old = self.audience.by_subject;
        if old.map(std::ptr::from_ref) != new.map(std::ptr::from_ref) {
            let takes_runs = |node: &Node| Takers::default().with(node).of_runs;
            if self.run.len() > 0 && (old.is_some_and(takes_runs) || new.is_some_and(takes_runs)) {
                self.flush(false);
            }
            self.audience.set_subject(new);
        }
    }

    pub fn set_audience(&mut self, audience: Audience<'a>) {
        self.flush(false);
        self.audience = audience;
    }

    /// Adds a message to the run. Returns false if a session turned a persistent one away.
    #[inline(always)]
    pub fn add_to_run(&mut self, message: Message<'_>, persistent: bool) -> bool {
        if !self.audience.takers.of_runs {
            return true;
        }
        if persistent || self.run.len() + message.record_len() > self.run_size {
            self.flush(false);
        }
        self.run.push(Record::live(message));
        let is_due = persistent || self.is_careful || self.run.len() >= self.run_size;
        !is_due || self.flush(persistent)
    }

    /// Hands the run to its sessions. Returns false if one of them turned some of it away.
    pub fn flush(&mut self, persistent: bool) -> bool {
        let Self { run, audience, touched, groups_via, .. } = self;
        if run.len() == 0 {
            return true;
        }
        let accepted = run.take(persistent, |run| deliver(audience, run, *groups_via, touched));
        self.is_careful &= self.touched.must_wait();
        accepted
    }

    /// Offers a change to the audience, or else to `others`. Returns false if one turned it away.
    #[inline(always)]
    pub fn offer(
        &mut self,
        others: Option<&Audience<'a>>,
        change: &Change<'_>,
        made: &mut Renderings,
    ) -> bool {
        let Self { audience, touched, channels, is_careful, trace, .. } = self;
        let takers = others.unwrap_or(audience);
        let mut accepted = true;
        made.clear();
        for node in takers.nodes() {
            for channel in node.channels() {
                let offered = channel.offer(change, None, *is_careful, made, touched);
                accepted &= offered.accepted;
                if offered.must_finish {
                    channels.push(channel);
                }
            }
            for way in [Way::Change, Way::Conflated] {
                let list = node.list(way);
                for (at, to) in list.iter().enumerate() {
                    expect_after(list, at);
                    if to.wants(change.subject, touched.publisher.connection) {
                        accepted &= to.outbox.offer(to.session, change, made, touched);
                        if to.is_metered && change.effect() != Some(Effect::Withheld) {
                            to.count(1);
                        }
                    }
                }
            }
        }
        if takers.has_views() {
            let mut offer = ViewOffer { change, at_once: *is_careful, made, touched, channels };
            accepted &= offer.make_to_all(takers, trace.get_or_insert_default());
        }
        touched.work.add_rendered(std::mem::take(&mut made.bytes_made));
        *is_careful &= audience.takers.of_runs || touched.must_wait();
        accepted
    }

    /// Shows the conflating sessions an image that is about to be changed by a message which they
    /// cannot hold back. With `is_for_latest`, those that conflate trades can.
    pub fn show_before(
        &mut self,
        image: (&Cache, &Image, Position),
        is_for_latest: bool,
        made: &mut Renderings,
    ) {
        for node in self.audience.nodes() {
            let conflating = node.list(Way::Conflated).iter().chain(node.list(Way::ConflatedView));
            for to in conflating.filter(|to| !(to.latest && is_for_latest)) {
                to.outbox.look_before(to.session, image, made, &mut self.touched);
            }
        }
    }

    /// Passes on everything that has been collected.
    pub fn finish(&mut self) {
        self.flush(false);
        for channel in self.channels.drain(..) {
            channel.finish(&mut self.touched);
        }
    }
}

/// Starts to fetch the first of these subscriptions, so that they come while the message is read.
#[inline(always)]
fn expect_first(list: &[Arc<Subscription>]) {
    list.iter().take(FETCHED_AHEAD).for_each(|to| prefetch_value(Arc::as_ptr(to)));
    if let Some(first) = list.first() {
        first.outbox.expect(first.session);
    }
}

/// Keeps the fetching ahead of the subscription at `at`. Only a subscription says where its session
/// is, so it must come first.
#[inline(always)]
fn expect_after(list: &[Arc<Subscription>], at: usize) {
    if let Some(later) = list.get(at + FETCHED_AHEAD) {
        prefetch_value(Arc::as_ptr(later));
    }
    if let Some(next) = list.get(at + 1) {
        next.outbox.expect(next.session);
    }
}

/// A change on its way to the sessions that have views.
struct ViewOffer<'o, 'a> {
    change: &'o Change<'o>,
    at_once: bool,
    made: &'o mut Renderings,
    touched: &'o mut Touched,
    /// The channels that the batch must finish.
    channels: &'o mut Vec<&'a Channel>,
}

impl<'a> ViewOffer<'_, 'a> {
    /// Returns false if a session turned it away.
    #[inline(never)]
    fn make_to_all(&mut self, audience: &Audience<'a>, trace: &Trace) -> bool {
        let viewing = Viewing::new(self.change, trace);
        // A conflating session may hold an image's place, and so must hear that it has gone.
        let is_removal = self.change.effect() == Some(Effect::Removed);
        let mut accepted = true;
        for node in audience.nodes() {
            self.touched.work.add_lookups(node.views().len());
            for viewers in node.views() {
                let telling = viewing.tell(&viewers.lens, viewers.images, self.made);
                viewers.settle();
                if is_removal || !telling.is_nothing() {
                    self.made.telling = telling;
                    accepted &= self.make_to(viewers);
                }
            }
        }
        accepted
    }

    #[inline(never)]
    fn make_to(&mut self, viewers: &'a Viewers) -> bool {
        let Self { change, at_once, made, touched, channels } = self;
        let mut accepted = true;
        made.clear();
        for channel in &viewers.members.channels {
            let offered = channel.offer(change, Some(viewers.lens.view()), *at_once, made, touched);
            accepted &= offered.accepted;
            if offered.must_finish {
                channels.push(channel);
            }
        }
        for to in &viewers.members.others {
            if to.wants(change.subject, touched.publisher.connection) {
                accepted &= to.outbox.offer(to.session, change, made, touched);
            }
        }
        accepted
    }
}

fn deliver(
    audience: &Audience<'_>,
    run: &Run<'_>,
    groups_via: Option<&dyn Carrier>,
    touched: &mut Touched,
) -> bool {
    let publisher = touched.publisher.connection;
    let mut accepted = true;
    for node in audience.nodes() {
        for to in node.list(Way::Run) {
            if to.is_selective() {
                touched.work.add_lookups(run.messages as usize);
                for record in Records(run.records) {
                    if to.wants(record.message.subject, publisher) {
                        accepted &= to.push(record, run.persistent, touched);
                    }
                }
            } else if !to.is_echo(publisher) {
                to.count(run.messages);
                accepted &=
                    to.outbox.push_run(to.session, to.tag_in_backlog(), (run, &[]), touched);
            }
        }
    }
    if audience.has_groups() {
        let is_local =
            |record: &Record<'_>| groups_via.is_none_or(|bus| !bus.carries(record.message.subject));
        touched.work.add_lookups(run.messages as usize);
        accepted &= deliver_to_groups(
            audience,
            Records(run.records).filter(is_local),
            run.persistent,
            touched,
        );
    }
    accepted
}

/// Each message goes to one member of each queue group.
fn deliver_to_groups<'r>(
    audience: &Audience<'_>,
    records: impl Iterator<Item = Record<'r>>,
    persistent: bool,
    touched: &mut Touched,
) -> bool {
    let mut members: SmallVec<[_; 16]> = audience.group_members().collect();
    members.sort_unstable_by_key(|member| member.group_name());
    let mut accepted = true;
    for record in records {
        touched.work.add_lookups(members.len() / 4);
        for group in members.chunk_by(|a, b| a.group_name() == b.group_name()) {
            if let Some(member) = pick(group, record.message.subject, touched.publisher.connection)
            {
                accepted &= member.push(record, persistent, touched);
            }
        }
    }
    accepted
}

/// Any of a group's members that wants a message.
pub fn pick<'m>(
    group: &[&'m Subscription],
    subject: &[u8],
    publisher: u64,
) -> Option<&'m Subscription> {
    let (before, from) = group.split_at(fastrand::usize(..group.len().max(1)));
    from.iter().chain(before).copied().find(|member| member.wants(subject, publisher))
}
