//! A made-up cache, whose image of a subject is its last payload, on real files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::*;
use crate::clock::Micros;
use crate::store::disk::{DiskBudget, Use};

const SECOND: Micros = 1_000_000;
const START: Micros = 1_000 * SECOND;

type Picture = BTreeMap<Vec<u8>, Vec<u8>>;
type Change = (Micros, Vec<u8>, Vec<u8>);

impl Images for Picture {
    fn add_checkpoints(&self, from: u64, _: bool, queue: &Queue) -> Option<u64> {
        self.add_checkpoint(self.keys().nth(from as usize)?, queue);
        Some(from + 1)
    }

    fn add_checkpoint(&self, subject: &[u8], queue: &Queue) {
        queue.push(Entry::new(Kind::Checkpoint, subject, &self[subject]));
    }

    fn digest(&self) -> u64 {
        self.values().map(|image| u64::from(crc32fast::hash(image))).sum()
    }
}

struct Bench {
    folder: tempfile::TempDir,
    settings: Settings,
    disk_limit: Option<u64>,
    disk: Arc<DiskBudget>,
    writer: Option<Writer>,
    picture: Picture,
    published: Vec<Change>,
    now: Micros,
    random: fastrand::Rng,
}

impl Bench {
    fn new(edit: impl FnOnce(&mut Self)) -> Self {
        let rules = Rules::default();
        let mut bench = Self {
            folder: tempfile::tempdir().unwrap(),
            settings: Settings {
                keep: 800 * SECOND,
                max_disk: u64::MAX,
                max_waiting: 1 << 20,
                rules,
            },
            disk_limit: None,
            disk: Arc::new(DiskBudget::new(PathBuf::new(), None)),
            writer: None,
            picture: Picture::new(),
            published: Vec::new(),
            now: START,
            random: fastrand::Rng::with_seed(7),
        };
        edit(&mut bench);
        bench.start();
        bench
    }

    /// Without a [`Self::close`] before it, this is a crash.
    fn start(&mut self) {
        self.disk = Arc::new(DiskBudget::new(self.folder.path().into(), self.disk_limit));
        let mut writer =
            Writer::open(self.folder.path(), self.settings, self.disk.clone()).unwrap();
        writer.start(&self.picture, self.now).unwrap();
        self.writer = Some(writer);
    }

    fn close(&mut self) {
        self.writer.take().unwrap().close_and_sync(&self.picture, true, self.now).unwrap();
    }

