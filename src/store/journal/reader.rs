//! A subscriber's handle on a durable.

use std::sync::Arc;

use bytes::Bytes;

use super::feed::{Ahead, Feed, InFlight, Wake};
use super::state::{Durable, SEND_ALLOWANCE, Shared, State};
use super::{DurableId, Position};

const MAX_RUNS_PASSED_OVER: usize = 65_536;

#[derive(Debug, PartialEq)]
pub enum Next {
    Message {
        position: Position,
        body: Bytes,
        /// It may have been sent before.
        redelivered: bool,
        /// The next call with the same `up_to` gives a message too.
        more: bool,
    },
    /// This many messages are missing here, through damage.
    Lost(u64),
    /// Something at or below `up_to` is not yet synced or read in. `wake` will be called.
    Waiting,
    /// Nothing at or below `up_to` is left. `wake` is called when more is synced.
    CaughtUp,
}

/// Dropping it detaches. Once its durable is taken over or deleted, it is always caught up and its
/// acknowledgements count for nothing.
pub struct Reader {
    shared: Arc<Shared>,
    id: DurableId,
    serial: u64,
}

impl Reader {
    pub(super) fn attach(shared: Arc<Shared>, id: DurableId, wake: Wake) -> Self {
        let mut guard = shared.state.lock();
        let state = &mut *guard;
        let replaced = state.detach(id);
        state.feeds_made += 1;
        let serial = state.feeds_made;
        if let Some(durable) = state.durables.get_mut(&id) {
            durable.feed = Some(Feed::new(serial, wake, &durable.entry.acks));
            state.feeds_attached += 1;
            state.must_save = true;
            state.request_read(id);
        }
        drop(guard);
        drop(replaced);
        shared.work.notify_one();
        Self { shared, id, serial }
    }

    fn durable<'a>(&self, state: &'a mut State) -> Option<&'a mut Durable> {
        let durable = state.durables.get_mut(&self.id).filter(|_| !state.is_closed)?;
        (durable.feed.as_ref()?.serial == self.serial).then_some(durable)
    }

    /// Whether the durable's creation is synced. If not, `wake` is called when it is.
    pub fn is_ready(&self) -> bool {
        self.durable(&mut self.shared.state.lock()).is_some_and(|durable| durable.is_saved)
    }

    /// The next thing to send, if its position is at most `up_to`.
    pub fn next(&self, up_to: Position) -> Next {
        let state = &mut *self.shared.state.lock();
        let Some(durable) = self.durable(state) else { return Next::CaughtUp };
        let next = take_next(durable, up_to);
        let needs_allowance =
            durable.entry.sent.saturating_add(SEND_ALLOWANCE / 2) >= durable.may_send_below;
        let renew = needs_allowance && matches!(next, Next::Message { .. });
        match next {
            Next::Message { redelivered, .. } => state.stats.redelivered += u64::from(redelivered),
            Next::Lost(count) => state.stats.lost += count,
            Next::Waiting | Next::CaughtUp => {}
        }
        // A loss can use up any amount of the allowance at once.
        state.must_save |= renew || matches!(next, Next::Lost(_));
        if state.request_read(self.id) || state.must_save {
            self.shared.work.notify_one();
        }
        next
    }

    /// Leaves a message that this reader gave out for a later reader. Each stretch of those costs
    /// memory, so past [`MAX_RUNS_PASSED_OVER`] of them the message is dropped instead.
    pub fn pass_over(&self, position: Position) {
        if let Some(Durable { entry, feed: Some(feed), .. }) =
            self.durable(&mut self.shared.state.lock())
            && entry.acks.runs() < MAX_RUNS_PASSED_OVER
        {
            feed.in_flight.remove(&position);
        }
        self.acknowledge(position);
    }

    /// Acknowledges one message that this reader gave out. Any other position is ignored.
    pub fn acknowledge(&self, position: Position) {
        let state = &mut *self.shared.state.lock();
        let Some(Durable { entry, feed: Some(feed), oldest_ms, .. }) = self.durable(state) else {
            return;
        };
        let Some(sent) = feed.in_flight.remove(&position) else { return };
        entry.acks.insert(sent.numbers);
        *oldest_ms = Some(sent.time_ms);
        state.stats.acknowledged += 1;
        state.has_released = true;
        if !std::mem::replace(&mut state.is_dirty, true) {
            self.shared.work.notify_one();
        }
    }
}

fn take_next(durable: &mut Durable, up_to: Position) -> Next {
    let Durable { entry, feed: Some(feed), may_send_below, .. } = durable else {
        return Next::CaughtUp;
    };
    let can_go = |ahead: &Ahead| matches!(ahead, Ahead::Message(next) if next.position <= up_to && next.number < *may_send_below);
    match feed.ahead.pop_front_if(|ahead| can_go(ahead) || matches!(ahead, Ahead::Lost { .. })) {
        Some(Ahead::Lost { first, count }) => {
            feed.lost_from.get_or_insert(first);
            entry.sent = entry.sent.max(first + count);
            Next::Lost(count)
        }
        Some(Ahead::Message(message)) => {
            feed.ahead_bytes -= message.cost();
            let numbers = feed.lost_from.take().unwrap_or(message.number)..message.number + 1;
            let redelivered = message.number < entry.sent;
            entry.sent = entry.sent.max(numbers.end);
            feed.in_flight.insert(message.position, InFlight { numbers, time_ms: message.time_ms });
            let more = feed.ahead.front().is_some_and(can_go);
            Next::Message { position: message.position, body: message.body, redelivered, more }
        }
        None => {
            let unsynced = durable.first_writing.or(durable.first_queued);
            let is_waiting = match feed.ahead.front() {
                Some(Ahead::Message(next)) => next.position <= up_to,
                _ => feed.cursor < entry.stored || unsynced.is_some_and(|first| first <= up_to),
            };
            if is_waiting { Next::Waiting } else { Next::CaughtUp }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        let feed = self.durable(&mut state).is_some().then(|| state.detach(self.id));
        drop(state);
        drop(feed);
        self.shared.work.notify_one();
    }
}
