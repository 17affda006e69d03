"""The conversations of programs/Transactions.java."""

from client import COORDINATOR, QUEUE, TOPIC, Session, fails, symbols
from harness import SCENARIO, SOURCE, described, equal

FILLS = ("queue", "fills")


def sends_wait_for_the_commit():
    session = Session(transacted=True)
    for destination in (QUEUE, TOPIC):
        consumer = Session().consumer(destination)
        session.send(destination, "undone")
        session.rollback()
        session.send(destination, "1", "2")
        consumer.expect_only()
        session.commit()
        consumer.expect_only("1", "2")
    distributed = described(COORDINATOR, symbols("amqp:distributed-transactions"))
    fails("XA", session.attach, None, described(SOURCE), distributed)


def a_rollback_delivers_again_in_order():
    for destination in (QUEUE, TOPIC):
        session = Session(transacted=True)
        consumer = session.consumer(destination)
        Session().send(destination, "1", "2", "3")
        consumer.expect("1", "2")
        session.rollback()
        equal([consumer.expect(text).delivery_count for text in "123"], [1, 1, 0])
        session.commit()
        session.rollback()
        consumer.expect_only()
        session.end()
    Session().consumer(QUEUE).expect_only()


def a_crash_leaves_no_transaction_half_done():
    Session().send(QUEUE, "1", "2")
    session = Session(transacted=True)
    consumer = session.consumer(QUEUE)
    consumer.expect("1")
    session.send(FILLS, "filled 1")
    session.commit()
    consumer.expect("2")
    session.send(FILLS, "filled 2")


def a_crash_leaves_no_transaction_half_done_afterwards():
    Session().consumer(QUEUE).expect_only("2")
    Session().consumer(FILLS).expect_only("filled 1")


def transactions_and_selectors_on_replicated_queues_are_refused():
    fails("selector", Session().consumer, QUEUE, "size > 1")
    fails("transactions", Session(transacted=True).send, QUEUE, "refused")
    Session().send(QUEUE, "kept")
    session = Session(transacted=True)
    session.consumer(QUEUE).expect("kept")
    fails("transactions", session.commit)
    session.end()
    Session().consumer(QUEUE).expect_only("kept")


def a_refused_send_fails_the_commit():
    session = Session(transacted=True)
    session.send(QUEUE, "half")
    fails("amqp:unauthorized-access", session.send, ("topic", "$EVENT.x"), "", anonymous=True)
    fails("amqp:transaction:rollback", session.commit)
    session.send(QUEUE, "whole")
    session.commit()
    Session().consumer(QUEUE).expect_only("whole")


globals()[SCENARIO]()
