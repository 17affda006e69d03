"""Queues: several workers, a long backlog under a selector, and a backlog of many durables."""

import json
import re
import select
import struct
import time

from bench.case import Case, Figures, Row
from bench.cases.durable import CYCLE, PERSISTENT, SECTION, confirm
from bench.lab import Lab, Process
from bench.loads import Run
from bench.mama import amqp_list
from bench.wire import PATIENCE, Nats, pub, require

WORKERS = 4
IN_FLIGHT = 1000
WINDOW = 1000
QUEUE = b"$QUEUE.orders"
DELIVERY = re.compile(rb"^H?MSG \S+ 1 (\$\S+) [\d ]+\r\n(?:NATS/1.0\r\n.+\r\n\r\n)?(\d+)\r\n", re.M)
"""A whole delivery, with its reply subject and its payload."""


def deliveries(worker: Nats) -> list[tuple[bytes, bytes]]:
    """Reads once, and takes the whole deliveries that have come."""
    worker.fill()
    found = list(DELIVERY.finditer(bytes(worker.buffer)))
    worker.take(found[-1].end() if found else 0)
    return [(each[1], each[2]) for each in found]


def acknowledgements(taken: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"PUB %b 0\r\n\r\n" % reply for reply, _ in taken])


def work(lab: Lab, server: Process, workers: list[Nats], frame: bytes, more: bytes) -> Figures:
    """Publishes `frame`, filled with rising numbers, and has each handled exactly once.

    A worker sends `more`, filled with a count, for each batch that it has acknowledged.
    """
    publisher = lab.connect(server)
    frame = frame.replace(b"REPLY", publisher.reply_subject())
    clients = {client.socket: client for client in [publisher, *workers]}
    handled: set[bytes] = set()
    sent = confirmed = delivered = 0
    start, cpu = time.monotonic(), server.cpu_ns()
    while (goes_on := time.monotonic() < start + lab.seconds) or delivered < sent:
        # The queue stays short, so that what is measured is the whole way to a worker.
        room = min(confirmed + IN_FLIGHT, delivered + 4 * IN_FLIGHT) if goes_on else sent
        publisher.send(b"".join([frame % number for number in range(sent, room)]))
        sent = max(sent, room)
        readable = select.select(list(clients), [], [], PATIENCE)[0]
        require(readable, f"{sent - delivered} messages never came")
        for client in map(clients.__getitem__, readable):
            if client is publisher:
                client.fill()
                lines = client.take(client.buffer.rfind(b"\n") + 1)
                require(b"error" not in lines, f"refused: {lines[:200]!r}")
                confirmed += lines.count(b"}\r\n")
            elif taken := deliveries(client):
                handled.update(payload for _, payload in taken)
                delivered += len(taken)
                asked = pub(more, b"%d" % len(taken), client.inbox) if more else b""
                client.send(acknowledgements(taken) + asked + b"PONG\r\n")
    require(len(handled) == delivered == sent, f"{sent} sent, but {len(handled)} handled")
    return {"rate": sent / (time.monotonic() - start), "cpu": (server.cpu_ns() - cpu) / sent}


def numbered(subject: bytes, headers: bytes) -> bytes:
    """A publish with a place for a number of 128 digits."""
    return pub(subject, b"#" * 128, b"REPLY", headers).replace(b"#" * 128, b"%0128d")


def tickwell(lab: Lab) -> Figures:
    return work_on(lab, lab.tickwell())


def work_on(lab: Lab, broker: Process, count: int = WORKERS) -> Figures:
    workers = [lab.connect(broker) for _ in range(count)]
    for worker in workers:
        worker.subscribe(b"$SUB.ack=each,window=%d.%b" % (WINDOW, QUEUE))
        require(worker.message().json()["event"] == "start", "the queue was refused")
    return work(lab, broker, workers, numbered(QUEUE, PERSISTENT), b"")


def jetstream(lab: Lab) -> Figures:
    server = lab.nats_server("", "-js", "-sd", ".")
    admin = lab.connect(server)
    stream = {"name": "O", "subjects": ["orders"], "storage": "file", "retention": "workqueue"}
    config = {"durable_name": "w", "ack_policy": "explicit", "max_ack_pending": WORKERS * WINDOW}
    for call, body in (
        (b"STREAM.CREATE.O", stream),
        (b"CONSUMER.DURABLE.CREATE.O.w", {"stream_name": "O", "config": config}),
    ):
        made = admin.request(b"$JS.API." + call, json.dumps(body).encode()).json()
        require("error" not in made, f"JetStream refused: {made}")
    workers = [lab.connect(server) for _ in range(WORKERS)]
    more = b"$JS.API.CONSUMER.MSG.NEXT.O.w"
    for number, worker in enumerate(workers):
        worker.inbox = b"_INBOX.worker.%d" % number
        worker.subscribe(worker.inbox)
        worker.send(pub(more, b"%d" % WINDOW, worker.inbox))
    return work(lab, server, workers, numbered(b"orders", b""), more)


