//! `tickwell serve` in a temporary directory, on free ports.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{
    Client, Finished, PATIENCE, Process, Signal, own_host, tickwell, wait_for, wait_until,
};

const LISTENERS: [&str; 3] = ["nats", "amqp", "http"];

type Prepare = Box<dyn Fn(&mut Command) + Send + Sync>;

/// A running broker, killed when this is dropped.
pub struct Broker {
    process: Process,
    addresses: BTreeMap<String, SocketAddr>,
    prepare: Prepare,
    dir: TempDir,
}

impl Broker {
    /// Starts with these settings. A listener that they leave out takes a free loopback port, and
    /// unless they say otherwise a login has as long as anything else in a test.
    #[track_caller]
    pub fn start(toml: &str) -> Self {
        Self::start_with(toml, |_| {})
    }

    /// As [`Broker::start`]; `prepare` adds flags or variables to the command, at each restart too.
    #[track_caller]
    pub fn start_with(toml: &str, prepare: impl Fn(&mut Command) + Send + Sync + 'static) -> Self {
        Self::start_in(TempDir::new().unwrap(), toml, prepare)
    }

    /// As [`Broker::start_with`], in a working directory that the test has filled. The data
    /// directory is its `data`.
    #[track_caller]
    pub fn start_in(
        dir: TempDir,
        toml: &str,
        prepare: impl Fn(&mut Command) + Send + Sync + 'static,
    ) -> Self {
        write_config(dir.path(), toml);
        let mut command = serve(dir.path());
        prepare(&mut command);
        let (process, addresses) = spawn_until_ready(&mut command);
        Self { process, addresses, prepare: Box::new(prepare), dir }
    }

    /// A broker for [`Broker::restart_on_same_port`]. It has a loopback address to itself, where no
    /// other test can take its port while it is down.
    #[track_caller]
    pub fn start_alone() -> Self {
        Self::start(&format!("listen.nats = '{}:0'", own_host()))
    }

    /// The error of a broker that must refuse to start with these settings.
    #[track_caller]
    pub fn refusal(toml: &str) -> String {
        let dir = TempDir::new().unwrap();
        write_config(dir.path(), toml);
        Process::spawn(&mut serve(dir.path())).finish().failure()
    }

    pub fn nats(&self) -> SocketAddr {
        self.addresses["nats"]
    }

    pub fn amqp(&self) -> SocketAddr {
        self.addresses["amqp"]
    }

    pub fn http(&self) -> SocketAddr {
        self.addresses["http"]
    }

    /// `nats://HOST:PORT`.
    pub fn url(&self) -> String {
        format!("nats://{}", self.nats())
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// The broker's working directory, which goes with it.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir().join("data")
    }

    /// Standard error since the last start.
    pub fn log(&self) -> String {
        self.process.stderr()
    }

    /// Standard output since the last start.
    pub fn stdout(&self) -> String {
        self.process.stdout()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    /// A new NATS connection with no user.
    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.nats())
    }

    /// A client command with `--server` set to this broker, for [`Process::spawn`].
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = tickwell();
        command.args(args).args(["--server", &self.url()]);
        command
    }

    /// Runs a client command against this broker to its end.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Finished {
        Process::spawn(&mut self.command(args)).finish()
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Sends SIGTERM, and requires a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.finish();
    }

    /// Requires that it ends cleanly, and by itself.
    #[track_caller]
    pub fn finish(&mut self) {
        self.process.finish().success();
    }

    /// Sends SIGKILL, and waits for the end.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Replaces the settings file, for the next SIGHUP or restart.
    pub fn configure(&self, toml: &str) {
        write_config(self.dir(), toml);
    }

    /// Starts again on the same directory and new ports, after [`Broker::stop`] if it still runs.
    #[track_caller]
    pub fn restart(&mut self) {
        self.restart_with(&[]);
    }

    /// As [`Broker::restart`], for NATS clients that reconnect by themselves.
    #[track_caller]
    pub fn restart_on_same_port(&mut self) {
        self.restart_with(&[format!("--set=listen.nats={}", self.nats())]);
    }

    /// The command that starts this broker, for a test of a start that must fail.
    pub fn serve_command(&self) -> Command {
        let mut command = serve(self.dir());
        (self.prepare)(&mut command);
        command
    }

    #[track_caller]
    fn restart_with(&mut self, args: &[String]) {
        if self.process.exited().is_none() {
            self.stop();
        }
        (self.process, self.addresses) = spawn_until_ready(self.serve_command().args(args));
    }

    /// The body of a successful anonymous GET of `path`.
    #[track_caller]
    pub fn http_get(&self, path: &str) -> String {
        let config = ureq::config::Config::builder().proxy(None).timeout_global(Some(PATIENCE));
        let request = config.build().new_agent().get(format!("http://{}{path}", self.http()));
        request.call().unwrap().body_mut().read_to_string().unwrap()
    }

    #[track_caller]
    pub fn http_json(&self, path: &str) -> serde_json::Value {
        serde_json::from_str(&self.http_get(path)).unwrap()
    }

    /// The sum of a metric's samples. `name{label="value"}` keeps those with that one label.
    /// A metric with no such sample fails the test.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        let (name, label) = selector.split_once('{').unwrap_or((selector, ""));
        let text = self.http_get("/metrics");
        let samples = text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        let values: Vec<f64> = samples
            .filter(|(labels, _)| labels.is_empty() || labels.starts_with('{'))
            .filter(|(labels, _)| labels.contains(label.trim_end_matches('}')))
            .map(|(_, value)| value.parse().unwrap())
            .collect();
        assert!(!values.is_empty(), "/metrics has no {selector}:\n{text}");
        values.iter().sum()
    }
}

fn write_config(dir: &Path, toml: &str) {
    let mut table: toml::Table = toml.parse().unwrap();
    table.entry("data_dir").or_insert(dir.join("data").to_str().unwrap().into());
    let listen = table.entry("listen").or_insert(toml::Table::new().into());
    for name in LISTENERS {
        listen.as_table_mut().unwrap().entry(name).or_insert("127.0.0.1:0".into());
    }
    let limits = table.entry("limits").or_insert(toml::Table::new().into());
    let patience = format!("{}s", PATIENCE.as_secs());
    limits.as_table_mut().unwrap().entry("login_timeout").or_insert(patience.into());
    std::fs::write(dir.join("tickwell.toml"), table.to_string()).unwrap();
}

fn serve(dir: &Path) -> Command {
    let mut command = tickwell();
    command.current_dir(dir).arg("serve").arg("--config").arg(dir.join("tickwell.toml"));
    command
}

#[track_caller]
fn spawn_until_ready(command: &mut Command) -> (Process, BTreeMap<String, SocketAddr>) {
    let mut process = Process::spawn(command);
    let line = wait_for("the ready line", || {
        assert_eq!(process.exited(), None, "the broker ended:\n{}", process.stderr());
        let stdout = process.stdout();
        let (line, _) = stdout.split_once("tickwell ready")?.1.split_once('\n')?;
        Some(line.to_owned())
    });
    let pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
    (process, pairs.map(|(name, address)| (name.to_owned(), address.parse().unwrap())).collect())
}
