//! A real `nats-server` as a child process on loopback.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use super::{Client, Process, wait_for};

pub struct NatsServer {
    pub process: Process,
    pub address: SocketAddr,
}

impl NatsServer {
    /// Starts one on a free port.
    #[track_caller]
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts one with more flags. A later `-p PORT` wins over the free port. The variable
    /// `NATS_SERVER` names another program than the installed one.
    #[track_caller]
    pub fn start_with(args: &[&str]) -> Self {
        // Debian puts it where an ordinary user's PATH does not look.
        let debian = "/usr/sbin/nats-server";
        let program = if Path::new(debian).exists() { debian } else { "nats-server" };
        let program = std::env::var("NATS_SERVER").unwrap_or(program.into());
        let mut process =
            Process::spawn(Command::new(program).args(["-a", "127.0.0.1", "-p", "-1"]).args(args));
        let address = wait_for("nats-server to listen", || {
            assert_eq!(process.exited(), None, "nats-server ended:\n{}", process.stderr());
            logged_address(&process, "client")
        });
        Self { process, address }
    }

    /// Where it listens for other servers, when started with `--cluster nats://127.0.0.1:-1`.
    #[track_caller]
    pub fn route_address(&self) -> SocketAddr {
        wait_for("nats-server to listen for routes", || logged_address(&self.process, "route"))
    }

    /// `nats://HOST:PORT`.
    pub fn url(&self) -> String {
        format!("nats://{}", self.address)
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.address)
    }
}

fn logged_address(process: &Process, kind: &str) -> Option<SocketAddr> {
    let log = process.stderr();
    let (_, rest) = log.split_once(&format!("Listening for {kind} connections on "))?;
    rest.split_once('\n')?.0.parse().ok()
}
