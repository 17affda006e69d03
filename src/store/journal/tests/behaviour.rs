//! The journal on a healthy disk.

use std::os::unix::fs::PermissionsExt;

use super::Got::{Fresh, Repeat};
use super::*;
use crate::store::disk::Use;
use crate::store::journal::state::SEND_ALLOWANCE;

#[test]
fn many_publishes_for_many_durables_share_one_sync_and_one_copy() {
    let (mut rig, ids) = Rig::with_durables::<3>(None);
    for token in 0..50 {
        rig.journal.append(&ids, &body(token, 1000), 0, token).unwrap();
    }
    assert!(rig.answers.try_recv().is_err());
    rig.step();
    assert!(rig.answers.try_iter().eq((0..50).map(|token| (token, Ok(())))));
    assert_eq!((rig.journal.stats().syncs, rig.journal.pending_bytes()), (1, 0));
    assert!(rig.budget.used(Use::Durable) < 55_000);
    for id in ids {
        assert_eq!(rig.drain(id), fresh(0..50));
    }
}

#[test]
fn only_the_unacknowledged_come_again_and_only_the_sent_are_flagged() {
    let (mut rig, [id]) = Rig::with_durables(None);
    (0..5).for_each(|token| rig.publish(&[id], token).unwrap());
    let reader = rig.attach(id);
    rig.read(&reader, |token| token % 2 == 0);
    rig.publish(&[id], 5).unwrap();

    let mut rig = Rig::open(&rig.close(), None).unwrap();
    let listed = &rig.journal.durables()[0];
    assert_eq!((listed.backlog, listed.oldest_unix_ms), (3, Some(1001)));
    assert_eq!(rig.drain(id), [Repeat(1), Repeat(3), Fresh(5)]);
    assert_eq!(rig.journal.durables()[0].oldest_unix_ms, None);
}

#[test]
fn what_came_while_nobody_was_attached_is_not_flagged_after_a_crash() {
    let (mut rig, [id]) = Rig::with_durables(None);
    rig.publish(&[id], 0).unwrap();
    rig.read(&rig.attach(id), |_| false);
    rig.publish(&[id], 1).unwrap();
    assert_eq!(rig.kill().drain(id), [Repeat(0), Fresh(1)]);
}

#[test]
fn a_long_backlog_outruns_the_allowance_and_is_flagged_whole_after_a_crash() {
    let (mut rig, [id]) = Rig::with_durables(None);
    let count = SEND_ALLOWANCE + 10;
    for token in 0..count {
        rig.journal.append(&[id], &body(token, 8), 0, token).unwrap();
    }
    let reader = rig.attach(id);
    assert!(rig.read(&reader, |_| false) == fresh(0..count));
    assert!(rig.kill().drain(id).into_iter().eq((0..count).map(Repeat)));
}

#[test]
fn a_new_reader_takes_over() {
    let (mut rig, [id]) = Rig::with_durables(None);
    rig.publish(&[id], 0).unwrap();
    let old = rig.attach(id);
    rig.read(&old, |_| false);
    let new = rig.attach(id);
    rig.publish(&[id], 1).unwrap();
    old.acknowledge(1);
    assert_eq!(old.next(u64::MAX), Next::CaughtUp);
    drop(old);
    assert_eq!(rig.read(&new, |_| true), [Repeat(0), Fresh(1)]);
}

#[test]
fn a_reader_waits_only_for_its_own_messages_up_to_the_position() {
    let (mut rig, [mine, other]) = Rig::with_durables(None);
    let reader = rig.attach(mine);
    let positions = [other, mine, mine].map(|id| rig.journal.append(&[id], b"x", 0, 0).unwrap());
    assert_eq!(reader.next(positions[0]), Next::CaughtUp);
    assert_eq!(reader.next(positions[1]), Next::Waiting);
    rig.step();
    assert_eq!(reader.next(positions[0]), Next::CaughtUp);
    assert!(matches!(reader.next(positions[1]), Next::Message { more: false, .. }));
    assert_eq!(reader.next(positions[1]), Next::CaughtUp);
}

#[test]
fn space_comes_back_when_the_last_durable_acknowledges_or_is_deleted() {
    let (mut rig, ids) = Rig::with_durables::<3>(None);
    (0..200).for_each(|token| rig.publish(&ids, token).unwrap());
    rig.drain(ids[0]);
    rig.drain(ids[1]);
    rig.settle();
    assert!(rig.budget.used(Use::Durable) > 200 * 100);
    rig.journal.delete(ids[2]);
    rig.settle();
    assert_eq!((rig.budget.used(Use::Durable), rig.segments().len()), (0, 0));
}

#[test]
fn a_forgotten_durable_pins_only_its_own_messages() {
    let (mut rig, [forgotten, busy]) = Rig::with_durables(None);
    for token in 0..1000 {
        rig.publish(&[if token % 20 == 0 { forgotten } else { busy }], token).unwrap();
    }
    let segments_before = rig.segments().len();
    rig.drain(busy);
    rig.settle();
    assert!(rig.budget.used(Use::Durable) < 50 * 200);
    assert!(rig.segments().len() < segments_before / 3);
    assert_eq!(rig.kill().drain(forgotten), fresh((0..1000).step_by(20)));
}

#[test]
fn durables_and_waiting_bytes_are_limited() {
    let (rig, [id]) = Rig::with_durables(None);
    let create = |name: &str| rig.journal.create(name, "", ">");
    assert_eq!(create("d0"), Err(CreateError::Exists));
    assert_eq!(create(""), Err(CreateError::BadName));
    assert_eq!(create(&"n".repeat(MAX_NAME_BYTES + 1)), Err(CreateError::BadName));
    let fillers =
        (1..MAX_DURABLES as u64).map(|id| (DurableId(id), Durable::new(Entry::default())));
    rig.journal.shared.state.lock().durables.extend(fillers);
    assert_eq!(create("one more"), Err(CreateError::TooMany));

    rig.journal.append(&[id], &vec![0; MAX_PENDING_BYTES], 0, 0).unwrap();
    assert_eq!(rig.journal.append(&[id], b"x", 0, 1), Err(AppendError::Busy));
    assert_eq!(rig.journal.stats().refused, 1);
}

#[test]
fn with_its_thread_and_real_files_every_wait_ends_in_a_wake() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("journal");
    let budget = Arc::new(DiskBudget::new(root.path().into(), None));
    let open =
        || Journal::<()>::open(&dir, budget.clone(), drop, |damage| panic!("{damage:?}")).unwrap();
    let journal = open();
    let id = journal.create("../up", "ann", "orders.>").unwrap();
    let (wake, woken) = mpsc::channel();
    let reader = journal.attach(id, Arc::new(move || wake.send(()).unwrap_or_default()));
    for token in 0..20_000 {
        journal.append(&[id], &body(token, 500), 0, ()).unwrap();
    }
    let mut expected = 0;
    while expected < 19_000 {
        match reader.next(u64::MAX) {
            Next::Message { position, body, redelivered: false, .. } => {
                assert_eq!(token_of(&body), expected);
                reader.acknowledge(position);
                expected += 1;
            }
            Next::Waiting => woken.recv_timeout(Duration::from_secs(60)).unwrap(),
            other => panic!("{other:?}"),
        }
    }
    journal.close();
    assert_eq!(budget.used(Use::Durable), 0);
    for file in dir.read_dir().unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    let listed = open().durables().remove(0);
    assert_eq!((&*listed.name, &*listed.owner, listed.backlog), ("../up", "ann", 1000));
}
