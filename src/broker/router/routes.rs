//! Who is subscribed to what.

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::channel::{Channel, Style};
use super::subscription::{Subscription, Way};
use super::viewers::Viewers;
use crate::broker::outbox::Session;
use crate::broker::reserved::RECAP_PREFIX;
use crate::market::view::Lens;
use crate::prefetch::prefetch_value;
use crate::trie::Trie;
use crate::{short, subject};

/// Single subjects are spread over this many tables, so that growing one of them is quick.
const TABLES: usize = 256;

/// The subscriptions to one pattern. A desk has a great many with one each.
#[derive(Default)]
pub enum Node {
    #[default]
    None,
    One(Way, Arc<Subscription>),
    Many(Box<Lists>),
}

#[derive(Default)]
pub struct Lists {
    by_way: [Vec<Arc<Subscription>>; Way::COUNT],
    channels: Vec<Arc<Channel>>,
    views: Vec<Viewers>,
}

impl Node {
    #[inline(always)]
    pub fn list(&self, way: Way) -> &[Arc<Subscription>] {
        match self {
            Self::One(its_way, only) if *its_way == way => std::slice::from_ref(only),
            Self::Many(lists) => &lists.by_way[way as usize],
            Self::None | Self::One(..) => &[],
        }
    }

    #[inline(always)]
    pub fn has(&self, way: Way) -> bool {
        !self.list(way).is_empty()
    }

    #[inline(always)]
    pub fn channels(&self) -> &[Arc<Channel>] {
        if let Self::Many(lists) = self { &lists.channels } else { &[] }
    }

    #[inline(always)]
    pub fn views(&self) -> &[Viewers] {
        if let Self::Many(lists) = self { &lists.views } else { &[] }
    }

    #[inline]
    pub fn all(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        let (only, lists) = match self {
            Self::None => (None, &[][..]),
            Self::One(_, only) => (Some(only), &[][..]),
            Self::Many(lists) => (None, &lists.by_way[..]),
        };
        only.into_iter().chain(lists.iter().flatten())
    }

    #[inline(always)]
    fn pattern(&self) -> &[u8] {
        match self {
            Self::One(_, only) => &only.pattern,
            _ => self.all().next().map_or(&[], |first| &first.pattern),
        }
    }

    fn lists(&mut self) -> &mut Lists {
        if !matches!(self, Self::Many(_)) {
            let mut lists = Box::<Lists>::default();
            if let Self::One(way, only) = std::mem::take(self) {
                lists.by_way[way as usize].push(only);
            }
            *self = Self::Many(lists);
        }
        let Self::Many(lists) = self else { unreachable!("it was just made so") };
        lists
    }

    fn add(&mut self, subscription: &Arc<Subscription>, way: Way) {
        subscription.index.store(self.list(way).len() as u32, Relaxed);
        match self {
            Self::None if way != Way::Channel => *self = Self::One(way, subscription.clone()),
            _ => self.lists().by_way[way as usize].push(subscription.clone()),
        }
    }

    /// Returns whether any subscription is left.
    fn remove(&mut self, subscription: &Arc<Subscription>) -> bool {
        let index = subscription.index.load(Relaxed) as usize;
        let lists = match self {
            Self::None => return false,
            Self::One(_, only) => return !Arc::ptr_eq(only, subscription),
            Self::Many(lists) => lists,
        };
        for (way, list) in lists.by_way.iter_mut().enumerate() {
            if list.get(index).is_some_and(|other| Arc::ptr_eq(other, subscription)) {
                list.swap_remove(index);
                if let Some(moved) = list.get(index) {
                    moved.index.store(index as u32, Relaxed);
                }
                if way == Way::Channel as usize {
                    lists.channels.retain(|channel| channel.remove(subscription.session));
                } else if way >= Way::View as usize {
                    lists.views.retain_mut(|viewers| viewers.remove(subscription));
                }
            }
        }
        self.all().next().is_some()
    }
}

pub struct Routes {
    /// Wildcards, and the broker's own subjects.
    pub patterns: Trie<Node>,
    /// Single subjects, which are found with one look.
    subjects: Box<[HashTable<Node>; TABLES]>,
    subject_count: usize,
    hasher: RandomState,
    run_size: usize,
}

fn is_single(pattern: &[u8]) -> bool {
    !pattern.starts_with(b"$") && subject::is_literal(pattern)
}

#[inline(always)]
fn hash_of(hasher: &RandomState, subject: &[u8]) -> u64 {
    let mut hasher = hasher.build_hasher();
    hasher.write(subject);
    hasher.finish()
}

/// A table itself uses the lowest and highest bits of the hash.
#[inline(always)]
fn table_of(hash: u64) -> usize {
    (hash >> 32) as usize % TABLES
}

impl Routes {
    pub fn new(run_size: usize) -> Self {
        Self {
            patterns: Trie::default(),
            subjects: Box::new(std::array::from_fn(|_| HashTable::new())),
            subject_count: 0,
            hasher: RandomState::default(),
            run_size,
        }
    }

