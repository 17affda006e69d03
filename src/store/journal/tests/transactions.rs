//! Messages and acknowledgements that take effect together.

use super::Got::Repeat;
use super::*;

/// A journal in which message 0 has been taken from `input`, and turned into 1 and 2 on `output`
/// by a transaction that is not yet synced.
fn relaying() -> (Rig, [DurableId; 2]) {
    let (mut rig, ids @ [input, output]) = Rig::with_durables(None);
    rig.publish(&[input], 0).unwrap();
    let member = rig.join(input, sharing());
    let mut held = vec![member.hold(rig.take(&member).receipt).unwrap()];
    drop(member);
    rig.settle();
    let bodies = [1, 2].map(|token| body(token, 100));
    let durables = &[output];
    let appends = bodies.each_ref().map(|body| Append { durables, body, ..Append::default() });
    rig.journal.commit(&appends, &mut held, WhenFull::Refuse, rig.now, 9, drop).unwrap();
    (rig, ids)
}

#[test]
fn a_confirmed_transaction_is_whole_after_a_crash_before_the_catalog_has_it() {
    let (mut rig, [input, output]) = relaying();
    assert_eq!(rig.answer(9), Ok(Accepted { durables: 2, is_duplicate: false }));
    let mut rig = rig.kill();
    assert_eq!((rig.drain(input), rig.drain(output)), (vec![], fresh([1, 2])));
}

#[test]
fn a_transaction_that_is_cut_short_anywhere_is_undone() {
    let (mut rig, [input, output]) = relaying();
    let name = rig.segments().remove(0);
    let before = rig.disk.0.lock().contents(&name).len();
    let catalog = rig.disk.0.lock().contents(copies::NAMES[0]);
    rig.answer(9).unwrap();
    let whole = rig.disk.0.lock().contents(&name);
    for size in before..whole.len() - record::SEAL_SIZE {
        let disk = Disk::new(0);
        disk.0.lock().put(copies::NAMES[0], &catalog);
        disk.0.lock().put(&name, &whole[..size]);
        let mut rig = Rig::open(&disk, None).unwrap();
        assert_eq!((rig.drain(input), rig.drain(output)), (vec![Repeat(0)], vec![]), "{size}");
    }
}

#[test]
fn a_transaction_that_cannot_be_written_gives_its_messages_back() {
    let (mut rig, [input, output]) = relaying();
    rig.disk.0.lock().failures_per_thousand = 1000;
    assert!(rig.answer(9).is_err());
    rig.disk.0.lock().failures_per_thousand = 0;
    assert_eq!((rig.drain(input), rig.drain(output)), (vec![Repeat(0)], vec![]));
}

#[test]
fn a_rollback_counts_against_every_message() {
    let (mut rig, [id]) = Rig::with_durables(None);
    (0..2).for_each(|token| rig.publish(&[id], token).unwrap());
    let member = rig.join(id, Membership { max_deliveries: Some(2), ..sharing() });
    for failures in 0..2 {
        let taken = [(); 2].map(|()| rig.take(&member));
        assert!(taken.iter().all(|taken| taken.failures == failures));
        drop(taken.map(|taken| member.hold(taken.receipt).unwrap()));
    }
    assert_eq!((rig.drain_dead(), rig.next(&member)), (fresh(0..2), Next::CaughtUp));
}
