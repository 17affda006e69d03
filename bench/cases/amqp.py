"""Quotes from an OpenMAMA publisher, through the cache, to an OpenMAMA subscriber."""

import struct
import time
from functools import partial

from bench import mama
from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab
from bench.loads import released
from bench.mama import amqp_list
from bench.wire import Stream, require

OPEN, BEGIN, ATTACH, FLOW, TRANSFER, SOURCE, TARGET = 0x10, 0x11, 0x12, 0x13, 0x14, 0x28, 0x29
NULL, TRUE, FALSE, ZERO, MOST = b"\x40", b"\x41", b"\x42", b"\x43", b"\x70\x7f\xff\xff\xff"
ADDRESS = b"tickwell/bench"
INITIAL, QUOTE = 1, 13
BATCH, ROUNDS = 500, 4


def text(value: bytes) -> bytes:
    return bytes([0xA1, len(value)]) + value


def composite(code: int, *fields: bytes) -> bytes:
    return bytes([0, 0x53, code]) + amqp_list(fields)


def frame(body: bytes) -> bytes:
    return struct.pack(">IBBH", len(body) + 8, 2, 0, 0) + body


def connect(lab: Lab, port: int, *, receives: bool) -> Stream:
    stream, ends = lab.stream(port), [composite(end, text(ADDRESS)) for end in (SOURCE, TARGET)]
    frames = [
        composite(OPEN, text(b"bench")),
        composite(BEGIN, NULL, ZERO, MOST, MOST),
        composite(ATTACH, text(ADDRESS), ZERO, TRUE if receives else FALSE, NULL, NULL, *ends),
        composite(FLOW, ZERO, MOST, ZERO, MOST, ZERO, ZERO, MOST),
    ]
    stream.send(b"AMQP\0\x01\0\0" + b"".join(map(frame, frames)))
    stream.take(8)
    return stream


def transfer(topic: bytes, fields: bytes, *inbox: bytes) -> bytes:
    """`inbox` is the keys and values that make the message a request."""
    keys = [text(b"MAMAT"), bytes([0x50, bool(inbox)]), *map(text, inbox)]
    head = composite(TRANSFER, ZERO, ZERO, b"\xa0\0", ZERO, TRUE)
    head += composite(0x73, NULL, NULL, NULL, text(topic))
    return frame(head + b"\0\x53\x74\xd1" + amqp_list(keys)[1:] + b"\0\x53\x77" + fields)


def next_transfer(stream: Stream) -> bytes:
    while (body := stream.take(int.from_bytes(stream.take(4)) - 4))[6] != TRANSFER:
        pass
    return body


def quote(kind: int, seq: int) -> bytes:
    header: mama.Fields = [(1, "U8", kind), (2, "U8", 0), (10, "U32", seq)]
    sides = [(237, "PRICE", 99.5), (238, "U32", seq), (109, "PRICE", 100.5), (110, "U32", 300)]
    return mama.qpid_fields([*header, *sides])


def exchange(sender: Stream, receiver: Stream, frames: list[bytes], ending: bytes) -> None:
    """Sends the frames, each of which must cause one delivery with this ending."""
    for start in range(0, len(frames), BATCH):
        batch = frames[start : start + BATCH]
        sender.send(b"".join(batch))
        require(all(next_transfer(receiver).endswith(ending) for _ in batch), "a wrong delivery")


def quotes(symbols: int, lab: Lab) -> Figures:
    broker = lab.tickwell()
    receiver, sender = (connect(lab, broker.ports["amqp"], receives=r) for r in (True, False))
    names = [b"S%d" % number for number in range(symbols)]

    def to_all(fields: bytes) -> list[bytes]:
        return [transfer(b"md." + name, fields) for name in names]

    images = to_all(quote(INITIAL, 1))
    image_ending = mama.qpid_fields([(110, "U32", 300)])[9:]
    wishes = (mama.qpid_fields([(71, "STRING", name), (61, "U8", 0)]) for name in names)
    requests = [transfer(b"_MD.md", w, b"MAMAI", b"_INBOX.1", b"MAMAR", ADDRESS) for w in wishes]
    sender.send(b"".join(images))
    exchange(sender, receiver, requests, image_ending)
    updates = [(to_all(quote(QUOTE, seq)), quote(QUOTE, seq)) for seq in range(2, 2 + ROUNDS)]
    spent = count = 0
    deadline = time.monotonic() + lab.seconds / 2
    while time.monotonic() < deadline:
        before = broker.cpu_ns()
        for frames, fields in updates:
            exchange(sender, receiver, frames, fields)
        spent, count = spent + broker.cpu_ns() - before, count + ROUNDS * symbols
        exchange(sender, receiver, images, image_ending)
    return {"cpu": spent / count}


TITLE = "AMQP: qpidmsg quotes merged and sent to an OpenMAMA subscriber"

CASES = [
    Case(
        "amqp",
        "Growth at ten times the size",
        {
            "small": partial(quotes, 2000),
            "large": partial(quotes, 20_000),
            "0.1.0": released(partial(quotes, 2000)),
        },
        [
            Row(f"{TITLE}, 2,000 symbols", "cpu", CPU, ours="small", peer="0.1.0", target=2),
            Row(f"{TITLE}, 20,000 symbols", "cpu", CPU, ours="large", base="small"),
        ],
        note="The AMQP case speaks as the stock bridge does, and compares each delivery's fields.",
    )
]
