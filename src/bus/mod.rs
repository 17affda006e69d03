//! The link to a NATS cluster, which makes caches of the same name the instances of one cluster.
//!
//! | Part | Files | Runs on |
//! |---|---|---|
//! | The rules, which take the time and do no I/O | [`link`], and through it [`intake`], [`sender`], [`cluster`] and [`copying`] | The link's thread, or a simulation |
//! | The socket and the timers | [`driver`], [`nats`] | The link's thread |
//! | What the broker asks of the link | [`handle`] | The broker's threads |
//! | `$GET` and `$CACHE` across nodes | [`asking`], [`answering`] | Tasks |
//! | Queue groups and JetStream, on a second connection | [`groups`], [`replicated`] | Tasks |
//!
//! A *lane* is one of the disjoint patterns that a node subscribes to, an *origin* is one run of
//! one node, and a *beat* is an origin's regular message about itself.

mod admission;
mod announcements;
mod answering;
mod asking;
mod clocks;
mod cluster;
mod copy;
mod copying;
mod deletions;
mod driver;
mod groups;
mod handle;
mod history;
mod inboxes;
mod inside;
mod instance;
mod intake;
mod ledger;
mod link;
mod mail;
mod moving;
mod nats;
mod outgoing;
mod patterns;
mod questions;
mod replicated;
mod sender;
mod shared;
#[cfg(test)]
mod simulation;
mod stamp;
mod subscriptions;
mod view;
mod wire;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use tokio::sync::watch;

use self::clocks::Stalls;
use self::deletions::Deletions;
use self::driver::Driver;
use self::handle::Handle;
use self::link::{Link, TICK};
use self::mail::Mail;
use self::nats::Dialer;
use self::shared::{SaveDeletions, Shared};
use crate::broker::Vpn;
use crate::broker::order::DIRECT;
use crate::broker::report::Health;
use crate::listen::socket::Context;
use crate::{clock, settings};

/// How long start-up waits for the bus and a short copy, before it goes on without them.
const START_PATIENCE: Duration = Duration::from_secs(2);

/// Joins `vpn`, whose files are in `folder`, to its bus. A bus that is down is retried, and does
/// not fail start-up.
pub async fn start(
    vpn: Arc<Vpn>,
    settings: &settings::Bus,
    durables: &settings::Durables,
    folder: &Path,
    context: &Context,
) -> anyhow::Result<()> {
    let dialer = Dialer::new(settings, format!("tickwell {}", vpn.resources.node_name))?;
    let id = (getrandom::u64()? | DIRECT).max(DIRECT + 1);
    let (mail, requests) = Mail::new(&vpn.resources.memory);
    let deletions = open_deletions(folder.join("deletions"))?;
    let shared = Shared::new(&vpn, id, settings, mail, deletions, clock::nanos());
    let link = Link::new(&vpn, &shared, clock::nanos())?;
    let (handle, side) = Handle::new(&vpn, &shared);
    vpn.join_bus(Arc::new(handle));
    let connected = side.clone().run(dialer.clone());
    if settings.replicated.is_empty() {
        context.spawn_vital("the second connection to the bus", connected);
    } else {
        let replicating =
            replicated::start(&vpn, &shared, side, (settings, durables), context.stop.clone());
        // It outlives the stop by a moment, to hand back what this node's subscribers held.
        let both = async {
            tokio::select! { () = connected => {}, () = replicating => {} }
        };
        context.tasks.spawn(context.vitals.clone().watch("the replication of durables", both));
    }
    context.spawn_vital(
        "the answering of requests across nodes",
        answering::serve(vpn.clone(), shared.clone(), requests),
    );
    context.spawn_vital("the watch for stalls", watch_for_stalls(shared.clone()));

    let (is_down, found_no_server) = watch::channel(false);
    let driver = Driver { vpn, shared: shared.clone(), link, stop: context.stop.clone(), is_down };
    // The link outlives the stop by a moment, to send what is queued and take its leave.
    let running = context.tasks.token();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    context.vitals.spawn_thread("bus", move || {
        runtime.block_on(driver.run(dialer));
        drop(running);
    })?;
    _ = tokio::time::timeout(START_PATIENCE, first_outcome(&shared, &found_no_server)).await;
    Ok(())
}

/// Returns when the node serves on the bus, or has found no server.
async fn first_outcome(shared: &Shared, found_no_server: &watch::Receiver<bool>) {
    loop {
        let view = shared.view.load_full();
        // The subscriptions of what the view shows reach the server meanwhile.
        tokio::time::sleep(Duration::from_nanos(TICK)).await;
        if (view.is_on_the_bus && view.health() == Health::Serving) || *found_no_server.borrow() {
            return;
        }
    }
}

/// Runs among the tasks that read the clients, so that it stands still when they do.
async fn watch_for_stalls(shared: Arc<Shared>) {
    loop {
        shared.stalls.lock().pulse(clock::nanos());
        tokio::time::sleep(Duration::from_nanos(Stalls::PULSE)).await;
    }
}

/// The saved deletions, and how to save them again. A file that cannot be used stops start-up.
fn open_deletions(path: PathBuf) -> anyhow::Result<(Deletions, SaveDeletions)> {
    let deletions = match std::fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Deletions::default()),
        read => read.map_err(anyhow::Error::from).and_then(|bytes| Deletions::read(&bytes)),
    };
    let advice =
        || format!("cannot load {path:?}; without it, the node learns them from its peers");
    let deletions = deletions.with_context(advice)?;
    let save = move |bytes: &[u8]| {
        let folder = path.parent().unwrap_or(&path);
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        File::open(folder)?.sync_all()
    };
    Ok((deletions, Box::new(save)))
}

/// Every parser of what comes from the bus.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    nats::protocol::fuzz(bytes);
    replicated::fuzz(bytes);
    stamp::fuzz(bytes);
    wire::fuzz(bytes);
}
