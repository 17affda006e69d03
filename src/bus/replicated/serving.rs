//! The task that serves one durable's members on this node, a [`Turn`] at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};

use super::bank::{Bank, RETRY};
use super::catalog::Entry;
use super::jetstream::Failure;
use super::kept::{self, Kept, Reading};
use super::progress::{Burials, Progress};
use super::seat::{Bell, Seat};
use super::sifting::Verdict;
use super::turn::{Part, Shelf, Turn};
use super::values::{self, Version};
use crate::broker::{Charge, DEAD_QUEUE, Refusal, Selector, dead_letter};
use crate::bus::patterns::covers;
use crate::clock::{self, Millis};
use crate::store::journal::{Ended, Lifetime, Stats};

/// Messages that one durable may have out, on all nodes together.
const MAX_OUT: usize = 32_768;
/// What one of them may take in the durable's progress, which must fit one message of the bus.
const BYTES_PER_OUT: usize = 24;
/// Messages that are asked for at once by their numbers.
const FETCHED_AT_ONCE: usize = 32;
/// How often the progress is read without any news of it.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const COUNT_INTERVAL: Duration = Duration::from_secs(2);
/// The node that took the last messages gives the others this long to take the next.
const COURTESY: Duration = Duration::from_millis(3);

/// For this many of `bus.timeout`, a server that lacks something is taken to be catching up.
const LEADER_PATIENCE: u32 = 5;

/// Adds a member to its durable's task, which is started if this node has none.
pub fn seat(bank: &Arc<Bank>, entry: Arc<Entry>, seat: Arc<Seat>) {
    let mut bells = bank.bells.lock();
    let bell = bells.entry(entry.id).or_insert_with(|| {
        let bell = Bell::new(entry);
        tokio::spawn(Serving::new(bank.clone(), bell.clone()).run());
        bell
    });
    _ = seat.bell.set(bell.clone());
    bell.seats.lock().push(seat);
    bell.ring_for_news();
}

struct Serving {
    bank: Arc<Bank>,
    bell: Arc<Bell>,
    entry: Arc<Entry>,
    selector: Option<Selector>,
    progress: Progress,
    version: Version,
    /// When the progress was last read. `None` if it must be before the next turn.
    read_at: Option<Instant>,
    /// Since when the bus has had an older progress than this.
    behind_since: Option<Instant>,
    reading: Reading,
    /// The last read found nothing, and no news has come since.
    is_dry: bool,
    shelf: Shelf,
    /// Since when the stream has lacked each of the messages that have come back.
    missing_since: BTreeMap<u64, Instant>,
    next_part: usize,
    /// When the backlog may next be counted.
    count_due: Instant,
    charge: Option<Charge>,
}

impl Serving {
    fn new(bank: Arc<Bank>, bell: Arc<Bell>) -> Self {
        let entry = bell.entry.clone();
        Self {
            selector: entry
                .definition
                .selector
                .as_deref()
                .and_then(|text| Selector::parse(text).ok()),
            progress: Progress::new(entry.stream, entry.start),
            version: Version::default(),
            read_at: None,
            behind_since: None,
            reading: Reading::new(&entry.definition.pattern, 0),
            is_dry: false,
            shelf: Shelf::default(),
            missing_since: BTreeMap::new(),
            next_part: 0,
            count_due: Instant::now(),
            charge: bank.vpn.upgrade().map(|vpn| Charge::new(&vpn.resources.memory)),
            bank,
            bell,
            entry,
        }
    }

    async fn run(mut self) {
        while self.has_seats() {
            let next_due = self.give_back_overdue();
            let pause = match self.take_turn().await {
                Ok(true) => continue,
                // A new member may be waiting to hear of another's node, and one may be lost any time.
                Ok(false) if self.has_others() => RETRY,
                Ok(false) => CHECK_INTERVAL,
                Err(failure @ Failure::Unfit(_)) => {
                    self.end_all(&Refusal::from(failure).into());
                    continue;
                }
                Err(_) => {
                    self.read_at = None;
                    self.stand_by().await;
                    continue;
                }
            };
            let until_due =
                next_due.map(|due| Duration::from_millis(due.saturating_sub(clock::now())));
            _ = timeout(until_due.map_or(pause, |wait| wait.min(pause)), self.bell.rung.notified())
                .await;
        }
    }

    /// Ends the task if it has none, in a way that no new one is missed.
    fn has_seats(&self) -> bool {
        let mut bells = self.bank.bells.lock();
        let has_seats = !self.bell.seats.lock().is_empty();
        if !has_seats {
            bells.remove(&self.entry.id);
        }
        has_seats
    }

