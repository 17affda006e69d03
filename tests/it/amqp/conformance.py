"""What the AMQP 1.0 specification asks of a broker, frame by frame."""

from harness import (
    ATTACH,
    BEGIN,
    DETACH,
    DISPOSITION,
    END,
    FLOW,
    HEADER,
    OPEN,
    PASSWORD,
    SASL_HEADER,
    SASL_INIT,
    SASL_OUTCOME,
    SCENARIO,
    SOURCE,
    TARGET,
    TRANSFER,
    WINDOW,
    Feed,
    Wire,
    described,
    equal,
)
from proton import Described, Message, symbol, ubyte, uint, ulong

from bench.wire import pub

ACCEPTED, REJECTED, RELEASED, MODIFIED = range(0x24, 0x28)
SASL_CHALLENGE, SASL_RESPONSE = 0x42, 0x43
UNSETTLED, MIXED = ubyte(0), ubyte(2)


def link(wire, node, receives=True, mode=MIXED, window=WINDOW, limit=0):
    """Attaches a link on a new session, and returns its channel and the broker's attach."""
    channel, wire.channels = wire.channels, wire.channels + 1
    node = described(SOURCE if receives else TARGET, *node)
    ends = [node, None] if receives else [None, node]
    wire.put(channel, BEGIN, [None, uint(0), window, WINDOW])
    rest = [None, None, uint(0), ulong(limit)]
    wire.put(channel, ATTACH, [f"link {channel}", uint(0), receives, mode, ubyte(0), *ends, *rest])
    return channel, wire.until(ATTACH)


def delivery(wire):
    """The next message that is no event, and its number."""
    while True:
        number = wire.until(TRANSFER)[1]
        message = wire.early.pop()
        if message.subject != "$SUB.event":
            return message, number


def settle(wire, channel, number, *outcome):
    wire.put(channel, DISPOSITION, [True, number, None, True, described(*outcome)])


def error_of(fields):
    return fields[-1].value[0]


def a_message_that_is_given_back_comes_again_on_its_link():
    for address in ("a", "$SUB.window=1.a", "$SUB.durable=d,window=1.a", "$QUEUE.a"):
        wire, feed = Wire(), Feed()
        channel = wire.attach(address, 100)
        subject = b"$QUEUE.a" if "QUEUE" in address else b"a"
        feed.send(pub(subject, b"1", headers=b"Delivery-Mode: persistent"))
        for count, outcome in enumerate([(MODIFIED, True), (RELEASED,), (ACCEPTED,)]):
            message, number = delivery(wire)
            equal((address, message.body, message.delivery_count), (address, b"1", count))
            settle(wire, channel, number, *outcome)
        feed.send(pub(subject, b"2"))
        equal(delivery(wire)[0].body, b"2")


def an_update_that_comes_again_out_of_turn_is_followed_by_the_image():
    wire, feed = Wire(), Feed()
    channel = wire.attach("$SUB.image,ack=each.md.>", 100)
    for seq, kind in enumerate(["INITIAL", "QUOTE", "QUOTE"], 1):
        feed.publish("md.IBM", kind, seq, wBidPrice=seq)
    numbers = [delivery(wire)[1] for _ in range(3)]
    settle(wire, channel, numbers[1], RELEASED)
    equal(delivery(wire)[0].body, b'{"MdMsgType": "QUOTE", "MdSeqNum": 2, "wBidPrice": 2}')
    image = delivery(wire)[0]
    assert image.properties["Tickwell-Cache"] == "ok" and b'"wBidPrice":3' in image.body, image


def a_client_that_never_settles_is_not_held_up():
    wire, feed, count = Wire(), Feed(), 3000
    wire.attach("a", count)
    feed.send(b"".join(pub(b"a", b"%01000d" % n) for n in range(count)))
    equal([int(wire.message().body) for _ in range(count)], list(range(count)))


def the_content_encoding_is_kept():
    wire, feed = Wire(), Feed()
    feed.subscribe(b"a")
    wire.attach("a", 1)
    wire.transfer(wire.attach("a"), Message(body=b"x", content_encoding="gzip").encode())
    equal(wire.message().content_encoding, "gzip")
    assert b"Content-Encoding: gzip" in feed.message().headers


def a_drain_waits_for_the_sessions_window():
    wire, feed = Wire(), Feed()
    channel, _ = link(wire, ["a"], window=uint(0))
    feed.send(pub(b"a", b"1") + pub(b"a", b"2"))
    feed.flush()
    drain = [uint(0), uint(0), uint(5), None, True]
    wire.put(channel, FLOW, [uint(0), uint(0), uint(0), WINDOW, *drain])
    wire.flush()
    wire.flush()
    wire.put(channel, FLOW, [uint(0), WINDOW, uint(0), WINDOW])
    equal(wire.until(FLOW)[5:7], [5, 0])
    equal([message.body for message in wire.early], [b"1", b"2"])


