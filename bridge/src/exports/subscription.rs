//! Subscriptions. The base bridge makes an inbox as a basic subscription to `_INBOX.<uuid>`.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use super::edge::{borrow, guard, hand_out, take_back, transport_of};
use crate::host::{self, Handle, Status, SubscriptionCallbacks};
use crate::subscriber::{Kind, Subscriber};
use crate::transport::Transport;
use crate::wire;

struct Subscription {
    transport: Arc<Transport>,
    subscriber: Arc<Subscriber>,
}

/// A basic subscription's topic comes as `source`, with no `symbol`.
#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaSubscription_create(
    result: *mut Handle,
    source: *const c_char,
    symbol: *const c_char,
    transport: Handle,
    queue: Handle,
    callbacks: SubscriptionCallbacks,
    parent: Handle,
    closure: Handle,
) -> Status {
    guard(|| {
        // SAFETY: each is null or a C string.
        let [source, symbol] = [source, symbol].map(|name| unsafe { host::text(name) });
        let mut parent_type = 0;
        // SAFETY: the parent is the subscription that is being made.
        unsafe {
            host::mamaSubscription_getSubscriptionType(parent.non_null()?, &raw mut parent_type)
        };
        let kind = match symbol {
            Some(_) if parent_type == host::GROUP => Kind::Group,
            Some(_) => Kind::MarketData,
            None if source.is_some_and(|topic| topic.starts_with(b"_INBOX.")) => Kind::Inbox,
            None => Kind::Basic,
        };
        let topic = wire::name_of(&[source, symbol]).ok_or(Status::BAD_SYMBOL)?;
        let subscriber =
            Subscriber::new(kind, topic, queue.non_null()?, parent, callbacks, closure);
        // SAFETY: the transport is this bridge's, and the result is null or writable.
        unsafe { subscribe(subscriber, transport, result) }
    })
}

/// The pattern comes as `source`, and has NATS's wildcards `*` and `>`.
#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaSubscription_createWildCard(
    result: *mut Handle,
    source: *const c_char,
    symbol: *const c_char,
    transport: Handle,
    queue: Handle,
    callbacks: SubscriptionCallbacks,
    parent: Handle,
    closure: Handle,
) -> Status {
    guard(|| {
        // SAFETY: each is null or a C string.
        let [source, symbol] = [source, symbol].map(|name| unsafe { host::text(name) });
        // SAFETY: the parent is the subscription that is being made.
        let wildcard_type = unsafe { host::mamaSubscription_getWildCardType(parent.non_null()?) };
        let below = (wildcard_type == host::WHOLE_SOURCE).then_some(&b">"[..]);
        let pattern = wire::name_of(&[source, symbol, below]).ok_or(Status::BAD_SYMBOL)?;
        let subscriber =
            Subscriber::new(Kind::Wildcard, pattern, queue.non_null()?, parent, callbacks, closure);
        // SAFETY: the transport is this bridge's, and the result is null or writable.
        unsafe { subscribe(subscriber, transport, result) }
    })
}

/// # Safety
/// As for [`transport_of`] and [`hand_out`].
unsafe fn subscribe(
    subscriber: Subscriber,
    transport: Handle,
    result: *mut Handle,
) -> Result<(), Status> {
    let subscriber = Arc::new(subscriber);
    // SAFETY: the caller vouches for it.
    let transport = unsafe { transport_of(transport) }?;
    let subscription =
        Subscription { transport: transport.clone(), subscriber: subscriber.clone() };
    // SAFETY: the caller vouches for the result.
    unsafe { hand_out(subscription, result) }?;
    transport.subscribe(subscriber);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaSubscription_destroy(subscription: Handle) -> Status {
    guard(|| {
        // SAFETY: `create` handed out a subscription, and OpenMAMA does not use it again.
        let Subscription { transport, subscriber } = *unsafe { take_back(subscription) }?;
        subscriber.mute();
        transport.unsubscribe(&subscriber);
        // SAFETY: this is the one destruction of that subscription.
        unsafe { subscriber.destroy() };
        Ok(())
    })
}

/// # Safety
/// `subscription` must be null, as a snapshot's is, or one that `create` handed out.
unsafe fn with_subscriber(subscription: Handle, act: impl FnOnce(&Subscriber)) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for it.
        act(&unsafe { borrow::<Subscription>(subscription) }?.subscriber);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaSubscription_mute(subscription: Handle) -> Status {
    // SAFETY: OpenMAMA passes what `create` handed out.
    unsafe { with_subscriber(subscription, Subscriber::mute) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaSubscription_muteCurrentTopic(
    subscription: Handle,
) -> Status {
    // SAFETY: OpenMAMA passes what `create` handed out.
    unsafe { with_subscriber(subscription, |subscriber| subscriber.set_current_closure(None)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaSubscription_setTopicClosure(
    subscription: Handle,
    closure: Handle,
) -> Status {
    let set = |subscriber: &Subscriber| subscriber.set_current_closure(Some(closure));
    // SAFETY: OpenMAMA passes what `create` handed out.
    unsafe { with_subscriber(subscription, set) }
}

#[unsafe(no_mangle)]
extern "C" fn tickwellBridgeMamaSubscription_isValid(subscription: Handle) -> c_int {
    subscription.non_null().is_ok().into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaSubscription_isTportDisconnected(
    subscription: Handle,
) -> c_int {
    // SAFETY: OpenMAMA passes what `create` handed out.
    let subscription = unsafe { borrow::<Subscription>(subscription) };
    (!subscription.is_ok_and(|subscription| subscription.transport.is_connected())).into()
}