    fn seats(&self) -> Vec<Arc<Seat>> {
        self.bell.seats.lock().clone()
    }

    fn has_others(&self) -> bool {
        self.progress.members.iter().any(|member| member.node != self.bank.origin())
    }

    fn end_all(&self, why: &Ended) {
        let seats = std::mem::take(&mut *self.bell.seats.lock());
        seats.iter().for_each(|seat| seat.end(why.clone()));
    }

    /// Waits a moment for the bus. A client that has asked for what there is gets nothing meanwhile.
    async fn stand_by(&self) {
        for seat in self.seats() {
            let mut state = seat.state.lock();
            let was_waiting = state.answered < state.asked;
            state.answered = state.asked;
            drop(state);
            if was_waiting {
                seat.subscriber.wake();
            }
        }
        sleep(RETRY).await;
    }

    /// Returns when the next delivery may be overdue.
    fn give_back_overdue(&self) -> Option<Millis> {
        let now = clock::now();
        let next_of = |seat: Arc<Seat>| {
            let (has_overdue, next_due) = seat.state.lock().give_back_overdue(now);
            if has_overdue {
                seat.subscriber.wake();
            }
            next_due
        };
        self.seats().into_iter().filter_map(next_of).min()
    }

    /// Keeps [`Bell::backlog`] up to date while reports ask for it.
    fn count_backlog(&mut self, has_room: bool) {
        if has_room && self.is_dry {
            self.bell.backlog.store(self.progress.out.len() as u64, Relaxed);
        } else if Instant::now() >= self.count_due && self.bell.wants_count.swap(false, Relaxed) {
            self.count_due = Instant::now() + COUNT_INTERVAL;
            let (bank, entry) = (self.bank.clone(), self.entry.clone());
            tokio::spawn(async move { super::describe(&bank, &entry).await });
        }
    }

    /// Returns whether another turn should follow at once.
    async fn take_turn(&mut self) -> Result<bool, Failure> {
        if self.bank.is_deleted(&self.entry) {
            self.end_all(&Ended::Deleted);
            return Ok(true);
        }
        let stream = self.bank.extent()?.id;
        let parts: Vec<_> = self.seats().iter().map(Part::of).collect();
        let is_asked = parts.iter().any(|part| part.asked > part.seat.state.lock().answered);
        let has_news = self.bell.has_news.swap(false, Relaxed) || is_asked;
        self.is_dry &= !has_news;
        let has_room = parts.iter().any(|part| part.room > 0);
        self.count_backlog(has_room);
        let is_busy = parts.iter().any(|part| !part.words.is_empty() || !part.has_started)
            || (has_room && !self.is_dry);
        if self.has_others()
            && has_room
            && !self.is_dry
            && self.progress.last_taker == self.bank.origin()
        {
            sleep(COURTESY).await;
        }
        if has_news
            || (is_busy && self.has_others())
            || self.read_at.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL)
        {
            self.read_progress().await?;
        }
        if self.progress.stream != stream {
            return self.start_afresh(stream, &parts).await.map(|()| true);
        }
        if has_room {
            self.stock().await?;
        }

