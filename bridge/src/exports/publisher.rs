//! Publishers. OpenMAMA also makes one for each market-data subscription, to send its requests.

use std::ffi::{c_char, c_int};
use std::sync::{Arc, OnceLock};

use super::edge::{borrow, guard, hand_out, take_back, transport_of};
use crate::host::{self, Handle, Level, PublisherCallbacks, Status};
use crate::link::Request;
use crate::outbox::Unsent;
use crate::transport::Transport;
use crate::wire::{self, Name};

struct Publisher {
    transport: Arc<Transport>,
    topic: Name,
    /// For a publisher of requests: the topic of the market data or the dictionary that they ask for.
    asks_about: Option<Name>,
    parent: Handle,
    /// With the program's closure.
    callbacks: OnceLock<(PublisherCallbacks, Handle)>,
}

impl Publisher {
    /// Passes the bytes of `message` to `send`, once there is room for them.
    ///
    /// A send with no connection succeeds, and the error callback says that the message was dropped.
    /// A failure would end most programs: OpenMAMA's C++ classes throw it.
    ///
    /// # Safety
    /// `message` must be null, or a `mamaMsg` that no other thread uses meanwhile.
    unsafe fn send(
        &self,
        message: Handle,
        send: impl FnOnce(&[u8]) -> Result<(), Unsent>,
    ) -> Result<(), Status> {
        let outbox = &self.transport.outbox;
        // OpenMAMA holds its locks while it sends a subscription's request, which is small.
        if self.asks_about.is_none() {
            outbox.wait_for_room();
        }
        let mut unsent = None;
        let take = |payload: &[u8]| {
            unsent = send(payload).err();
            Ok(())
        };
        let max_payload = outbox.max_payload();
        // SAFETY: the caller vouches for the message.
        let read =
            unsafe { host::with_payload(message.non_null()?, max_payload.unwrap_or(0), take) };
        if unsent == Some(Unsent::Disconnected) || (read.is_err() && max_payload.is_none()) {
            self.report_dropped();
            return Ok(());
        }
        if unsent.is_some() || read.is_err() {
            let topic = self.topic.escape_ascii();
            host::log(
                Level::Error,
                format_args!("a message on {topic} is unreadable or too large"),
            );
            return Err(read.err().unwrap_or(Status::INVALID_ARG));
        }
        Ok(())
    }

    fn report_dropped(&self) {
        if let Some((PublisherCallbacks { on_error: Some(on_error), .. }, closure)) =
            self.callbacks.get()
        {
            let why = c"not sent: there is no connection to a broker";
            // SAFETY: OpenMAMA gave this callback for this publisher, which is in use.
            unsafe { on_error(self.parent, Status::IO_ERROR, why.as_ptr(), *closure) }
        }
    }

    fn request(&self, about: &Name, payload: &[u8]) -> Request {
        Request { sent_to: self.topic.clone(), about: about.clone(), payload: payload.into() }
    }

    fn publish(&self, payload: &[u8]) -> Result<(), Unsent> {
        if let Some(about) = &self.asks_about
            && let Some(link) = self.transport.link_awaiting_request(about)
        {
            link.request_image(self.request(about, payload), &[]);
            return Ok(());
        }
        self.transport.outbox.publish(&[&self.topic], &[], payload)
    }

