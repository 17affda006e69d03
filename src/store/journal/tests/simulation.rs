//! Random work, failures, kills and power cuts, against these invariants:
//!
//! - A confirmed message is delivered until it is acknowledged, expires or is a dead letter.
//! - A sole member gets it in order. Among several, it has one holder at a time.
//! - Each repeat is flagged, nothing is delivered once it has expired, and nothing looks damaged.
//! - A transaction is done wholly or not at all, and an id is stored once.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

type Verdict = Result<(), String>;

/// A subscriber, with the deliveries that it has not settled.
struct Consumer {
    reader: Reader,
    holds: Vec<(Receipt, u64)>,
    wants: fn(u64) -> bool,
    /// For a sole member that has sent nothing back, the last token that it got.
    last_in_order: Option<u64>,
}

/// What the outside world knows of one durable.
#[derive(Default)]
struct Model {
    /// Confirmed, and not acknowledged.
    owed: BTreeSet<u64>,
    published: BTreeSet<u64>,
    /// Delivered, and not released unseen.
    seen: BTreeSet<u64>,
    /// Each token's number in the durable, once it has been delivered.
    numbers: BTreeMap<u64, u64>,
    /// Acknowledged at some time outside a transaction, which a crash may forget.
    done: BTreeSet<u64>,
    /// Acknowledged by a transaction that was confirmed, so never to come again.
    settled: BTreeSet<u64>,
    /// Sent back in a way that may have made them dead letters.
    failed: BTreeSet<u64>,
    consumers: Vec<Consumer>,
}

/// Messages that were committed together, and what they acknowledged.
struct Transaction {
    sends: Vec<u64>,
    settles: Vec<(DurableId, u64)>,
}

