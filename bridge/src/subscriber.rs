//! One of the program's subscriptions or inboxes, and the calls that are made to it.
//!
//! OpenMAMA frees a subscription only once the bridge has confirmed its destruction. So its handle is
//! valid during a [`Call`], which holds that confirmation back, until the program's callback has run.

use std::cell::Cell;
use std::ffi::{CString, c_int};
use std::ptr::null;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use percent_encoding::percent_decode;

use crate::host::{self, Handle, Level, MessageKind, Status, SubscriptionCallbacks};
use crate::wire::Name;

/// How long an image waits for OpenMAMA to finish making the subscription that asked for it.
const ACTIVATION_PATIENCE: Duration = Duration::from_secs(1);

/// The qpidmsg with which the broker, too, puts a picture in doubt: `MdMsgType` MISC and
/// `MdMsgStatus` POSSIBLY_STALE. It also has an unlikely `MdSeqNum`, since without one OpenMAMA would
/// call it a duplicate of an image that had none.
const DOUBT: &[u8] = b"Q\x00\x53\x70\x45\x00\x53\x73\x45\x00\x53\x77\xc0\x41\x03\
    \xc0\x12\x03\xa1\x0aMdMsgType\0\x60\x00\x01\x50\x64\
    \xc0\x14\x03\xa1\x0cMdMsgStatus\0\x60\x00\x02\x50\x0b\
    \xc0\x14\x03\xa1\x09MdSeqNum\0\x60\x00\x0a\x70\xff\xff\xff\xff";

const MUTED: u8 = 1;
const IN_CALL: u8 = 2;
/// The end of the call that is under way, if there is one, must confirm it.
const DESTROYED: u8 = 4;

thread_local! {
    /// The subscriber that this thread is calling back.
    static CALLED: Cell<*const Subscriber> = const { Cell::new(null()) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    MarketData,
    Group,
    Inbox,
    Basic,
    Wildcard,
}

pub struct Subscriber {
    pub kind: Kind,
    pub topic: Name,
    pub queue: Handle,
    handle: Handle,
    callbacks: SubscriptionCallbacks,
    closure: Handle,
    /// Of `MUTED`, `IN_CALL` and `DESTROYED`.
    state: AtomicU8,
    matched: Mutex<Matched>,
}

/// What the program has said of the topics that a wildcard matched.
#[derive(Default)]
struct Matched {
    /// That of the message which the program is being given.
    current: Name,
    /// Each topic's closure, or `None` if it is muted.
    closures: HashMap<Name, Option<Handle>>,
}

/// A message, as a subscriber is given it.
#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub topic: &'a [u8],
    pub kind: MessageKind,
    pub reply_to: &'a [u8],
    pub payload: &'a [u8],
}

impl Subscriber {
    pub fn new(
        kind: Kind,
        topic: Name,
        queue: Handle,
        handle: Handle,
        callbacks: SubscriptionCallbacks,
        closure: Handle,
    ) -> Self {
        let state = AtomicU8::new(0);
        Self { kind, topic, queue, handle, callbacks, closure, state, matched: Mutex::default() }
    }

    pub fn mute(&self) {
        self.state.fetch_or(MUTED, AcqRel);
    }

    /// Sets the closure of the topic whose message the program is being given. `None` mutes it.
    pub fn set_current_closure(&self, closure: Option<Handle>) {
        let matched = &mut *self.matched.lock();
        matched.closures.insert(matched.current.clone(), closure);
    }

    fn closure_of(&self, topic: &[u8]) -> Option<Handle> {
        let mut matched = self.matched.lock();
        matched.current = topic.into();
        matched.closures.get(topic).copied().unwrap_or(Some(Handle::NULL))
    }

