//! Tickwell, a market-data broker and last-value cache, for embedding in a Rust program.
//!
//! [`Server`] runs the same broker as `tickwell serve`, and a [`Plugin`] decides what one of its
//! caches does with each message. Clients reach it through its listeners, as they would the binary.
//!
//! ```
//! use tickwell::{Decision, Message, Plugin, Server};
//!
//! /// Keeps only each subject's last trade.
//! struct LastTrade;
//!
//! impl Plugin for LastTrade {
//!     fn decide(&self, message: &Message<'_>) -> Decision {
//!         match message.msg_type() {
//!             Some("TRADE") => Decision::Store,
//!             _ => Decision::Discard,
//!         }
//!     }
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let data_dir = tempfile::tempdir()?;
//! # let data_dir = data_dir.path();
//! let settings = format!(
//!     r#"
//!     data_dir = {data_dir:?}
//!     listen = {{ nats = "127.0.0.1:0", amqp = "off", http = "off" }}
//!     cache.trades = {{ subjects = ["md.>"], plugin = "last-trade" }}
//!     "#
//! );
//! let server = Server::builder(&settings).plugin("last-trade", LastTrade).start().await?;
//! println!("listening on {:?}", server.nats_address());
//! server.shutdown().await?;
//! # Ok(()) }
//! ```

// Without the commands, the parts that only they call have no user.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod broker;
mod bus;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod clock;
mod config;
mod daily;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzz;
mod listen;
mod market;
mod moment;
mod nkey;
mod prefetch;
mod server;
mod server_url;
mod settings;
mod short;
mod store;
mod subject;
mod trie;
mod vitals;

pub use cache::{Decision, Message, Plugin};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as run_command_line;
pub use server::{Builder, Error, Server};

/// Settings for a property test that runs the same `cases` every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x71c4),
        failure_persistence: None,
        ..Default::default()
    }
}
