//! Copying a peer's images, a page at a time, while both nodes go on delivering.
//!
//! The peer takes each page at a known point in every node's numbering. The copier waits until it
//! has come as far, then applies to each image the messages of its history that lie beyond.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::cluster::Cluster;
use super::copy::Received;
use super::history::{Trail, held_by_sequence};
use super::instance::Recovery;
use super::nats::Connection;
use super::sender::Sender;
use super::shared::refuse;
use super::wire::{Answer, FORMAT, PIECE_HEAD, Page, PageRequest};
use crate::broker::order::{DIRECT, DeletionIndex, Head};
use crate::broker::remote::Adoption;
use crate::broker::{Counter, Message, Router};
use crate::cache::{Cache, Image, Position, SavedImage};
use crate::clock::{self, MILLISECOND, Millis, Nanos};
use crate::subject;

/// Bounds how long a page keeps either node's own publishers waiting.
const PAGE_BYTES: usize = 128 << 10;
const PAGE_VISITS: usize = 8192;
/// Bytes of history applied under one hold of the routes, unless one subject has more.
const REPLAY_BYTES: usize = 256 << 10;

/// The parts of a link that a copy needs, on either side.
pub struct Copying<'a> {
    pub cluster: &'a mut Cluster,
    pub sender: &'a mut Sender,
    pub connection: &'a mut Connection,
}

/// An image of a page, with where it stands in the order between nodes.
struct Copied {
    image: Image,
    head: Head,
}

impl Copying<'_> {
    /// Runs `act` while no client publishes, and with all that they have published numbered.
    fn at_rest<T>(&mut self, act: impl FnOnce(&mut Cluster, &mut Router<'_>) -> T) -> T {
        // Most of the queue is sent before anyone has to wait for it.
        self.sender.send_all(self.cluster, self.connection);
        self.cluster.vpn.clone().without_publishers(|router| {
            self.sender.send_all(self.cluster, self.connection);
            act(self.cluster, router)
        })
    }

    /// Whether [`Self::at_rest`] may add the whole queue to what the socket has not taken yet.
    fn has_room(&self) -> bool {
        self.connection.unwritten().len() < self.cluster.shared.outgoing.max_bytes
    }

    pub fn answer(&mut self, request: &PageRequest) {
        let mut records = Vec::new();
        let is_ready = self.cluster.is_on_the_bus
            && self.has_room()
            && request.floor.iter().all(|&at| self.cluster.ledger.has_reached(at));
        let answer = match source_for(self.cluster, request) {
            Err(why) => Answer::Refused(why.into()),
            Ok(_) if !is_ready => Answer::Behind,
            Ok(number) => Answer::Page(self.at_rest(|cluster, _| {
                take_page(cluster, number, Position(request.from), &mut records)
            })),
        };
        let bytes = answer.write(&records);
        let to = self.cluster.shared.internal(format_args!("to.{:x}.page", request.origin));
        let size = self.connection.max_payload.saturating_sub(PIECE_HEAD).max(1);
        let mut pieces = bytes.chunks(size).peekable();
        while let Some(piece) = pieces.next() {
            let is_last = [u8::from(pieces.peek().is_none())];
            let payload = [&request.serial.to_le_bytes(), &is_last[..], piece].concat();
            self.connection.publish(Message::new(to.as_bytes(), &payload));
        }
    }

    pub fn take_piece(&mut self, piece: &[u8], now: Nanos) {
        let Some((&[serial @ .., is_last], piece)) = piece.split_first_chunk::<PIECE_HEAD>() else {
            return refuse(self.cluster.vpn.monitor(), b"", "a piece of a page is malformed");
        };
        for number in 0..self.cluster.instances.len() {
            let copy = self.cluster.instances[number].copy();
            let Some(copy) = copy.filter(|copy| copy.awaits(u64::from_le_bytes(serial))) else {
                continue;
            };
            match copy.take_piece(piece, is_last != 0, now) {
                Ok(true) => self.ask_for_page(number),
                Ok(false) => {}
                Err(why) => self.refuse_copy(number, &why, now),
            }
        }
    }

    fn refuse_copy(&mut self, number: usize, why: &str, now: Nanos) {
        self.cluster.vpn.monitor().add(Counter::BusRefused, 1);
        self.cluster.instances[number].give_up_copy(why, now);
    }

    pub fn ask_for_page(&mut self, number: usize) {
        let Cluster { instances, ledger, shared, .. } = &mut *self.cluster;
        let serial = fastrand::u64(..);
        let Some(copy) = instances[number].copy() else { return };
        let Some((from, floor)) = copy.ask(serial, shared.outgoing.max_bytes / 2, ledger) else {
            return;
        };
        let to = shared.internal(format_args!("to.{:x}.copy", copy.peer));
        let request = PageRequest {
            format: FORMAT,
            origin: ledger.id,
            serial,
            cluster: instances[number].cache().name.clone(),
            from,
            lanes: instances[number].lanes.iter().map(|&lane| ledger.lane_id(lane)).collect(),
            floor,
        };
        self.connection.publish(Message::new(to.as_bytes(), json!(request).to_string().as_bytes()));
    }

    /// Adopts an instance's next page if it is due. Returns whether it did.
    pub fn advance(&mut self, number: usize, now: Nanos) -> bool {
        let has_room = self.has_room();
        let timeout = self.cluster.shared.timeout;
        let Cluster { instances, ledger, vpn, .. } = &mut *self.cluster;
        let instance = &mut instances[number];
        let Some(Recovery { history, copy: Some(copy), .. }) = &mut instance.recovery else {
            return false;
        };
        if history.has_overflowed() {
            vpn.monitor().limit("bus_copy_history", || json!({}));
            instance.give_up_copy("too much arrived meanwhile", now);
        } else if has_room && let Some(received) = copy.take_due(ledger, now) {
            match self.adopt_page(number, &received, now) {
                Ok(()) if received.page.next.is_some() => self.ask_for_page(number),
                Ok(()) => {
                    self.cluster.instances[number].finish_copy(now);
                    self.cluster.has_walked = true;
                }
                Err(why) => self.refuse_copy(number, &format!("the page is malformed: {why}"), now),
            }
            return true;
        } else if copy.is_stuck(timeout, now) || ledger.is_silent(copy.peer) {
            instance.give_up_copy("the peer did not answer", now);
        }
        false
    }

    /// Takes all of a page, or none of it.
    fn adopt_page(&mut self, number: usize, received: &Received, now: Nanos) -> Result<(), String> {
        let Some(peer) = self.cluster.instances[number].copy().map(|copy| copy.peer) else {
            return Ok(());
        };
        let images = read_page(self.cluster, number, peer, received, now)?;
        self.cluster.vpn.monitor().add(Counter::BusCopied, images.len() as u64);
        let blind_until = match received.page.blind_until {
            0 => 0,
            time => self.cluster.ledger.clock(peer).translate(time, now).latest,
        };
        let deletions = DeletionIndex::new(self.cluster.shared.deletions.lock().all());
        let mut images = images.into_iter().peekable();
        while images.peek().is_some() {
            self.at_rest(|cluster, router| {
                let mut replayed = 0;
                while replayed < REPLAY_BYTES
                    && let Some(copied) = images.next()
                {
                    let page = &received.page;
                    replayed +=
                        adopt(cluster, number, copied, (page, blind_until), &deletions, router);
                }
            });
        }
        Ok(())
    }
}

