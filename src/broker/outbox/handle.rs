//! A handle on one session, for listeners that pull their sessions one by one.

use std::sync::Arc;

use super::disk::Lock;
use super::driver::Outbox;
use super::feed::DurableFeed;
use super::pull::Delivery;
use super::session::{SessionKey, Terms, Upstream};
use super::turns::SHARED;
use super::window::Window;
use crate::broker::feed::{Feed, delivered_again};
use crate::broker::options::{Event, Images, Options};
use crate::broker::picture::Sink;
use crate::broker::record::{Kind, Tag};
use crate::broker::refusal::Refusal;
use crate::broker::selector::Selector;
use crate::broker::work::Work;
use crate::clock::Millis;
use crate::market::view::Lens;
use crate::store::journal::{Held, Outcome, Position};
use crate::subject;

/// It may outlive its session, and then does nothing.
#[derive(Clone)]
pub struct Session {
    pub(in crate::broker) outbox: Arc<Outbox>,
    pub(in crate::broker) key: SessionKey,
    pub tag: Tag,
    terms: Arc<Terms>,
}

impl Session {
    /// Adds a session to an outbox, as [`Outbox::open`] does.
    pub(in crate::broker) fn open(
        outbox: &Arc<Outbox>,
        tag: Tag,
        terms: Arc<Terms>,
        pattern: &[u8],
        shares: bool,
    ) -> Self {
        let key = outbox.open(tag.clone(), terms.clone(), pattern, shares);
        Self { outbox: outbox.clone(), key, tag, terms }
    }

    pub(in crate::broker) fn of(outbox: &Arc<Outbox>, key: SessionKey) -> Option<Self> {
        let sessions = outbox.lock();
        let session = sessions.get(key)?;
        Some(Self {
            outbox: outbox.clone(),
            key,
            tag: session.tag.clone(),
            terms: session.terms.clone(),
        })
    }

    /// A session to pull from. It comes up again only when it is given more, or is requeued.
    pub fn next_ready(outbox: &Arc<Outbox>, now: Millis) -> Option<Self> {
        let mut sessions = outbox.lock();
        let slot = sessions.next_turn(now)?;
        debug_assert_ne!(slot, SHARED, "a connection with a shared backlog is pulled as a whole");
        let id = sessions.slab.get(slot as usize)?.id;
        drop(sessions);
        Self::of(outbox, SessionKey { id, slot })
    }

    pub fn options(&self) -> &Options {
        &self.terms.options
    }

    /// What its name in reports has before its pattern.
    pub(in crate::broker) fn prefix(&self) -> &str {
        &self.terms.prefix
    }

    /// So far, without events.
    pub(in crate::broker) fn messages_delivered(&self) -> u64 {
        let sessions = self.outbox.lock();
        sessions
            .get(self.key)
            .map_or(0, |session| session.stream.delivered - u64::from(session.stream.events))
    }

