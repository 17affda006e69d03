"""The quotes that `loadgen run --feed quotes` sends, for the peers that it cannot drive."""

import json
from collections.abc import Iterator, Sequence

from .lab import Lab, Process
from .wire import Message, Nats, pub, require

Fields = dict[str, object]
OK = b"Tickwell-Cache: ok"


def update(number: int, turn: int) -> Fields:
    """A subject's update number `turn`, which is message `number` of the feed."""
    return {
        "MdMsgType": "QUOTE",
        "MdSeqNum": turn + 1,
        "wBidPrice": (10110 + turn % 80) / 100,
        "wBidSize": 100 * (1 + turn % 13),
        "wAskPrice": (10112 + turn % 80) / 100,
        "wAskSize": 100 * (1 + turn % 7),
        "serial": number,
        "nanos": number * 1000,
    }


def _static(index: int) -> tuple[str, object]:
    kinds = [("wText", f"XNAS{index}"), ("wPrice", index + 100.25), ("wVolume", 1000 * index)]
    name, value = kinds[index % 3]
    return f"{name}{index}", value


STATIC = dict(map(_static, range(32)))


def image(number: int) -> Fields:
    """The 40 fields of subject `number`."""
    return update(number, 0) | STATIC | {"MdMsgType": "INITIAL"}


def encode(fields: Fields) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def subjects(count: int) -> list[bytes]:
    return [b"md.S%d" % number for number in range(count)]


def get_all(client: Nats, names: Sequence[bytes]) -> Iterator[Message]:
    """The cache's image of each subject, which must be marked ok."""
    inbox = client.reply_subject()
    for start in range(0, len(names), 1000):
        part = names[start : start + 1000]
        client.send(b"".join(pub(b"$GET." + name, reply=inbox) for name in part))
        for name in part:
            reply = client.message()
            if OK not in reply.headers:
                require(False, f"{name!r} is not ok: {reply.headers!r}")
            yield reply


def verify(lab: Lab, broker: Process, sent: int, count: int) -> None:
    """Requires that each of `count` subjects shows loadgen's last update of it."""
    require(sent >= count, "not every subject was published")
    for number, reply in enumerate(get_all(lab.connect(broker), subjects(count))):
        last = sent - 1 - (sent - 1 - number) % count
        require(b'"serial":%d,' % last in reply.payload, "an image lacks its last update")
