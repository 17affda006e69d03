//! The link to a NATS cluster.

use std::sync::Arc;

use crate::broker::Vpn;
use crate::listen::socket::Context;
use crate::settings;

pub async fn start(_: Arc<Vpn>, _: &settings::Bus, _: &Context) -> anyhow::Result<()> {
    anyhow::bail!("bus: not supported")
}