    /// `None` if the program no longer wants to hear.
    ///
    /// # Safety
    /// The calling thread must be dispatching the subscriber's queue until the call is dropped.
    pub unsafe fn call(&self) -> Option<Call<'_>> {
        self.state.compare_exchange(0, IN_CALL, AcqRel, Acquire).ok()?;
        Some(Call { subscriber: self, outer: CALLED.replace(self) })
    }

    /// Lets OpenMAMA free the subscription: at once, or when another thread's call to it ends.
    ///
    /// # Safety
    /// OpenMAMA must have asked for its destruction, it must be muted, and this must be called once.
    pub unsafe fn destroy(&self) {
        // A program may destroy a subscription in its callback, and go straight on to create it anew.
        let is_in_own_callback = std::ptr::eq(CALLED.get(), self);
        if is_in_own_callback || self.state.fetch_or(DESTROYED, AcqRel) & IN_CALL == 0 {
            self.confirm_destroyed();
        }
    }

    fn confirm_destroyed(&self) {
        if let Some(on_destroy) = self.callbacks.on_destroy {
            // SAFETY: OpenMAMA keeps the subscription until this callback, which is made once.
            unsafe { on_destroy(self.handle, self.closure) }
        }
    }
}

/// The right to call one subscription back, once.
pub struct Call<'a> {
    subscriber: &'a Subscriber,
    /// The subscriber in whose callback the program is dispatching this one's queue, if any.
    outer: *const Subscriber,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        CALLED.set(self.outer);
        if self.subscriber.state.fetch_and(!IN_CALL, AcqRel) & DESTROYED != 0 {
            self.subscriber.confirm_destroyed();
        }
    }
}

impl Call<'_> {
    pub fn deliver(self, Incoming { topic, kind, reply_to, payload }: Incoming<'_>) {
        let Subscriber { queue, handle, .. } = *self.subscriber;
        let reply_to = (!reply_to.is_empty()).then(|| c_string(reply_to));
        // SAFETY: this thread dispatches the queue.
        let loaded = unsafe { host::load_message(queue, payload, kind, reply_to.as_deref()) };
        let Ok(message) = loaded else {
            let topic = topic.escape_ascii();
            host::log(Level::Warn, format_args!("cannot read a message on {topic}"));
            return self.lower_quality();
        };
        if self.subscriber.kind != Kind::Wildcard {
            // SAFETY: the handle is valid during a call, and the message is its queue's.
            unsafe { host::mamaSubscription_processMsg(handle, message) };
        } else if let Some(closure) = self.subscriber.closure_of(topic) {
            let topic = c_string(&percent_decode(topic).collect::<Vec<_>>());
            // SAFETY: as above, and the topic outlasts the call.
            unsafe {
                host::mamaSubscription_processWildCardMsg(handle, message, topic.as_ptr(), closure)
            };
        }
    }

    /// Tells a market-data subscription that its picture may be wrong.
    pub fn doubt(self) {
        let topic = &self.subscriber.topic;
        let doubt = Incoming { topic, kind: MessageKind::Published, reply_to: &[], payload: DOUBT };
        match self.subscriber.kind {
            Kind::MarketData => self.deliver(doubt),
            // OpenMAMA drops a group's message that names no member.
            _ => self.lower_quality(),
        }
    }

    fn lower_quality(self) {
        if matches!(self.subscriber.kind, Kind::MarketData | Kind::Group) {
            // SAFETY: the handle is valid during a call.
            unsafe { host::mamaSubscription_setPossiblyStale(self.subscriber.handle) };
        }
    }

    /// OpenMAMA sends a subscription's request before it marks the subscription active, perhaps on
    /// another thread, and drops an answer that comes in between.
    pub fn wait_until_activated(self) {
        let began = Instant::now();
        while began.elapsed() < ACTIVATION_PATIENCE {
            let mut state: c_int = 0;
            // SAFETY: the handle is valid during a call.
            unsafe { host::mamaSubscription_getState(self.subscriber.handle, &raw mut state) };
            if state != host::ACTIVATING {
                return;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Tells the program that the broker refused this subscription.
    pub fn refuse(self, status: Status) {
        let Subscriber { handle, callbacks, closure, .. } = *self.subscriber;
        if let Some(on_error) = callbacks.on_error {
            let topic = c_string(&percent_decode(&self.subscriber.topic).collect::<Vec<_>>());
            // SAFETY: OpenMAMA gave this callback for this subscription.
            unsafe { on_error(handle, status, Handle::NULL, topic.as_ptr(), closure) }
        }
    }
}

/// A name that holds a NUL reads as empty.
fn c_string(text: &[u8]) -> CString {
    CString::new(text).unwrap_or_default()
}
