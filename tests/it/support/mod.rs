//! What the tests share: the real binary as a child process, and plain clients to talk to it.

mod broker;
mod client;
mod nats_server;
mod process;
mod websocket;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use broker::Broker;
pub use client::{Client, Frame, Message};
pub use nats_server::NatsServer;
pub use process::{Finished, Process, fake_time, passwd, run, set_clock, tickwell};
pub use rustix::process::Signal;
pub use websocket::through_websocket;

/// How long a test waits for anything. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(180);

pub const PERSISTENT: &[(&str, &str)] = &[("Delivery-Mode", "persistent")];

/// Asks `probe` until it gives a value, and fails the test with `what` if it never does.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Asks `holds` until it is true, and fails the test with `what` if it never is.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A loopback address that no other test uses, so that any port on it is free.
pub fn own_host() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

/// A path in this repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A file of `../shared/data`, which the repository may not hold. A test that reads one is marked
/// `#[ignore]` and has `recorded_feed` in its path, by which `scripts/test` finds it.
#[track_caller]
pub fn shared_data(name: &str) -> PathBuf {
    let path = repository("../shared/data").join(name);
    assert!(path.exists(), "{} is absent", path.display());
    path
}

/// The OpenMAMA bridge's library, which cargo leaves beside the tests as a dependency of theirs.
pub fn openmama_bridge() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libmamatickwellimpl.so")
}
