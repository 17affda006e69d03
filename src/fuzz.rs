//! Each parser's entry point, for the targets in `fuzz/`.

pub use crate::cli::recording::fuzz as recording;
pub use crate::config::fuzz as config;
pub use crate::market::binary::fuzz as binary;
pub use crate::market::dictionary::fuzz as dictionary;
pub use crate::market::json::fuzz as json;
pub use crate::market::mplay::fuzz as mplay;
pub use crate::store::journal::simulated::fuzz as journal;
