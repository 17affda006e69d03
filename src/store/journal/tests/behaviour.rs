//! The journal on a healthy disk.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use super::Got::{Fresh, Repeat};
use super::*;
use crate::store::disk::Use;
use crate::store::journal::progress::SEND_ALLOWANCE;
use crate::store::journal::types::{MAX_DURABLES, MAX_NAME_BYTES, MAX_PENDING_BYTES};

#[test]
fn many_publishes_for_many_durables_share_one_sync_and_one_copy() {
    let (mut rig, ids) = Rig::with_durables::<3>(None);
    for token in 0..50 {
        rig.queue(&ids, token, 1000).unwrap();
    }
    assert!(rig.answers.try_recv().is_err());
    rig.step();
    let accepted = Accepted { durables: 3, is_duplicate: false };
    assert!(rig.answers.try_iter().eq((0..50).map(|token| (token, Ok(accepted)))));
    assert_eq!(
        (rig.journal.stats().syncs, rig.journal.shared.state.lock().intake.pending_bytes),
        (1, 0)
    );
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
    assert_eq!((listed.backlog, listed.oldest_unix_ms), (3, Some(START + 2)));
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
        rig.queue(&[id], token, 8).unwrap();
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
    let receipt = rig.take(&old).receipt;
    let new = rig.attach(id);
    rig.publish(&[id], 1).unwrap();
    old.settle(receipt, Outcome::Done, 0);
    assert_eq!(old.next(u64::MAX, 0), Next::CaughtUp);
    drop(old);
    assert_eq!(rig.read(&new, |_| true), [Repeat(0), Fresh(1)]);
}

#[test]
fn a_reader_waits_only_for_its_own_messages_up_to_the_position() {
    let (mut rig, [mine, other]) = Rig::with_durables(None);
    let reader = rig.attach(mine);
    let positions = [other, mine, mine].map(|id| rig.queue(&[id], 0, 8).unwrap());
    assert_eq!(reader.next(positions[0], 0), Next::CaughtUp);
    assert_eq!(reader.next(positions[1], 0), Next::Waiting);
    rig.step();
    assert_eq!(reader.next(positions[0], 0), Next::CaughtUp);
    assert!(matches!(reader.next(positions[1], 0), Next::Message(Taken { more: false, .. })));
    assert_eq!(reader.next(positions[1], 0), Next::CaughtUp);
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
    let create = |name: &str| rig.journal.create(named(name));
    assert_eq!(create("d0"), Err(CreateError::Exists(id)));
    assert_eq!(create(""), Err(CreateError::BadName));
    assert_eq!(create(&"n".repeat(MAX_NAME_BYTES + 1)), Err(CreateError::BadName));
    (1..MAX_DURABLES).for_each(|index| _ = create(&index.to_string()).unwrap());
    assert_eq!(create("one more"), Err(CreateError::TooMany));
    assert!(create(DEAD_QUEUE).is_ok());

    let large = Append { durables: &[id], body: &vec![0; MAX_PENDING_BYTES], ..Append::default() };
    rig.journal.append(large, WhenFull::Refuse, 0, 0).unwrap();
    assert_eq!(rig.queue(&[id], 1, 8), Err(AppendError::Busy));
    assert_eq!(rig.journal.stats().refused, 1);
}

#[test]
fn with_its_thread_and_real_files_every_wait_ends_in_a_wake() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("journal");
    let budget = Arc::new(DiskBudget::new(root.path().into(), None));
    let open = || {
        let callbacks = Callbacks {
            on_synced: Box::new(drop),
            on_damage: Box::new(|damage| panic!("{damage:?}")),
            label_dead: Box::new(|_| panic!("nothing is rejected")),
        };
        Journal::<()>::open(&dir, budget.clone(), ID_LIMITS, callbacks).unwrap()
    };
    let journal = open();
    let id = journal.create(Definition { owner: "ann".into(), ..named("../up") }).unwrap();
    let (wake, woken) = mpsc::channel();
    let reader = journal.attach(id, Membership::default(), Arc::new(wake)).unwrap();
    for token in 0..20_000 {
        let append = Append { durables: &[id], body: &body(token, 500), ..Append::default() };
        journal.append(append, WhenFull::Refuse, clock::now(), ()).unwrap();
    }
    let mut expected = 0;
    while expected < 19_000 {
        match reader.next(u64::MAX, 0) {
            Next::Message(Taken { receipt, body, redelivered: false, .. }) => {
                assert_eq!(token_of(&body), expected);
                reader.settle(receipt, Outcome::Done, 0);
                expected += 1;
            }
            Next::Waiting => _ = woken.recv_timeout(Duration::from_secs(60)).unwrap(),
            other => panic!("{other:?}"),
        }
    }
    journal.close();
    assert_eq!(budget.used(Use::Durable), 0);
    for file in dir.read_dir().unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    let listed = open().durables().remove(0);
    let Definition { name, owner, .. } = &listed.definition;
    assert_eq!((&**name, &**owner, listed.backlog), ("../up", "ann", 1000));
}

