//! Random work, failures, kills and power cuts against one invariant: each confirmed message is
//! delivered, in order, until it is acknowledged; each repeat is flagged; nothing looks damaged.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

type Verdict = Result<(), String>;

/// What the outside world knows of one durable.
#[derive(Default)]
struct Model {
    /// Confirmed and not acknowledged.
    owed: BTreeSet<u64>,
    published: BTreeSet<u64>,
    seen: BTreeSet<u64>,
    reader: Option<Reader>,
    last_read: u64,
    in_flight: Vec<(Position, u64)>,
}

struct World {
    random: fastrand::Rng,
    rig: Rig,
    max_disk: Option<u64>,
    durables: BTreeMap<DurableId, Model>,
    last_token: u64,
}

impl Model {
    /// Reads one message, if there is one, and says whether the reader is caught up.
    fn read(&mut self) -> Result<bool, String> {
        let Some(reader) = &self.reader else { return Ok(true) };
        let next = reader.next(u64::MAX);
        let token = match &next {
            Next::Waiting => return Ok(false),
            Next::Lost(count) => return Err(format!("lost {count}")),
            Next::CaughtUp => u64::MAX,
            Next::Message { body, .. } => token_of(body),
        };
        if token <= self.last_read {
            return Err(format!("{token} is out of order"));
        }
        if let Some(skipped) = self.owed.range(self.last_read + 1..token).next() {
            return Err(format!("lost the confirmed message {skipped}"));
        }
        let Next::Message { position, redelivered, .. } = next else { return Ok(true) };
        if !self.published.contains(&token) {
            return Err(format!("{token} is for another durable"));
        }
        if !self.seen.insert(token) && !redelivered {
            return Err(format!("{token} is repeated without a flag"));
        }
        self.last_read = token;
        self.in_flight.push((position, token));
        Ok(false)
    }

    fn acknowledge(&mut self, index: usize) {
        let (position, token) = self.in_flight.swap_remove(index);
        self.reader.as_ref().unwrap().acknowledge(position);
        self.owed.remove(&token);
    }

    fn set_reader(&mut self, reader: Option<Reader>) {
        (self.reader, self.last_read, self.in_flight) = (reader, 0, Vec::new());
    }
}

impl World {
    fn step(&mut self) {
        self.rig.now += Duration::from_millis(self.random.u64(0..300));
        self.rig.step();
        for (token, _) in self.rig.answers.try_iter().filter(|answer| answer.1.is_ok()) {
            let owners =
                self.durables.values_mut().filter(|model| model.published.contains(&token));
            owners.for_each(|model| _ = model.owed.insert(token));
        }
    }

    fn publish(&mut self) {
        self.last_token += 1;
        let mut ids = Vec::new();
        // The first durable gets few messages, which makes segments sparse.
        for (index, (&id, model)) in self.durables.iter_mut().enumerate() {
            if self.random.u8(0..10) < if index == 0 { 1 } else { 6 } {
                model.published.insert(self.last_token);
                ids.push(id);
            }
        }
        let body = body(self.last_token, self.random.usize(8..300));
        self.rig.journal.append(&ids, &body, 0, self.last_token).unwrap();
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
            match Rig::open(&disk, self.max_disk) {
                Ok(rig) => break self.rig = rig,
                Err(OpenError::Io(..)) => disk.0.lock().failures_per_thousand /= 2,
                Err(error) => return Err(error.to_string()),
            }
        }
        disk.0.lock().stops_at = None;
        let listed: BTreeSet<_> =
            self.rig.journal.durables().iter().map(|durable| durable.id).collect();
        for (id, model) in &mut self.durables {
            model.set_reader(None);
            if !listed.contains(id) && !model.owed.is_empty() {
                return Err(format!("lost {id:?}"));
            }
        }
        self.durables.retain(|id, _| listed.contains(id));
        // One whose deletion was not yet synced.
        listed
            .iter()
            .filter(|id| !self.durables.contains_key(id))
            .for_each(|&id| self.rig.journal.delete(id));
        Ok(())
    }

    fn subscriber_acts(&mut self) -> Verdict {
        let index = self.random.usize(0..self.durables.len());
        let (&id, model) = self.durables.iter_mut().nth(index).unwrap();
        match self.random.u8(0..100) {
            // The first durable is all but forgotten.
            10.. if index == 0 => {}
            0..3 => model.set_reader(None),
            3..8 => model.set_reader(Some(self.rig.attach(id))),
            99 if self.random.u8(0..4) == 0 => {
                self.durables.remove(&id);
                self.rig.journal.delete(id);
            }
            _ if model.reader.is_none() => model.set_reader(Some(self.rig.attach(id))),
            _ => {
                (0..self.random.u8(1..12)).try_for_each(|_| model.read().map(drop))?;
                for _ in 0..self.random.usize(0..=model.in_flight.len()) {
                    model.acknowledge(self.random.usize(0..model.in_flight.len()));
                }
            }
        }
        Ok(())
    }

    fn act(&mut self) -> Verdict {
        if self.durables.len() < 3 {
            let id = self.rig.journal.create(&self.random.u64(..).to_string(), "", ">").unwrap();
            self.durables.insert(id, Model::default());
        }
        match self.random.u8(0..100) {
            0..35 => self.publish(),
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

    /// On a disk that has healed, everything owed arrives and all the space comes back.
    fn finish(&mut self) -> Verdict {
        let mut platter = self.rig.disk.0.lock();
        (platter.failures_per_thousand, platter.capacity) = (0, None);
        drop(platter);
        self.step();
        for (&id, model) in &mut self.durables {
            model.set_reader(Some(self.rig.attach(id)));
            while !model.read()? {
                self.rig.settle();
            }
            (0..model.in_flight.len()).for_each(|_| model.acknowledge(0));
        }
        self.rig.settle();
        let left = self.rig.budget.used(crate::store::disk::Use::Durable);
        if left > 0 { Err(format!("{left} bytes are never freed")) } else { Ok(()) }
    }
}

fn simulate(seed: u64, skips_sync_of: Option<&'static str>) -> Verdict {
    let disk = Disk::new(seed);
    disk.0.lock().skips_sync_of = skips_sync_of;
    let max_disk = seed.is_multiple_of(4).then_some(6000);
    let rig = Rig::open(&disk, max_disk).unwrap();
    let random = fastrand::Rng::with_seed(!seed);
    let mut world = World { random, rig, max_disk, durables: BTreeMap::new(), last_token: 0 };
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
