//! Copying a peer's images, a page at a time, while both nodes go on delivering.
//!
//! The peer takes each page at a known point in every node's numbering. The copier waits until it
//! has come as far, then applies to each image the messages of its history that lie beyond.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use serde_json::json;

use super::history::{Trail, held_by_sequence};
use super::instance::{Instance, Recovery};
use super::ledger::{Ledger, SILENCE};
use super::link::Link;
use super::wire::{Answer, DIRECT, FORMAT, OriginId, Page, PageRequest, Progress};
use crate::broker::{Adoption, Counter, Router};
use crate::cache::{Cache, Image, Position, SavedImage};
use crate::clock::Millis;

/// Bounds how long a page keeps the peer's own publishers waiting.
const PAGE_BYTES: usize = 128 << 10;
const PAGE_VISITS: usize = 8192;
/// Far above a page that ends with the largest image.
const MAX_PAGE_BYTES: usize = 256 << 20;
/// A page waits this long for unnumbered messages that reached the peer first.
const TRANSIT: Millis = 100;
const MAX_WAITING_PAGES: usize = 128;
/// A copy that has got no further for this long is given up. A dead origin turns silent sooner.
const PATIENCE: Millis = SILENCE + 1000;
const PIECE_HEAD: usize = 9;

pub struct Copy {
    pub peer: OriginId,
    whole_since: Millis,
    floor: Vec<Progress>,
    /// Where the next page starts, until the last has come.
    next: Option<u64>,
    /// The serial of the open request, and the pieces of its answer.
    asked: Option<(u64, Vec<u8>)>,
    waiting: VecDeque<(Millis, Page, Vec<u8>)>,
    progressed: Millis,
    /// Hashes of the subjects that the peer has.
    seen: foldhash::HashSet<u64>,
}

impl Copy {
    pub fn new(peer: OriginId, whole_since: Millis, floor: Vec<Progress>, now: Millis) -> Self {
        let (waiting, seen) = Default::default();
        Self {
            peer,
            whole_since,
            floor,
            next: Some(0),
            asked: None,
            waiting,
            progressed: now,
            seen,
        }
    }

    /// Returns whether a whole page has now come.
    fn take_piece(&mut self, last: bool, piece: &[u8], now: Millis) -> Result<bool, String> {
        let Some((_, bytes)) = &mut self.asked else { return Ok(false) };
        if bytes.len() + piece.len() > MAX_PAGE_BYTES {
            return Err("the page is too large".into());
        }
        bytes.extend_from_slice(piece);
        let Some((_, bytes)) = self.asked.take_if(|_| last) else { return Ok(false) };
        match Answer::read(&bytes)? {
            (Answer::Behind, _) => Ok(false),
            (Answer::Refused(why), _) => Err(format!("the peer refused: {why}")),
            (Answer::Page(page), _) if page.next.is_some() && page.next <= self.next => {
                Err("the page is malformed: it leads nowhere".into())
            }
            (Answer::Page(page), records) => {
                (self.next, self.progressed) = (page.next, now);
                self.waiting.push_back((now, page, records.to_vec()));
                Ok(true)
            }
        }
    }
}

impl Instance {
    fn copy(&mut self) -> Option<&mut Copy> {
        self.recovery.as_mut()?.copy.as_mut()
    }
}

/// The peer's side.
impl Link {
    pub(super) fn answer_page_request(&mut self, request: &PageRequest) {
        let mut records = Vec::new();
        let answer = match self.source_for(request) {
            Err(why) => Answer::Refused(why.into()),
            Ok(_) if !request.floor.iter().all(|&at| self.ledger.has_reached(at)) => Answer::Behind,
            Ok(number) => {
                self.export_all();
                let (vpn, from) = (self.shared.vpn.clone(), Position(request.from));
                let take = || {
                    self.export_all();
                    page(&self.instances[number], &self.ledger, &vpn, from, &mut records)
                };
                Answer::Page(vpn.without_publishers(take, |page, _| page))
            }
        };
        let (bytes, connection) = (answer.write(&records), &self.shared.connection);
        let to = self.shared.internal(format_args!("to.{:x}.page", request.origin));
        let size = connection.client.max_payload().saturating_sub(PIECE_HEAD).max(1);
        let mut pieces = bytes.chunks(size).peekable();
        while let Some(piece) = pieces.next() {
            let last = [u8::from(pieces.peek().is_none())];
            connection.send(
                &*to,
                None,
                [&request.serial.to_le_bytes(), &last[..], piece].concat().into(),
            );
        }
    }