/// The number of the instance that a request is for.
fn source_for(cluster: &Cluster, request: &PageRequest) -> Result<usize, &'static str> {
    let instance = cluster.instances.iter().find(|i| i.cache().name == request.cluster);
    let instance = instance.filter(|i| i.serves_others()).ok_or("it is not serving")?;
    let reads = |id| instance.lanes.iter().any(|&lane| cluster.ledger.lane_id(lane) == id);
    if request.format != FORMAT {
        Err("it writes another format")
    } else if !request.lanes.iter().copied().all(reads) {
        Err("its bus.subjects differ")
    } else {
        Ok(instance.number)
    }
}

fn take_page(cluster: &Cluster, number: usize, from: Position, records: &mut Vec<u8>) -> Page {
    let Cluster { vpn, shared, ledger, instances, .. } = cluster;
    let mut publishers = Vec::new();
    let mut heads = Vec::new();
    let mut packed = Vec::new();
    let mut visits = 0;
    let next = vpn.caches().walk(from, |cache, image| {
        if instances[number].shares(cache, image) {
            image.save(cache.dictionary(image.subject()), &mut packed, records);
            publishers.push(if image.publisher < DIRECT { ledger.id } else { image.publisher });
            shared.order.with_head(image.subject(), |head| head.write(&mut heads));
        }
        visits += 1;
        records.len() < PAGE_BYTES && visits < PAGE_VISITS
    });
    Page {
        next: next.map(|next| next.0),
        progress: ledger.progress(&instances[number].lanes),
        publishers,
        checksum: crc32fast::hash(records),
        heads: Some(BASE64_STANDARD.encode(heads)),
        blind_until: shared.order.blind_until(number),
    }
}

