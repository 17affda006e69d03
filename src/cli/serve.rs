//! `tickwell serve`: the broker as a process, with its log and its signals.

use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use super::demo;
use super::log::{self, LevelSetter, Queue};
use super::text::printable;
use crate::config::{Loaded, Sources};
use crate::server::Server;
use crate::settings::Settings;

#[derive(clap::Args)]
#[command(
    after_help = "SIGHUP rereads users, certificates, the log's level and added subjects, and reopens the audit file. SIGTERM and SIGINT save the images and exit. SIGUSR2 first sends the clients to other nodes."
)]
pub struct Serve {
    #[command(flatten)]
    sources: Sources,
    /// Run a simulated market, in a temporary data directory
    #[arg(long)]
    demo: bool,
}

/// Once the settings are read, nothing is printed but through these, so nothing waits for a reader.
struct Outputs {
    stdout: Arc<Queue>,
    stderr: Arc<Queue>,
    level: LevelSetter,
}

impl Serve {
    pub fn run(self) -> Result<ExitCode> {
        let scratch =
            self.demo.then(|| tempfile::TempDir::with_prefix("tickwell-demo-")).transpose();
        let scratch = scratch.context("cannot make the demo's data directory")?;
        let demo_dir = scratch.as_ref().map(|folder| folder.path());
        allow_all_open_files();
        super::allocator::keep_freed_memory();
        let runtime = tokio::runtime::Runtime::new()?;
        let loaded = self.load(demo_dir)?;
        let (stderr, level) = log::start(&loaded.settings.log)?;
        let outputs = Outputs { stdout: Queue::start(io::stdout())?, stderr, level };
        log_notes(&loaded);
        let outcome = runtime.block_on(self.serve(loaded.settings, demo_dir, &outputs));
        // After a failure, a task may be waiting for the part that died.
        runtime.shutdown_background();
        if let Err(why) = &outcome {
            error!("{}", printable(&format!("{why:#}")));
        }
        outputs.stdout.drain();
        outputs.stderr.drain();
        Ok(if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn load(&self, demo_dir: Option<&Path>) -> Result<Loaded> {
        let mut loaded = self.sources.load()?;
        if let Some(demo_dir) = demo_dir {
            demo::confine(&mut loaded.settings, demo_dir)?;
        }
        Ok(loaded)
    }

    async fn serve(
        &self,
        settings: Settings,
        demo_dir: Option<&Path>,
        outputs: &Outputs,
    ) -> Result<()> {
        // Before the start, so that a signal during a long recovery still ends in a clean exit.
        let mut hangup = signal(SignalKind::hangup())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut drain = signal(SignalKind::user_defined2())?;
        let mut server = Server::start(settings, Default::default()).await?;
        // Whoever sees the ready line can then read what the start had to say. The listeners run
        // on other threads meanwhile.
        outputs.stderr.drain();
        outputs.stdout.push(ready_line(&server).as_bytes());
        let demo = server.nats_address().filter(|_| self.demo).map(|nats| {
            let running = demo::run(nats, server.http_address(), outputs.stdout.clone());
            tokio::spawn(async { running.await.map_err(|why| error!("the demo ended: {why:#}")) })
        });
        loop {
            tokio::select! {
                failure = server.failed() => return Err(failure.into()),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = drain.recv() => server.drain(),
                () = server.drained() => break,
                _ = hangup.recv() => match self.reload(&mut server, demo_dir, &outputs.level) {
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

    fn reload(
        &self,
        server: &mut Server,
        demo_dir: Option<&Path>,
        log_level: &LevelSetter,
    ) -> Result<()> {
        server.reopen_audit_file();
        let loaded = self.load(demo_dir)?;
        log_notes(&loaded);
        let level = loaded.settings.log.level;
        server.reload(loaded.settings)?;
        log_level.set(level);
        Ok(())
    }
}

/// The usual soft limit, 1,024, is far below `max_connections`.
fn allow_all_open_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // Where this is refused, the listeners report each connection that they cannot take.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn log_notes(loaded: &Loaded) {
    loaded.notes.iter().for_each(|note| warn!("{}", printable(note)));
}

fn ready_line(server: &Server) -> String {
    let listeners = [
        ("nats", server.nats_address()),
        ("amqp", server.amqp_address()),
        ("http", server.http_address()),
    ];
    let open = listeners.iter().filter_map(|(name, at)| Some(format!(" {name}={}", (*at)?)));
    format!("tickwell ready{}\n", open.collect::<String>())
}
