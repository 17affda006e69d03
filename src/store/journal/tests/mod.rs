mod behaviour;
mod faults;
mod simulation;

use std::sync::mpsc;
use std::time::Duration;

use super::simulated::Disk;
use super::*;

const SMALL_SEGMENT: u64 = 2048;

/// A journal on a simulated disk, stepped by hand on a fake clock. Each message's body starts with
/// its token.
struct Rig {
    disk: Disk,
    budget: Arc<DiskBudget>,
    journal: Journal<u64>,
    worker: Worker<u64>,
    answers: mpsc::Receiver<(u64, Result<(), AppendError>)>,
    damage: mpsc::Receiver<Damage>,
    now: Instant,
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

impl Rig {
    fn open(disk: &Disk, max_disk: Option<u64>) -> Result<Self, OpenError> {
        let budget = Arc::new(DiskBudget::new(PathBuf::new(), max_disk));
        let ((answer, answers), (report, damage)) = (mpsc::channel(), mpsc::channel());
        let (journal, worker) = Journal::assemble(
            Box::new(disk.clone()),
            SMALL_SEGMENT,
            budget.clone(),
            Box::new(move |results| {
                results.into_iter().for_each(|result| answer.send(result).unwrap())
            }),
            Box::new(move |found| report.send(found).unwrap()),
        )?;
        Ok(Self {
            disk: disk.clone(),
            budget,
            journal,
            worker,
            answers,
            damage,
            now: Instant::now(),
        })
    }

    fn with_durables<const N: usize>(max_disk: Option<u64>) -> (Self, [DurableId; N]) {
        let mut rig = Self::open(&Disk::new(1), max_disk).unwrap();
        let ids =
            std::array::from_fn(|index| rig.journal.create(&format!("d{index}"), "", ">").unwrap());
        rig.step();
        (rig, ids)
    }

    fn step(&mut self) {
        self.worker.step(self.now);
    }

    /// Runs until the thread would sleep for good.
    fn settle(&mut self) {
        for _ in 0..10_000 {
            self.now += Duration::from_millis(100);
            self.step();
            if self.worker.chores.next_at().is_none()
                && !self.journal.shared.state.lock().has_work()
            {
                return;
            }
        }
        panic!("the journal never goes idle");
    }

    fn publish(&mut self, durables: &[DurableId], token: u64) -> Result<(), AppendError> {
        self.journal.append(durables, &body(token, 100), 1000 + token, token)?;
        self.step();
        let (answered, result) = self.answers.try_recv().unwrap();
        assert_eq!(answered, token);
        result
    }

    fn attach(&self, id: DurableId) -> Reader {
        self.journal.attach(id, Arc::new(|| ()))
    }

    /// Reads all that there is, acknowledging the messages that `acknowledges` picks.
    fn read(&mut self, reader: &Reader, acknowledges: impl Fn(u64) -> bool) -> Vec<Got> {
        let mut got = Vec::new();
        for _ in 0..1_000_000 {
            match reader.next(u64::MAX) {
                Next::Message { position, body, redelivered, .. } => {
                    let token = token_of(&body);
                    got.push(if redelivered { Got::Repeat(token) } else { Got::Fresh(token) });
                    if acknowledges(token) {
                        reader.acknowledge(position);
                    }
                }
                Next::Lost(count) => got.push(Got::Lost(count)),
                Next::Waiting => self.step(),
                Next::CaughtUp => return got,
            }
        }
        panic!("the reader never caught up");
    }

    fn drain(&mut self, id: DurableId) -> Vec<Got> {
        self.read(&self.attach(id), |_| true)
    }

    fn close(mut self) -> Disk {
        self.journal.close();
        self.step();
        self.disk
    }

    /// Starts again without closing.
    fn kill(self) -> Self {
        Self::open(&self.disk, None).unwrap()
    }

    fn segments(&self) -> Vec<String> {
        self.disk.list().unwrap().into_iter().filter(|name| log::key_of(name).is_some()).collect()
    }
}
