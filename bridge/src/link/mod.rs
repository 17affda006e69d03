//! A link: some subscribers of one queue, and the messages that wait for them.
//!
//! The broker sends a link no more than its credit, and the link renews that as its queue is
//! dispatched. So a slow queue's backlog waits at the broker, and holds up no other queue.

mod delivery;
mod interest;

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, ReentrantMutex, RwLock};

pub use self::delivery::Delivery;
use self::delivery::Meaning;
pub use self::interest::Request;
use self::interest::{Audience, Command, Interest};
use crate::host::{self, Handle, Level, MessageKind, Status};
use crate::outbox::{Outbox, Unsent};
use crate::subscriber::{Incoming, Subscriber};

/// The most that waits in the program for one link, but for one large message.
const WINDOW_BYTES: usize = 1 << 20;

/// The open links by their ids. A queue's event holds only an id, so that a link may close, or its
/// queue be destroyed, while the event waits.
static LINKS: RwLock<BTreeMap<usize, Arc<Link>>> = RwLock::new(BTreeMap::new());

pub struct Link {
    pub id: usize,
    outbox: Arc<Outbox>,
    state: Mutex<State>,
    /// `None` once the link has closed, after which the program may destroy the queue. Adding an
    /// event calls the program back, which may close the link.
    queue: ReentrantMutex<Cell<Option<Handle>>>,
}

#[derive(Default)]
struct State {
    interest: Interest,
    waiting: VecDeque<Delivery>,
    /// The queue has an event for this link, or is running one.
    is_scheduled: bool,
    /// The broker on the present connection knows of this link.
    is_known: bool,
    /// The cost of the deliveries that the program has taken since the last grant of credit.
    used_credit: usize,
}

impl Link {
    /// `queue` must last until [`Self::close`], as it does while it has a subscription.
    pub fn open(queue: Handle, outbox: Arc<Outbox>) -> Arc<Self> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let queue = ReentrantMutex::new(Cell::new(Some(queue)));
        let link = Arc::new(Self { id, outbox, state: Mutex::default(), queue });
        LINKS.write().insert(id, link.clone());
        link
    }

    pub fn find(id: usize) -> Option<Arc<Self>> {
        LINKS.read().get(&id).cloned()
    }

    pub fn close(&self) {
        LINKS.write().remove(&self.id);
        self.queue.lock().set(None);
        self.teller(&self.state.lock())(Command::bare("close", b"-"));
    }

    /// Sends commands, unless the broker has yet to hear of the link: it will then be told of all.
    fn teller(&self, state: &State) -> impl Fn(Command<'_>) + use<'_> {
        let is_known = state.is_known;
        move |command| {
            if is_known {
                _ = self.send(&command);
            }
        }
    }

    fn send(&self, Command { verb, topic, inbox, payload }: &Command<'_>) -> Result<(), Unsent> {
        let mut digits = itoa::Buffer::new();
        let id = digits.format(self.id).as_bytes();
        self.outbox.publish(&[b"$MAMA.", verb.as_bytes(), b".", id, b".", topic], inbox, payload)
    }

    fn grant(&self, state: &State, bytes: usize) {
        let mut digits = itoa::Buffer::new();
        self.teller(state)(Command::bare("credit", digits.format(bytes).as_bytes()));
    }

    pub fn add(&self, subscriber: Arc<Subscriber>) {
        let state = &mut *self.state.lock();
        let tell = self.teller(state);
        state.interest.add(subscriber, tell);
    }

    /// Returns whether that was the last subscriber.
    pub fn remove(&self, subscriber: &Arc<Subscriber>) -> bool {
        let state = &mut *self.state.lock();
        let tell = self.teller(state);
        state.interest.remove(subscriber, tell);
        state.interest.is_empty()
    }

    pub fn awaits_request(&self, topic: &[u8]) -> bool {
        self.state.lock().interest.awaits_request(topic)
    }

    /// Sends a request for market data or a dictionary, now or on the next connection.
    pub fn request_image(&self, request: Request, inbox: &[u8]) {
        let state = &mut *self.state.lock();
        let Request { sent_to: topic, payload, .. } = &request;
        self.teller(state)(Command { verb: "request", topic, inbox, payload });
        state.interest.note_request(request, inbox);
    }

    /// Sends a request of the program's own, which is never repeated.
    pub fn request(&self, topic: &[u8], inbox: &[u8], payload: &[u8]) -> Result<(), Unsent> {
        let state = self.state.lock();
        let command = Command { verb: "request", topic, inbox, payload };
        if state.is_known { self.send(&command) } else { Err(Unsent::Disconnected) }
    }

    /// Tells the broker on a new connection what the link wants.
    pub fn restore(&self) {
        let state = &mut *self.state.lock();
        state.is_known = true;
        state.used_credit = 0;
        let held: usize = state.waiting.iter().map(Delivery::cost).sum();
        self.teller(state)(Command::bare("open", b"-"));
        self.grant(state, WINDOW_BYTES.saturating_sub(held));
        let tell = self.teller(state);
        state.interest.restore(tell);
    }

    pub fn resume(&self) {
        let state = self.state.lock();
        state.interest.resume(self.teller(&state));
    }

    /// Has every subscription told, after the messages that came before, that the connection is lost.
    pub fn lose(&self) {
        let mut state = self.state.lock();
        state.is_known = false;
        let is_told = state.waiting.back().is_some_and(|last| last.meaning == Meaning::Lost);
        drop(state);
        self.accept((!is_told).then(Delivery::lost));
    }

    pub fn accept(&self, deliveries: impl IntoIterator<Item = Delivery>) {
        let mut state = self.state.lock();
        state.waiting.extend(deliveries);
        if !std::mem::replace(&mut state.is_scheduled, true) {
            drop(state);
            self.schedule();
        }
    }

    fn schedule(&self) {
        let queue = self.queue.lock();
        let Some(handle) = queue.get() else { return };
        // SAFETY: the link is open, and the lock keeps it so, so its queue has a subscription.
        let status = unsafe { host::mamaQueue_enqueueEvent(handle, on_event, self.id) };
        if status != Status::OK {
            host::log(Level::Error, "a queue takes no events; its messages wait");
            self.state.lock().is_scheduled = false;
        }
    }

    /// Gives the program one message, so that timers and other links have their turns in between.
    ///
    /// # Safety
    /// The calling thread must be dispatching the link's queue.
    unsafe fn dispatch(&self) {
        if let Some((delivery, audience)) = self.take_next() {
            // SAFETY: the link's queue is that of all its subscribers.
            unsafe { present(&delivery, &audience) };
        }
        let mut state = self.state.lock();
        state.is_scheduled = !state.waiting.is_empty();
        if state.is_scheduled {
            drop(state);
            self.schedule();
        }
    }

    fn take_next(&self) -> Option<(Delivery, Audience)> {
        let state = &mut *self.state.lock();
        let delivery = state.waiting.pop_front()?;
        state.used_credit += delivery.cost();
        if state.used_credit >= WINDOW_BYTES / 4 {
            let used = std::mem::take(&mut state.used_credit);
            self.grant(state, used);
        }
        let audience = state.interest.audience(&delivery);
        Some((delivery, audience))
    }
}

