//! The log of `tickwell serve`. Whoever logs only queues the line, so an output that nobody reads
//! holds up one thread of its own and nothing else.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::settings::Log;
use crate::vitals::LOG_LINES_LOST;

/// Lines that would take the queue past this are lost.
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// The longest that the start and the exit wait for an output to take what is queued.
const PATIENCE: Duration = Duration::from_secs(1);

/// Sends the log, and the messages of panics, to standard error.
pub fn start(settings: &Log) -> io::Result<(Arc<Queue>, LevelSetter)> {
    let queue = Queue::start(io::stderr())?;
    let lines = fmt::layer().with_writer(queue.clone()).with_target(false);
    let lines = lines.log_internal_errors(false);
    let colour = io::stderr().is_terminal() && console::colors_enabled_stderr();
    let lines = match settings.json {
        true => lines.json().flatten_event(true).boxed(),
        false => lines.with_ansi(colour).boxed(),
    };
    let (filter, handle) = reload::Layer::new(targets(settings.level));
    tracing_subscriber::registry().with(filter).with(lines).init();
    // The usual hook writes to standard error itself, perhaps while its thread holds a lock.
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = std::backtrace::Backtrace::capture();
        let is_asked_for = backtrace.status() == std::backtrace::BacktraceStatus::Captured;
        let backtrace = is_asked_for.then(|| tracing::field::display(backtrace));
        tracing::error!(backtrace, "{}", panic.to_string().escape_debug());
    }));
    Ok((queue, LevelSetter(handle)))
}

/// The libraries' own lines are left out: they repeat the broker's, and may quote a secret.
fn targets(level: Level) -> Targets {
    let libraries = ["async_nats", "rustls", "tungstenite"].map(|name| (name, LevelFilter::OFF));
    Targets::new().with_default(level).with_targets(libraries)
}

pub struct LevelSetter(reload::Handle<Targets, Registry>);

impl LevelSetter {
    pub fn set(&self, level: Level) {
        self.0.reload(targets(level)).expect("the log lasts as long as the process");
    }
}

/// Lines on their way to an output. A write to it is one line, and never waits or fails.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<Box<[u8]>>,
    /// In `lines`, and in those that the thread has taken and not yet written.
    bytes: usize,
    /// Lost since the log last said so.
    untold_losses: u64,
}

impl State {
    fn lose(&mut self, lines: u64) {
        self.untold_losses += lines;
        LOG_LINES_LOST.fetch_add(lines, Relaxed);
    }
}

impl Queue {
    /// Starts the thread that writes to `output`. It lasts as long as the process.
    pub fn start(output: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let for_thread = queue.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || for_thread.pass_on(output))?;
        Ok(queue)
    }

    pub fn push(&self, line: &[u8]) {
        let mut state = self.state.lock();
        if state.bytes + line.len() > MAX_QUEUED_BYTES {
            return state.lose(1);
        }
        state.bytes += line.len();
        state.lines.push(line.into());
        self.changed.notify_all();
    }

    /// Waits, but not for long, until the output has all that is queued.
    pub fn drain(&self) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.bytes > 0, PATIENCE);
    }

    fn pass_on(&self, mut output: impl Write) {
        let mut state = self.state.lock();
        loop {
            self.changed.wait_while(&mut state, |state| state.lines.is_empty());
            let lines = std::mem::take(&mut state.lines);
            let refused = MutexGuard::unlocked(&mut state, || {
                lines.iter().filter(|line| output.write_all(line).is_err()).count()
            });
            state.bytes -= lines.iter().map(|line| line.len()).sum::<usize>();
            state.lose(refused as u64);
            if refused == 0 && state.untold_losses > 0 {
                let lost = std::mem::take(&mut state.untold_losses);
                MutexGuard::unlocked(&mut state, || {
                    tracing::error!("{lost} lines were lost, as the output did not take them");
                });
            }
            self.changed.notify_all();
        }
    }
}

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
