//! How far one copy of a peer's images has come.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use super::ledger::Ledger;
use super::wire::{Answer, Page, Progress};
use crate::broker::order::{OriginId, TRANSIT};
use crate::clock::{MILLISECOND, Nanos};

/// Far above a page that ends with the largest image.
const MAX_PAGE_BYTES: usize = 256 << 20;
/// A copy that is stuck for this much longer than `bus.timeout` is given up. A dead origin turns silent sooner.
const PATIENCE: Nanos = 1000 * MILLISECOND;

/// A page that has come whole.
pub struct Received {
    pub came: Nanos,
    pub page: Page,
    pub records: Vec<u8>,
}

pub struct Copy {
    pub peer: OriginId,
    /// The peer's images lack no message since then.
    pub whole_since: Nanos,
    /// How far this node had come when its history began. No page may be from before that.
    floor: Vec<Progress>,
    /// Where the next page starts, until the last has come.
    next: Option<u64>,
    /// The serial of the open request, and the pieces of its answer.
    asked: Option<(u64, Vec<u8>)>,
    waiting: VecDeque<Received>,
    progressed: Nanos,
    /// Hashes of the subjects that the peer has.
    seen: foldhash::HashSet<u64>,
}

impl Copy {
    pub fn new(peer: OriginId, whole_since: Nanos, floor: Vec<Progress>, now: Nanos) -> Self {
        Self {
            peer,
            whole_since,
            floor,
            next: Some(0),
            asked: None,
            waiting: VecDeque::new(),
            progressed: now,
            seen: Default::default(),
        }
    }

    /// Opens the request with this serial, unless one is open or `max_bytes` of pages wait.
    /// Returns where the page starts, and how far the peer must have come.
    pub fn ask(
        &mut self,
        serial: u64,
        max_bytes: usize,
        ledger: &Ledger,
    ) -> Option<(u64, Vec<Progress>)> {
        let from = self.next.filter(|_| self.asked.is_none() && self.footprint() < max_bytes)?;
        self.asked = Some((serial, Vec::new()));
        self.floor.retain(|&(_, origin, _)| !ledger.is_silent(origin));
        Some((from, self.floor.clone()))
    }

    pub fn awaits(&self, serial: u64) -> bool {
        self.asked.as_ref().is_some_and(|(asked, _)| *asked == serial)
    }

    /// Returns whether a whole page has now come.
    pub fn take_piece(&mut self, piece: &[u8], is_last: bool, now: Nanos) -> Result<bool, String> {
        let Some((_, bytes)) = &mut self.asked else { return Ok(false) };
        if bytes.len() + piece.len() > MAX_PAGE_BYTES {
            return Err("the page is too large".into());
        }
        bytes.extend_from_slice(piece);
        let Some((_, bytes)) = self.asked.take_if(|_| is_last) else { return Ok(false) };
        match Answer::read(&bytes)? {
            (Answer::Behind, _) => Ok(false),
            (Answer::Refused(why), _) => Err(format!("the peer refused: {why}")),
            (Answer::Page(page), _) if page.next.is_some() && page.next <= self.next => {
                Err("the page is malformed: it leads nowhere".into())
            }
            (Answer::Page(page), records) => {
                self.next = page.next;
                self.progressed = now;
                self.waiting.push_back(Received { came: now, page, records: records.to_vec() });
                Ok(true)
            }
        }
    }

    /// The next page, once this node has every message that the peer had when it took the page.
    /// Unnumbered messages that reached the peer first are given time to arrive.
    pub fn take_due(&mut self, ledger: &mut Ledger, now: Nanos) -> Option<Received> {
        let due = self.waiting.pop_front_if(|Received { came, page, .. }| {
            ledger.learn_origins(&page.progress, now);
            let is_reached = |&at: &Progress| ledger.has_reached(at) || ledger.is_silent(at.1);
            now >= *came + TRANSIT && page.progress.iter().all(is_reached)
        })?;
        self.progressed = now;
        Some(due)
    }

    pub fn is_stuck(&self, timeout: Nanos, now: Nanos) -> bool {
        now >= self.progressed + timeout + PATIENCE
    }

    pub fn note_seen(&mut self, subject: &[u8]) {
        self.seen.insert(self.seen.hasher().hash_one(subject));
    }

    pub fn has_seen(&self, subject: &[u8]) -> bool {
        self.seen.contains(&self.seen.hasher().hash_one(subject))
    }

    pub fn footprint(&self) -> usize {
        let pages = self.waiting.iter().map(|received| {
            received.records.len() + received.page.heads.as_ref().map_or(0, String::len)
        });
        pages.sum::<usize>() + self.asked.as_ref().map_or(0, |(_, pieces)| pieces.len())
    }
}
