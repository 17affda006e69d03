mod behaviour;
mod faults;
mod sharing;
mod simulation;
mod transactions;

use std::path::PathBuf;
use std::sync::mpsc;

use super::simulated::{Disk, Polling};
use super::*;

const SMALL_SEGMENT: u64 = 2048;
const ID_LIMITS: IdLimits = IdLimits { window_ms: 60_000, max_ids: 100_000 };
const START: Millis = 1_000_000;

/// A journal on a simulated disk, stepped by hand on a fake clock. Each message's body starts with
/// its token.
struct Rig {
    disk: Disk,
    budget: Arc<DiskBudget>,
    journal: Journal<u64>,
    worker: Worker<u64>,
    answers: mpsc::Receiver<(u64, Result<Accepted, AppendError>)>,
    damage: mpsc::Receiver<Damage>,
    now: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Got {
    Fresh(u64),
    Repeat(u64),
    Lost(u64),
}

fn body(token: u64, size: usize) -> Vec<u8> {
    token.to_le_bytes().into_iter().cycle().take(size.max(8)).collect()
}

fn token_of(body: &[u8]) -> u64 {
    let token = u64::from_le_bytes(body[..8].try_into().unwrap());
    assert_eq!(body, self::body(token, body.len()));
    token
}

fn fresh(tokens: impl IntoIterator<Item = u64>) -> Vec<Got> {
    tokens.into_iter().map(Got::Fresh).collect()
}

fn named(name: &str) -> Definition {
    Definition { name: name.into(), pattern: ">".into(), ..Definition::default() }
}

fn sharing() -> Membership {
    Membership { role: Role::Shares, window: 100, ..Membership::default() }
}

fn only(wants: impl Fn(u64) -> bool + Send + Sync + 'static) -> Membership {
    Membership { filter: Some(Arc::new(move |body| wants(token_of(body)))), ..sharing() }
}

/// A subscriber that passes on all that it is told: `None` for a wake.
impl Subscriber for mpsc::Sender<Option<Ended>> {
    fn wake(&self) {
        self.send(None).ok();
    }

    fn end(&self, why: Ended) {
        self.send(Some(why)).ok();
    }
}

impl Rig {
    fn open(disk: &Disk, max_disk: Option<u64>) -> Result<Self, OpenError> {
        Self::open_at(disk, max_disk, START)
    }

    fn open_at(disk: &Disk, max_disk: Option<u64>, now: Millis) -> Result<Self, OpenError> {
        let budget = Arc::new(DiskBudget::new(PathBuf::new(), max_disk));
        let (answer, answers) = mpsc::channel();
        let (report, damage) = mpsc::channel();
        let callbacks = Callbacks {
            on_synced: Box::new(move |results: Answers<u64>| {
                results.into_iter().for_each(|result| answer.send(result).unwrap())
            }),
            on_damage: Box::new(move |found| report.send(found).unwrap()),
            label_dead: Box::new(|letter| letter.body.to_vec()),
        };
        let folder = Box::new(disk.clone());
        let (journal, worker) =
            Journal::assemble(folder, SMALL_SEGMENT, budget.clone(), ID_LIMITS, callbacks, now)?;
        Ok(Self { disk: disk.clone(), budget, journal, worker, answers, damage, now })
    }

    fn with_durables<const N: usize>(max_disk: Option<u64>) -> (Self, [DurableId; N]) {
        let mut rig = Self::open(&Disk::new(1), max_disk).unwrap();
        let ids =
            std::array::from_fn(|index| rig.journal.create(named(&format!("d{index}"))).unwrap());
        rig.step();
        (rig, ids)
    }

    fn step(&mut self) {
        self.worker.step(self.now);
    }

    /// Lets `time` pass, with a step whenever one is due.
    fn pass(&mut self, time: Millis) {
        let end = self.now.saturating_add(time);
        for _ in 0..10_000 {
            let due = self.worker.next_due(&self.journal.shared.state.lock());
            let Some(due) = due.filter(|&due| due <= end) else {
                self.now = if time == Millis::MAX { self.now } else { end };
                return;
            };
            self.now = self.now.max(due);
            self.step();
        }
        panic!("the journal never goes idle");
    }

