//! A listener's handle on the broker for one connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::access::RECAP_PREFIX;
use super::batch::Batch;
use super::monitor::Counter;
use super::outbox::{Closed, Outbox};
use super::record::Tag;
use super::requests::Deferred;
use super::routes::Subscription;
use super::session::{Hold, Owner, Session, Touched, Verdict};
use super::subscribe::Subscribed;
use super::{Account, Vpn, is_set};
use crate::cache::Reason;
use crate::clock::{self, Millis, millis};
use crate::subject;

/// The longest that a publisher stands back for a writer that should have run by now.
const WRITER_PATIENCE: Millis = 20;
/// A wait is looked at this often, so that it ends soon after its cause.
const LONGEST_NAP: Duration = Duration::from_millis(50);
const MAX_NAME_CHARS: usize = 128;

/// What a connection says about itself.
#[derive(Clone, Debug, Default)]
pub struct Hello {
    pub protocol: &'static str,
    pub address: String,
    pub name: String,
    /// It does not want its own messages.
    pub no_echo: bool,
    /// It wants a 503 status when nobody is subscribed to a request.
    pub no_responders: bool,
    /// The broker's replies reach its plain session under this tag, with no subscription.
    pub reply_tag: Option<Tag>,
    /// It is the bus: it may speak with the broker's voice, and is never slowed by back-off.
    pub is_bus: bool,
}

/// A connection, as the rest of the broker sees it.
pub struct Peer {
    pub owner: Arc<Owner>,
    pub hello: Hello,
    pub plain: Arc<Session>,
    pub all_replies: Option<Arc<Subscription>>,
    pub subscribed: Mutex<Subscribed>,
    /// The revision of the account's rights that the subscriptions were checked against.
    pub rights_revision: AtomicU64,
    /// The sessions that it is backing off for.
    pub waiting_for: Mutex<Vec<u64>>,
}

impl Peer {
    pub fn id(&self) -> u64 {
        self.owner.connection
    }
}

/// Dropping it ends the connection's subscriptions and frees their backlog.
pub struct Client {
    pub vpn: Arc<Vpn>,
    pub(super) peer: Arc<Peer>,
    pub(super) pause: Pause,
    /// The subjects for which it has listened to recap requests.
    pub(super) feeds: Vec<Box<[u8]>>,
}

/// What a connection has to wait for before it publishes more.
#[derive(Default)]
pub(super) struct Pause {
    pub sessions: Vec<Arc<Session>>,
    pub journal: bool,
    pub request: Option<Deferred>,
    /// It backed off last time, so its next message is passed on alone.
    pub careful: bool,
}

