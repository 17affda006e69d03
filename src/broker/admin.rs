//! Reports and actions for operators, held to the caller's rights. Those that walk the caches or
//! wait for the disk must be called off the routing threads.

use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::Grant;
use super::client::Peer;
use super::ingest::Import;
use super::outbox::Closed;
use super::recap::Asked;
use super::report::*;
use super::session::{Renderings, Session, Verdict};
use super::{Account, Counter, Refusal, Vpn};
use crate::cache::{Cache, Image, Position, Reason, SavedImage, Serving, best_sizes, size_class};
use crate::clock::{self, millis};
use crate::market::Encoding;
use crate::store::disk::Use;
use crate::subject;

const MAX_PAGE: usize = 10_000;
const EXPORT_PAGE_BYTES: usize = 256 << 10;

/// Counters that the journal keeps itself, with their meanings.
pub const JOURNAL_COUNTERS: [(&str, &str); 8] = [
    ("persistent_stored", "Persistent messages synced for a durable."),
    ("persistent_refused", "Persistent messages that could not be stored."),
    ("journal_syncs", "Syncs of the journal."),
    ("journal_errors", "Failed writes, syncs and reads of the journal."),
    ("journal_damage", "Damaged places found in the journal."),
    ("durable_acknowledged", "Messages acknowledged by durable subscribers."),
    ("durable_redelivered", "Messages delivered as possible repeats."),
    ("durable_lost", "Messages that durable subscribers were told are lost."),
];

/// One user's view of its VPN.
#[derive(Clone)]
pub struct Admin {
    vpn: Arc<Vpn>,
    account: Arc<Account>,
}

impl Vpn {
    pub fn health(&self) -> Health {
        self.remote.get().map_or(Health::Serving, |remote| remote.health())
    }
}

impl Admin {
    pub fn new(vpn: Arc<Vpn>, account: Arc<Account>) -> Self {
        Self { vpn, account }
    }

    pub fn is_admin(&self) -> bool {
        self.account.rights.load().admin
    }

    pub fn require_admin(&self) -> Result<(), Refusal> {
        if self.is_admin() { Ok(()) } else { Err(Refusal::NotPermitted) }
    }

    /// Refuses a pattern that is malformed, or of which the user may hear nothing.
    pub(super) fn check_pattern(account: &Account, pattern: &str) -> Result<(), Refusal> {
        match account.rights.load().grant(pattern.as_bytes()) {
            _ if !subject::is_pattern(pattern.as_bytes()) => Err(Refusal::BadSubject),
            Grant::Nothing => Err(Refusal::NotPermitted),
            Grant::All | Grant::Part => Ok(()),
        }
    }

    fn note(&self, action: &str, target: Value) {
        let detail = || json!({"user": self.account.name, "action": action, "target": target});
        self.vpn.monitor().raise("admin", detail);
    }

    pub fn stats(&self) -> Stats {
        let (vpn, resources, now) = (&*self.vpn, &self.vpn.resources, clock::now());
        let (peers, sessions) = (vpn.peers(), vpn.sessions());
        let j = vpn.durables.journal.stats();
        let journal = [
            j.stored,
            j.refused,
            j.syncs,
            j.disk_errors,
            j.damaged,
            j.acknowledged,
            j.redelivered,
            j.lost,
        ];
        let journal = JOURNAL_COUNTERS.iter().map(|&(name, _)| name.to_owned()).zip(journal);
        let own = Counter::ALL
            .iter()
            .map(|&(counter, name, _)| (name.into(), vpn.monitor().count(counter)));
        let mut added = vpn.caches().added_patterns();
        let mut cache = |cache: &Cache| CacheReport {
            name: cache.name.clone(),
            patterns: [cache.settings.subjects.clone(), std::mem::take(&mut added)].concat(),
            subjects: cache.subjects(),
            suspect: cache.suspects(),
            bytes: cache.bytes(),
            max_subjects: cache.settings.max_subjects,
            max_memory: cache.settings.max_memory,
        };
        Stats {
            node: resources.node_name.clone(),
            vpn: vpn.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: (now - resources.started) / 1000,
            health: vpn.health(),
            connections: peers.len() as u64,
            subscriptions: peers.iter().map(|peer| peer.subscribed.lock().count() as u64).sum(),
            sessions: sessions.len() as u64,
            slow_sessions: sessions.iter().filter(|session| session.gauges(now).is_slow).count()
                as u64,
            waiting_publishers: peers
                .iter()
                .filter(|peer| !peer.waiting_for.lock().is_empty())
                .count() as u64,
            buffer_bytes: resources.memory.used(),
            max_buffer_memory: resources.memory.limit,
            spill_bytes: resources.disk.used(Use::Spill),
            durable_bytes: resources.disk.used(Use::Durable),
            max_disk: resources.limits.max_disk,
            caches: vpn.caches().all.iter().map(&mut cache).collect(),
            counters: own.chain(journal).collect(),
            events: vpn.monitor().event_totals(),
            limits: vpn.monitor().limit_totals(),
        }
    }

