"""Debian's python3-qpid-proton as an ordinary AMQP client."""

import json

from harness import CLOSE, DETACH, HEADER, OPEN, PASSWORD, SCENARIO, URL, Feed, Wire, equal
from proton import ConnectionException, Delivery, Message, uint
from proton.reactor import Container, DurableSubscription, Selector
from proton.utils import BlockingConnection, LinkDetached, SyncRequestResponse

from bench.wire import PATIENCE, pub


def connect(**options):
    return BlockingConnection(URL, timeout=PATIENCE, **options)


def quote(kind, seq, **fields):
    return Message(body=json.dumps({"MdMsgType": kind, "MdSeqNum": seq, **fields}))


def take(receiver):
    """The next message's subject and JSON, unacknowledged."""
    message = receiver.receive()
    return message.subject, json.loads(message.body)


def failure(kind, action):
    try:
        action()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind}")


def a_late_joiner_gets_the_merged_image_and_then_updates():
    connection = connect()
    sender = connection.create_sender("md.IBM")
    sender.send(quote("INITIAL", 1, wBidPrice=1.5, wAskPrice=2.5))
    sender.send(quote("QUOTE", 2, wBidPrice=1.75))
    receiver = connection.create_receiver("$SUB.image.md.>", credit=10)
    equal(take(receiver), ("$SUB.event", {"event": "start", "pattern": "md.>"}))
    image = receiver.receive()
    equal((image.subject, image.properties), ("md.IBM", {"Tickwell-Cache": "ok"}))
    merged = {"MdMsgType": "INITIAL", "MdSeqNum": 2, "wBidPrice": 1.75, "wAskPrice": 2.5}
    equal(json.loads(image.body), merged)
    equal(take(receiver)[1], {"event": "end-of-images", "images": 1})
    sender.send(quote("QUOTE", 3))
    equal(take(receiver), ("md.IBM", {"MdMsgType": "QUOTE", "MdSeqNum": 3}))


def a_link_takes_a_view():
    connection = connect()
    sender = connection.create_sender("md.IBM")
    sender.send(quote("RECAP", 1, wBidPrice=1.5, wAskPrice=2.5))
    address = "$SUB.image,fields=wBidPrice,where=wAskPrice%3C3.md.>"
    receiver = connection.create_receiver(address, credit=10)
    equal(take(receiver)[1]["event"], "start")
    equal(take(receiver), ("md.IBM", {"MdMsgType": "INITIAL", "MdSeqNum": 1, "wBidPrice": 1.5}))
    equal(take(receiver)[1]["event"], "end-of-images")
    sender.send(quote("QUOTE", 2, wAskPrice=3))
    left = receiver.receive()
    equal(json.loads(left.body)["MdMsgType"], "DELETE")
    equal(left.properties["Tickwell-Reason"], "filter")


def a_durable_keeps_what_was_not_accepted():
    def resume():
        connection = connect()
        receiver = connection.create_receiver("$SUB.durable=desk.orders.>", credit=10)
        equal(take(receiver)[1]["event"], "start")
        return connection, receiver

    resume()[0].close()
    sender = connect().create_sender("orders.new")
    for body, durable in (("1", True), ("0", False), ("2", True), ("3", True)):
        equal(sender.send(Message(body=body, durable=durable)).remote_state, Delivery.ACCEPTED)
    connection, receiver = resume()
    equal(take(receiver)[1], 1)
    receiver.accept()
    equal(take(receiver)[1], 2)
    equal(take(receiver)[1], 3)
    receiver.fetcher.unsettled.rotate()
    receiver.accept()
    connection.close()
    sender.send(Message(body="4", durable=True))
    _, receiver = resume()
    again = receiver.receive()
    equal((again.body, again.durable), (b"2", True))
    equal(again.properties["Tickwell-Redelivered"], "true")
    equal(take(receiver)[1], 4)


def a_durable_that_is_taken_over_is_detached():
    first, second = Wire(), Wire()
    for wire in (first, second):
        wire.attach("$SUB.durable=desk.orders.>", 10)
        equal(json.loads(wire.message().body)["event"], "start")
    equal(json.loads(first.message().body), {"event": "replaced"})
    equal(first.until(DETACH)[2].value[0], "amqp:link:stolen")


def properties_and_replies_cross_to_nats_and_back():
    feed, connection = Feed(), connect()
    feed.subscribe(b"service")
    replies = connection.create_receiver(None, dynamic=True, credit=1)
    request = Message(address="service", body=b"\0\xff", properties={"Desk": "rates", "N": 7})
    request.reply_to, request.correlation_id = replies.remote_source.address, "abc"
    connection.create_sender(None).send(request)
    heard = feed.message()
    equal(heard.payload, b"\0\xff")
    equal(heard.headers, b"NATS/1.0\r\nCorrelation-Id: abc\r\nDesk: rates\r\nN: 7\r\n\r\n")
    feed.send(pub(heard.reply, b"done", headers=b"Correlation-Id: abc\r\nDesk: fx"))
    reply = replies.receive()
    equal((reply.body, reply.correlation_id, reply.properties), (b"done", "abc", {"Desk": "fx"}))


