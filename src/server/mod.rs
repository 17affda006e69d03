//! Putting a node together from its settings, and taking it apart again.

mod auditor;
mod caches;
mod recorder;
mod reload;
mod saved;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context as _;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use self::auditor::Auditor;
use self::recorder::Recorder;
use self::saved::SavedImages;
use crate::broker::{Broker, Resources, Vpn, schedule};
use crate::cache::{Plugin, Pools};
use crate::listen::socket::{self, Context};
use crate::listen::tls::Tls;
use crate::listen::{amqp, http, nats};
use crate::settings::{DEFAULT_VPN, Settings};
use crate::store::data_dir;
use crate::store::spill::{Folder, SpillStore};
use crate::vitals::Vitals;
use crate::{bus, clock, config};

type Plugins = BTreeMap<String, Arc<dyn Plugin>>;

/// Why a server did not start, stopped by itself, or did not save its state.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Error(anyhow::Error);

/// The settings and plug-ins of a [`Server`] that is yet to start.
#[must_use]
pub struct Builder {
    toml: String,
    plugins: Plugins,
}

impl Builder {
    /// Makes `plugin` available to caches that are set to `plugin = "NAME"`.
    pub fn plugin(mut self, name: &str, plugin: impl Plugin) -> Self {
        self.plugins.insert(name.to_owned(), Arc::new(plugin));
        self
    }

    /// Starts the server on the current Tokio runtime, and returns once every listener accepts.
    pub async fn start(self) -> Result<Server, Error> {
        let settings = config::from_toml(&self.toml).map_err(|error| Error(error.into()))?;
        for doubt in config::doubts::about(&settings) {
            tracing::warn!("{doubt}");
        }
        Server::start(settings, self.plugins).await.map_err(Error)
    }
}

/// A running broker. Dropping it stops it without saving; [`Server::shutdown`] saves.
pub struct Server {
    context: Context,
    addresses: [Option<SocketAddr>; 3],
    node: Arc<Node>,
    /// Those in force.
    settings: Settings,
    drained: CancellationToken,
}

/// What is opened from the data directory.
struct Node {
    broker: Arc<Broker>,
    saved: Vec<SavedImages>,
    recorders: Vec<Recorder>,
    auditor: Mutex<Option<Auditor>>,
    vitals: Vitals,
    _lock: data_dir::Guard,
}

impl Server {
    /// Prepares a server from the text of a configuration file.
    pub fn builder(toml: &str) -> Builder {
        Builder { toml: toml.to_owned(), plugins: Plugins::new() }
    }

    /// Finds the faults in `settings` that only loading their plug-ins and files shows.
    pub(crate) fn check(settings: &Settings) -> anyhow::Result<()> {
        settings.tls.as_ref().map(Tls::load).transpose()?;
        let pools = Arc::new(Pools::new(settings.buffer_sizes));
        let build = |vpn| caches::build(vpn, &Plugins::new(), &pools).map(drop);
        settings.vpns.values().try_for_each(build)
    }

    pub(crate) async fn start(settings: Settings, plugins: Plugins) -> anyhow::Result<Self> {
        let tls = Arc::new(Tls::default());
        tls.set(settings.tls.as_ref().map(Tls::load).transpose()?);
        let for_node = settings.clone();
        let node = Arc::new(spawn_blocking(move || Node::open(&for_node, &plugins)).await??);
        let context = Context::new(node.broker.clone(), tls, node.vitals.clone());
        let mut server = Self {
            context,
            addresses: [None; 3],
            node,
            settings,
            drained: CancellationToken::new(),
        };
        server.start_tasks().await?;
        Ok(server)
    }

    async fn start_tasks(&mut self) -> anyhow::Result<()> {
        let (context, settings) = (&self.context, &self.settings);
        let listeners = [
            bind("nats", settings.listen.nats.as_deref()).await?,
            bind("amqp", settings.listen.amqp.as_deref()).await?,
            bind("http", settings.listen.http.as_deref()).await?,
        ];
        self.addresses = listeners.each_ref().map(|listener| listener.as_ref()?.local_addr().ok());
        for vpn in context.broker.vpns() {
            if let Some(link) = &settings.vpns[&vpn.name].bus {
                let folder = folder_of(&settings.data_dir, &vpn.name);
                bus::start(vpn.clone(), link, &settings.vpns[&vpn.name].durables, &folder, context)
                    .await?;
            }
        }
        context.spawn_vital("OpenMAMA's upkeep", context.exchanges.clone().keep_up());
        let [nats, amqp, http] = listeners;
        if let Some(listener) = http {
            let serving = http::serve(listener, context.clone(), settings.listen.clone());
            context.spawn_vital("the HTTP listener", serving);
        }
        if let Some(listener) = nats {
            context.spawn_vital(
                "the NATS listener",
                until_draining(nats::serve(listener, context.clone()), context),
            );
        }
        if let Some(listener) = amqp {
            context.spawn_vital(
                "the AMQP listener",
                until_draining(amqp::serve(listener, context.clone()), context),
            );
        }
        let broker = context.broker.clone();
        context.spawn_vital("the tick", async move { broker.keep_up().await });
        if !settings.save_interval.is_zero() {
            let saving = self.node.clone().save_every(settings.save_interval);
            context.spawn_vital("the saving of images", saving);
        }
        context.spawn(stop_at_failure(context.clone()));
        let (broker, drained) = (context.broker.clone(), self.drained.clone());
        context.spawn(async move {
            broker.resources.draining.cancelled().await;
            tracing::info!("draining");
            broker.drain().await;
            drained.cancel();
        });
        Ok(())
    }

