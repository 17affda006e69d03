"""Clients that ask for more than they read, or for a great deal at once."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench import quotes
from bench.case import Figures, Row
from bench.harm import (
    BUFFER_MIB,
    SETTINGS,
    book,
    converse,
    harm,
    quote_rounds,
    subscriptions,
    watched,
    with_images,
)
from bench.lab import MIB, Lab, Process, wait_for
from bench.wire import PING, pub, require

JOINED = b"end-of-images"


def image_patterns(subjects: list[bytes]) -> list[bytes]:
    return [b"$SUB.image." + subject for subject in subjects]


def repeats(commands: bytes, lab: Lab) -> Figures:
    broker = with_images(lab, 1)
    client, piece = lab.connect(broker, narrow=True), commands * (MIB // len(commands))
    client.socket.settimeout(2)
    # The broker may stop reading from a client that does not read.
    with watched(lab, broker) as figures, contextlib.suppress(TimeoutError):
        for _ in range(31):
            client.send(piece)
        time.sleep(1)
    return figures


def feed_wait(lab: Lab, broker: Process, pieces: list[bytes]) -> float:
    """Publishes, and returns the longest that the broker took over one piece, in milliseconds."""
    feed, longest = lab.connect(broker), 0.0
    for piece in pieces:
        began = time.monotonic()
        feed.send(piece)
        feed.flush()
        longest = max(longest, time.monotonic() - began)
    return longest * 1000


def stalled_conflating(lab: Lab) -> Figures:
    broker, pieces = with_images(lab, 50_000), quote_rounds(50_000, 4)
    with watched(lab, broker) as figures:
        for _ in range(20):
            lab.connect(broker, narrow=True).subscribe(b"$SUB.conflate.md.*")
        figures["feed"] = feed_wait(lab, broker, pieces)
    return figures


def stalled_watchlist(lab: Lab) -> Figures:
    broker, pieces = with_images(lab, 50_000), quote_rounds(50_000, 20)
    commands = subscriptions(image_patterns(quotes.subjects(50_000)))
    with watched(lab, broker) as figures:
        converse(lab.connect(broker, narrow=True), commands, JOINED, 50_000)
        figures["feed"] = feed_wait(lab, broker, pieces)
    return figures | {"files": sum(1 for _ in (lab.folder / "data/spill").iterdir())}


def many_subscriptions(connections: int, lab: Lab) -> Figures:
    broker, each = with_images(lab, 100_000), 100_000 // connections
    patterns = image_patterns(quotes.subjects(100_000))
    with watched(lab, broker) as figures:
        before = broker.rss_mib()
        for start in range(0, 100_000, each):
            commands = subscriptions(patterns[start : start + each])
            converse(lab.connect(broker), commands, JOINED, each)
    require(broker.metric("tickwell_subscriptions") >= 100_000, "subscriptions are missing")
    return figures | {"held": broker.rss_mib() - before}


def plain_subscriptions(connections: int, lab: Lab) -> Figures:
    server, each = lab.nats_server(), 100_000 // connections
    subjects, before = quotes.subjects(100_000), server.rss_mib()
    for start in range(0, 100_000, each):
        client = lab.connect(server)
        client.send(subscriptions(subjects[start : start + each]))
        client.flush()
    return {"held": server.rss_mib() - before}


def bus_burst(lab: Lab) -> Figures:
    server = lab.nats_server()
    broker = lab.tickwell(f"{SETTINGS}[bus]\nservers = ['{server.url}']")
    feed, recap = lab.connect(server), book("BOOK_RECAP", 1, 1900)
    piece = b"".join(pub(subject, recap) for subject in quotes.subjects(20))
    with watched(lab, broker, prefix="local") as figures:
        end = time.monotonic() + 15
        while time.monotonic() < end:
            feed.send(piece)
            feed.flush()
    require(broker.metric("tickwell_bus_messages_in_total") > 20, "the burst did not arrive")
    return figures


def with_book(lab: Lab, levels: int) -> Process:
    """The update makes the broker write the book anew for whoever asks."""
    broker = lab.tickwell(SETTINGS)
    feed = lab.connect(broker)
    feed.send(pub(b"md.BOOK", book("BOOK_INITIAL", 1, levels)))
    feed.send(pub(b"md.BOOK", book("BOOK_UPDATE", 2, 1)))
    require(len(feed.request(b"$GET.md.BOOK").json()["wPriceLevels"]) == levels, "a wrong book")
    return broker


def book_joins(lab: Lab) -> Figures:
    broker = with_book(lab, 100_000)
    client = lab.connect(broker)
    with watched(lab, broker) as figures:
        client.send(subscriptions(image_patterns([b"md.BOOK"] * 128)))
        time.sleep(1)
        converse(client, b"", b'"BOOK_INITIAL"', 128)
    return figures


def book_gets(lab: Lab) -> Figures:
    broker = with_book(lab, 5000)
    client, joiner = lab.connect(broker), lab.connect(broker)
    requests = pub(b"$GET.md.BOOK", reply=client.reply_subject()) * 2500
    with watched(lab, broker) as figures, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(converse, client, requests, quotes.OK, 2500)
        while not asking.done():
            joiner.send(b"SUB elsewhere 1\r\nUNSUB 1\r\n")
            time.sleep(0.01)
        asking.result()
    return figures


def leaving(lab: Lab, broker: Process, commands: list[bytes], marker: bytes, count: int) -> Figures:
    """Has a connection send each of `commands`, and then closes them all."""
    clients = [lab.connect(broker) for _ in commands]
    for client, sent in zip(clients, commands, strict=True):
        converse(client, sent, marker, count)
    with watched(lab, broker) as figures:
        for client in clients:
            client.close()
        # The two that stay are the bystander's.
        wait_for("them to go", lambda: broker.metric("tickwell_connections") <= 2)
        time.sleep(1)
    return figures


def handlers_leave(lab: Lab) -> Figures:
    image = quotes.encode(quotes.image(0))
    commands = [
        b"SUB $RECAP.%b 1\r\n" % subject + pub(subject, image) + PING
        for subject in quotes.subjects(100)
    ]
    return leaving(lab, with_images(lab, 1_000_000), commands, b"PONG\r\n", 1)


def screens_leave(lab: Lab) -> Figures:
    commands = subscriptions(image_patterns(quotes.subjects(5000)))
    return leaving(lab, with_images(lab, 5000), [commands] * 40, JOINED, 5000)


CONFLATING = "20 stalled `conflate` subscribers on 50,000 subjects"
WATCHLIST = "A stalled connection with 50,000 subscriptions"
FEED_WAIT = "ms, the feed's worst wait for 1,000 quotes"
SHAPES = {"1 connection": 1, "400 connections": 400}

CASES = [
    harm(
        "repeats",
        {
            "Joining and leaving again and again, without reading": partial(
                repeats, b"SUB $SUB.image.md.S0 1\r\nUNSUB 1\r\n"
            ),
            "A refused `$SUB` again and again, without reading": partial(
                repeats, b"SUB $SUB.wrong.md.S0 1\r\n"
            ),
        },
        note=f"up to 31 MiB of commands. In all `harm` cases `max_buffer_memory` is {BUFFER_MIB} "
        "MiB, and memory may grow by that and 64 MiB. The bystander publishes 1,000 quotes a "
        "second on 256 other subjects, and its wait runs from when one was due until it comes.",
    ),
    harm(
        "conflate",
        {CONFLATING: stalled_conflating},
        [Row(CONFLATING, "feed", FEED_WAIT, CONFLATING)],
    ),
    harm(
        "watchlist",
        {WATCHLIST: stalled_watchlist},
        [
            Row(WATCHLIST, "feed", FEED_WAIT, WATCHLIST),
            Row(WATCHLIST, "files", "spill files", WATCHLIST),
        ],
    ),
    harm(
        "subscriptions",
        {
            f"100,000 `image` subscriptions, {shape}": partial(many_subscriptions, count)
            for shape, count in SHAPES.items()
        },
        [
            Row(title, "held", "MiB more resident", title, f"nats-server, {shape}", target=1)
            for shape in SHAPES
            for title in [f"100,000 `image` subscriptions, {shape}"]
        ],
        "each is to another subject, and gets its image. nats-server's are plain.",
        {
            f"nats-server, {shape}": partial(plain_subscriptions, count)
            for shape, count in SHAPES.items()
        },
    ),
    harm(
        "bus-burst",
        {"15 s of 86 KiB recaps from the bus": bus_burst},
        note="the bystander's subjects do not cross the bus.",
    ),
    harm("joins", {"128 joins of a 100,000-level book in one write": book_joins}),
    harm(
        "gets",
        {"2,500 pipelined `$GET`s of a 5,000-level book": book_gets},
        note="another client subscribes 100 times a second meanwhile.",
    ),
    harm(
        "leaving",
        {
            "100 feed handlers leave a cache of 1,000,000 images": handlers_leave,
            "40 connections of 5,000 subscriptions close": screens_leave,
        },
    ),
]