struct World {
    random: fastrand::Rng,
    rig: Rig,
    max_disk: Option<u64>,
    durables: BTreeMap<DurableId, Model>,
    /// Gets every message of a transaction or with an id, and is read only at the end.
    witness: DurableId,
    last_token: u64,
    expiries: BTreeMap<u64, Millis>,
    /// Tokens that were published with an id, each with when that first was.
    with_id: Vec<(u64, Millis)>,
    /// By their first token.
    transactions: BTreeMap<u64, Transaction>,
    confirmed: BTreeSet<u64>,
    ids_confirmed: BTreeSet<u64>,
    /// Answered with a disk's error.
    failed_late: BTreeSet<u64>,
    /// Each acknowledgement of a transaction whose message was delivered again afterwards.
    undone: BTreeSet<(u64, DurableId, u64)>,
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl World {
    fn step(&mut self) {
        self.rig.now += self.random.u64(0..300);
        self.rig.step();
        self.take_answers();
    }

    fn take_answers(&mut self) {
        for (token, result) in self.rig.answers.try_iter() {
            if result.is_err() {
                self.failed_late.insert(token);
                continue;
            }
            if self.with_id.iter().any(|&(other, _)| other == token) {
                self.ids_confirmed.insert(token);
            }
            let transaction = self.transactions.get(&token);
            for token in transaction.map_or(vec![token], |it| it.sends.clone()) {
                self.confirmed.insert(token);
                for model in self.durables.values_mut() {
                    if model.published.contains(&token) && !model.done.contains(&token) {
                        model.owed.insert(token);
                    }
                }
            }
            for (id, token) in transaction.iter().flat_map(|it| &it.settles) {
                if let Some(model) = self.durables.get_mut(id) {
                    model.settled.insert(*token);
                }
            }
        }
    }

    /// A new token, and the durables that it is for.
    fn address(&mut self) -> (u64, Vec<DurableId>) {
        self.last_token += 1;
        let mut ids = Vec::new();
        // The first durable gets few messages, which makes segments sparse.
        for (index, (&id, model)) in self.durables.iter_mut().enumerate() {
            if self.random.u8(0..10) < if index == 0 { 1 } else { 6 } {
                model.published.insert(self.last_token);
                ids.push(id);
            }
        }
        (self.last_token, ids)
    }

    fn publish(&mut self) {
        let now = self.rig.now;
        let (token, ids) = self.address();
        let expires_ms = (self.random.u8(0..6) == 0).then(|| now + self.random.u64(0..3000));
        self.expiries.extend(expires_ms.map(|expiry| (token, expiry)));
        let body = body(token, self.random.usize(8..300));
        let append = Append { durables: &ids, body: &body, expires_ms, ..Append::default() };
        if let Err(AppendError::NeedsRoom(bytes)) =
            self.rig.journal.append(append, WhenFull::Wait, now, token)
        {
            self.rig.journal.flush(bytes, 0).unwrap();
        }
    }

    /// Publishes under a new id, or repeats one that is still within its window.
    fn publish_with_id(&mut self) {
        let now = self.rig.now;
        self.with_id.retain(|&(_, first)| now < first + ID_LIMITS.window_ms);
        if self.with_id.is_empty() || self.random.u8(0..3) == 0 {
            self.last_token += 1;
            self.with_id.push((self.last_token, now));
        }
        let (token, _) = self.with_id[self.random.usize(..self.with_id.len())];
        let id = Some(MessageId::new(b"orders", &token.to_le_bytes()));
        let append =
            Append { durables: &[self.witness], body: &body(token, 8), id, ..Append::default() };
        self.rig.journal.append(append, WhenFull::Refuse, now, token).ok();
    }

    /// Commits or rolls back some messages, with some of what the consumers hold.
    fn transact(&mut self) {
        let mut settles = Vec::new();
        let mut held = Vec::new();
        for (&id, model) in &mut self.durables {
            for consumer in model.consumers.iter_mut().filter(|_| self.random.bool()) {
                let Some((receipt, token)) = consumer.holds.pop() else { continue };
                consumer.last_in_order = None;
                model.failed.insert(token);
                if let Some(holding) = consumer.reader.hold(receipt) {
                    held.push(holding);
                    settles.push((id, token));
                }
            }
        }
        if self.random.u8(0..4) == 0 {
            return;
        }
        let mut sends: Vec<_> = (0..self.random.u8(1..4)).map(|_| self.address()).collect();
        sends.iter_mut().for_each(|(_, ids)| ids.push(self.witness));
        let bodies: Vec<_> = sends.iter().map(|&(token, _)| body(token, 40)).collect();
        let appends = sends.iter().zip(&bodies);
        let appends =
            appends.map(|((_, durables), body)| Append { durables, body, ..Append::default() });
        let appends: Vec<_> = appends.collect();
        let first = sends[0].0;
        let journal = &self.rig.journal;
        if journal.commit(&appends, &mut held, WhenFull::Refuse, self.rig.now, first, drop).is_ok()
        {
            let sends = sends.iter().map(|send| send.0).collect();
            self.transactions.insert(first, Transaction { sends, settles });
        }
    }

    /// Lets one consumer take a message, if there is one, and says whether it is caught up.
    fn read(&mut self, id: DurableId, index: usize) -> Result<bool, String> {
        let now = self.rig.now;
        let model = self.durables.get_mut(&id).unwrap();
        for consumer in &mut model.consumers {
            let overdue = consumer.reader.take_overdue();
            consumer.holds.retain(|(receipt, _)| !overdue.contains(receipt));
        }
        let next = model.consumers[index].reader.next(u64::MAX, now);
        let token = match &next {
            Next::Waiting => return Ok(false),
            Next::Lost(count) => return Err(format!("lost {count}")),
            Next::CaughtUp => u64::MAX,
            Next::Message(taken) => token_of(&taken.body),
        };
        let has_expired = |token| self.expiries.get(&token).is_some_and(|&expiry| expiry <= now);
        if let Some(last) = model.consumers[index].last_in_order
            && !model.failed.contains(&token)
        {
            require(token > last, || format!("{token} is out of order"))?;
            let mut passed = model.owed.range(last + 1..token).copied();
            if let Some(skipped) = passed.find(|it| !has_expired(*it) && !model.failed.contains(it))
            {
                return Err(format!("lost the confirmed message {skipped}"));
            }
            model.consumers[index].last_in_order =
                Some(if token == u64::MAX { last } else { token });
        }
        let Next::Message(Taken { receipt, redelivered, .. }) = next else { return Ok(true) };
        let is_held = model.consumers.iter().flat_map(|it| &it.holds).any(|held| held.1 == token);
        let faults = [
            (!model.published.contains(&token), "is for another durable"),
            (!(model.consumers[index].wants)(token), "is not for this filter"),
            (!model.seen.insert(token) && !redelivered, "is repeated without a flag"),
            (
                *model.numbers.entry(token).or_insert(receipt.number) != receipt.number,
                "is stored twice",
            ),
            (model.settled.contains(&token), "comes after a transaction acknowledged it"),
            (has_expired(token), "has expired"),
            (is_held, "has two holders"),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|fault| fault.0) {
            return Err(format!("{token} {fault}"));
        }
        for (&first, _) in
            self.transactions.iter().filter(|(_, it)| it.settles.contains(&(id, token)))
        {
            self.undone.insert((first, id, token));
        }
        model.consumers[index].holds.push((receipt, token));
        Ok(false)
    }

    fn settle(&mut self, id: DurableId, index: usize, outcome: Outcome) {
        let model = self.durables.get_mut(&id).unwrap();
        let consumer = &mut model.consumers[index];
        let which = self.random.usize(..consumer.holds.len());
        let (receipt, token) = consumer.holds[which];
        consumer.reader.settle(receipt, outcome, self.rig.now);
        match outcome {
            Outcome::Working => return,
            Outcome::Done => {
                model.owed.remove(&token);
                model.done.insert(token);
            }
            Outcome::Released => _ = model.seen.remove(&token),
            Outcome::Failed | Outcome::Returned | Outcome::Rejected => {}
            Outcome::Postponed(_) => unreachable!("no consumer here asks for it"),
        }
        if outcome != Outcome::Done {
            model.failed.insert(token);
        }
        consumer.holds.swap_remove(which);
    }

    fn attach(&mut self, id: DurableId, shares: bool) {
        let model = self.durables.get_mut(&id).unwrap();
        let mut wants: fn(u64) -> bool = |_| true;
        let mut terms = Membership::default();
        if shares {
            terms = sharing();
            if self.random.u8(0..3) == 0 {
                wants = |token| token % 3 == 0;
                terms = only(wants);
            }
            terms.ack_wait_ms = self.random.bool().then_some(700);
            terms.max_deliveries = self.random.bool().then_some(2);
        }
        let may_fail = terms.max_deliveries.is_some();
        let Ok(reader) = self.rig.journal.attach(id, terms, Arc::new(Polling)) else { return };
        if !shares {
            model.consumers.clear();
        }
        if may_fail {
            // Any message that it gets from now on may be moved without the model seeing that.
            model.failed.extend(1..self.last_token + 1000);
        }
        let last_in_order = (!shares).then_some(0);
        model.consumers.push(Consumer { reader, holds: Vec::new(), wants, last_in_order });
    }

    fn restart(&mut self) -> Verdict {
        let disk = self.rig.disk.clone();
        if self.random.u8(0..5) == 0 {
            self.rig.journal.close();
        }
        let stops_at = disk.0.lock().operations + self.random.u64(1..25);
        disk.0.lock().stops_at = Some(stops_at);
        self.step();
        loop {
            if self.random.u8(0..3) > 0 {
                disk.0.lock().cut_power();
            }
            // Recovery can be cut short too.
            let stops_at = disk.0.lock().operations + self.random.u64(1..200);
            disk.0.lock().stops_at = self.random.bool().then_some(stops_at);
            match Rig::open_at(&disk, self.max_disk, self.rig.now) {
                Ok(rig) => break self.rig = rig,
                Err(OpenError::Io(..)) => disk.0.lock().failures_per_thousand /= 2,
                Err(error) => return Err(error.to_string()),
            }
        }
        disk.0.lock().stops_at = None;
        self.durables.values_mut().for_each(|model| model.consumers.clear());
        self.forget_unsaved()?;
        // Those whose deletion was not yet synced.
        for listed in self.rig.journal.durables() {
            let is_known = listed.id == self.witness || self.durables.contains_key(&listed.id);
            if !is_known && listed.definition.name != DEAD_QUEUE {
                self.rig.journal.delete(listed.id);
            }
        }
        Ok(())
    }

    /// Drops the durables that never reached the disk, which nothing may have been confirmed for.
    fn forget_unsaved(&mut self) -> Verdict {
        let listed: BTreeSet<_> = self.rig.journal.durables().iter().map(|it| it.id).collect();
        for (id, model) in self.durables.extract_if(.., |id, _| !listed.contains(id)) {
            require(model.owed.is_empty(), || format!("lost {id:?}"))?;
        }
        require(listed.contains(&self.witness), || "lost the witness".into())
    }

    fn subscriber_acts(&mut self) -> Verdict {
        let place = self.random.usize(0..self.durables.len());
        let (&id, model) = self.durables.iter_mut().nth(place).unwrap();
        let shares = id.0 % 2 == 0;
        let count = model.consumers.len();
        match self.random.u8(0..100) {
            // The first durable is all but forgotten.
            10.. if place == 0 => {}
            _ if count == 0 => self.attach(id, shares),
            0..3 => _ = model.consumers.swap_remove(self.random.usize(..count)),
            3..12 if count < 4 => self.attach(id, shares),
            99 if self.random.u8(0..4) == 0 => {
                self.durables.remove(&id);
                self.rig.journal.delete(id);
            }
            _ => {
                let index = self.random.usize(..count);
                (0..self.random.u8(1..12)).try_for_each(|_| self.read(id, index).map(drop))?;
                for _ in 0..self.random.usize(..=self.durables[&id].consumers[index].holds.len()) {
                    let others = [
                        Outcome::Failed,
                        Outcome::Returned,
                        Outcome::Released,
                        Outcome::Rejected,
                        Outcome::Working,
                    ];
                    let outcome = others.get(self.random.usize(..20)).unwrap_or(&Outcome::Done);
                    self.settle(id, index, *outcome);
                }
            }
        }
        Ok(())
    }

    fn act(&mut self) -> Verdict {
        self.forget_unsaved()?;
        if self.durables.len() < 3 {
            let id = self.rig.journal.create(named(&self.random.u64(..).to_string())).unwrap();
            self.durables.insert(id, Model::default());
        }
        match self.random.u8(0..100) {
            0..25 => self.publish(),
            25..30 => self.publish_with_id(),
            30..35 => self.transact(),
            35..60 => self.step(),
            60..95 => self.subscriber_acts()?,
            95..98 => self.restart()?,
            _ => {
                let mut platter = self.rig.disk.0.lock();
                platter.failures_per_thousand = self.random.choice([0, 0, 20, 150]).unwrap();
                platter.capacity = (self.random.u8(0..4) == 0)
                    .then(|| platter.used() + self.random.usize(0..2000));
            }
        }
        self.rig.damage.try_recv().map_or(Ok(()), |damage| Err(format!("{damage:?}")))
    }

    /// Reads and acknowledges all of a durable that no model follows.
    fn tokens_in(&mut self, id: Option<DurableId>) -> Result<Vec<u64>, String> {
        let got = id.map(|id| self.rig.drain(id)).unwrap_or_default();
        let token = |got| match got {
            Got::Fresh(token) | Got::Repeat(token) => Ok(token),
            Got::Lost(count) => Err(format!("lost {count}")),
        };
        got.into_iter().map(token).collect()
    }

    /// On a disk that has healed, everything owed arrives and all the space comes back.
    fn finish(&mut self) -> Verdict {
        let mut platter = self.rig.disk.0.lock();
        (platter.failures_per_thousand, platter.capacity) = (0, None);
        drop(platter);
        self.durables.values_mut().for_each(|model| model.consumers.clear());
        self.rig.pass(1000);
        self.take_answers();
        self.forget_unsaved()?;
        for id in self.durables.keys().copied().collect::<Vec<_>>() {
            self.attach(id, false);
            while !self.read(id, 0)? {
                self.rig.pass(0);
            }
            while !self.durables[&id].consumers[0].holds.is_empty() {
                self.settle(id, 0, Outcome::Done);
            }
        }
        let dead = self.tokens_in(self.rig.journal.id_of(DEAD_QUEUE))?;
        let witnessed = self.tokens_in(Some(self.witness))?;
        self.check_outcome(&dead, &witnessed)?;
        self.rig.settle();
        let left = self.rig.budget.used(crate::store::disk::Use::Durable);
        require(left == 0, || format!("{left} bytes are never freed"))
    }

    fn check_outcome(&mut self, dead: &[u64], witnessed: &[u64]) -> Verdict {
        let distinct: BTreeSet<_> = witnessed.iter().copied().collect();
        require(distinct.len() == witnessed.len(), || "an id is stored twice".into())?;
        for (first, Transaction { sends, settles }) in &self.transactions {
            let stored = sends.iter().filter(|token| distinct.contains(token)).count();
            if stored == 0 {
                require(!self.confirmed.contains(first), || {
                    format!("lost the transaction {first}")
                })?;
                continue;
            }
            require(stored == sends.len(), || format!("{first} has only some of its messages"))?;
            for &(id, token) in settles {
                // A write that fails may reach the disk all the same, and then shows after a crash.
                let is_undone = self.undone.contains(&(*first, id, token));
                let may_be_undone = self.failed_late.contains(first);
                require(!is_undone || may_be_undone, || {
                    format!("{first} did not acknowledge {token}")
                })?;
                if let Some(model) = self.durables.get_mut(&id) {
                    model.owed.remove(&token);
                }
            }
        }
        if let Some(token) = self.ids_confirmed.difference(&distinct).next() {
            return Err(format!("lost {token}, whose id was confirmed"));
        }
        let has_expired = |token| self.expiries.get(token).is_some_and(|&end| end <= self.rig.now);
        let mut owed =
            self.durables.values().flat_map(|model| model.owed.iter().map(move |it| (it, model)));
        let lost = owed.find(|(token, model)| {
            let is_dead = model.failed.contains(token) && dead.contains(token);
            !is_dead && !has_expired(token)
        });
        lost.map_or(Ok(()), |(token, _)| Err(format!("lost the confirmed message {token}")))
    }
}

fn simulate(seed: u64, skips_sync_of: Option<&'static str>) -> Verdict {
    let disk = Disk::new(seed);
    let max_disk = seed.is_multiple_of(4).then_some(12_000);
    let mut rig = Rig::open(&disk, max_disk).unwrap();
    let witness = rig.journal.create(named("witness")).unwrap();
    rig.step();
    disk.0.lock().skips_sync_of = skips_sync_of;
    let mut world = World {
        random: fastrand::Rng::with_seed(!seed),
        rig,
        max_disk,
        durables: BTreeMap::new(),
        witness,
        last_token: 0,
        expiries: BTreeMap::new(),
        with_id: Vec::new(),
        transactions: BTreeMap::new(),
        confirmed: BTreeSet::new(),
        ids_confirmed: BTreeSet::new(),
        failed_late: BTreeSet::new(),
        undone: BTreeSet::new(),
    };
    (0..600).try_for_each(|_| world.act())?;
    world.finish()
}

#[test]
fn no_confirmed_message_is_lost_and_every_repeat_is_flagged() {
    let seeds = std::env::var("TICKWELL_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        assert_eq!(simulate(seed, None), Ok(()), "seed {seed}");
    }
}

#[test]
fn the_invariant_fails_when_any_kind_of_sync_is_taken_out() {
    for skipped in [".journal", ".tmp", "/"] {
        let loses = |seed| simulate(seed, Some(skipped)).is_err_and(|why| why.starts_with("lost"));
        assert!((0..200).any(loses), "nothing is lost without the sync of {skipped}");
    }
    assert!((0..200).any(|seed| simulate(seed, Some("durables.a")).is_err()));
}
