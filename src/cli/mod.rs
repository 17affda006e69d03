//! The commands.

mod admin;
mod allocator;
mod bench;
mod client;
mod demo;
mod doubts;
mod export;
mod get;
mod history;
mod ladder;
mod log;
mod pace;
mod passwd;
mod publish;
pub mod recording;
mod replay;
mod serve;
mod show_config;
mod subscribe;
mod text;
mod token;
pub mod usage;
mod view;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

/// A market-data broker and last-value cache for NATS clients and OpenMAMA programs
#[derive(Parser)]
#[command(name = "tickwell", version, after_help = "Start with: tickwell serve --demo")]
enum Command {
    /// Run the broker
    Serve(serve::Serve),
    /// Publish one message
    Pub(publish::Publish),
    /// Print the messages of a subject or pattern
    Sub(subscribe::Subscribe),
    /// Print a cached image; a book is drawn as a ladder
    Get(get::Get),
    /// Print a subject's past messages
    History(history::History),
    /// Write history to a Parquet file, or to JSON lines for replay
    Export(export::Export),
    /// Publish a recorded feed
    Replay(replay::Replay),
    /// Print a running broker's totals, caches, sessions and pools
    Stats(admin::stats::Stats),
    /// List, delete, back up and restore cached images
    Cache(admin::cache::Cache),
    /// List and delete durable subscriptions and queues, and retry dead letters
    Durable(admin::durable::Durable),
    /// Have a node send its clients to the other nodes, and then exit
    Drain(admin::drain::Drain),
    /// Report from audit files who got what, by user, day and subject
    Usage(usage::Usage),
    /// Check the settings, and print each one in force with its source
    Config(show_config::ShowConfig),
    /// Hash a password from standard input, for [users.NAME]
    Passwd,
    /// Make a token: the first line is for the client, the second for [users.NAME]
    Token,
    /// Load a running broker, and check every delivery
    Bench(bench::Bench),
    /// Print a shell's completion script
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man {
        /// Write a page for every command into this folder instead
        #[arg(long, value_name = "FOLDER")]
        out: Option<PathBuf>,
    },
}

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    Command::parse().run().unwrap_or_else(|error| {
        // The reader has seen enough, as `head` does.
        if error.downcast_ref().is_some_and(|io: &io::Error| io.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        // Line by line, because an error in a file may quote it over several.
        format!("error: {error:#}").lines().for_each(text::note);
        ExitCode::FAILURE
    })
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Serve(command) => return command.run(),
            Self::Pub(command) => as_client(command.run())?,
            Self::Sub(command) => as_client(command.run())?,
            Self::Get(command) => return as_client(command.run()),
            Self::History(command) => as_client(command.run())?,
            Self::Export(command) => return as_client(command.run()),
            Self::Replay(command) => as_client(command.run())?,
            Self::Stats(command) => as_client(command.run())?,
            Self::Cache(command) => as_client(command.run())?,
            Self::Durable(command) => as_client(command.run())?,
            Self::Drain(command) => as_client(command.run())?,
            Self::Usage(command) => return command.run(),
            Self::Config(command) => command.run()?,
            Self::Passwd => passwd::run()?,
            Self::Token => token::run()?,
            Self::Bench(command) => as_client(command.run())?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "tickwell", &mut script);
                io::stdout().write_all(&script)?;
            }
            Self::Man { out: None } => {
                clap_mangen::Man::new(Self::command()).render(&mut io::stdout())?;
            }
            Self::Man { out: Some(folder) } => clap_mangen::generate_to(Self::command(), &folder)
                .with_context(|| folder.display().to_string())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs a client on one thread: while it waits to print, it reads nothing, and the backlog stays
/// with the broker.
fn as_client<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Command::command().debug_assert();
    }
}