    /// Where the NATS listener accepts, unless it is off.
    pub fn nats_address(&self) -> Option<SocketAddr> {
        self.addresses[0]
    }

    /// Where the AMQP listener accepts, unless it is off.
    pub fn amqp_address(&self) -> Option<SocketAddr> {
        self.addresses[1]
    }

    /// Where the HTTP listener accepts, unless it is off.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.addresses[2]
    }

    /// Begins to send the clients to other nodes.
    pub(crate) fn drain(&self) {
        self.context.broker.resources.draining.cancel();
    }

    /// Returns once they have gone, whoever asked for that.
    pub(crate) async fn drained(&self) {
        self.drained.cancelled().await;
    }

    /// Returns only if a thread or task that the server cannot do without has panicked.
    ///
    /// The server then closes its listeners and connections by itself, whether or not this is
    /// awaited. What is on disk is as after a crash, and a new server can start from it once
    /// [`Server::shutdown`] has returned.
    pub async fn failed(&self) -> Error {
        Error(self.context.vitals.failed().await.clone().into())
    }

    /// Closes every connection, saves the images and syncs the journal. A server that has
    /// [failed](Server::failed) saves nothing, since it may be half changed, and returns the cause.
    pub async fn shutdown(self) -> Result<(), Error> {
        self.context.stop_tasks();
        self.context.tasks.wait().await;
        let check = || match self.context.vitals.failure() {
            Some(failure) => Err(Error(failure.clone().into())),
            None => Ok(()),
        };
        check()?;
        let node = self.node.clone();
        let closed = spawn_blocking(move || {
            let saved = node.save(SavedImages::save_and_seal);
            node.recorders.iter().for_each(|recorder| recorder.stop(saved.is_ok()));
            drop(node.auditor.lock().take());
            for vpn in node.broker.vpns() {
                vpn.close();
                vpn.publish_events(clock::now());
            }
            saved
        });
        closed.await.unwrap_or_else(|error| Err(error.into())).map_err(Error)?;
        // The journal may have died while it closed.
        check()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.context.stop_tasks();
    }
}

/// Clients that lose their connection know to distrust their pictures, and go to another node.
async fn stop_at_failure(context: Context) {
    context.vitals.failed().await;
    context.stop_tasks();
}

/// Closes a listener when the node begins to drain, so that its clients go elsewhere.
fn until_draining<F: Future<Output = ()>>(
    serving: F,
    context: &Context,
) -> impl Future<Output = ()> + use<F> {
    context.broker.resources.draining.clone().run_until_cancelled_owned(serving).map(drop)
}

async fn bind(name: &str, address: Option<&str>) -> anyhow::Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let listener = socket::bind(address).await;
    Ok(Some(listener.with_context(|| format!("listen.{name}: cannot listen on {address}"))?))
}

/// The default VPN's files lie at the top of the data directory.
fn folder_of(data_dir: &Path, vpn: &str) -> PathBuf {
    if vpn == DEFAULT_VPN { data_dir.to_owned() } else { data_dir.join("vpn").join(vpn) }
}

impl Node {
    fn open(settings: &Settings, plugins: &Plugins) -> anyhow::Result<Self> {
        let (lock, resources) = (data_dir::lock(&settings.data_dir)?, Resources::new(settings));
        let spill = settings.data_dir.join("spill");
        let files =
            Folder::emptied(spill.clone()).with_context(|| format!("cannot clear {spill:?}"))?;
        let (mut vpns, mut saved, mut recorders) = (Vec::new(), Vec::new(), Vec::new());
        let vitals = Vitals::default();
        for (name, vpn) in &settings.vpns {
            let folder = folder_of(&settings.data_dir, name);
            data_dir::create_private_dir(&folder)
                .with_context(|| format!("cannot make {folder:?}"))?;
            let caches = caches::build(vpn, plugins, &resources.pools)?;
            let vpn = Vpn::open(name, vpn, caches, &folder.join("journal"), resources.clone())?;
            saved.push(SavedImages::load(vpn.clone(), folder.join("images"))?);
            recorders.extend(Recorder::start_all(&vpn, &folder.join("history"), &vitals)?);
            schedule::clear_missed(&vpn);
            vpns.push(vpn);
        }
        let (spiller, store) =
            (resources.spiller.clone(), SpillStore::new(Box::new(files), resources.disk.clone()));
        let audited = resources.audit_file.clone().zip(settings.audit_file.as_deref());
        let auditor = audited.map(|(file, path)| Auditor::start(file, path, vpns.clone(), &vitals));
        let auditor = Mutex::new(auditor.transpose()?);
        vitals.spawn_thread("spill", move || spiller.run(store))?;
        Ok(Self {
            broker: Arc::new(Broker::new(resources, vpns, settings)),
            saved,
            recorders,
            auditor,
            vitals,
            _lock: lock,
        })
    }

    /// Tries every VPN, and returns the first failure.
    fn save(&self, how: fn(&SavedImages) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let results: Vec<_> = self.saved.iter().map(how).collect();
        results.into_iter().collect()
    }

    async fn save_every(self: Arc<Self>, interval: std::time::Duration) {
        loop {
            tokio::time::sleep(interval).await;
            let node = self.clone();
            match spawn_blocking(move || node.save(SavedImages::save)).await {
                Ok(Err(error)) => {
                    let detail = || serde_json::json!({"error": format!("{error:#}")});
                    self.broker.monitor().raise("disk", detail);
                }
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Ok(Ok(())) | Err(_) => {}
            }
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.broker.resources.spiller.stop();
    }
}
