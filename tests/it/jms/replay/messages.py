"""The conversations of programs/Messages.java."""

import math
import time

from client import (
    BYTES,
    MAP,
    MESSAGE,
    OBJECT,
    QUEUE,
    STREAM,
    TEXT,
    TOPIC,
    TYPE,
    Session,
    destination_of,
    fails,
    message,
    reply_to_of,
)
from harness import PASSWORD, SCENARIO, Feed, equal
from proton import byte, char, float32, int32, short, symbol

from bench.wire import pub

PROPERTIES = [True, byte(-1), short(2), int32(3), 1 << 60, float32(1.5), 100.0, "two\r\nlines €"]


def arrives_as_sent(*messages):
    session = Session()
    for destination in (TOPIC, QUEUE):
        consumer = session.consumer(destination)
        for sent in messages:
            session.send(destination, sent, anonymous=True)
            equal(consumer.next().encode().hex(), sent.encode().hex())


def all_six_types_arrive_as_sent():
    values = [*PROPERTIES, char("c"), math.nan, float32(-0.0), b"\0\xff", None]
    arrives_as_sent(
        message("€5"),
        message(""),
        message(None, MESSAGE),
        message(b"{}", BYTES, content_type="application/octet-stream"),
        message(b"\xac\xed\0\5p", OBJECT, content_type="application/x-java-serialized-object"),
        message({f"key{place}": value for place, value in enumerate(values)}, MAP),
        message(values, STREAM),
    )


def header_fields_and_typed_properties_arrive_as_sent():
    now, properties = time.time(), {f"p{n}": value for n, value in enumerate(PROPERTIES)}
    times = {"ttl": 3600, "creation_time": now, "expiry_time": now + 3600}
    fields = {"subject": "order", "correlation_id": "abc", "group_id": "desk", "priority": 7}
    answers = ("queue", "answers")
    arrives_as_sent(message(None, MESSAGE, answers, properties=properties, **times, **fields))


def json_from_nats_is_text_and_can_be_answered():
    session, feed = Session(), Feed()
    consumer = session.consumer(("topic", "news.#"), "Desk_Id = '7'")
    feed.subscribe(b"_INBOX.1")
    feed.send(pub(b"news.fx.eur", b"{}", headers=b"Desk-Id: 8"))
    feed.send(pub(b"news.fx.eur", b"raw", headers=b"Desk-Id: 7"))
    feed.send(pub(b"news.fx.eur", b'{"a":1}', b"_INBOX.1", b"Desk-Id: 7"))
    equal(consumer.expect(b"raw").annotations[TYPE], BYTES)
    request = consumer.expect('{"a":1}')
    equal((request.annotations[TYPE], request.properties), (TEXT, {"Desk_Id": "7"}))
    equal(destination_of(request), ("topic", "news.fx.eur"))
    session.send(reply_to_of(request), "done")
    equal(feed.message().payload, b"done")


def a_map_message_is_market_data():
    session, feed = Session(), Feed()
    feed.subscribe(b"md.IBM")
    image = message({"MdMsgType": "INITIAL", "wBidPrice": 1.5}, MAP, properties={"desk": int32(7)})
    session.send(("topic", "md.IBM"), image, message({"MdMsgType": "QUOTE", "wBidSize": 300}, MAP))
    heard = feed.message()
    equal(heard.payload, b'{"MdMsgType":"INITIAL","wBidPrice":1.5}')
    assert b"\r\ndesk: 7\r\n" in heard.headers

    merged = '{"MdMsgType":"INITIAL","wBidPrice":1.5,"wBidSize":300}'
    joiner = session.consumer(("topic", "$SUB.image.md.#"))
    equal(destination_of(joiner.next()), ("topic", "$SUB.event"))
    equal(joiner.expect(merged).properties["Tickwell_Cache"], "ok")
    answers = session.temporary("temporary-queue")
    asker, request = session.consumer(answers), message(None, MESSAGE, answers)
    session.send(("topic", "$GET.md.IBM"), request)
    equal(asker.expect(merged).correlation_id, request.id)


def a_priority_reorders_nothing_and_an_expired_message_stays_away():
    session = Session()
    high = message("high", priority=9, durable=False, ttl=3600)
    session.send(QUEUE, message("low", priority=0), message("brief", ttl=0.001), high)
    surely_expired = time.time() + 0.1
    while time.time() < surely_expired:
        time.sleep(0.01)
    session.consumer(QUEUE).expect_only("low", "high")


def what_is_not_honoured_is_refused():
    session, delayed = Session(), message("later")
    assert "DELAYED_DELIVERY" not in session.offered
    delayed.annotations[symbol("x-opt-delivery-time")] = int(time.time() + 3600) * 1000
    fails("delay", session.send, QUEUE, delayed)
    for bad in (("topic", "a b"), ("queue", "a.*")):
        fails("amqp:not-found", session.producer, bad)
        fails("amqp:not-found", session.consumer, bad)
    fails("amqp:unauthorized-access", session.producer, ("topic", "$EVENT.x"))
    fails("selector", session.consumer, TOPIC, "a = = 1")


def rights_hold_for_topics_and_queues():
    desk = Session(login=("desk", PASSWORD))
    for forbidden in (TOPIC, QUEUE):
        fails("amqp:unauthorized-access", desk.producer, forbidden)
        fails("amqp:unauthorized-access", desk.consumer, forbidden)
    consumer = desk.consumer(("topic", "TEST.IBM"))
    Session(login=("feed", PASSWORD)).send(("topic", "TEST.IBM"), "allowed")
    consumer.expect_only("allowed")


globals()[SCENARIO]()
