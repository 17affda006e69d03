"""Clients that use up what all share: the log, the field names and the file descriptors."""

import fcntl
import os
import select
import struct
import time

from bench import quotes
from bench.case import Figures, Row
from bench.harm import SETTINGS, harm, watched
from bench.lab import Lab, wait_for
from bench.wire import Nats, pub, require


def blocked_log(lab: Lab) -> Figures:
    pipe = lab.folder / "log"
    os.mkfifo(pipe)
    # For writing too, so that `select` can tell when it is full.
    unread = os.open(pipe, os.O_RDWR)
    lab.cleanup.callback(os.close, unread)
    fcntl.fcntl(unread, fcntl.F_SETPIPE_SZ, 4096)
    broker = lab.tickwell(SETTINGS, shell=f'exec "$@" 2>{pipe.name}')
    client = lab.connect(broker)
    with watched(lab, broker) as figures:
        for _ in range(500):
            client.send(pub(b"md.S0", b"unreadable, and so worth a line in the log"))
            time.sleep(0.01)
        require(not select.select([], [unread], [], 0)[1], "the pipe is not full")
        broker.http("/healthz")
    return figures


def served(client: Nats, subject: bytes, fields: quotes.Fields, encoding: bytes) -> bytes:
    """Publishes an image, and returns what the cache then serves."""
    client.send(pub(subject, quotes.encode({"MdMsgType": "INITIAL", **fields})))
    return client.request(b"$GET." + subject, b'{"format":"%b"}' % encoding).payload


def many_names(lab: Lab) -> Figures:
    broker = lab.tickwell(SETTINGS)
    client = lab.connect(broker)
    with watched(lab, broker) as figures:
        for subject, kind in ((b"md.A", "MISC"), (b"md.B", "INITIAL")):
            keys = {f"{kind}{number}": 1 for number in range(70_000)}
            client.send(pub(subject, quotes.encode({"MdMsgType": kind, **keys})))
        client.flush()
        names: quotes.Fields = {f"Desk{number}": 1 for number in range(100)}
        figures["kept"] = served(lab.connect(broker), b"md.C", names, b"json").count(b'"Desk')
    return figures


def borrowed_fid(lab: Lab) -> Figures:
    def desk(fid: int) -> bytes:
        return struct.pack("<H", fid) + b"Desk\0"

    broker = lab.tickwell(SETTINGS)
    client = lab.connect(broker)
    with watched(lab, broker) as figures:
        # In omnm: the U8 fields MdMsgType, which is INITIAL, and Desk.
        client.send(pub(b"md.A", b"O\x01\0" + b"\x0f\x01\0\0\x01" + b"\x0f" + desk(9001) + b"\x07"))
        require(desk(9001) in client.request(b"$GET.md.A").payload, "the first was not stored")
        figures["wrong"] = float(desk(0) not in served(client, b"md.B", {"Desk": 1}, b"omnm"))
    return figures


def idle_crowd(lab: Lab) -> Figures:
    settings = SETTINGS.replace("'0s'", "'1s'")
    broker = lab.tickwell(settings, shell='ulimit -n 256 && exec "$@"')
    feed, subscriber = lab.connect(broker), lab.connect(broker, narrow=True)
    subscriber.subscribe(b"load")
    payloads = [b"%01024d" % number for number in range(20_000)]
    images = lab.folder / "data/images"
    with watched(lab, broker) as figures:
        for number in range(300):
            lab.stream(broker.ports[("nats", "amqp", "http")[number % 3]])
        time.sleep(0.5)
        images.unlink(missing_ok=True)
        feed.send(b"".join(pub(b"load", payload) for payload in payloads))
        feed.flush()
        wait_for("the images to be saved", images.exists, patience=5)
        counters = feed.request(b"$TICKWELL.stats").json()["counters"]
        require(counters["messages_spilled"], "nothing spilled")
        figures["dropped"] = counters["messages_dropped"]
        for payload in [] if figures["dropped"] else payloads:
            require(subscriber.message().payload == payload, "a wrong message")
    return figures


NAMES = "Two messages of 70,000 new field names each"
FID = "A field name that another subject used with a fid"
CROWD = "300 idle connections, with 256 descriptors"

CASES = [
    harm("log", {"Standard error is a pipe that nobody reads": blocked_log}),
    harm(
        "names",
        {NAMES: many_names, FID: borrowed_fid},
        [
            Row(NAMES, "kept", "% of another feed's new names kept", NAMES, at_least=100),
            Row(FID, "wrong", "fields served with that fid", FID, at_most=0),
        ],
        note="one of the two is discarded, and the other is an image.",
    ),
    harm(
        "descriptors",
        {CROWD: idle_crowd},
        [Row(CROWD, "dropped", "of 20,000 spilled messages dropped", CROWD, at_most=0)],
        note="the connections are to all three listeners, and the images must be saved meanwhile.",
    ),
]
