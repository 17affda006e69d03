//! Tickwell, a market-data broker and last-value cache.

mod bus;
mod cache;
mod cli;
mod clock;
mod config;
mod listen;
mod market;
mod settings;
mod store;
mod subject;
mod trie;

#[doc(hidden)]
pub use cli::main as run_command_line;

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
