//! Several members of one durable, and messages that come back.

use super::Got::{Fresh, Repeat};
use super::*;

fn filled(count: u64) -> (Rig, DurableId) {
    let (mut rig, [id]) = Rig::with_durables(None);
    (0..count).for_each(|token| rig.publish(&[id], token).unwrap());
    (rig, id)
}

fn limited(max_deliveries: u32) -> Membership {
    Membership { max_deliveries: Some(max_deliveries), ..sharing() }
}

/// The token, whether it is flagged, and its failures.
fn summary(taken: Taken) -> (u64, bool, u32) {
    (token_of(&taken.body), taken.redelivered, taken.failures)
}

#[test]
fn a_burst_is_divided_among_those_who_wait_and_an_unused_turn_lapses() {
    let (mut rig, id) = filled(0);
    let (wake, woken) = mpsc::channel();
    let members =
        [(); 3].map(|()| rig.journal.attach(id, sharing(), Arc::new(wake.clone())).unwrap());
    rig.step();
    members.iter().for_each(|member| assert_eq!(member.next(u64::MAX, 0), Next::CaughtUp));
    (0..6).for_each(|token| _ = rig.queue(&[id], token, 8).unwrap());
    rig.step();
    assert_eq!(woken.try_iter().count(), 3);
    assert_eq!(rig.read(&members[0], |_| true), fresh(0..2));
    assert_eq!(rig.read(&members[1], |_| true), fresh(2..4));

    rig.pass(20);
    assert_eq!(woken.try_iter().count(), 2);
    assert_eq!(rig.read(&members[0], |_| true), fresh([4]));
    assert_eq!(rig.read(&members[1], |_| true), fresh([5]));
}

#[test]
fn what_a_leaver_held_goes_to_the_others_and_only_its_oldest_counts() {
    let (mut rig, id) = filled(4);
    let [leaver, stayer] = [(); 2].map(|()| rig.join(id, sharing()));
    (0..3).for_each(|_| _ = rig.take(&leaver));
    drop(leaver);
    let got = [(); 4].map(|()| summary(rig.take(&stayer)));
    assert_eq!(got, [(0, true, 1), (1, true, 0), (2, true, 0), (3, false, 0)]);
}

#[test]
fn of_a_run_of_releases_only_the_oldest_counts_and_the_rest_are_not_flagged() {
    let (mut rig, id) = filled(3);
    let member = rig.join(id, sharing());
    for failures in 0..3 {
        let taken = [(); 3].map(|()| rig.take(&member));
        taken.iter().for_each(|taken| member.settle(taken.receipt, Outcome::Released, 0));
        assert_eq!(taken.map(summary), [(0, failures > 0, failures), (1, false, 0), (2, false, 0)]);
    }
}

#[test]
fn failures_are_counted_across_a_restart_and_end_in_the_dead_letters() {
    let (mut rig, id) = filled(2);
    for failures in 0..3 {
        let member = rig.join(id, limited(3));
        let taken = rig.take(&member);
        member.settle(taken.receipt, Outcome::Failed, 0);
        assert_eq!(summary(taken), (0, failures > 0, failures));
        drop(member);
        rig = Rig::open(&rig.close(), None).unwrap();
    }
    assert_eq!((rig.drain(id), rig.drain_dead()), (fresh([1]), fresh([0])));
}

#[test]
fn a_rejected_message_is_a_dead_letter_and_stays_one() {
    let (mut rig, id) = filled(1);
    let member = rig.join(id, sharing());
    member.settle(rig.take(&member).receipt, Outcome::Rejected, 0);
    rig.step();
    let undertaker = rig.join(rig.journal.id_of(DEAD_QUEUE).unwrap(), limited(1));
    for outcome in [Outcome::Failed, Outcome::Failed, Outcome::Rejected] {
        undertaker.settle(rig.take(&undertaker).receipt, outcome, 0);
    }
    assert_eq!(rig.next(&undertaker), Next::CaughtUp);
    assert_eq!(rig.journal.stats().dead_letters, 1);
    let mut rig = rig.kill();
    assert_eq!((rig.drain(id), rig.drain_dead()), (vec![], vec![Repeat(0)]));
}

