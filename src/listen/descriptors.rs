//! Keeps connections from taking the file descriptors that the stores need.
//!
//! A new descriptor gets the lowest free number, and the limit on open files is a limit on that
//! number. So if no connection keeps one of the highest numbers, those are always there for files,
//! whatever else the process has open and without anything being counted.
//!
//! ```text
//! 0 | clients | clients being told that there is no room | HTTP | the stores | limit
//! ```

use std::os::fd::AsRawFd;

use rustix::process::{Resource, getrlimit};

/// For the files that are opened for a moment, by the spill thread, a save or a reload.
const FOR_STORES: u64 = 24;
/// For a VPN's journal as it changes segments, its history, and a reconnection to its bus.
const FOR_EACH_VPN: u64 = 8;
/// So that a full broker can still be watched.
const FOR_HTTP: u64 = 8;
const FOR_REFUSALS: u64 = 8;

/// The most that a socket may be used for, from the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    None,
    Http,
    Refusal,
    Client,
}

/// The limit is read each time, since an operator may raise it while the broker runs.
pub fn room_for(socket: &impl AsRawFd, vpns: usize) -> Room {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let numbers_left = limit.saturating_sub(socket.as_raw_fd() as u64);
    let spare = numbers_left.saturating_sub(FOR_STORES + FOR_EACH_VPN * vpns as u64);
    match spare {
        0 => Room::None,
        _ if spare <= FOR_HTTP => Room::Http,
        _ if spare <= FOR_HTTP + FOR_REFUSALS => Room::Refusal,
        _ => Room::Client,
    }
}