def amqp_frame(code: int, *fields: bytes) -> bytes:
    body = bytes([0, 0x53, code]) + amqp_list(fields)
    return struct.pack(">IBBH", len(body) + 8, 2, 0, 0) + body


def consumer_with_selector(queue: bytes, selector: bytes) -> bytes:
    """All that an AMQP client says in order to be sent one message of a queue."""
    null, zero, many = b"\x40", b"\x43", struct.pack(">BI", 0x70, 1000)

    def text(value: bytes, code: int = 0xA1) -> bytes:
        return bytes([code, len(value)]) + value

    entry = text(b"s", 0xA3) + struct.pack(">xBQ", 0x80, 0x468C00000004) + text(selector)
    filters = bytes([0xC1, len(entry) + 1, 2]) + entry
    source = b"\0\x53\x28" + amqp_list([text(queue), *[null] * 6, filters])
    return (
        b"AMQP\0\1\0\0"
        + amqp_frame(0x10, text(b"bench"))
        + amqp_frame(0x11, null, zero, many, many)
        + amqp_frame(0x12, text(b"link"), zero, b"\x41", null, null, source)
        + amqp_frame(0x13, zero, many, zero, many, zero, zero, b"\x52\1")
    )


def selected(lab: Lab) -> Figures:
    broker = lab.tickwell()
    publisher = lab.connect(broker)
    confirm(publisher, PERSISTENT, CYCLE, lambda sent: sent < 10_000_000, QUEUE)
    publisher.request(QUEUE, b"the one for fx", PERSISTENT + b"\r\nDesk: fx")
    start = time.monotonic()
    consumer = lab.stream(broker.ports["amqp"])
    consumer.send(consumer_with_selector(QUEUE, b"Desk = 'fx'"))
    while b"the one for fx" not in consumer.buffer:
        consumer.fill()
    require(b"0" * 100 not in consumer.buffer, "the selector let another message through")
    return {"memory": broker.peak_mib(), "search": (time.monotonic() - start) * 1000}


def spread(durables: int) -> Run:
    messages = 100_000
    each = b"SUB $SUB.durable=d%d.orders.%d 1\r\n"

    def attach_all(clients: list[Nats]) -> None:
        for number, client in enumerate(clients):
            client.send(each % (number, number))

    def run(lab: Lab) -> Figures:
        broker = lab.tickwell()
        attach_all(clients := [lab.connect(broker) for _ in range(durables)])
        for client in clients:
            require(client.message().json()["event"] == "start", "a durable was refused")
            client.close()
        publisher = lab.connect(broker)
        for first in range(0, messages, IN_FLIGHT):
            numbers = range(first, first + IN_FLIGHT)
            subjects = [b"orders.%d" % (number % durables) for number in numbers]
            reply = publisher.reply_subject()
            frames = [pub(subject, b"0" * 128, reply, PERSISTENT) for subject in subjects]
            publisher.send(b"".join(frames))
            require(all(publisher.message().json()["durables"] == 1 for _ in numbers), "not stored")
        clients = [lab.connect(broker) for _ in range(durables)]
        cpu = broker.cpu_ns()
        attach_all(clients)
        for client in clients:
            left = messages // durables
            while left:
                taken = deliveries(client)
                client.send(acknowledgements(taken))
                left -= len(taken)
        for client in clients:
            client.flush()
        return {"cpu": (broker.cpu_ns() - cpu) / messages}

    return run


CASES = [
    Case(
        "queue",
        SECTION,
        {"Tickwell": tickwell, "JetStream": jetstream},
        [
            Row(
                "Four workers on a queue",
                "rate",
                "handled a second",
                peer="JetStream",
                target=2,
                higher_is_better=True,
            ),
            Row("Four workers on a queue", "cpu", "ns CPU per message", peer="JetStream"),
        ],
        note="The workers acknowledge each message, and 1,000 publishes are in flight. JetStream "
        "has a work queue with a pull consumer. One Python process is all five clients.",
    ),
    Case(
        "selector",
        SECTION,
        {"Tickwell": selected},
        [
            Row("A selector on a queue of 10 million", "memory", "MiB at the peak", at_most=64),
            Row("A selector on a queue of 10 million", "search", "ms to find the last"),
        ],
        rounds=1,
    ),
    Case(
        "many-durables",
        SECTION,
        {"few": spread(100), "many": spread(1000)},
        [
            Row(
                "100,000 messages over 1,000 durables, against 100",
                "cpu",
                "ns CPU per delivery",
                ours="many",
                base="few",
                at_most=2,
            )
        ],
    ),
]