    /// Runs until the thread would sleep for good.
    fn settle(&mut self) {
        self.pass(Millis::MAX);
    }

    /// Appends without a step.
    fn queue(
        &self,
        durables: &[DurableId],
        token: u64,
        size: usize,
    ) -> Result<Position, AppendError> {
        let append = Append { durables, body: &body(token, size), ..Append::default() };
        let queued = self.journal.append(append, WhenFull::Refuse, self.now, token);
        queued.map(|_| self.journal.shared.state.lock().intake.last_appended)
    }

    fn answer(&mut self, token: u64) -> Result<Accepted, AppendError> {
        self.step();
        let (answered, result) = self.answers.try_recv().unwrap();
        assert_eq!(answered, token);
        result
    }

    /// Appends as the broker does, with a wait for room if that may help.
    fn store(&mut self, append: Append<'_>, token: u64) -> Result<Accepted, AppendError> {
        match self.journal.append(append, WhenFull::Wait, self.now, token) {
            Err(AppendError::NeedsRoom(bytes)) => {
                self.journal.flush(bytes, token)?;
                self.answer(token)?;
                self.journal.append(append, WhenFull::Refuse, self.now, token)?
            }
            other => other?,
        };
        self.answer(token)
    }

    fn publish(&mut self, durables: &[DurableId], token: u64) -> Result<(), AppendError> {
        self.now += 1;
        self.store(Append { durables, body: &body(token, 100), ..Append::default() }, token)
            .map(drop)
    }

    fn attach(&self, id: DurableId) -> Reader {
        self.join(id, Membership::default())
    }

    fn join(&self, id: DurableId, terms: Membership) -> Reader {
        self.journal.attach(id, terms, Arc::new(Polling)).unwrap()
    }

    /// What comes next once the disk has done its part.
    fn next(&mut self, reader: &Reader) -> Next {
        for _ in 0..100_000 {
            match reader.next(u64::MAX, self.now) {
                Next::Waiting => self.step(),
                next => return next,
            }
        }
        panic!("the reader waits for ever");
    }

    #[track_caller]
    fn take(&mut self, reader: &Reader) -> Taken {
        match self.next(reader) {
            Next::Message(taken) => taken,
            other => panic!("{other:?}"),
        }
    }

    /// Reads all that there is, acknowledging the messages that `acknowledges` picks.
    fn read(&mut self, reader: &Reader, acknowledges: impl Fn(u64) -> bool) -> Vec<Got> {
        let mut got = Vec::new();
        loop {
            match self.next(reader) {
                Next::Message(Taken { receipt, body, redelivered, .. }) => {
                    let token = token_of(&body);
                    got.push(if redelivered { Got::Repeat(token) } else { Got::Fresh(token) });
                    if acknowledges(token) {
                        reader.settle(receipt, Outcome::Done, self.now);
                    }
                }
                Next::Lost(count) => got.push(Got::Lost(count)),
                Next::Waiting | Next::CaughtUp => return got,
            }
        }
    }

    fn drain(&mut self, id: DurableId) -> Vec<Got> {
        self.read(&self.attach(id), |_| true)
    }

    fn drain_dead(&mut self) -> Vec<Got> {
        self.pass(0);
        self.journal.id_of(DEAD_QUEUE).map(|dead| self.drain(dead)).unwrap_or_default()
    }

    fn close(mut self) -> Disk {
        self.journal.close();
        self.step();
        self.disk
    }

    /// Starts again without closing.
    fn kill(self) -> Self {
        Self::open_at(&self.disk, None, self.now).unwrap()
    }

    fn segments(&self) -> Vec<String> {
        self.disk.list().unwrap().into_iter().filter(|name| log::key_of(name).is_some()).collect()
    }
}
