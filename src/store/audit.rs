//! The audit file: lines that wait in memory until a thread has appended them, however long that takes.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

/// With this much unwritten, those who cause more lines have to wait.
const FULL_BYTES: u64 = 32 << 20;
const RETRY: Duration = Duration::from_millis(100);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    waiting: Vec<u8>,
    /// Bytes that were ever added.
    added: u64,
    /// The file that is to be opened next.
    to_open: Option<PathBuf>,
    is_stopping: bool,
}

/// How far the writing has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    written: u64,
    is_failing: bool,
}

#[derive(Default)]
pub struct AuditFile {
    state: Mutex<State>,
    has_work: Condvar,
    progress: watch::Sender<Progress>,
    is_full: AtomicBool,
}

/// Opens the file for appending. A line that an earlier failure has left unfinished is ended.
pub fn open(path: &Path) -> io::Result<File> {
    let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    let mut last = [b'\n'];
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    if last != [b'\n'] {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

impl AuditFile {
    /// `line` has no line break.
    pub fn add(&self, line: &[u8]) {
        let mut state = self.state.lock();
        state.waiting.extend_from_slice(line);
        state.waiting.push(b'\n');
        state.added += line.len() as u64 + 1;
        self.note_fill(&state);
        self.has_work.notify_one();
    }

    fn note_fill(&self, state: &State) {
        self.is_full.store(state.added - self.progress.borrow().written > FULL_BYTES, Relaxed);
    }

    pub fn is_failing(&self) -> bool {
        self.progress.borrow().is_failing
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed)
    }

    /// Waits until the lines so far are in the file. Returns false if writing fails first.
    pub async fn flush(&self) -> bool {
        let added = self.state.lock().added;
        let mut progress = self.progress.subscribe();
        let reached = progress.wait_for(|it| it.written >= added || it.is_failing).await;
        reached.is_ok_and(|it| it.written >= added)
    }

    /// Has the lines from now on go to whatever file then has this name.
    pub fn reopen(&self, path: &Path) {
        self.state.lock().to_open = Some(path.into());
        self.has_work.notify_one();
    }

    /// Ends [`Self::run`], after one more try at what waits.
    pub fn stop(&self) {
        self.state.lock().is_stopping = true;
        self.has_work.notify_one();
    }

    /// Writes until it is stopped, and returns the lines that it could not. `report` hears when the
    /// writing begins to fail, and when it works again.
    pub fn run(
        &self,
        file: File,
        mut path: PathBuf,
        report: impl Fn(Result<(), io::Error>),
    ) -> Vec<u8> {
        let mut file = Some(file);
        let mut lines = Vec::new();
        let mut unsynced_since = None;
        loop {
            let mut state = self.state.lock();
            if self.is_failing() && !state.is_stopping {
                parking_lot::MutexGuard::unlocked(&mut state, || std::thread::sleep(RETRY));
            } else if state.waiting.is_empty() && state.to_open.is_none() && !state.is_stopping {
                self.has_work.wait_for(&mut state, SYNC_INTERVAL);
            }
            lines.append(&mut std::mem::take(&mut state.waiting));
            let (to_open, is_stopping) = (state.to_open.take(), state.is_stopping);
            drop(state);
            let is_due = |since: &mut Instant| {
                to_open.is_some() || is_stopping || since.elapsed() >= SYNC_INTERVAL
            };
            let before = lines.len();
            if let Some(new_path) = &to_open {
                path.clone_from(new_path);
                file = None;
            }
            let mut result = append(&mut file, &path, &mut lines);
            if lines.len() < before {
                unsynced_since.get_or_insert_with(Instant::now);
            }
            if let Some(file) = &file
                && unsynced_since.take_if(is_due).is_some()
            {
                // A pipe or a terminal cannot be synced.
                result = file.sync_data().or_else(|it| {
                    if it.kind() == io::ErrorKind::InvalidInput { Ok(()) } else { Err(it) }
                });
            }
            let was_failing = self.is_failing();
            self.progress.send_modify(|progress| {
                progress.written += (before - lines.len()) as u64;
                progress.is_failing = result.is_err();
            });
            self.note_fill(&self.state.lock());
            if result.is_err() != was_failing {
                report(result);
            }
            if is_stopping {
                return lines;
            }
        }
    }
}

/// Writes `lines`, and leaves those in it that are not wholly in the file. After a failure the file is closed.
fn append(file: &mut Option<File>, path: &Path, lines: &mut Vec<u8>) -> io::Result<()> {
    let mut opened = file.take().map_or_else(|| open(path), Ok)?;
    let mut written = 0;
    while written < lines.len() {
        match opened.write(&lines[written..]) {
            Ok(count @ 1..) => written += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            failed => {
                // A line that lacks only its end is whole once the file is opened again.
                let through = lines.len().min(written + 1);
                lines.drain(..memchr::memrchr(b'\n', &lines[..through]).map_or(0, |end| end + 1));
                return Err(failed.err().unwrap_or(io::ErrorKind::WriteZero.into()));
            }
        }
    }
    *lines = Vec::new();
    *file = Some(opened);
    Ok(())
}
