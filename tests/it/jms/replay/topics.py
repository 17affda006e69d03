"""The conversations of programs/Topics.java."""

from client import QUEUE, TOPIC, Session, fails
from harness import SCENARIO, equal


def selectors_choose_on_topics_durables_and_queues():
    session, selector = Session("desk"), "size / 2 = 3 AND JMSPriority = 4"
    plain = session.consumer(TOPIC, selector)
    session.consumer(TOPIC, selector, durable="large").close()
    session.send_sized(TOPIC, 5, 6, 7, 8)
    session.send_sized(QUEUE, 5, 6, 7, 8)
    plain.expect_only("6", "7")
    session.consumer(TOPIC, selector, durable="large").expect_only("6", "7")
    session.consumer(QUEUE, selector).expect_only("6", "7")
    session.consumer(QUEUE).expect_only("5", "8")


def no_local_leaves_out_the_connections_own_messages():
    session = Session("desk")
    plain, echoing = session.consumer(TOPIC, no_local=True), session.consumer(TOPIC)
    session.consumer(TOPIC, durable="others", no_local=True).close()
    session.send(TOPIC, "own")
    Session().send(TOPIC, "other")
    plain.expect_only("other")
    echoing.expect_only("own", "other")
    session.consumer(TOPIC, durable="others", no_local=True).expect_only("other")


def a_durable_keeps_messages_across_a_crash():
    session = Session("desk")
    consumer = session.consumer(TOPIC, "size > 0", durable="all the.news")
    session.send_sized(TOPIC, 1)
    consumer.expect("1")
    session.end()
    Session().send_sized(TOPIC, 2, 0, 3)


def a_durable_keeps_messages_across_a_crash_afterwards():
    Session("other").consumer(TOPIC, "size > 0", durable="all the.news").expect_only()
    consumer = Session("desk").consumer(TOPIC, "size > 0", durable="all the.news")
    equal(consumer.expect("2").properties, {"size": 2})
    consumer.expect_only("3")


def unsubscribing_or_another_selector_starts_a_durable_afresh():
    session = Session("desk")
    session.consumer(TOPIC, durable="news").close()
    session.send_sized(TOPIC, 1)
    session.unsubscribe("news")
    fails("amqp:not-found", session.unsubscribe, "news")
    consumer = session.consumer(TOPIC, durable="news")
    consumer.expect_only()
    consumer.close()
    session.send_sized(TOPIC, 2)
    consumer = session.consumer(TOPIC, "size > 1", durable="news")
    session.send_sized(TOPIC, 1, 3)
    consumer.expect_only("3")


def a_shared_subscription_gives_each_message_to_one_and_ends_with_the_last():
    session = Session()
    first, second, apart = (
        member.consumer(TOPIC, shared="workers") for member in (session, Session(), Session("desk"))
    )
    fails("amqp:resource-locked", Session().consumer, TOPIC, "a = 1", shared="workers")
    session.send(TOPIC, "1", "2", "3", "4")
    equal(sorted(first.rest() + second.rest()), ["1", "2", "3", "4"])
    apart.expect_only("1", "2", "3", "4")
    session.send(TOPIC, "5", "6")
    first.close()
    equal(sorted(second.rest()), ["5", "6"])
    second.close()
    session.send(TOPIC, "7")
    session.consumer(TOPIC, shared="workers").expect_only()


def a_shared_durable_waits_for_its_members():
    def join(session):
        return session.consumer(TOPIC, durable="workers", shared=True, prefetch=0)

    session = Session()
    join(session).close()
    session.send(TOPIC, "1", "2")
    first, second = join(Session()), join(Session())
    first.expect("1")
    second.expect_only("2")
    fails("amqp:resource-locked", session.unsubscribe, "workers")
    first.close()
    second.close()
    session.send(TOPIC, "3")
    session.unsubscribe("workers")
    join(session).expect_only()


def a_client_id_is_one_connections():
    first = Session("desk")
    fails("container-id", Session, "desk")
    first.end()
    Session("desk").end()


def a_slow_consumer_gets_everything_from_its_disk_queue():
    slow, texts = Session().consumer(TOPIC, prefetch=10), [f"{n:0500}" for n in range(500)]
    Session().send(TOPIC, *texts)
    equal(slow.rest(), texts)


def dups_ok_acknowledges_in_batches():
    session, batched = Session(), ("topic", "$SUB.durable=lazy,ack=dups_ok.news.fx")
    session.consumer(batched).close()
    session.send(TOPIC, "1", "2", "3", "4", "5", "6")
    consumer = session.consumer(batched)
    consumer.next()
    consumer.expect("1", "2", "3", "4")
    consumer.close()
    consumer = session.consumer(batched)
    consumer.next()
    consumer.expect_only("4", "5", "6")


globals()[SCENARIO]()