    /// Passes deliveries to `take`, in order, until it returns false or none is ready. It runs
    /// with the outbox locked, so it must not call the broker, nor any session of the connection.
    ///
    /// Returns whether more may be ready. The listener then pulls again when it can: the session
    /// need not come up in [`Self::next_ready`] for that unless it is passed to [`Self::requeue`].
    pub fn pull(&self, now: Millis, mut take: impl FnMut(Delivery<'_>) -> bool) -> bool {
        let sessions = self.outbox.lock();
        self.outbox.pull_session(sessions, self.key, now, &mut take, &mut Work::default()).1
    }

    /// Has the writer pull from this session again.
    pub fn requeue(&self) {
        self.outbox.requeue(self.key);
    }

    /// Takes the subscriber's word on a delivery.
    pub fn settle(&self, number: u64, outcome: Outcome, now: Millis) {
        self.outbox.settle(self.key, number, outcome, now);
    }

    fn with_feed<T>(&self, act: impl FnOnce(&mut DurableFeed, &mut Window) -> T) -> Option<T> {
        let mut sessions = self.outbox.lock();
        let (feed, window) = sessions.live(self.key)?.stream.feed_and_window()?;
        Some(act(feed, window))
    }

    /// As [`DurableFeed::hold`]. A session that has ended no longer has the delivery.
    pub(in crate::broker) fn hold(&self, number: u64) -> Option<Vec<Result<Held, Refusal>>> {
        let held = self.with_feed(|feed, window| feed.hold(window, number));
        self.requeue();
        held.unwrap_or_else(|| Some(vec![Err(delivered_again())]))
    }

    /// Gives back all that its durable has delivered, as if it had only been fetched ahead.
    pub fn release_all(&self, oldest_counts: bool) {
        self.with_feed(|feed, _| feed.reader.release_all(oldest_counts));
    }

    /// Says how many more messages the client takes for now, so that no more are set aside for it.
    pub fn set_credit(&self, messages: usize) {
        self.with_feed(|feed, _| feed.reader.set_credit(messages));
    }

    /// How far its durable's journal has come.
    pub fn mark(&self) -> Option<Position> {
        self.with_feed(|feed, _| feed.reader.mark())
    }

    /// Whether the disk has yet to bring messages that could be sent: from the session's own queue,
    /// or from its durable up to `mark`. If so, the session will be woken.
    pub fn is_loading(&self, mark: Option<Position>) -> bool {
        let mut sessions = self.outbox.lock();
        let Some(stream) = sessions.live(self.key).map(|session| &session.stream) else {
            return false;
        };
        let in_journal = |(feed, mark): (&DurableFeed, _)| feed.reader.is_loading(mark);
        !stream.is_window_full()
            && (stream.queued_messages() > 0 || stream.feed().zip(mark).is_some_and(in_journal))
    }

    pub fn is_closed(&self) -> bool {
        self.outbox.lock().live(self.key).is_none()
    }

    /// Whether it has had the count of an unsubscribe.
    pub(in crate::broker) fn is_spent(&self) -> bool {
        self.outbox.lock().get(self.key).is_none_or(|session| session.stream.deliveries_left() == 0)
    }

    /// Has the image of one more subject sent, before any more of its changes.
    pub fn join(&self, subject: &[u8]) {
        self.outbox
            .with(|sessions| sessions.edit(self.key, &[], true, |owed, _| owed.join(subject)));
    }

    /// Sends a subject's image again, as a recap, in order with its changes.
    /// Returns false if the cache has none.
    pub fn resend(&self, subject: &[u8]) -> bool {
        self.outbox.subscriber.may_hear(subject) && self.outbox.refill(self.key).resend(subject)
    }

    /// Has the subscriber's picture of a subject put right: by its image, or else by a DELETE.
    pub fn correct(&self, subject: &[u8]) {
        if !self.resend(subject) {
            self.outbox.refill(self.key).serve(|serve| serve.owed.lose(subject, Kind::Live, true));
        }
    }

    /// Queues the images that there is room for, without waiting for the writer to ask.
    pub(in crate::broker) fn refill(&self, now: Millis, work: &mut Work) {
        if !work.is_enough() && self.outbox.with(|sessions| sessions.wants_refill(self.key, now)) {
            self.outbox.refill(self.key).run(now, work);
        }
    }

    /// Drops the backlog. The subscriber is still told `last_word`.
    pub(in crate::broker) fn close(&self, last_word: Event<'static>) {
        drop(self.outbox.with(|sessions| sessions.close(self.key, Some(last_word))));
    }

    /// Ends the session after `total` deliveries in all, events included. Returns false if it has
    /// had them already.
    pub(in crate::broker) fn limit_deliveries(&self, total: u64) -> bool {
        let mut sessions = self.outbox.lock();
        let Some(session) = sessions.live(self.key) else { return false };
        if session.stream.deliveries_left() > 0 {
            session.stream.extras().delivery_limit = Some(total);
        }
        session.stream.deliveries_left() > 0
    }

    pub(in crate::broker) fn set_upstream(&self, upstream: Arc<dyn Upstream>) {
        if let Some(session) = self.outbox.lock().live(self.key) {
            session.stream.extras().upstream = Some(upstream);
        }
    }

    pub(in crate::broker) fn set_lens(&self, lens: Arc<Lens>) {
        if let Some(session) = self.outbox.lock().live(self.key) {
            session.owed.lens = Some(lens);
        }
    }

    pub(in crate::broker) fn attach_durable(
        &self,
        reader: Box<dyn Feed>,
        selector: Option<Selector>,
    ) {
        let feed = Box::new(DurableFeed::new(reader, selector, self.options()));
        if let Some(session) = self.outbox.lock().live(self.key) {
            session.stream.extras().durable = Some(feed);
        }
        self.requeue();
    }

    /// After a change of rights, the picture of a subscription may be too large or too small.
    pub(in crate::broker) fn rights_changed(&self, pattern: &[u8]) {
        // A durable keeps its backlog for when the right returns.
        if self.options().durable.is_some() {
            return self.close(Event::refused("not-permitted", "the user's rights changed"));
        }
        self.outbox.refill(self.key).serve(|serve| match serve.sink.options().images {
            None | Some(Images::Only) => {}
            Some(_) if serve.owed.pattern() == pattern => serve.start_afresh(),
            Some(_) if serve.sink.may_hear(pattern) => serve.owed.lose(pattern, Kind::Live, true),
            Some(_) => {
                let subject = subject::text(pattern).into_owned().into();
                serve.sink.notify(Event::Suspect { subject, reason: "not-permitted".into() });
            }
        });
    }
}
