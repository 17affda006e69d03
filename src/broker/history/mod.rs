//! Answering from history: an image as it was, a subject's messages, and subscriptions that begin in
//! the past. `router/recording.rs` adds to it, and `store::history` keeps it.
//!
//! Each kind of answer is worked out a step at a time, by rules that wait for nothing but the disk.

mod checkpoints;
mod market;
mod readers;
mod replay;
mod search;
mod span;
mod teller;
mod timeline;

pub use self::checkpoints::Checkpoints;
pub use self::market::PastImage;
pub use self::readers::Readers;
#[cfg(test)]
pub use self::replay::Progress;
pub use self::replay::Replay;
pub use self::search::{Found, Question, Search};
pub use self::span::Span;

/// The header that says when the broker received a message.
pub const TIME_HEADER: &str = "Tickwell-Time";