#[test]
fn a_late_message_comes_again_unless_its_holder_says_that_it_is_working() {
    let (mut rig, id) = filled(2);
    let slow = rig.join(id, Membership { ack_wait_ms: Some(1000), ..sharing() });
    let [first, second] = [(); 2].map(|()| rig.take(&slow).receipt);
    let other = rig.join(id, sharing());
    rig.pass(600);
    slow.settle(second, Outcome::Working, rig.now);
    rig.pass(600);
    assert_eq!(slow.take_overdue(), [first]);
    assert_eq!(summary(rig.take(&other)), (0, true, 1));
    assert_eq!(rig.next(&other), Next::CaughtUp);

    // The late holder can no longer send it back, but can still finish it.
    slow.settle(first, Outcome::Failed, rig.now);
    assert_eq!(rig.next(&other), Next::CaughtUp);
    rig.pass(600);
    assert_eq!(slow.take_overdue(), [second]);
    [first, second].into_iter().for_each(|receipt| slow.settle(receipt, Outcome::Done, rig.now));
    assert_eq!((rig.next(&other), rig.journal.durables()[0].backlog), (Next::CaughtUp, 0));
}

#[test]
fn a_filter_leaves_the_other_messages_unflagged_and_gets_those_that_come_back() {
    let (mut rig, id) = filled(60);
    let anything = rig.join(id, sharing());
    (0..4).for_each(|_| _ = rig.take(&anything));
    let odd = rig.join(id, only(|token| token % 2 == 1));
    assert_eq!(rig.read(&odd, |_| true), fresh((5..60).step_by(2)));
    drop(anything);
    assert_eq!(rig.read(&odd, |_| true), [Repeat(1), Repeat(3)]);
    drop(odd);

    let mut rig = Rig::open(&rig.close(), None).unwrap();
    assert_eq!(rig.drain(id), [vec![Repeat(0), Repeat(2)], fresh((4..60).step_by(2))].concat());
}

#[test]
fn a_browser_sees_what_is_not_acknowledged_and_takes_nothing() {
    let (mut rig, id) = filled(3);
    let member = rig.attach(id);
    member.settle(rig.take(&member).receipt, Outcome::Done, 0);
    let browser = rig.join(id, Membership { role: Role::Browses, ..sharing() });
    let mark = browser.mark();
    assert!(browser.is_loading(mark));
    assert_eq!(rig.read(&browser, |_| true), fresh(1..3));
    assert!(!browser.is_loading(mark));
    assert_eq!(rig.read(&member, |_| true), [Fresh(1), Fresh(2)]);
}

#[test]
fn a_sole_member_and_sharing_ones_exclude_each_other() {
    let (rig, id) = filled(0);
    let try_as = |role| {
        let terms = Membership { role, ..sharing() };
        rig.journal.attach(id, terms, Arc::new(Polling)).map(drop)
    };
    let sharer = rig.join(id, sharing());
    assert_eq!([Role::Alone, Role::TakesOver].map(try_as), [Err(AttachError::InUse); 2]);
    drop(sharer);
    let (tell, told) = mpsc::channel();
    let _sole = rig.journal.attach(id, Membership::default(), Arc::new(tell)).unwrap();
    assert_eq!([Role::Alone, Role::Shares].map(try_as), [Err(AttachError::InUse); 2]);
    assert_eq!((try_as(Role::TakesOver), told.try_recv()), (Ok(()), Ok(Some(Ended::Replaced))));
}

#[test]
fn large_messages_that_come_back_are_read_again_a_few_at_a_time() {
    let (mut rig, id) = filled(0);
    (0..30).for_each(|token| _ = rig.queue(&[id], token, 300_000).unwrap());
    let [leaver, stayer] = [(); 2].map(|()| rig.join(id, sharing()));
    assert_eq!(rig.read(&leaver, |_| false).len(), 30);
    drop(leaver);
    rig.settle();
    let state = rig.journal.shared.state.lock();
    assert!(state.durables[&id].feed.lanes.values().all(|lane| lane.ahead_bytes <= 2 << 20));
    drop(state);
    assert!(rig.read(&stayer, |_| true).into_iter().eq((0..30).map(Repeat)));
}
