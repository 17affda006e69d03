//! Child processes whose output is kept, and which end with the test.

use std::io::{Read, Seek, Write};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait_for;

/// The binary under test, deaf to the settings of whoever runs the tests.
pub fn tickwell() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tickwell"));
    for (name, _) in std::env::vars_os() {
        if name == "WOMBAT_PATH" || name.as_encoded_bytes().starts_with(b"TICKWELL_") {
            command.env_remove(name);
        }
    }
    command
}

/// Gives a command libfaketime's wall clock, in UTC, for more of its variables to set.
pub fn fake_time(command: &mut Command) -> &mut Command {
    command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
    command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("TZ", "UTC")
}

/// Has a command's wall clock start at a time such as `2026-03-02 23:59:50`.
pub fn set_clock(command: &mut Command, utc: &str) {
    fake_time(command).env("FAKETIME", format!("@{utc}"));
}

/// Runs `tickwell` with these arguments to its end.
#[track_caller]
pub fn run(args: &[&str]) -> Finished {
    Process::spawn(tickwell().args(args)).finish()
}

/// The hash that `tickwell passwd` makes of this input.
#[track_caller]
pub fn passwd(input: &str) -> String {
    let mut process = Process::spawn_with_input(tickwell().arg("passwd"), input.as_bytes());
    process.finish().success().trim().to_owned()
}

/// A child process, killed when this is dropped. Its output goes to files, so it never blocks.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_input(command, b"")
    }

    #[track_caller]
    pub fn spawn_with_input(command: &mut Command, input: &[u8]) -> Self {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).unwrap();
        stdin.rewind().unwrap();
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdin(Stdio::from(stdin));
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        text_of(&self.stderr)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Sends SIGKILL, unless the process has ended, and waits for its end.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Waits for the process to end by itself.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        let status = wait_for("a process to end", || self.exited());
        Finished { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.stderr();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- the last of process {}'s standard error\n{tail}", self.pid());
        }
    }
}

fn text_of(file: &NamedTempFile) -> String {
    let mut bytes = Vec::new();
    file.reopen().unwrap().read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Standard output of a run that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    /// Standard error of a run that must have failed, and not by a panic or a signal.
    #[track_caller]
    pub fn failure(self) -> String {
        let refused = !matches!(self.status.code(), None | Some(0 | 101));
        assert!(refused, "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self.stderr
    }
}