impl Client {
    pub(super) fn new(vpn: Arc<Vpn>, account: Arc<Account>, hello: Hello) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let owner = Arc::new(Owner {
            connection: NEXT_ID.fetch_add(1, Relaxed),
            name: hello.name.chars().take(MAX_NAME_CHARS).collect(),
            account,
            outbox: Outbox::default(),
            shared: vpn.shared.clone(),
        });
        let plain =
            Session::new(owner.clone(), vpn.flow.clone(), Tag::default(), String::new(), None);
        let all_replies = |tag| Arc::new(Subscription::new(tag, b">", plain.clone()));
        let peer = Arc::new(Peer {
            all_replies: hello.reply_tag.clone().map(all_replies),
            rights_revision: AtomicU64::new(owner.account.revision.load(Relaxed)),
            owner,
            hello,
            plain,
            subscribed: Mutex::default(),
            waiting_for: Mutex::default(),
        });
        vpn.peers.lock().insert(peer.id(), peer.clone());
        vpn.monitor().add(Counter::Connections, 1);
        if is_set(&peer.owner.account.revoked) {
            peer.owner.outbox.close(Closed::Revoked);
        }
        Self { vpn, peer, pause: Pause::default(), feeds: Vec::new() }
    }

    /// Images remember this as their publisher.
    pub fn id(&self) -> u64 {
        self.peer.id()
    }

    /// Holds the outbox and the account, for the connection's writer.
    pub fn owner(&self) -> &Arc<Owner> {
        &self.peer.owner
    }

    /// Publishes what one read brought. Subscriptions cannot change meanwhile, so `publish` must
    /// not use the broker in any other way. Call [`Self::wait`] afterwards.
    #[inline]
    pub fn batch<T>(&mut self, now: Millis, publish: impl FnOnce(&mut Batch<'_>) -> T) -> T {
        Batch::run(&self.vpn, Some(&self.peer), &mut self.pause, now, publish)
    }

    /// Acknowledges a delivery of one of this client's sessions.
    pub fn acknowledge(&self, session: &Arc<Session>, number: u64) {
        session.acknowledge(number, &mut Touched::default());
    }

    pub fn must_wait(&self) -> bool {
        !self.pause.sessions.is_empty() || self.pause.journal || self.pause.request.is_some()
    }

    /// Waits as long as the last batch has earned, and finishes a long request. The connection's
    /// writer must run meanwhile. This is not cancel-safe.
    pub async fn wait(&mut self) {
        if let Some(request) = self.pause.request.take() {
            Box::pin(self.finish(request)).await;
        }
        if !self.pause.sessions.is_empty() {
            let sessions = std::mem::take(&mut self.pause.sessions);
            Box::pin(self.wait_for(sessions)).await;
        }
        while std::mem::take(&mut self.pause.journal) {
            tokio::time::sleep(Duration::from_millis(1)).await;
            self.pause.journal = self.vpn.durables.is_behind();
        }
    }

    /// With several slow sessions, the longest wait counts.
    pub(super) async fn wait_for(&mut self, mut sessions: Vec<Arc<Session>>) {
        let (by, flow) = (Touched::by(self.id(), self.peer.hello.is_bus), &self.vpn.flow);
        let recheck =
            (flow.message_publish_timeout / flow.publish_wait_time_chunks).min(LONGEST_NAP);
        let (began, mut backed_off) = (tokio::time::Instant::now(), false);
        for round in 0.. {
            let (waited, now) = (began.elapsed(), clock::now());
            let (mut nap, mut slow) = (recheck, Vec::new());
            sessions.retain(|session| {
                let wanted = match session.hold(&by, now, millis(waited) < WRITER_PATIENCE) {
                    Some(Hold::Writer) if round < 4 => Duration::ZERO,
                    Some(Hold::Writer | Hold::Disk) => Duration::from_millis(1),
                    Some(Hold::Backoff(verdict)) => {
                        slow.push(session.id);
                        match verdict {
                            Verdict::Wait(wait) if wait <= waited => return false,
                            Verdict::Wait(wait) => wait - waited,
                            Verdict::Blocked | Verdict::Go => recheck,
                        }
                    }
                    None => return false,
                };
                nap = nap.min(wanted);
                true
            });
            backed_off |= !slow.is_empty();
            *self.peer.waiting_for.lock() = if sessions.is_empty() { Vec::new() } else { slow };
            match nap {
                _ if sessions.is_empty() => break,
                Duration::ZERO => tokio::task::yield_now().await,
                nap => tokio::time::sleep(nap).await,
            }
        }
        self.pause.careful = backed_off;
        if backed_off {
            self.vpn.monitor().add(Counter::PublisherWaits, 1);
            self.vpn.monitor().add(Counter::PublisherWaitMillis, millis(began.elapsed()));
        }
    }

    pub(super) fn note_recap_listener(&mut self, pattern: &[u8]) {
        const MAX_FEEDS: usize = 1024;
        let Some(subjects) = pattern.strip_prefix(RECAP_PREFIX) else { return };
        self.vpn.recaps.listener_arrived(clock::now());
        if let Some(remote) = self.vpn.remote.get().filter(|_| !self.peer.hello.is_bus) {
            remote.note_recap_listener();
        }
        if self.feeds.len() == MAX_FEEDS {
            self.feeds = vec![b">"[..].into()];
        }
        if !self.feeds.iter().any(|feed| subject::covers(feed, subjects)) {
            self.feeds.push(subjects.into());
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.vpn.peers.lock().remove(&self.id());
        self.vpn.counting_down.lock().remove(&self.id());
        self.vpn.unsubscribe_all(&self.peer);
        self.peer.owner.outbox.clear();
        if !self.feeds.is_empty()
            && !self.peer.hello.is_bus
            && !is_set(&self.vpn.resources.stopping)
        {
            self.vpn.mark_suspect(Reason::PublisherGone, |_, image| {
                image.publisher == self.id()
                    && self.feeds.iter().any(|feed| subject::covers(feed, image.subject()))
            });
        }
    }
}