    fn source_for(&self, request: &PageRequest) -> Result<usize, &'static str> {
        let instance = self.instances.iter().find(|i| i.cache().name == request.cluster);
        let instance = instance.filter(|i| i.recovery.is_none()).ok_or("it is not serving")?;
        let reads = |id| instance.lanes.iter().any(|&lane| self.ledger.lane_id(lane) == id);
        if request.format != FORMAT {
            Err("it writes another format")
        } else if !request.lanes.iter().copied().all(reads) {
            Err("its bus.subjects differ")
        } else {
            Ok(instance.number)
        }
    }
}

fn page(
    instance: &Instance,
    ledger: &Ledger,
    vpn: &crate::broker::Vpn,
    from: Position,
    records: &mut Vec<u8>,
) -> Page {
    let (mut publishers, mut packed, mut visits) = (Vec::new(), Vec::new(), 0);
    let next = vpn.caches().walk(from, |cache, image| {
        if instance.shares(cache, image) {
            image.save(cache.dictionary(image.subject()), &mut packed, records);
            publishers.push(if image.publisher < DIRECT { ledger.id } else { image.publisher });
        }
        visits += 1;
        records.len() < PAGE_BYTES && visits < PAGE_VISITS
    });
    let (progress, checksum) = (ledger.progress(&instance.lanes), crc32fast::hash(records));
    Page { next: next.map(|next| next.0), progress, publishers, checksum }
}

/// The copier's side.
impl Link {
    pub(super) fn take_piece(&mut self, piece: &[u8], now: Millis) {
        let Some((&[serial @ .., last], piece)) = piece.split_first_chunk::<PIECE_HEAD>() else {
            return self.shared.refuse("", "a piece of a page is malformed");
        };
        for number in 0..self.instances.len() {
            let is_asked = |copy: &&mut Copy| {
                copy.asked.as_ref().is_some_and(|(asked, _)| asked.to_le_bytes() == serial)
            };
            let Some(copy) = self.instances[number].copy().filter(is_asked) else { continue };
            match copy.take_piece(last != 0, piece, now) {
                Ok(true) => self.ask_for_page(number),
                Ok(false) => {}
                Err(why) => self.refuse_copy(number, &why, now),
            }
        }
    }

    fn refuse_copy(&mut self, number: usize, why: &str, now: Millis) {
        self.shared.vpn.monitor().add(Counter::BusRefused, 1);
        self.instances[number].give_up_copy(why, now);
    }

    fn ask_for_page(&mut self, number: usize) {
        let instance = &mut self.instances[number];
        let cluster = instance.cache().name.clone();
        let lanes = instance.lanes.iter().map(|&lane| self.ledger.lane_id(lane)).collect();
        let is_free = |c: &&mut Copy| c.asked.is_none() && c.waiting.len() < MAX_WAITING_PAGES;
        let Some(copy) = instance.copy().filter(is_free) else { return };
        let Some(from) = copy.next else { return };
        copy.floor.retain(|&(_, origin, _)| !self.ledger.is_silent(origin));
        let (origin, serial, floor) = (self.ledger.id, fastrand::u64(..), copy.floor.clone());
        let request = PageRequest { format: FORMAT, origin, serial, cluster, from, lanes, floor };
        copy.asked = Some((serial, Vec::new()));
        let to = self.shared.internal(format_args!("to.{:x}.copy", copy.peer));
        self.shared.connection.send(to, None, json!(request).to_string().into());
    }

    /// Takes an instance's copy one step further. Returns whether another step may be ready.
    pub(super) fn advance_copy(&mut self, number: usize, now: Millis) -> bool {
        self.ask_for_page(number);
        let (instance, ledger) = (&mut self.instances[number], &mut self.ledger);
        let Some(Recovery { history, copy: Some(copy), .. }) = &mut instance.recovery else {
            return false;
        };
        let is_due = |(came, page, _): &mut (Millis, Page, _)| {
            ledger.learn_origins(&page.progress, now);
            let is_reached = |&at: &Progress| ledger.has_reached(at) || ledger.is_silent(at.1);
            now >= *came + TRANSIT && page.progress.iter().all(is_reached)
        };
        if history.has_overflowed() {
            self.shared.vpn.monitor().limit("bus_copy_history", || json!({}));
            instance.give_up_copy("too much arrived meanwhile", now);
        } else if let Some((_, page, records)) = copy.waiting.pop_front_if(is_due) {
            copy.progressed = now;
            match self.adopt_page(number, &page, &records, now) {
                Ok(()) if page.next.is_none() => self.finish_copy(number, now),
                Ok(()) => return true,
                Err(why) => self.refuse_copy(number, &why, now),
            }
        } else if now >= copy.progressed + PATIENCE || self.ledger.is_silent(copy.peer) {
            instance.give_up_copy("the peer did not answer", now);
        }
        false
    }

