//! The broker's side of AMQP 1.0, with no socket, clock or broker in it: bytes go in, and events
//! and bytes come out.
//!
//! The broker never starts a session or a link, so it answers on the client's own channel and
//! handle.

mod attach;
mod engine;
mod event;
mod frame;
mod handshake;
mod message;
mod session;
#[cfg(test)]
mod tests;
mod types;

pub use attach::{Attach, Filter, SettleMode, TRANSACTION_CAPABILITIES, Terminus};
pub use engine::Engine;
pub use event::{Event, Head, Incoming};
pub use handshake::{Handshake, Step};
pub use message::{Body, Control, Message, put_properties};
pub use types::{Condition, Fault, LinkId, Outcome, Settlement, TransactionId};

/// Plays `bytes` as all that a client sends, to a broker that accepts and echoes everything.
#[cfg(any(test, fuzzing))]
pub fn fuzz(mut bytes: &[u8]) {
    let (mut handshake, mut out) = (Handshake::default(), Vec::new());
    let mut engine = loop {
        match handshake.step(&mut bytes, &mut out) {
            Ok(Step::Login(_)) => handshake.admit(&mut out),
            Ok(Step::Open(open)) => break Engine::new(out, "fuzz", &open, 4096),
            Ok(Step::NeedMore) | Err(_) => return,
        }
    };
    let mut events = Vec::new();
    while let Ok(true) = engine.receive(&mut bytes, &mut events) {
        for event in events.drain(..) {
            match event {
                Event::Attach(link, attach) => {
                    attach.source.filters().for_each(drop);
                    attach.node().capabilities().for_each(drop);
                    engine.accept(link, &attach, attach.node().address());
                    engine.take_name(link, attach.name);
                }
                Event::Message(Incoming { head, .. }) => engine.settle(head, None),
                Event::Credit(link) if engine.credit(link) > 0 => {
                    engine.send(link, Settlement::Receipt(1), &[0; 2000])
                }
                Event::Credit(link) => engine.ran_dry(link),
                _ => {}
            }
        }
    }
}
