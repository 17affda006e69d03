//! The journal with damaged files and a disk that fails.

use std::io::ErrorKind;

use proptest::prelude::*;

use super::Got::{Fresh, Lost, Repeat};
use super::*;

/// Flips a bit in a message's body, and gives the file and the offset of its record.
fn damage(disk: &Disk, token: u64) -> Damage {
    let found = disk.list().unwrap().into_iter().find_map(|name| {
        let mut bytes = disk.0.lock().contents(&name);
        let at = memchr::memmem::find(&bytes, &body(token, 100))?;
        bytes[at + 50] ^= 1;
        disk.0.lock().put(&name, &bytes);
        Some(Damage { file: name.into(), offset: at as u64 - 48 })
    });
    found.unwrap()
}

/// The messages are 0x1100 and up, whose bodies are like nothing else in a file.
fn filled(count: u64) -> (Rig, [DurableId; 2]) {
    let (mut rig, ids) = Rig::with_durables(None);
    (0..count).for_each(|index| rig.publish(&[ids[index as usize % 2]], 0x1100 + index).unwrap());
    (rig, ids)
}

#[test]
fn damage_is_named_kept_and_told_to_the_durable_concerned() {
    let (rig, [even, odd]) = filled(6);
    let disk = rig.close();
    let place = damage(&disk, 0x1102);
    let mut rig = Rig::open(&disk, None).unwrap();
    assert_eq!(rig.drain(even), [Fresh(0x1100), Lost(1), Fresh(0x1104)]);
    assert_eq!(rig.drain(odd), fresh([0x1101, 0x1103, 0x1105]));
    rig.settle();
    assert_eq!(rig.segments(), [place.file.to_str().unwrap()]);
    assert_eq!(rig.damage.try_iter().collect::<Vec<_>>(), [place]);
    assert_eq!(rig.kill().drain(even), []);
}

#[test]
fn a_loss_is_told_again_until_a_later_message_is_acknowledged() {
    let (rig, [even, _]) = filled(4);
    damage(&rig.disk, 0x1102);
    let mut rig = rig.kill();
    assert_eq!(rig.drain(even), [Fresh(0x1100), Lost(1)]);
    rig.publish(&[even], 7).unwrap();
    assert_eq!(rig.drain(even), [Lost(1), Fresh(7)]);
    assert_eq!(rig.drain(even), []);
}

#[test]
fn damage_that_appears_while_running_is_not_served() {
    let (mut rig, [even, _]) = filled(4);
    let place = damage(&rig.disk, 0x1102);
    assert_eq!(rig.drain(even), [Fresh(0x1100), Lost(1)]);
    assert_eq!(rig.damage.try_recv(), Ok(place));
}

#[test]
fn a_missing_segment_is_an_exact_loss() {
    for restarts in [false, true] {
        let (mut rig, [even, _]) = filled(60);
        rig.disk.remove(&rig.segments()[1]).unwrap();
        if restarts {
            rig = rig.kill();
        }
        let got = rig.drain(even);
        let losses: Vec<_> = got.iter().filter(|got| matches!(got, Lost(_))).collect();
        assert_eq!(losses, [&Lost(31 - got.len() as u64)]);
    }
}

#[test]
fn no_flipped_byte_in_any_file_loses_a_message_silently() {
    for closes in [false, true] {
        let (rig, [even, _]) = filled(5);
        let disk = if closes { rig.close() } else { rig.disk };
        let read = |name: String| (disk.0.lock().contents(&name), name);
        let files: Vec<_> = disk.list().unwrap().into_iter().map(read).collect();
        for (bytes, name) in &files {
            for at in 0..bytes.len().min(1000) {
                let (copy, mut flipped) = (Disk::new(0), bytes.clone());
                flipped[at] ^= 0x10;
                files.iter().for_each(|(bytes, name)| copy.0.lock().put(name, bytes));
                copy.0.lock().put(name, &flipped);
                let Ok(mut rig) = Rig::open(&copy, None) else {
                    let is_segment_version = name.ends_with(".journal") && (8..12).contains(&at);
                    assert!(is_segment_version, "nothing else may stop a start");
                    continue;
                };
                let got = rig.drain(even);
                let wanted = fresh([0x1100, 0x1102, 0x1104]);
                let is_told = |(got, wanted): (&Got, &Got)| got == wanted || *got == Lost(1);
                assert!(
                    got.len() == 3 && got.iter().zip(&wanted).all(is_told),
                    "{name} {at}: {got:?}"
                );
                assert!(got == wanted || rig.damage.try_recv().is_ok());
            }
        }
    }
}

#[test]
fn a_torn_tail_is_cut_off_and_is_no_loss() {
    let (rig, [even, _]) = filled(3);
    let name = rig.segments().remove(0);
    let whole = rig.disk.0.lock().contents(&name);
    rig.disk.0.lock().put(&name, &[&whole, &whole[12..90]].concat());
    let mut rig = rig.kill();
    assert_eq!(rig.disk.0.lock().contents(&name), whole);
    assert_eq!(rig.drain(even), fresh([0x1100, 0x1102]));
    assert!(rig.damage.try_recv().is_err());
}

#[test]
fn a_newer_format_is_refused_by_name_and_left_alone() {
    for names in [&[&*log::file_name(1)][..], &copies::NAMES] {
        let disk = filled(2).0.close();
        let mut bytes = disk.0.lock().contents(names[0]);
        bytes[8] = 3;
        names.iter().for_each(|name| disk.0.lock().put(name, &bytes));
        let error = Rig::open(&disk, None).err().unwrap().to_string();
        assert!(error.contains(names[0]) && error.contains("version 3"), "{error}");
        assert!(names.iter().all(|name| disk.0.lock().contents(name) == bytes));
    }
}

