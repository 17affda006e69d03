//! History: a cache's changes in order, in compressed and checksummed segments.
//!
//! Routers add [`Entry`]s to a [`Queue`], a [`Writer`] moves them into segments on a thread of its
//! own, and a [`Cursor`] reads both through a [`Snapshot`]. Entries are numbered one by one, and the
//! numbers jump wherever changes were left out, so no reader can pass a hole without seeing it.
//! This module knows nothing of what a message or an image means.

mod block;
mod cursor;
mod driver;
mod entry;
mod frame;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod index;
mod missed;
mod open_segment;
mod pieces;
mod progress;
mod queue;
mod segment;
mod shared;
mod shelf;
mod snapshot;
#[cfg(test)]
mod tests;
mod varint;
mod writer;

pub use self::cursor::{Cursor, Found, Wanted};
pub use self::driver::Stopper;
pub use self::entry::{Entries, Entry, Kind, Marks};
#[cfg(fuzzing)]
pub use self::fuzz::fuzz;
pub use self::progress::note_unrecorded_run;
pub use self::queue::Queue;
pub use self::segment::Rules;
pub use self::shared::History;
pub use self::shelf::Fault;
pub use self::snapshot::{Hole, Snapshot};
pub use self::writer::{Images, Settings, Writer};