extern "C" fn on_event(_queue: Handle, link: usize) {
    // SAFETY: OpenMAMA runs the event on the thread that dispatches the queue that it was added to.
    let dispatch = || Link::find(link).inspect(|link| unsafe { link.dispatch() }).is_some();
    if catch_unwind(dispatch).is_err() {
        // The link would never be dispatched again, and its subscriptions could not be told.
        host::log(Level::Error, "an internal error while dispatching");
        std::process::abort();
    }
}

/// # Safety
/// The calling thread must be dispatching the queue of the audience.
unsafe fn present(delivery: &Delivery, audience: &Audience) {
    let (kind, reply_to) = match delivery.meaning {
        Meaning::Published if delivery.inbox().is_empty() => (MessageKind::Published, &[][..]),
        Meaning::Published => (MessageKind::Request, delivery.inbox()),
        _ => (MessageKind::Reply, &[][..]),
    };
    let incoming = Incoming { topic: delivery.name(), kind, reply_to, payload: delivery.payload() };
    // SAFETY: the caller dispatches these subscribers' queue.
    let call = |subscriber| unsafe { Subscriber::call(subscriber) };
    for asker in audience.askers.iter().filter_map(|asker| call(asker)) {
        asker.wait_until_activated();
    }
    for receiver in audience.receivers.iter().filter_map(|receiver| call(receiver)) {
        match delivery.meaning {
            Meaning::Lost => receiver.doubt(),
            Meaning::Refused => receiver.refuse(match delivery.payload() {
                b"not-permitted" => Status::NOT_PERMISSIONED,
                b"bad-subject" => Status::BAD_SYMBOL,
                _ => Status::PLATFORM,
            }),
            _ => receiver.deliver(incoming),
        }
    }
}