    /// # Safety
    /// As for [`Self::send`].
    unsafe fn reply(&self, inbox: &[u8], message: Handle) -> Result<(), Status> {
        // The broker's names are like this. Any other would break the command line.
        if inbox.is_empty() || !inbox.iter().all(u8::is_ascii_graphic) {
            return Err(Status::INVALID_ARG);
        }
        let outbox = &self.transport.outbox;
        // SAFETY: the caller vouches for the message.
        unsafe { self.send(message, |reply| outbox.publish(&[b"$MAMA.reply.", inbox], &[], reply)) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_createByIndex(
    result: *mut Handle,
    transport: Handle,
    _transport_index: c_int,
    symbol: *const c_char,
    source: *const c_char,
    root: *const c_char,
    parent: Handle,
) -> Status {
    guard(|| {
        // SAFETY: each is null or a C string.
        let [root, source, symbol] = [root, source, symbol].map(|name| unsafe { host::text(name) });
        // A request for market data names its symbol in a field.
        let (topic, asks_about) = match root {
            Some(b"_MD") => (wire::name_of(&[root, source]), wire::name_of(&[source, symbol])),
            Some(b"_MDDD") => {
                let topic = wire::name_of(&[root, source, symbol]);
                (topic.clone(), topic)
            }
            _ => (wire::name_of(&[root, source, symbol]), None),
        };
        let publisher = Publisher {
            // SAFETY: the transport is this bridge's.
            transport: unsafe { transport_of(transport) }?,
            topic: topic.ok_or(Status::BAD_SYMBOL)?,
            asks_about,
            parent,
            callbacks: OnceLock::new(),
        };
        // SAFETY: the result is null or writable.
        unsafe { hand_out(publisher, result) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_setUserCallbacks(
    publisher: Handle,
    _queue: Handle,
    callbacks: Option<&PublisherCallbacks>,
    closure: Handle,
) -> Status {
    guard(|| {
        // SAFETY: `create` handed out a publisher.
        let publisher = unsafe { borrow::<Publisher>(publisher) }?;
        let callbacks = *callbacks.ok_or(Status::NULL_ARG)?;
        publisher.callbacks.set((callbacks, closure)).or(Err(Status::INVALID_ARG))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_destroy(publisher: Handle) -> Status {
    guard(|| {
        // SAFETY: `create` handed out a publisher, and OpenMAMA does not use it again.
        let publisher = unsafe { take_back::<Publisher>(publisher) }?;
        if let Some((PublisherCallbacks { on_destroy: Some(on_destroy), .. }, closure)) =
            publisher.callbacks.get()
        {
            // SAFETY: OpenMAMA keeps its own publisher until this callback.
            unsafe { on_destroy(publisher.parent, *closure) }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_send(
    publisher: Handle,
    message: Handle,
) -> Status {
    // SAFETY: `create` handed out a publisher, and the message is the caller's.
    guard(|| unsafe {
        let publisher = borrow::<Publisher>(publisher)?;
        publisher.send(message, |payload| publisher.publish(payload))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_sendFromInbox(
    publisher: Handle,
    inbox: Handle,
    message: Handle,
) -> Status {
    guard(|| {
        // SAFETY: `create` handed out a publisher.
        let publisher = unsafe { borrow::<Publisher>(publisher) }?;
        // SAFETY: the inbox is the caller's.
        let inbox = unsafe { host::name_of_inbox(inbox) }?;
        let inbox = wire::name_of(&[Some(inbox)]).ok_or(Status::INVALID_ARG)?;
        // The reply could not reach an inbox of another transport.
        let link = publisher.transport.link_of_inbox(&inbox).ok_or(Status::INVALID_ARG)?;
        let send = |payload: &[u8]| match &publisher.asks_about {
            Some(about) => {
                link.request_image(publisher.request(about, payload), &inbox);
                Ok(())
            }
            None => link.request(&publisher.topic, &inbox, payload),
        };
        // SAFETY: the message is the caller's.
        unsafe { publisher.send(message, send) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_sendFromInboxByIndex(
    publisher: Handle,
    _transport_index: c_int,
    inbox: Handle,
    message: Handle,
) -> Status {
    // SAFETY: the arguments are those that it takes.
    unsafe { tickwellBridgeMamaPublisher_sendFromInbox(publisher, inbox, message) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_sendReplyToInbox(
    publisher: Handle,
    request: Handle,
    reply: Handle,
) -> Status {
    // SAFETY: `create` handed out a publisher, and both messages are the caller's.
    guard(|| unsafe {
        borrow::<Publisher>(publisher)?.reply(host::inbox_of_message(request)?, reply)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaPublisher_sendReplyToInboxHandle(
    publisher: Handle,
    reply_handle: Handle,
    reply: Handle,
) -> Status {
    // SAFETY: `create` handed out a publisher, and the handle and the message are the caller's.
    guard(|| unsafe {
        borrow::<Publisher>(publisher)?.reply(host::inbox_of_reply_handle(reply_handle)?, reply)
    })
}
