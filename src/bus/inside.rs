//! The link as a client of its own broker.

use std::sync::Arc;

use crate::broker::options::Options;
use crate::broker::{Client, DeliveryKind, Hello, Message, Outbox, Refusal, Vpn};
use crate::clock::{self, Nanos};
use crate::settings::Flow;

/// Announcements passed on at one time.
const AT_ONCE: usize = 256;

/// A client whose plain session gets the broker's replies.
pub fn connect(vpn: &Arc<Vpn>) -> Client {
    let hello = Hello {
        protocol: "bus",
        name: "bus".into(),
        no_echo: true,
        reply_tag: Some(b"reply"[..].into()),
        is_bus: true,
        ..Hello::default()
    };
    Client::inside(vpn, hello)
}

/// Hears what the broker announces, except for what its own client has published.
#[derive(Clone)]
pub struct Listener(Arc<Outbox>);

impl Listener {
    pub fn new(client: &mut Client, patterns: &[String]) -> Result<Self, Refusal> {
        let flow = Flow {
            store_message_to_disk: false,
            drop_oldest_message: true,
            enable_publisher_slowdown: false,
            max_connection_buffer_size: 32 << 20,
            ..Flow::default()
        };
        let session =
            client.open(b"bus"[..].into(), "bus", Some(Options::default()), Some(flow))?;
        patterns.iter().try_for_each(|pattern| client.follow(&session, pattern.as_bytes()))?;
        Ok(Self(client.connection().outbox.clone()))
    }

    /// Passes some of what it has heard to `take`. Returns whether there may be more.
    pub fn take(&self, now: Nanos, mut take: impl FnMut(Message<'_>)) -> bool {
        let mut taken = 0;
        self.0.pull_all(clock::to_millis(now), |delivery| {
            if !matches!(delivery.kind, DeliveryKind::Event(_)) {
                take(delivery.message);
            }
            taken += 1;
            taken < AT_ONCE
        })
    }

    pub async fn wait(&self) {
        self.0.wait().await;
    }
}