#[test]
fn a_flipped_bit_in_the_version_of_one_catalog_copy_is_mended() {
    for name in copies::NAMES {
        let (rig, [even, _]) = filled(2);
        let disk = rig.close();
        let mut bytes = disk.0.lock().contents(name);
        bytes[8] ^= 4;
        disk.0.lock().put(name, &bytes);
        assert_eq!(Rig::open(&disk, None).unwrap().drain(even), [Fresh(0x1100)]);
        assert!(copies::decode(&disk.0.lock().contents(name)).is_some());
    }
}

#[test]
fn a_durable_that_cannot_be_saved_is_ended_and_nothing_for_it_is_confirmed() {
    let mut rig = Rig::open(&Disk::new(1), None).unwrap();
    rig.disk.0.lock().capacity = Some(0);
    let id = rig.journal.create(named("new")).unwrap();
    let (tell, told) = mpsc::channel();
    let reader = rig.journal.attach(id, Membership::default(), Arc::new(tell)).unwrap();
    assert!(rig.publish(&[id], 0).is_err());
    let refused = Ended::Refused { code: "disk-full", reason: AppendError::DiskFull.to_string() };
    assert_eq!(told.try_recv(), Ok(Some(refused)));
    assert!(!reader.is_ready() && rig.journal.durables().is_empty());

    rig.disk.0.lock().capacity = None;
    rig.settle();
    let id = rig.journal.create(named("new")).unwrap();
    assert_eq!(rig.publish(&[id], 1), Ok(()));
}

#[test]
fn a_duplicate_of_a_message_that_was_not_stored_is_not_confirmed() {
    let (mut rig, [id]) = Rig::with_durables(None);
    let message_id = Some(MessageId::new(b"orders", b"7"));
    let append =
        Append { durables: &[id], body: &body(0, 100), id: message_id, ..Append::default() };
    for token in 0..2 {
        rig.journal.append(append, WhenFull::Refuse, rig.now, token).unwrap();
    }
    rig.disk.0.lock().failures_per_thousand = 1000;
    rig.step();
    assert_eq!(rig.answers.try_iter().filter(|answer| answer.1.is_err()).count(), 2);
    rig.disk.0.lock().failures_per_thousand = 0;
    assert_eq!(rig.store(append, 2), Ok(Accepted { durables: 1, is_duplicate: false }));
}

#[test]
fn messages_without_a_catalog_stop_the_start() {
    let disk = filled(2).0.close();
    copies::NAMES.into_iter().for_each(|name| disk.0.lock().put(name, b"spoilt"));
    assert!(matches!(Rig::open(&disk, None), Err(OpenError::NoCatalog(_))));
}

#[test]
fn nothing_that_a_failed_write_or_sync_covered_is_confirmed_or_served() {
    for failing_operation in 1..=2 {
        let (mut rig, [id]) = Rig::with_durables(None);
        rig.publish(&[id], 0).unwrap();
        let operations = rig.disk.0.lock().operations;
        rig.disk.0.lock().stops_at = Some(operations + failing_operation);
        assert!(matches!(rig.publish(&[id], 1), Err(AppendError::Io(_))));
        rig.disk.0.lock().stops_at = None;
        rig.publish(&[id], 2).unwrap();
        assert_eq!(rig.kill().drain(id), fresh([0, 2]));
    }
}

#[test]
fn a_full_disk_refuses_publishers_survives_a_restart_and_drains() {
    let (mut rig, [id]) = Rig::with_durables(None);
    rig.disk.0.lock().capacity = Some(200_000);
    let count = (0..9999).find(|&token| rig.publish(&[id], token).is_err()).unwrap();
    // The file system claimed to have room, so it is the write that fails.
    assert_eq!(rig.publish(&[id], count), Err(AppendError::Io(ErrorKind::StorageFull)));
    rig.disk.0.lock().capacity = Some(0);

    let mut rig = rig.kill();
    // So many gaps that the catalog outgrows its room.
    assert_eq!(rig.read(&rig.attach(id), |token| token % 2 == 1), fresh(0..count));
    assert!(rig.drain(id).into_iter().eq((0..count).step_by(2).map(Repeat)));
    rig.settle();
    assert_eq!(rig.segments(), [""; 0]);
}

#[test]
fn at_max_disk_what_fits_is_stored_and_acknowledging_makes_room_at_once() {
    let (mut rig, [forgotten, busy]) = Rig::with_durables(Some(1500));
    rig.publish(&[forgotten], 99).unwrap();
    let answers: Vec<_> = (0..20).map(|token| rig.queue(&[busy], token, 100).map(drop)).collect();
    assert_eq!(answers, [vec![Ok(()); 8], vec![Err(AppendError::DiskFull); 12]].concat());
    rig.step();
    assert_eq!(rig.answers.try_iter().filter(|answer| answer.1.is_ok()).count(), 8);
    assert_eq!(rig.drain(busy), fresh(0..8));
    rig.publish(&[busy], 20).unwrap();
    assert_eq!(rig.drain(forgotten), [Fresh(99)]);
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn any_bytes_are_recovered_from(
        bytes in prop::collection::vec(prop_oneof![60 => Just(0), 6 => 1..3u8, 2 => Just(0xff), 1 => any::<u8>()], 0..600),
    ) {
        simulated::fuzz(&bytes);
    }
}
