//! What waits to be written to the broker. Any thread adds to it, and the transport's thread writes
//! all that has gathered in one call.

use std::cell::Cell;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use crate::wire;

/// With this many bytes unwritten, a publisher waits. That is how the broker's back-off reaches it.
const MAX_WAITING_BYTES: usize = 256 * 1024;

thread_local! {
    /// A transport's thread runs the program's transport callbacks, so it may publish, but not wait.
    static IS_WRITER: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub struct Outbox {
    state: Mutex<State>,
    has_room: Condvar,
    has_work: Notify,
}

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    /// The broker's limit, while there is a connection.
    max_payload: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsent {
    Disconnected,
    TooLarge,
}

impl Outbox {
    /// To be called by the thread that writes, when it has a connection.
    pub fn open(&self, max_payload: usize) {
        IS_WRITER.set(true);
        self.state.lock().max_payload = Some(max_payload);
    }

    /// Drops what is unwritten. After a gap in a feed, late messages could pass for current ones.
    pub fn close(&self) {
        *self.state.lock() = State::default();
        self.has_room.notify_all();
    }

    pub fn max_payload(&self) -> Option<usize> {
        self.state.lock().max_payload
    }

    /// Waits until the broker has taken enough for the program to publish again.
    pub fn wait_for_room(&self) {
        let mut state = self.state.lock();
        while state.bytes.len() >= MAX_WAITING_BYTES && !IS_WRITER.get() {
            self.has_room.wait(&mut state);
        }
    }

    /// Adds a PUB without waiting.
    pub fn publish(
        &self,
        subject: &[&[u8]],
        reply_to: &[u8],
        payload: &[u8],
    ) -> Result<(), Unsent> {
        self.add(payload.len(), |out| wire::put_publish(out, subject, reply_to, payload))
    }

    pub fn pong(&self) {
        _ = self.add(0, |out| out.extend_from_slice(b"PONG\r\n"));
    }

    fn add(&self, payload_len: usize, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Unsent> {
        let mut state = self.state.lock();
        if payload_len > state.max_payload.ok_or(Unsent::Disconnected)? {
            return Err(Unsent::TooLarge);
        }
        let was_empty = state.bytes.is_empty();
        write(&mut state.bytes);
        drop(state);
        if was_empty {
            self.has_work.notify_one();
        }
        Ok(())
    }

    /// Replaces the content of `batch` with all that waits.
    pub fn take(&self, batch: &mut Vec<u8>) {
        batch.clear();
        batch.shrink_to(2 * MAX_WAITING_BYTES);
        std::mem::swap(batch, &mut self.state.lock().bytes);
        self.has_room.notify_all();
    }

    pub async fn wait_for_work(&self) {
        self.has_work.notified().await;
    }
}