    /// The subscriptions to exactly this subject, unless it starts with `$`.
    #[inline(always)]
    pub fn of_subject(&self, subject: &[u8]) -> Option<&Node> {
        if self.subject_count == 0 {
            return None;
        }
        let hash = hash_of(&self.hasher, subject);
        self.subjects[table_of(hash)].find(hash, |node| short::equal(node.pattern(), subject))
    }

    /// Makes an [`Self::of_subject`] a little later quicker. It goes by the hash alone, since
    /// comparing the subject would wait for the very memory that it fetches.
    #[inline(always)]
    pub fn expect(&self, subject: &[u8]) {
        if self.subject_count == 0 {
            return;
        }
        let hash = hash_of(&self.hasher, subject);
        match self.subjects[table_of(hash)].find(hash, |_| true) {
            Some(Node::One(_, only)) => prefetch_value(Arc::as_ptr(only)),
            Some(Node::Many(lists)) => prefetch_value::<Lists>(&**lists),
            Some(Node::None) | None => {}
        }
    }

    pub fn has_recap_listeners(&self) -> bool {
        self.patterns.has_name(&RECAP_PREFIX[..RECAP_PREFIX.len() - 1])
    }

    /// Visits the node of each pattern that matches `subject`.
    pub fn matches<'a>(&'a self, subject: &[u8], mut visit: impl FnMut(&'a Node)) {
        self.patterns.matches(subject, &mut visit);
        self.of_subject(subject).into_iter().for_each(visit);
    }

    /// Adds a subscription to its node's list, and returns the node.
    pub fn add(&mut self, subscription: &Arc<Subscription>, way: Way) -> &mut Node {
        let pattern = &subscription.pattern[..];
        if !is_single(pattern) {
            let node = self.patterns.entry(pattern);
            node.add(subscription, way);
            return node;
        }
        let hash = hash_of(&self.hasher, pattern);
        let rehash = |node: &Node| hash_of(&self.hasher, node.pattern());
        let entry = self.subjects[table_of(hash)].entry(hash, |n| n.pattern() == pattern, rehash);
        let node = entry.or_insert_with(Node::default).into_mut();
        self.subject_count += usize::from(matches!(node, Node::None));
        node.add(subscription, way);
        node
    }

    /// Adds a subscription of a session, in the way that its options call for.
    pub fn add_for(&mut self, subscription: &Arc<Subscription>, session: &Session) {
        self.add_with_lens(subscription, session, None);
    }

    /// As [`Self::add_for`]. A session whose picture is from `lens` goes on with that, and not with
    /// the lens of others who hold the same view.
    pub fn add_with_lens(
        &mut self,
        subscription: &Arc<Subscription>,
        session: &Session,
        lens: Option<Arc<Lens>>,
    ) {
        let options = session.options();
        let suits_channel = !subject::is_literal(&subscription.pattern)
            && !subscription.is_restricted.load(Relaxed)
            && !subscription.no_echo;
        let way = Way::of(options, suits_channel);
        let run_size = self.run_size;
        let node = self.add(subscription, way);
        if way == Way::Channel {
            join_channel(&mut node.lists().channels, subscription, session, run_size);
        } else if let Some(view) = &options.view {
            let views = &mut node.lists().views;
            let known =
                views.iter().position(|known| known.suits(options)).filter(|_| lens.is_none());
            let number = known.unwrap_or_else(|| {
                let memory = &subscription.outbox.subscriber.shared.memory;
                let lens = lens.unwrap_or_else(|| options.new_lens(view));
                views.reserve_exact(usize::from(views.is_empty()));
                views.push(Viewers::new(lens, options.images, memory));
                views.len() - 1
            });
            let Viewers { lens, members, .. } = &mut views[number];
            session.set_lens(lens.clone());
            if suits_channel && way == Way::View {
                join_channel(&mut members.channels, subscription, session, run_size);
            } else {
                members.others.push(subscription.clone());
            }
        }
    }

    /// Does nothing if the subscription is not there.
    pub fn remove(&mut self, subscription: &Arc<Subscription>) {
        let pattern = &subscription.pattern[..];
        if !is_single(pattern) {
            return self.patterns.retain(pattern, |node| node.remove(subscription));
        }
        let hash = hash_of(&self.hasher, pattern);
        let found =
            self.subjects[table_of(hash)].find_entry(hash, |node| node.pattern() == pattern);
        if let Ok(mut entry) = found
            && !entry.get_mut().remove(subscription)
        {
            entry.remove();
            self.subject_count -= 1;
        }
    }
}

/// Adds a session to the one of `channels` that has its style, which is made if need be.
fn join_channel(
    channels: &mut Vec<Arc<Channel>>,
    subscription: &Subscription,
    session: &Session,
    run_size: usize,
) {
    let style = Style::of(session.options());
    let known = channels.iter().find(|channel| channel.style == style).cloned();
    let channel = known.unwrap_or_else(|| channels.push_mut(Channel::new(style, run_size)).clone());
    channel.add(&subscription.outbox, subscription.session);
    session.set_upstream(channel);
}
