"""The conversations of programs/Queues.java."""

from client import (
    DEAD,
    MESSAGE,
    QUEUE,
    RELEASED,
    TOPIC,
    Session,
    destination_of,
    fails,
    message,
    reply_to_of,
)
from harness import SCENARIO, described, equal


def each_message_goes_to_one_consumer():
    first, second, session = Session().consumer(QUEUE), Session().consumer(QUEUE), Session()
    namesake, texts = session.consumer(("topic", "orders")), [str(n) for n in range(100, 200)]
    session.send(QUEUE, *texts)
    equal(sorted(first.rest() + second.rest()), texts)
    namesake.expect_only()


def a_browser_takes_nothing():
    session = Session()
    session.send_sized(QUEUE, 1, 2, 3)
    equal(session.consumer(QUEUE, browse=True).rest(), ["1", "2", "3"])
    equal(session.consumer(QUEUE, "size <> 2", browse=True).rest(), ["1", "3"])
    consumer = session.consumer(QUEUE)
    equal(consumer.expect("1").delivery_count, 0)
    consumer.expect_only("2", "3")
    equal(session.consumer(QUEUE, browse=True).rest(), [])


def temporary_destinations_carry_replies_and_end_with_their_connection():
    asker, server = Session(), Session()
    requests = server.consumer(QUEUE)
    temporaries = [asker.temporary(kind) for kind in ("temporary-queue", "temporary-topic")]
    for answers in temporaries:
        fails("amqp:unauthorized-access", server.consumer, answers)
        consumer = asker.consumer(answers)
        asker.send(QUEUE, message(None, MESSAGE, answers))
        equal(reply_to_of(requests.next()), answers)
        server.send(answers, "done")
        equal(destination_of(consumer.expect("done")), answers)
    asker.end()
    for gone in temporaries:
        fails("amqp:not-found", server.send, gone, "late")
        fails("amqp:not-found", server.send, gone, "late", anonymous=True)


def what_a_client_did_not_acknowledge_comes_again():
    session = Session()
    session.send(QUEUE, "1", "2", "3", "4")
    consumer = session.consumer(QUEUE, auto=False)
    consumer.expect("1", "2")
    consumer.acknowledge()
    consumer.expect("3")
    session.end()
    consumer = Session().consumer(QUEUE)
    equal(consumer.expect("3").delivery_count, 1)
    consumer.expect_only("4")


def closing_a_consumer_does_not_mark_what_it_only_fetched_ahead():
    session = Session()
    session.send(QUEUE, "1", "2", "3")
    consumer = session.consumer(QUEUE)
    consumer.expect("1")
    consumer.close()
    equal(session.consumer(QUEUE).expect("2", "3").delivery_count, 0)


def a_message_that_always_fails_ends_in_the_dead_queue():
    dead = Session().consumer(DEAD)
    for destination, subject in ((QUEUE, "$QUEUE.orders"), (TOPIC, "news.fx")):
        consumer = Session().consumer(destination, auto=False)
        Session().send(destination, "poison")
        for count in range(10):
            equal(consumer.expect("poison").delivery_count, count)
            consumer.acknowledge(described(RELEASED))
        equal(dead.expect("poison").properties["Tickwell_Dead_Subject"], subject)
        consumer.expect_only()


globals()[SCENARIO]()