#[test]
fn a_subscribers_coming_and_going_saves_its_own_entry_alone() {
    let (mut rig, ids) = Rig::with_durables::<500>(None);
    let before = rig.disk.0.lock().contents("durables.a");
    rig.drain(ids[7]);
    rig.settle();
    let after = rig.disk.0.lock().contents("durables.a");
    let differing = before.iter().zip(&after).filter(|(before, after)| before != after).count();
    assert!((1..500).contains(&differing), "{differing} of {}", after.len());
}

#[test]
fn a_durable_with_a_small_share_gets_its_messages_by_the_index() {
    let (mut rig, ids) = Rig::with_durables::<40>(None);
    (0..400).for_each(|token| _ = rig.queue(&[ids[token as usize % 40]], token, 8).unwrap());
    rig.step();
    for (index, id) in (0..).zip(ids) {
        assert_eq!(rig.drain(id), fresh((index..400).step_by(40)));
    }
}

#[test]
fn an_expired_message_is_counted_and_freed_with_or_without_a_reader() {
    let (mut rig, ids @ [read, unread]) = Rig::with_durables(None);
    let reader = rig.attach(read);
    for (token, lifetime) in [(0, Some(50)), (1, None), (2, Some(5000))] {
        let expires_ms = lifetime.map(|lifetime| rig.now + lifetime);
        let append =
            Append { durables: &ids, body: &body(token, 100), expires_ms, ..Append::default() };
        rig.store(append, token).unwrap();
    }
    rig.now += 50;
    assert_eq!(rig.read(&reader, |_| true), fresh([1, 2]));
    rig.pass(500);
    assert_eq!(rig.journal.stats().expired, 2);

    let mut rig = rig.kill();
    rig.settle();
    assert_eq!((rig.journal.stats().expired, rig.journal.durables()[1].backlog), (1, 1));
    assert_eq!(rig.drain(unread), fresh([1]));
}

#[test]
fn an_id_outlives_its_message_and_a_crash_but_not_its_window() {
    let (mut rig, [id]) = Rig::with_durables(None);
    let is_duplicate = |rig: &mut Rig, durables: &[DurableId], subject: &[u8]| {
        let id = Some(MessageId::new(subject, b"7"));
        let append = Append { durables, body: &body(0, 1000), id, ..Append::default() };
        rig.store(append, 0).unwrap().is_duplicate
    };
    assert!(!is_duplicate(&mut rig, &[id], b"orders") && !is_duplicate(&mut rig, &[], b"unheard"));
    assert!(is_duplicate(&mut rig, &[id], b"orders"));
    assert_eq!(rig.drain(id), fresh([0]));
    rig.pass(ID_LIMITS.window_ms / 2);
    assert!(rig.budget.used(Use::Durable) < 200);

    let mut rig = rig.kill();
    assert!(is_duplicate(&mut rig, &[id], b"orders") && is_duplicate(&mut rig, &[], b"unheard"));
    rig.settle();
    assert_eq!(rig.budget.used(Use::Durable), 0);
    assert!(!is_duplicate(&mut rig, &[id], b"orders"));
}

#[test]
fn too_many_ids_are_refused_and_none_is_forgotten_early() {
    let (mut rig, []) = Rig::with_durables(None);
    rig.journal.shared.state.lock().intake.ids.limits.max_ids = 1;
    let publish = |rig: &mut Rig, number: u64| {
        let id = Some(MessageId::new(b"orders", &number.to_le_bytes()));
        rig.store(Append { id, ..Append::default() }, number)
    };
    let refused = (0..300).find(|&number| publish(&mut rig, number).is_err()).unwrap();
    assert_eq!(publish(&mut rig, refused), Err(AppendError::TooManyIds));
    assert!((0..refused).all(|number| publish(&mut rig, number).unwrap().is_duplicate));
    rig.now += ID_LIMITS.window_ms;
    assert_eq!(publish(&mut rig, refused), Ok(Accepted::default()));
}

#[test]
fn temporary_durables_end_with_a_restart_or_their_last_member() {
    let (mut rig, []) = Rig::with_durables(None);
    let ids = [Lifetime::UntilRestart, Lifetime::UntilLastMember].map(|lifetime| {
        rig.journal.create(Definition::queue(&format!("{lifetime:?}"), lifetime)).unwrap()
    });
    let members = [ids[1]; 2].map(|id| rig.join(id, sharing()));
    (0..50).for_each(|token| rig.publish(&ids, token).unwrap());
    for (member, ended) in members.into_iter().zip([vec![], vec![ids[1]]]) {
        drop(member);
        assert_eq!(rig.journal.take_ended(), ended);
    }
    let mut rig = rig.kill();
    rig.settle();
    assert_eq!((rig.journal.durables(), rig.budget.used(Use::Durable)), (vec![], 0));
}