    /// Takes all of a page, or none of it.
    fn adopt_page(
        &mut self,
        number: usize,
        page: &Page,
        records: &[u8],
        now: Millis,
    ) -> Result<(), String> {
        let malformed = |why: &dyn std::fmt::Display| format!("the page is malformed: {why}");
        let saved = SavedImage::read_all(records).map_err(|bad| malformed(&bad))?;
        if saved.len() != page.publishers.len() {
            return Err(malformed(&"it miscounts its images"));
        }
        let (vpn, mut images) = (self.shared.vpn.clone(), Vec::with_capacity(saved.len()));
        let finder = vpn.caches().finder();
        for (saved, &publisher) in saved.iter().zip(&page.publishers) {
            if finder.find(saved.subject) == Some(number)
                && self.shared.carried.holds(saved.subject)
            {
                let rebuilt = saved.rebuild(&vpn.caches().all[number], now);
                let mut image = rebuilt.map_err(|problem| malformed(&problem))?;
                image.publisher = publisher;
                images.push(image);
            }
        }
        vpn.monitor().add(Counter::BusCopied, images.len() as u64);
        self.export_all();
        // What local clients have published must be in the history before an image is replaced.
        let complete_history = || {
            self.export_all();
            self
        };
        vpn.without_publishers(complete_history, |link, batch| {
            images.into_iter().for_each(|image| link.adopt(number, image, page, batch));
        });
        Ok(())
    }

    fn adopt(
        &mut self,
        cache_number: usize,
        mut image: Image,
        page: &Page,
        batch: &mut Router<'_>,
    ) {
        let Some(Recovery { history, copy: Some(copy), .. }) =
            &mut self.instances[cache_number].recovery
        else {
            return;
        };
        let (vpn, subject) = (&self.shared.vpn, image.subject().to_vec());
        let cache = &vpn.caches().all[cache_number];
        copy.seen.insert(copy.seen.hasher().hash_one(&subject[..]));
        let trail = history.trail(&subject);
        let held = trail.map_or(Some(0), |trail| held(trail, &image, page, cache));
        let later =
            trail.iter().flat_map(|trail| trail.entries.iter().skip(held.unwrap_or(usize::MAX)));
        let later: Vec<_> = later.map(|entry| (entry.publisher, entry.message(&subject))).collect();
        // The peer has yet to notice the silence for which this node would have marked the image.
        let last = later.last().map_or(image.publisher, |&(publisher, _)| publisher);
        let is_unheard = self.ledger.is_silent(last) && page.progress.iter().any(|at| at.1 == last);
        if image.publisher == self.ledger.id {
            let (locked, slot) = cache.lock(&subject);
            let own = slot.and_then(|slot| locked.image(slot)).map(|own| own.publisher);
            image.publisher = own.unwrap_or(image.publisher);
        }
        let continuous = held.is_some() && !is_unheard;
        let refused = Adoption { cache_number, image, later, continuous }.carry_out(batch).err();
        if let Some(limit) = refused.and_then(|problem| problem.limit()) {
            vpn.monitor().limit(limit, || json!({"subject": crate::subject::text(&subject)}));
        }
    }

    /// Removes the images that the peer must have had, and has no more.
    fn finish_copy(&mut self, number: usize, now: Millis) {
        let instance = &self.instances[number];
        let Some(Recovery { history, copy: Some(copy), .. }) = &instance.recovery else { return };
        let was_deleted = |cache: &Cache, image: &Image| {
            image.suspicion().is_some()
                && image.updated >= copy.whole_since
                && instance.shares(cache, image)
                && !copy.seen.contains(&copy.seen.hasher().hash_one(image.subject()))
                && history.trail(image.subject()).is_none()
        };
        if instance.cache().suspects() > 0 {
            self.shared.vpn.act_on_images(was_deleted, |batch, place| batch.remove(place));
        }
        self.instances[number].whole_since = copy.whole_since;
        self.instances[number].failures = 0;
        self.instances[number].serve("copied from a peer", now);
    }
}

/// How many messages of its trail an image holds: by the nodes' numbers, or else by the feed's.
fn held(trail: &Trail, image: &Image, page: &Page, cache: &Cache) -> Option<usize> {
    trail.held_at(&page.progress).or_else(|| {
        let (subject, mut packed) = (image.subject(), Vec::new());
        let seqs = trail.entries.iter().map(|entry| {
            let payload = entry.message(subject).payload;
            let (read, _) = cache.read(subject, payload, image.version(), &mut packed);
            read.decoded.ok()?.header.seq
        });
        held_by_sequence(image.seq(), &seqs.collect::<Vec<_>>())
    })
}