/// The images of a page that belong to an instance, with their times put onto this node's clock.
fn read_page(
    cluster: &Cluster,
    number: usize,
    peer: u64,
    Received { came, page, records }: &Received,
    now: Nanos,
) -> Result<Vec<Copied>, String> {
    let saved = SavedImage::read_all(records).map_err(|bad| bad.to_string())?;
    let heads = page.heads.as_ref().map(|text| BASE64_STANDARD.decode(text).unwrap_or_default());
    let heads = heads.as_ref().map(|bytes| bytes.as_chunks::<{ Head::LEN }>().0);
    if saved.len() != page.publishers.len() || heads.is_some_and(|h| h.len() != saved.len()) {
        return Err("it miscounts its images".into());
    }
    let clock = cluster.ledger.clock(peer);
    let caches = cluster.vpn.caches();
    let finder = caches.finder();
    let mut images = Vec::with_capacity(saved.len());
    for (index, saved) in saved.iter().enumerate() {
        let subject = saved.subject;
        if finder.find(subject) != Some(number) || !cluster.shared.carried.holds(subject) {
            continue;
        }
        let rebuilt = saved.rebuild(&caches.all[number], Millis::MAX);
        let mut image = rebuilt.map_err(|problem| problem.to_string())?;
        let updated = clock.estimate(image.updated.saturating_mul(MILLISECOND));
        image.updated = clock::to_millis(updated.min(now));
        image.publisher = page.publishers[index];
        let head = match heads {
            Some(heads) => Head::read(&heads[index], |time| clock.translate(time, now)),
            None => Head::untimed(image.publisher, *came),
        };
        images.push(Copied { image, head });
    }
    Ok(images)
}

/// Returns the bytes of the subject's history.
fn adopt(
    cluster: &mut Cluster,
    cache_number: usize,
    Copied { mut image, head }: Copied,
    (page, blind_until): (&Page, Nanos),
    deletions: &DeletionIndex,
    router: &mut Router<'_>,
) -> usize {
    let Cluster { vpn, shared, ledger, instances, .. } = cluster;
    let Some(Recovery { history, copy: Some(copy), .. }) = &mut instances[cache_number].recovery
    else {
        return 0;
    };
    let subject = image.subject().to_vec();
    // The peer has yet to hear of that deletion, or is too old to.
    if deletions.removes(&subject, image.updated, || head) {
        return 0;
    }
    copy.note_seen(&subject);
    let cache = &vpn.caches().all[cache_number];
    let trail = history.trail(&subject);
    let held = trail.map_or(Some(0), |trail| held(trail, &image, page, cache));
    let later =
        trail.iter().flat_map(|trail| trail.entries.iter().skip(held.unwrap_or(usize::MAX)));
    let later: Vec<_> = later.map(|entry| (entry.arrival, entry.message(&subject))).collect();
    // The peer has yet to notice the silence for which this node would have marked the image.
    let last = later.last().map_or(image.publisher, |(arrival, _)| arrival.publisher);
    let is_unheard = ledger.is_silent(last) && page.progress.iter().any(|at| at.1 == last);
    if image.publisher == ledger.id {
        let (locked, slot) = cache.lock(&subject);
        let own = slot.and_then(|slot| locked.image(slot)).map(|own| own.publisher);
        image.publisher = own.filter(|&own| own < DIRECT).unwrap_or(image.publisher);
    }
    let is_continuous = held.is_some() && !is_unheard;
    let adoption = Adoption { cache_number, image, head, blind_until, later, is_continuous };
    if let Some(limit) =
        adoption.carry_out(router, &shared.order).err().and_then(|problem| problem.limit())
    {
        vpn.monitor().limit(limit, || json!({"subject": subject::text(&subject)}));
    }
    trail.map_or(0, |trail| trail.bytes)
}

/// How many messages of its trail an image holds: by the nodes' numbers, or else by the feed's.
fn held(trail: &Trail, image: &Image, page: &Page, cache: &Cache) -> Option<usize> {
    trail.held_at(&page.progress).or_else(|| {
        let subject = image.subject();
        let mut packed = Vec::new();
        let seqs = trail.entries.iter().map(|entry| {
            let payload = entry.message(subject)?.payload;
            let (read, _) = cache.read(subject, payload, image.version(), &mut packed);
            read.decoded.ok()?.header.seq
        });
        held_by_sequence(image.seq(), &seqs.collect::<Vec<_>>())
            .filter(|&held| trail.may_be_held(held, &page.progress))
    })
}