        let (bank, entry, selector) =
            (self.bank.clone(), self.entry.clone(), self.selector.clone());
        let mut turn = Turn {
            bank: &bank,
            entry: &entry,
            selector: selector.as_ref(),
            progress: self.progress.clone(),
            parts,
            burials: Vec::new(),
            counts: Stats::default(),
            next_part: self.next_part,
        };
        turn.take_words();
        turn.update_members();
        let max_payload = self.bank.side.server().ok_or(Failure::Silence)?.max_payload;
        let has_all = turn.hand_out(&mut self.shelf, MAX_OUT.min(max_payload / BYTES_PER_OUT));
        let has_changed = turn.progress != self.progress;
        if has_changed {
            match self.bury(&turn.burials).await {
                // Room comes only by acknowledging, so that must go on. They are delivered again.
                Err(failure) if failure.is_lack_of_room() || failure == Failure::Missing => {
                    self.bank.report(&failure);
                    turn.progress.unbury(&turn.burials, &self.progress);
                }
                buried => buried?,
            }
            if !self.save(turn.progress.clone()).await? {
                return Ok(true);
            }
        }
        self.conclude(turn, has_all && (self.is_dry || !has_changed)).await;
        Ok(has_changed || (!has_all && self.missing_since.is_empty()))
    }

    async fn read_progress(&mut self) -> Result<(), Failure> {
        let (progress, version) = self.bank.catalog.progress_of(&self.entry).await?;
        // A server that has just ceased to lead, or begun to, may answer with what is out of date.
        if version.seq < self.version.seq
            && self.behind_since.get_or_insert_with(Instant::now).elapsed()
                < LEADER_PATIENCE * self.bank.timeout()
        {
            return Err(Failure::Silence);
        }
        (self.progress, self.version, self.behind_since) = (progress, version, None);
        self.read_at = Some(Instant::now());
        Ok(())
    }

    /// Somebody has deleted the stream, and with it an unknown number of the durable's messages.
    async fn start_afresh(&mut self, stream: u64, parts: &[Part]) -> Result<(), Failure> {
        let lost = self.progress.out.len().max(1) as u64;
        let mut afresh = self.progress.clone();
        (afresh.stream, afresh.cursor) = (stream, 1);
        afresh.out.clear();
        if self.save(afresh).await? {
            self.bank.stats.lock().lost += lost;
            self.reading.next_seq = 0;
            self.shelf = Shelf::default();
            for Part { seat, .. } in parts {
                let mut state = seat.state.lock();
                state.forget_messages();
                state.words.clear();
                state.lost += lost;
            }
        }
        Ok(())
    }

    /// Puts the next messages on the shelf: those that have come back, or else new ones.
    async fn stock(&mut self) -> Result<(), Failure> {
        let Self { shelf, progress, bank, entry, .. } = self;
        let is_returned = |seq: &u64| progress.out.get(seq).is_some_and(|out| out.holder.is_none());
        shelf.unwanted.retain(is_returned);
        shelf.messages.retain(|seq, _| {
            *seq >= progress.cursor || (is_returned(seq) && !shelf.unwanted.contains(seq))
        });
        let returned =
            progress.out.keys().filter(|seq| is_returned(seq) && !shelf.unwanted.contains(seq));
        let lacking =
            returned.take(FETCHED_AT_ONCE).filter(|seq| !shelf.messages.contains_key(seq));
        let fetch = async |&seq| Ok::<_, Failure>((seq, fetch(bank, entry, seq).await?));
        let fetched = try_join_all(lacking.map(fetch)).await?;
        self.missing_since.retain(|seq, _| fetched.iter().any(|(other, _)| other == seq));
        for (seq, found) in fetched {
            if found.is_none() {
                // A new leader may lack the last messages for a while.
                let since = self.missing_since.entry(seq).or_insert_with(Instant::now);
                if since.elapsed() < LEADER_PATIENCE * bank.timeout() {
                    continue;
                }
                let name = &entry.definition.name;
                bank.report(&Failure::Unfit(format!(
                    "the stream has lost message {seq} of {name}"
                )));
            }
            self.missing_since.remove(&seq);
            shelf.messages.insert(seq, found);
        }
        if !self.is_dry && shelf.messages.range(progress.cursor..).next().is_none() {
            self.reading.next_seq = progress.cursor;
            let read = bank.read_more(&mut self.reading, bank.extent()?.last_seq).await?;
            self.is_dry = read.is_empty();
            let passing = read.iter().filter(|kept| kept.is_only_for(entry.id)).count() as u64;
            let left =
                |waiting: u64| Some(if self.is_dry { 0 } else { waiting.saturating_sub(passing) });
            _ = self.bell.passing.fetch_update(Relaxed, Relaxed, left);
            shelf.messages.extend(read.into_iter().map(|kept| (kept.seq, Some(kept))));
        }
        let bytes = shelf.messages.values().flatten().map(|kept| kept.record.len()).sum();
        self.charge.iter_mut().for_each(|charge| charge.set(bytes));
        Ok(())
    }

    /// Stores dead letters. One that is stored again, as the turn was lost, is known by its id.
    async fn bury(&self, burials: &Burials) -> Result<(), Failure> {
        if burials.is_empty() {
            return Ok(());
        }
        self.bank.make_queue(DEAD_QUEUE).await.or(Err(Failure::Silence))?;
        let definition = &self.entry.definition;
        let bury = async |&(seq, reason)| {
            let kept = fetch(&self.bank, &self.entry, seq).await?;
            // Its durable delivers it again, and finds out then whether it is lost.
            let kept = kept.ok_or(Failure::Missing)?;
            if !kept.has_expired(clock::now()) {
                let record = dead_letter::label(kept.message(), &definition.name, reason);
                let payload = [kept::head(None, None, 0), record].concat();
                let id = format!("dead.{:x}.{seq}", self.entry.id);
                let verdict = self.bank.store(DEAD_QUEUE.as_bytes(), &id, &payload).await?;
                self.bank.stats.lock().dead_letters += u64::from(verdict != Verdict::Repeat);
            }
            Ok::<_, Failure>(())
        };
        for some in burials.chunks(FETCHED_AT_ONCE) {
            try_join_all(some.iter().map(bury)).await?;
        }
        Ok(())
    }

    /// Replaces the progress on the bus. Returns false if another node changed it first.
    async fn save(&mut self, mut progress: Progress) -> Result<bool, Failure> {
        let turn = fastrand::u64(1..);
        let own = progress.members.iter_mut().filter(|member| member.node == self.bank.origin());
        own.for_each(|member| member.turn = turn);
        let concerns_others = self.has_others() && self.concerns_others(&progress);
        let (key, bytes) = (self.entry.progress_key(), progress.write());
        // A write that had no answer may yet take effect, so nothing else is written until that is known.
        let is_saved = loop {
            match values::replace(&self.bank.catalog.stream, &key, self.version, &bytes).await {
                Ok(Some(version)) => {
                    (self.progress, self.version) = (progress, version);
                    break true;
                }
                Ok(None) if self.bank.is_deleted(&self.entry) => break false,
                Ok(None) => {
                    let known = self.version.seq;
                    if self.read_progress().await.is_ok() && self.version.seq != known {
                        break self.progress.members.iter().any(|member| member.turn == turn);
                    }
                    sleep(COURTESY).await;
                }
                Err(_) if self.bank.is_deleted(&self.entry) => break false,
                Err(_) if let Err(unfit @ Failure::Unfit(_)) = self.bank.extent() => {
                    return Err(unfit);
                }
                Err(failure) => {
                    if failure.is_lack_of_room() {
                        self.bank.report(&failure);
                    }
                    self.stand_by().await;
                }
            }
        };
        if is_saved && concerns_others {
            self.bank.tell_of_durable(self.entry.id);
        }
        Ok(is_saved)
    }

    /// Whether a change takes away members, or leaves messages that another node's could take.
    fn concerns_others(&self, next: &Progress) -> bool {
        let returned =
            |progress: &Progress| progress.out.values().filter(|out| out.holder.is_none()).count();
        returned(next) > returned(&self.progress)
            || self.progress.members.iter().any(|member| next.member(member.id).is_none())
    }

    /// Tells the members of a turn that has taken effect. With `is_all`, nothing more is there for them.
    async fn conclude(&mut self, turn: Turn<'_>, is_all: bool) {
        self.next_part = turn.next_part;
        let leader = self.progress.members.first().map(|member| member.node);
        self.bell.leads.store(leader == Some(self.bank.origin()), Relaxed);
        {
            let mut stats = self.bank.stats.lock();
            stats.acknowledged += turn.counts.acknowledged;
            stats.expired += turn.counts.expired;
            stats.redelivered += turn.counts.redelivered;
            stats.lost += turn.parts.iter().map(|part| part.lost).sum::<u64>();
        }
        let mut has_any_left = false;
        for part in turn.parts {
            has_any_left |= part.is_leaving;
            if part.is_leaving || part.ended.is_some() {
                self.bell.seats.lock().retain(|seat| !Arc::ptr_eq(seat, &part.seat));
                part.ended.into_iter().for_each(|why| part.seat.end(why));
            } else if self.tell(&part, is_all) {
                part.seat.subscriber.wake();
            }
        }
        if has_any_left
            && self.progress.members.is_empty()
            && self.entry.definition.lifetime == Lifetime::UntilLastMember
        {
            // Should this fail, the node that trims the streams deletes it.
            _ = self.bank.delete(&self.entry, false).await;
        }
    }

    /// Returns whether the member has something to look at.
    fn tell(&mut self, part: &Part, is_all: bool) -> bool {
        let mut state = part.seat.state.lock();
        state.words.drain(..part.words.len());
        state.lost += part.lost;
        if part.has_joined {
            state.forget_messages();
            state.has_started = true;
            self.shelf.unwanted.clear();
        }
        for &seq in part.handed.iter().filter(|&&seq| self.progress.holds(part.seat.id, seq)) {
            let kept = self
                .shelf
                .messages
                .remove(&seq)
                .flatten()
                .expect("it was handed out from the shelf");
            self.bank.shared.owe_reply(&kept.message());
            state.hand(kept, self.progress.out[&seq]);
        }
        let is_answered = state.answered < part.asked && (is_all || part.room == 0);
        if is_answered {
            state.answered = part.asked;
        }
        is_answered || part.has_joined || state.lost > 0 || !part.handed.is_empty()
    }
}

/// One of a durable's messages, unless the stream lacks it.
async fn fetch(bank: &Bank, entry: &Entry, seq: u64) -> Result<Option<Kept>, Failure> {
    let kept = bank.messages.at(seq).await?.map(Kept::read).transpose()?;
    Ok(kept.filter(|kept| covers(&entry.definition.pattern, kept.message().subject)))
}