    /// The slowest first. A user who is no admin sees only its own, and no other's publishers.
    pub fn sessions(&self) -> Vec<SessionReport> {
        let (peers, mut waiting) = (self.vpn.peers(), BTreeMap::<u64, Vec<String>>::new());
        let may_see =
            |peer: &&Arc<Peer>| self.is_admin() || peer.owner.account.name == self.account.name;
        for peer in peers.iter().filter(may_see) {
            let name =
                if peer.owner.name.is_empty() { &peer.hello.address } else { &peer.owner.name };
            peer.waiting_for
                .lock()
                .iter()
                .for_each(|&id| waiting.entry(id).or_default().push(name.clone()));
        }
        let mut reports = Vec::new();
        for peer in peers.iter().filter(may_see) {
            let report = |s: &Arc<Session>| {
                session_report(peer, s, waiting.remove(&s.id).unwrap_or_default())
            };
            reports.extend(peer.sessions().iter().map(report));
        }
        reports.sort_by_key(|s| (std::cmp::Reverse((s.disk_bytes, s.slow, s.dropped)), s.id));
        reports
    }

    /// Ends the connection that a session belongs to.
    pub fn close_session(&self, id: u64) -> Result<(), Refusal> {
        self.require_admin()?;
        let session = self.vpn.sessions().into_iter().find(|session| session.id == id);
        session.ok_or(Refusal::NotFound("session"))?.owner.outbox.close(Closed::ByAdmin);
        self.note("close-session", id.into());
        Ok(())
    }

    /// Walks the caches.
    pub fn images(&self, search: &ImageSearch) -> Result<ImagePage, Refusal> {
        let pattern = search.pattern.as_deref().unwrap_or(">");
        Self::check_pattern(&self.account, pattern)?;
        let (limit, rights) =
            (search.limit.unwrap_or(100).clamp(1, MAX_PAGE), self.account.rights.load());
        let text = search.contains.as_deref().unwrap_or_default().as_bytes();
        let after = search.after.as_deref().unwrap_or_default().as_bytes();
        let (mut first, mut total) = (BinaryHeap::<Vec<u8>>::new(), 0);
        self.vpn.caches().for_each(|_, image| {
            let subject = image.subject();
            let matches = (!search.suspect || image.suspicion().is_some())
                && (text.is_empty()
                    || subject.windows(text.len()).any(|w| w.eq_ignore_ascii_case(text)))
                && subject::covers(pattern.as_bytes(), subject)
                && rights.may_hear(subject);
            total += u64::from(matches);
            // One more than a page is kept, to know whether another follows.
            if matches
                && subject > after
                && (first.len() <= limit || first.peek().is_some_and(|l| subject < &l[..]))
            {
                first.push(subject.to_vec());
                if first.len() > limit + 1 {
                    first.pop();
                }
            }
        });
        let subjects = first.into_sorted_vec();
        let next = (subjects.len() > limit).then(|| subject::text(&subjects[limit - 1]).into());
        let images = subjects.iter().take(limit).filter_map(|s| self.with_image(s, image_report));
        Ok(ImagePage { images: images.collect(), total, next })
    }

    fn with_image<T>(&self, subject: &[u8], read: impl FnOnce(&Cache, &Image) -> T) -> Option<T> {
        let (locked, slot) = self.vpn.caches().holding(subject)?.lock(subject);
        Some(read(locked.cache, locked.image(slot?)?))
    }

    /// An image as it is served in `format`. One that the `raw` plug-in holds may be any bytes.
    pub fn image(
        &self,
        subject: &str,
        format: Option<Encoding>,
    ) -> Result<(ImageReport, Vec<u8>), Refusal> {
        Self::check_pattern(&self.account, subject)?;
        let served = self.with_image(subject.as_bytes(), |cache, image| {
            let mut made = Renderings::default();
            made.image(cache, image, Serving { format, as_recap: false });
            (image_report(cache, image), made.payloads)
        });
        served.ok_or(Refusal::NotFound("image"))
    }