def get_answers_a_request():
    Feed().publish("md.IBM", "INITIAL", 1, wBidPrice=1.5)
    reply = SyncRequestResponse(connect(), "$GET.md.IBM").call(Message())
    equal((reply.properties["Tickwell-Cache"], json.loads(reply.body)["wBidPrice"]), ("ok", 1.5))


def large_messages_are_split_both_ways():
    connection = connect(max_frame_size=4096)
    receiver, body = connection.create_receiver("big", credit=1), bytes(range(256)) * 12_000
    connection.create_sender("big").send(Message(body=body))
    assert receiver.receive().body == body


def a_link_without_credit_spills_and_holds_up_no_other():
    wire, feed, count = Wire(), Feed(), 5000
    stalled = wire.attach("ticks", 0)
    wire.attach("other", 1)
    feed.send(b"".join(pub(b"ticks", b"%0200d" % n) for n in range(count)) + pub(b"other", b"x"))
    equal(wire.message().body, b"x")
    wire.grant(stalled, 0, 3)
    equal([int(wire.message().body) for _ in range(3)], [0, 1, 2])
    wire.flush()
    equal(len(wire.early), 0)
    wire.grant(stalled, 3, count)
    equal([int(wire.message().body) for _ in range(3, count)], list(range(3, count)))


def a_drain_is_answered():
    connection = connect()
    receiver = connection.create_receiver("quiet", credit=0)
    receiver.link.drain(5)
    connection.wait(lambda: not receiver.link.draining())
    equal(receiver.link.credit, 0)


def what_cannot_be_served_is_refused_with_a_reason():
    connection = connect()
    for address, cause in (("$SUB.nonsense.md.>", "nonsense"), ("a..b", "subject")):
        assert cause in failure(LinkDetached, lambda a=address: connection.create_receiver(a))
    sender = connection.create_sender(None)
    for message in (
        Message(address="md.*", body=""),
        Message(address="$EVENT.x", body=""),
        Message(address="a", body={"a": 1}),
        Message(address="a", body="", properties={"Tickwell-Cache": "ok"}),
        Message(address="a", body="", properties={"A": "b\r\nTickwell-Cache: ok"}),
        Message(address="a", body="", reply_to="b c\r\n"),
        Message(address="a", body=bytes(70_000)),
    ):
        equal(sender.send(message, error_states=[]).remote_state, Delivery.REJECTED)
    equal(sender.send(Message(address="a", body="")).remote_state, Delivery.ACCEPTED)


def protons_own_selectors_and_durable_subscriptions_work():
    def subscribe():
        options = [DurableSubscription(), Selector("Desk = 'fx'")]
        container = Container()
        container.container_id = "back-office"
        connection = connect(container=container)
        return connection, connection.create_receiver("orders", name="fx", options=options)

    subscribe()[0].close()
    sender = connect().create_sender("orders")
    for desk in ("rates", "fx", "fx"):
        sender.send(Message(body=desk, durable=True, properties={"Desk": desk}))
    connection, receiver = subscribe()
    equal(receiver.receive().body, b"fx")
    receiver.close()
    connection.close()
    _, receiver = subscribe()
    sender.send(Message(body="after the end", durable=True, properties={"Desk": "fx"}))
    equal(receiver.receive().body, b"after the end")


def a_bad_frame_closes_only_its_own_connection():
    healthy = Wire()
    healthy.attach("a", 1)
    for frame, condition in (
        (b"\xff\xff\xff\xff\2\0\0\0", "amqp:connection:framing-error"),
        (b"\0\0\0\x10\2\0\0\0\0\x53\x12\xd0\xff\xff\xff\xff", "amqp:decode-error"),
    ):
        wire = Wire()
        wire.send(frame)
        equal(wire.until(CLOSE)[0].value[0], condition)
        equal(wire.socket.recv(1), b"")
    stranger = Wire(greet=False)
    stranger.send(b"GET / HTTP/1.1\r\n\r\n")
    equal(stranger.take(8), HEADER)
    Feed().send(pub(b"a", b"still here"))
    equal(healthy.message().body, b"still here")


def a_client_that_wants_heartbeats_gets_them():
    wire = Wire(greet=False)
    wire.send(HEADER)
    wire.put(0, OPEN, ["test", None, None, None, uint(200)])
    wire.until(OPEN)
    equal(wire.take(16), b"\0\0\0\x08\2\0\0\0" * 2)


def only_a_user_with_the_right_gets_in():
    plain = {"allowed_mechs": "PLAIN", "allow_insecure_mechs": True, "user": "desk"}
    for options in ({}, {"sasl_enabled": False}, {**plain, "password": "wrong"}):
        assert "unauthorized" in failure(ConnectionException, lambda o=options: connect(**o))
    connection = connect(**plain, password=PASSWORD)
    receiver = connection.create_receiver("TEST.IBM", credit=1)
    assert "unauthorized" in failure(
        LinkDetached, lambda: connection.create_receiver("TEST.SECRET")
    )
    forged = Message(address="TEST.IBM", body=quote("INITIAL", 1).body)
    forged = connection.create_sender(None).send(forged, error_states=[])
    equal(forged.remote_state, Delivery.REJECTED)
    Feed("feed").publish("TEST.IBM", "INITIAL", 2)
    equal(take(receiver)[1]["MdSeqNum"], 2)


globals()[SCENARIO]()