def a_receivers_size_limit_and_settle_mode_are_kept():
    wire, feed = Wire(), Feed()
    channel, answer = link(wire, ["$SUB.ack=each.a"], mode=UNSETTLED, limit=200)
    equal(answer[3], UNSETTLED)
    wire.grant(channel, 0, 10)
    equal(wire.until(TRANSFER)[4], False)
    feed.send(pub(b"a", b"small") + pub(b"a", bytes(200)))
    equal(error_of(wire.until(DETACH)), "amqp:link:message-size-exceeded")
    equal([message.subject for message in wire.early], ["$SUB.event", "a"])


def a_bad_target_is_refused_at_its_attach():
    wire = Wire(("desk", PASSWORD))
    for address, condition in (
        ("a..b", "amqp:invalid-field"),
        ("md.*", "amqp:invalid-field"),
        ("$EVENT.x", "amqp:unauthorized-access"),
        ("TEST.IBM", "amqp:unauthorized-access"),
    ):
        equal(link(wire, [address], receives=False)[1][6], None)
        equal(error_of(wire.until(DETACH)), condition)
    equal(link(wire, ["$GET.TEST.IBM"], receives=False)[1][6].value[0], "$GET.TEST.IBM")


def what_a_source_asks_for_is_honoured_or_refused():
    def source(address, filters=None, capability=None):
        return [address, *[None] * 6, filters, None, None, capability]

    descriptor = symbol("apache.org:selector-filter:string")
    selector = {symbol("any key"): Described(descriptor, "Desk = 'fx'")}
    wire = Wire()
    for node in (
        source("a", {symbol("x"): described(0x468C00000001)}),
        source("a", capability=symbol("teleport")),
        source("$SUB.image.a", selector),
    ):
        equal(link(wire, node)[1][5], None)
        wire.until(DETACH)
    channel, answer = link(wire, source("a", selector))
    equal(list(answer[5].value[7]), ["any key"])
    wire.grant(channel, 0, 10)
    Feed().send(pub(b"a", b"1", headers=b"Desk: rates") + pub(b"a", b"2", headers=b"Desk: fx"))
    equal(wire.message().body, b"2")


def an_unknown_message_format_is_rejected():
    wire = Wire()
    channel = wire.attach("a")
    wire.put(channel, TRANSFER, [uint(0), uint(0), b"t", uint(7), False], Message().encode())
    outcome = wire.until(DISPOSITION)[4]
    equal((outcome.descriptor, error_of(outcome.value)), (REJECTED, "amqp:not-implemented"))


def a_flow_on_an_unattached_handle_ends_only_its_session():
    wire = Wire()
    wire.attach("healthy", 1)
    channel = wire.attach("a", 1)
    wire.put(channel, FLOW, [uint(0), WINDOW, uint(0), WINDOW, uint(9), uint(0), uint(1)])
    equal(error_of(wire.until(END)), "amqp:session:unattached-handle")
    wire.grant(channel, 0, 5)
    wire.put(channel, END, [])
    wire.flush()
    Feed().send(pub(b"a", b"lost") + pub(b"healthy", b"kept"))
    equal(wire.message().body, b"kept")


def a_repeated_link_name_is_stolen():
    wire = Wire()
    wire.attach("a", 10)
    wire.put(1, BEGIN, [None, uint(0), WINDOW, WINDOW])
    wire.put(1, ATTACH, ["a", uint(0), True, MIXED, ubyte(0), described(SOURCE, "b")])
    equal(error_of(wire.until(DETACH)), "amqp:link:stolen")
    wire.grant(1, 0, 10)
    wire.until(ATTACH)
    Feed().send(pub(b"a", b"old") + pub(b"b", b"new"))
    equal(wire.message().body, b"new")


def plain_without_a_first_response_is_challenged():
    for password, code in ((PASSWORD, 0), ("wrong", 1)):
        wire = Wire(greet=False)
        wire.send(SASL_HEADER)
        wire.put(0, SASL_INIT, [symbol("PLAIN")], kind=1)
        equal(wire.until(SASL_CHALLENGE), [b""])
        wire.put(0, SASL_RESPONSE, [f"\0desk\0{password}".encode()], kind=1)
        equal(wire.until(SASL_OUTCOME), [code])
        if code == 0:
            wire.send(HEADER)
            wire.put(0, OPEN, ["test"])
            wire.until(OPEN)


globals()[SCENARIO]()