    /// Removes the images that match, as a DELETE would. Walks the caches.
    pub fn delete_images(&self, pattern: &str) -> Result<u64, Refusal> {
        self.require_admin()?;
        Self::check_pattern(&self.account, pattern)?;
        self.note("delete-images", pattern.into());
        Ok(self.vpn.act_on_images(self.matching(pattern), |batch, place| batch.remove(place)))
    }

    fn matching<'a>(&self, pattern: &'a str) -> impl Fn(&Cache, &Image) -> bool + use<'a> {
        let rights = self.account.rights.load_full();
        move |_, image| {
            subject::covers(pattern.as_bytes(), image.subject()) && rights.may_hear(image.subject())
        }
    }

    /// Asks the subject's publisher for an image. Returns whether anyone listens for that.
    pub fn recap(&self, subject: &str) -> Result<bool, Refusal> {
        self.require_admin()?;
        if !subject::is_literal(subject.as_bytes()) {
            return Err(Refusal::BadSubject);
        }
        Self::check_pattern(&self.account, subject)?;
        self.note("recap", subject.into());
        let asked = self
            .vpn
            .maintain(clock::now(), |batch| batch.ask_for_recap(subject.as_bytes(), "admin"));
        Ok(asked != Asked::NobodyListens)
    }

    fn export(&self, pattern: &str, from: u64) -> Result<Exported, Refusal> {
        Self::check_pattern(&self.account, pattern)?;
        let mut records = Vec::new();
        let (images, next) = self.vpn.export(
            Position(from),
            EXPORT_PAGE_BYTES,
            self.matching(pattern),
            &mut records,
        );
        Ok(Exported {
            records: BASE64_STANDARD.encode(records),
            images,
            next: next.map(|next| next.0),
        })
    }

    /// Restored images are suspect, as after a restart, and never replace a live one.
    fn restore(&self, records: &[u8]) -> Result<Restored, Refusal> {
        self.require_admin()?;
        let images =
            SavedImage::read_all(records).map_err(|bad| Refusal::BadRequest(bad.to_string()))?;
        if !images.iter().all(|image| self.account.rights.load().may_publish(image.subject)) {
            return Err(Refusal::NotPermitted);
        }
        let (how, mut result) =
            (Import { mark: Some(Reason::Restart), replace: false }, Restored::default());
        for image in &images {
            let taken = self.vpn.maintain(clock::now(), |batch| batch.import(image, how))?;
            *if taken { &mut result.restored } else { &mut result.skipped } += 1;
        }
        Ok(result)
    }

    /// Walks the caches.
    pub fn pools(&self) -> PoolsReport {
        let sizes = self.vpn.resources.pools.sizes();
        let mut pools = sizes.map(|size| PoolReport { size, ..PoolReport::default() });
        let (mut larger, mut histogram) = (PoolReport::default(), BTreeMap::new());
        self.vpn.caches().for_each(|_, image| {
            let len = image.len() as u64;
            let pool = pools.iter_mut().find(|pool| pool.size >= len).unwrap_or(&mut larger);
            (pool.images, pool.used_bytes) = (pool.images + 1, pool.used_bytes + len);
            *histogram.entry(size_class(image.len())).or_default() += 1;
        });
        let best_sizes = best_sizes(&histogram);
        let histogram = histogram.into_iter().map(|(size, images)| [size, images]).collect();
        PoolsReport { pools: pools.into(), larger, histogram, best_sizes }
    }

    /// A user who is no admin sees only its own.
    pub fn durables(&self) -> Vec<DurableReport> {
        let (durables, now) = (&self.vpn.durables, clock::now());
        let all = durables.journal.durables().into_iter();
        let visible = all.filter(|durable| self.is_admin() || durable.owner == self.account.name);
        visible
            .map(|durable| DurableReport {
                connected: durables.is_connected(&durable.name),
                oldest_age_ms: durable.oldest_unix_ms.map(|oldest| now.saturating_sub(oldest)),
                name: durable.name,
                owner: durable.owner,
                pattern: durable.pattern,
                backlog: durable.backlog,
            })
            .collect()
    }

    /// For its owner or an admin. Waits for the disk.
    pub fn delete_durable(&self, name: &str) -> Result<(), Refusal> {
        self.vpn.delete_durable(name, &self.account)?;
        self.note("delete-durable", name.into());
        Ok(())
    }

    pub fn instances(&self) -> Vec<InstanceReport> {
        let local = |cache: &Cache| InstanceReport {
            node: self.vpn.resources.node_name.clone(),
            cluster: cache.name.clone(),
            distributed_cache: cache.settings.distributed_cache.clone(),
            state: "serving".into(),
            subjects: cache.subjects(),
            suspect: cache.suspects(),
            last_loss_unix_ms: None,
        };
        match self.vpn.remote.get() {
            Some(remote) => remote.instances(),
            None => self.vpn.caches().all.iter().map(local).collect(),
        }
    }

    /// The latest of this node and of those on its bus, oldest first.
    pub fn events(&self) -> Result<Vec<EventReport>, Refusal> {
        self.require_admin()?;
        let own = self.vpn.monitor().recent().into_iter();
        let mut events: Vec<_> = own.map(|event| EventReport::new(&self.vpn, event)).collect();
        events.extend(self.vpn.remote.get().into_iter().flat_map(|remote| remote.events()));
        events.sort_by_key(|event| event.unix_ms);
        Ok(events)
    }
}

