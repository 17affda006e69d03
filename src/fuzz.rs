//! Each parser's entry point, for the targets in `fuzz/`.

pub use crate::broker::headers::fuzz as headers;
pub use crate::broker::options::fuzz as options;
pub use crate::bus::fuzz as bus;
pub use crate::cache::fuzz as image;
pub use crate::cli::recording::fuzz as recording;
pub use crate::cli::usage::fuzz as usage;
pub use crate::config::fuzz as config;
pub use crate::listen::amqp::fuzz as amqp;
pub use crate::listen::nats::connect::fuzz as connect;
pub use crate::listen::nats::mama::fuzz as bridge;
pub use crate::listen::nats::parse::fuzz as nats;
pub use crate::market::binary::fuzz as binary;
pub use crate::market::dictionary::fuzz as dictionary;
pub use crate::market::expression::fuzz as expression;
pub use crate::market::json::fuzz as json;
pub use crate::market::mplay::fuzz as mplay;
pub use crate::store::history::fuzz as history;
pub use crate::store::journal::simulated::fuzz as journal;

/// The file of saved images, which is also a backup.
pub fn backup(bytes: &[u8]) {
    drop(crate::store::images::fuzz(bytes));
}
