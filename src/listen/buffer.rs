//! I/O buffers, which a connection borrows from its thread only while it has bytes in hand.
//! An idle connection then costs no buffer, and a busy thread reuses the one that is in its cache.

use std::cell::RefCell;

/// One read, and about one write. Smaller ones spend measurably more time in system calls.
pub const SIZE: usize = 256 << 10;
const CAPACITY: usize = SIZE + SIZE / 8;
const KEPT_PER_THREAD: usize = 4;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub fn borrow() -> Vec<u8> {
    SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(CAPACITY))
}

pub fn give_back(mut buffer: Vec<u8>) {
    buffer.clear();
    SPARE.with_borrow_mut(|spare| {
        if buffer.capacity() == CAPACITY && spare.len() < KEPT_PER_THREAD {
            spare.push(buffer);
        }
    });
}

/// Keeps the bytes in a buffer no larger than they need.
pub fn shrink(buffer: &mut Vec<u8>) {
    let rest = buffer.to_vec();
    give_back(std::mem::replace(buffer, rest));
}