fn image_report(cache: &Cache, image: &Image) -> ImageReport {
    ImageReport {
        subject: subject::text(image.subject()).into(),
        cache: cache.name.clone(),
        suspect: image.suspicion().map(|reason| reason.name().into()),
        seq: image.seq(),
        age_ms: clock::now().saturating_sub(image.updated),
        bytes: image.footprint() as u64,
        book: image.is_book(),
    }
}

fn session_report(peer: &Peer, session: &Session, holding_up: Vec<String>) -> SessionReport {
    let (gauges, flow) = (session.gauges(clock::now()), &session.flow);
    let mut subscription = session.label.clone();
    if subscription.is_empty() {
        let subscribed = peer.subscribed.lock();
        subscription =
            subscribed.plain_patterns().take(4).map(subject::text).collect::<Vec<_>>().join(" ");
    }
    SessionReport {
        id: session.id,
        connection: peer.id(),
        client: peer.owner.name.clone(),
        user: peer.owner.account.name.clone(),
        address: peer.hello.address.clone(),
        protocol: peer.hello.protocol.into(),
        subscription,
        queued_messages: gauges.messages,
        buffer_bytes: gauges.buffer_bytes,
        buffer_limit: flow.max_connection_buffer_size,
        disk_bytes: gauges.disk_bytes,
        disk_limit: if flow.store_message_to_disk {
            flow.max_persistent_store_size
        } else {
            Some(0)
        },
        fill: gauges.fill,
        wait_ms: if let Verdict::Wait(wait) = gauges.verdict { millis(wait) } else { 0 },
        blocked: gauges.verdict == Verdict::Blocked,
        slow: gauges.is_slow,
        unacknowledged: gauges.unacknowledged as u64,
        dropped: gauges.dropped,
        holding_up,
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Target {
    pattern: String,
    name: String,
    from: u64,
}

/// Answers a request on `$TICKWELL.<operation>`.
pub(super) fn answer(admin: &Admin, operation: &str, body: &[u8]) -> Result<Vec<u8>, Refusal> {
    fn read<T: Default + serde::de::DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
        match body {
            [] => Ok(T::default()),
            _ => {
                serde_json::from_slice(body).map_err(|error| Refusal::BadRequest(error.to_string()))
            }
        }
    }
    let answer = match operation {
        "stats" => json!(admin.stats()),
        "sessions" => json!(admin.sessions().iter().take(MAX_PAGE).collect::<Vec<_>>()),
        "pools" => json!(admin.pools()),
        "instances" => json!(admin.instances()),
        "durables" => json!(admin.durables()),
        "durables.delete" => {
            admin.delete_durable(&read::<Target>(body)?.name).map(|()| json!({"deleted": 1}))?
        }
        "images" => json!(admin.images(&read(body)?)?),
        "images.delete" => json!({"deleted": admin.delete_images(&read::<Target>(body)?.pattern)?}),
        "images.export" => {
            read(body).and_then(|t: Target| admin.export(&t.pattern, t.from)).map(|e| json!(e))?
        }
        "images.restore" => json!(admin.restore(body)?),
        _ => return Err(Refusal::NotFound("operation")),
    };
    Ok(answer.to_string().into_bytes())
}
