//! `tickwell serve`: the broker as a process, with its log and its signals.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing::{Level, error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use super::demo;
use super::text::{self, printable};
use crate::config::{Loaded, Sources};
use crate::server::Server;
use crate::settings::Log;

#[derive(clap::Args)]
#[command(
    after_help = "SIGHUP rereads users and certificates. SIGTERM and SIGINT save the images and exit."
)]
pub struct Serve {
    #[command(flatten)]
    sources: Sources,
    /// Run a simulated market, in a temporary data directory
    #[arg(long)]
    demo: bool,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let scratch =
            self.demo.then(|| tempfile::TempDir::with_prefix("tickwell-demo-")).transpose();
        let scratch = scratch.context("cannot make the demo's data directory")?;
        allow_all_open_files();
        let runtime = tokio::runtime::Runtime::new()?;
        runtime.block_on(self.serve(scratch.as_ref().map(|folder| folder.path())))
    }

    fn load(&self, demo_dir: Option<&Path>) -> Result<Loaded> {
        let mut loaded = self.sources.load()?;
        if let Some(demo_dir) = demo_dir {
            demo::confine(&mut loaded.settings, demo_dir)?;
        }
        Ok(loaded)
    }

    async fn serve(&self, demo_dir: Option<&Path>) -> Result<()> {
        // Before the start, so that a signal during a long recovery still ends in a clean exit.
        let mut hangup = signal(SignalKind::hangup())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let loaded = self.load(demo_dir)?;
        start_log(&loaded.settings.log);
        log_notes(&loaded);
        let server = Server::start(loaded.settings, Default::default()).await?;
        announce(&server);
        let demo = server.nats_address().filter(|_| self.demo).map(|nats| {
            let running = demo::run(nats, server.http_address());
            tokio::spawn(async { running.await.map_err(|why| error!("the demo ended: {why:#}")) })
        });
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hangup.recv() => match self.reload(&server, demo_dir) {
                    Ok(()) => info!("reloaded the settings"),
                    Err(why) => error!("kept the old settings: {}", printable(&format!("{why:#}"))),
                },
            }
        }
        info!("shutting down");
        demo.inspect(|demo| demo.abort());
        server.shutdown().await?;
        Ok(())
    }

    fn reload(&self, server: &Server, demo_dir: Option<&Path>) -> Result<()> {
        let loaded = self.load(demo_dir)?;
        log_notes(&loaded);
        server.reload(loaded.settings)
    }
}

/// The usual soft limit, 1,024, is far below `max_connections`.
fn allow_all_open_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // Where this is refused, the listeners report each connection that they cannot take.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// The libraries' own lines are left out: they repeat the broker's, and may quote a secret.
fn targets(level: Level) -> Targets {
    Targets::new().with_default(level).with_targets(
        ["async_nats", "rustls", "tungstenite"].map(|library| (library, LevelFilter::OFF)),
    )
}

fn start_log(log: &Log) {
    // A log that cannot be written must not stop the broker.
    let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let colour = io::stderr().is_terminal() && console::colors_enabled_stderr();
    let lines = match log.json {
        true => lines.json().flatten_event(true).boxed(),
        false => lines.with_ansi(colour).boxed(),
    };
    tracing_subscriber::registry().with(targets(log.level)).with(lines).init();
}

fn log_notes(loaded: &Loaded) {
    loaded.notes.iter().for_each(|note| warn!("{}", printable(note)));
}

fn announce(server: &Server) {
    let listeners = [
        ("nats", server.nats_address()),
        ("amqp", server.amqp_address()),
        ("http", server.http_address()),
    ];
    let open = listeners.iter().filter_map(|(name, at)| Some(format!(" {name}={}", (*at)?)));
    // Nobody need be reading.
    let _ = text::line(format_args!("tickwell ready{}", open.collect::<String>()));
}