    fn publish(&mut self, count: usize) {
        for _ in 0..count {
            self.now += self.random.u64(..3) * 500;
            let subject = format!("md.{}", self.random.u8(..3) * self.random.u8(..3)).into_bytes();
            let payload =
                format!(r#"{{"n":{},"p":{}}}"#, self.published.len(), self.random.u64(..))
                    .into_bytes();
            let queue = &self.writer.as_ref().unwrap().history.queue;
            let time = queue.tail(self.now).now;
            queue.push(Entry { time, ..Entry::new(Kind::Merged, &subject, &payload) });
            self.picture.insert(subject.clone(), payload.clone());
            self.published.push((time, subject, payload));
        }
    }

    fn step(&mut self, pause: Micros) -> Result<(), Fault> {
        self.now += pause;
        self.writer.as_mut().unwrap().step(&self.picture, self.now)
    }

    /// Publishes in rounds, a second apart, with one step of the writer after each.
    fn run(&mut self, rounds: usize, count: usize) {
        for _ in 0..rounds {
            self.publish(count);
            self.step(SECOND).unwrap();
        }
    }

    fn snapshot(&self) -> Snapshot {
        self.writer.as_ref().unwrap().history.snapshot(self.now)
    }

    fn files(&self) -> Vec<PathBuf> {
        let paths = std::fs::read_dir(self.folder.path()).unwrap().map(|file| file.unwrap().path());
        let mut paths = Vec::from_iter(paths.filter(|path| path.extension().is_some()));
        paths.sort();
        paths
    }

    /// Every change that is kept is read or lies in a hole, and images are right or refused.
    fn check(&self, snapshot: &Snapshot) -> Vec<Hole> {
        let from = snapshot.kept_from().unwrap();
        let all = Wanted::Those(Arc::new(|_| true));
        let (changes, holes) =
            read(Cursor::changes(snapshot, all.clone(), from, snapshot.now()), snapshot);
        let mut changes = changes.iter().peekable();
        for change in self.published.iter().filter(|change| change.0 > from) {
            let is_in_hole = holes.iter().any(|hole| (hole.from..=hole.to).contains(&change.0));
            assert!(changes.next_if_eq(&change).is_some() || is_in_hole, "{change:?} {holes:?}");
        }
        assert_eq!(changes.next(), None);
        let times = self.published.iter().map(|change| change.0).filter(|&time| time >= from);
        for time in times.step_by(self.published.len() / 8 + 1) {
            for wanted in [all.clone(), Wanted::one(b"md.4")] {
                let (entries, in_the_way) =
                    read(Cursor::images(snapshot, wanted.clone(), time), snapshot);
                let picture = |changes: &[Change]| -> Picture {
                    let made =
                        changes.iter().filter(|change| change.0 <= time && wanted.has(&change.1));
                    made.map(|change| (change.1.clone(), change.2.clone())).collect()
                };
                assert!(!in_the_way.is_empty() || picture(&entries) == picture(&self.published));
                assert!(snapshot.hole_at(time).is_none() || !in_the_way.is_empty());
            }
        }
        holes
    }
}

fn read(mut cursor: Cursor, snapshot: &Snapshot) -> (Vec<Change>, Vec<Hole>) {
    let mut bytes = Vec::new();
    let mut holes = Vec::new();
    loop {
        match cursor.read(snapshot, &mut bytes) {
            Found::Entries => {}
            Found::Hole(hole) => holes.push(hole),
            Found::End | Found::CaughtUp => break,
        }
    }
    let changes =
        Entries(&bytes).map(|entry| (entry.time, entry.subject.to_vec(), entry.payload.to_vec()));
    (changes.collect(), holes)
}

#[test]
fn changes_are_read_from_segments_and_memory_with_no_hole_across_a_clean_restart() {
    let mut bench = Bench::new(|_| {});
    bench.run(250, 8);
    bench.close();
    bench.now += 60 * SECOND;
    bench.start();
    bench.run(3, 8);
    bench.publish(5);
    assert!(bench.files().len() > 3);
    assert_eq!(bench.snapshot().kept_from(), Some(START));
    assert_eq!(bench.check(&bench.snapshot()), []);
}

#[test]
fn a_crash_leaves_a_hole_from_the_last_write_to_the_restart() {
    let mut bench = Bench::new(|_| {});
    bench.run(5, 8);
    let last_written = bench.published.last().unwrap().0;
    bench.publish(3);
    for _ in 0..2 {
        bench.now += 5 * SECOND;
        bench.start();
    }
    let restarted = bench.snapshot().next_whole(bench.now).unwrap();
    assert!(restarted < bench.now + 10);
    bench.run(2, 8);
    let holes = bench.check(&bench.snapshot());
    assert_eq!((holes[0].from, holes[1].to, holes.len()), (last_written, restarted, 2));
    assert_eq!(bench.snapshot().hole_at(restarted - 1), Some(holes[1]));
    assert_eq!(bench.snapshot().hole_at(restarted), None);
}

#[test]
fn a_run_without_history_or_with_other_images_is_a_hole() {
    for ran_unrecorded in [false, true] {
        let mut bench = Bench::new(|_| {});
        bench.run(2, 8);
        bench.close();
        if ran_unrecorded {
            note_unrecorded_run(bench.folder.path()).unwrap();
        } else {
            bench.picture.clear();
        }
        bench.now += SECOND;
        bench.start();
        assert_eq!(bench.check(&bench.snapshot()).len(), 1);
    }
}

#[test]
fn times_go_on_when_the_clock_is_set_back() {
    let mut bench = Bench::new(|_| {});
    bench.run(3, 8);
    bench.close();
    bench.now = START - 100 * SECOND;
    bench.start();
    bench.run(3, 8);
    assert!(bench.published.is_sorted_by_key(|change| change.0));
    assert_eq!(bench.check(&bench.snapshot()), []);
}

#[test]
fn a_writer_that_falls_behind_leaves_a_hole_and_starts_again() {
    let mut bench = Bench::new(|bench| bench.settings.max_waiting = 64 << 10);
    bench.publish(3000);
    assert_eq!(bench.check(&bench.snapshot()).len(), 1);
    assert!(matches!(bench.step(SECOND), Err(Fault::TooSlow)));
    bench.run(10, 8);
    let holes = bench.check(&bench.snapshot());
    assert!(holes.len() == 1 && holes[0].from > bench.published[1000].0);
    assert!(holes[0].to < bench.published.last().unwrap().0);
}

#[test]
fn the_oldest_goes_when_it_is_too_old_or_too_much() {
    let mut by_age = Bench::new(|bench| bench.settings.keep = 16 * SECOND);
    by_age.run(100, 8);
    assert!(by_age.files().len() < 12);
    assert_eq!(by_age.snapshot().kept_from(), Some(by_age.snapshot().now() - 16 * SECOND));
    assert_eq!(by_age.check(&by_age.snapshot()), []);

    let mut by_size = Bench::new(|bench| bench.settings.max_disk = 40_000);
    by_size.run(300, 8);
    let bytes: u64 = by_size.files().iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!((30_000..=40_000).contains(&bytes));
    assert_eq!(by_size.disk.used(Use::History), bytes);
    assert_eq!(by_size.check(&by_size.snapshot()), []);
}

#[test]
fn it_gives_way_to_the_journal_and_records_again_when_there_is_room() {
    let mut bench = Bench::new(|bench| bench.disk_limit = Some(200_000));
    bench.run(100, 8);
    let mut slow_reader =
        Cursor::changes(&bench.snapshot(), Wanted::one(b"md.0"), START, Micros::MAX);
    bench.disk.add(Use::Durable, 150_000);
    assert!(matches!(bench.step(SECOND), Err(Fault::NoRoom)));
    _ = bench.step(SECOND);
    assert_eq!((bench.disk.used(Use::History), bench.files().len()), (0, 0));
    bench.disk.release(Use::Durable, 150_000);
    bench.run(20, 8);
    assert_eq!(bench.check(&bench.snapshot()), []);
    assert!(matches!(slow_reader.read(&bench.snapshot(), &mut Vec::new()), Found::Hole(_)));
}

#[test]
fn truncated_flipped_and_missing_files_give_holes_and_never_a_wrong_answer() {
    let mut bench = Bench::new(|bench| bench.settings.keep = 80 * SECOND);
    bench.run(28, 3);
    bench.close();
    let mut with_holes = 0;
    for path in bench.files() {
        let sound = std::fs::read(&path).unwrap();
        for at in (0..sound.len()).step_by(11) {
            let mut flipped = sound.clone();
            flipped[at] ^= 1 << (at % 8);
            for damaged in [&flipped[..], &sound[..at]] {
                std::fs::write(&path, damaged).unwrap();
                with_holes += usize::from(reopen_and_check(&bench).len() > 1);
            }
        }
        std::fs::remove_file(&path).unwrap();
        reopen_and_check(&bench);
        std::fs::write(&path, sound).unwrap();
    }
    assert!(with_holes > 100);
    assert_eq!(reopen_and_check(&bench).len(), 1);
}

/// A writer that has not started is in a hole, which is always the last.
fn reopen_and_check(bench: &Bench) -> Vec<Hole> {
    let writer = Writer::open(bench.folder.path(), bench.settings, bench.disk.clone()).unwrap();
    bench.check(&writer.history.snapshot(bench.now + SECOND))
}

#[test]
fn a_busy_subject_gets_checkpoints_so_that_its_image_takes_few_entries() {
    let mut bench = Bench::new(|bench| {
        bench.settings.keep = Micros::MAX / 2;
        bench.settings.max_waiting = 64 << 10;
    });
    bench.run(1000, 4);
    let snapshot = bench.snapshot();
    let (entries, _) = read(Cursor::images(&snapshot, Wanted::one(b"md.0"), bench.now), &snapshot);
    assert!(entries.len() < 700, "{}", entries.len());
    assert_eq!(bench.check(&snapshot), []);
}

#[test]
fn format_1_is_read_and_a_newer_one_is_refused() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/history-1");
    let mut bench = Bench::new(|_| {});
    bench.run(4, 8);
    bench.close();
    let name = bench.files()[0].file_name().unwrap().to_owned();
    let mut bytes = std::fs::read(fixture.join(&name)).unwrap();
    std::fs::write(&bench.files()[0], &bytes).unwrap();
    let holes = reopen_and_check(&bench);
    assert!(holes.len() == 1 && holes[0].from > bench.published.last().unwrap().0);

    bytes[12] = 2;
    let sum = crc32fast::hash(&bytes[..16]).to_le_bytes();
    bytes[16..20].copy_from_slice(&sum);
    std::fs::write(&bench.files()[0], &bytes).unwrap();
    let refusal =
        Writer::open(bench.folder.path(), bench.settings, bench.disk.clone()).err().unwrap();
    assert!(refusal.to_string().contains("format 2"));
}

proptest::proptest! {
    #![proptest_config(crate::seeded(64))]
    #[test]
    fn no_bytes_upset_the_reader(
        bytes in proptest::collection::vec(proptest::prop_oneof![0..4_u8, 0x80..0x83_u8, 0xfe_u8..], 0..80),
    ) {
        fuzz::fuzz(&bytes);
    }
}
