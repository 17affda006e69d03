"""What the cases of a careless client share: a bystander, and a watch on the broker's memory."""

import contextlib
import select
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from . import quotes
from .case import Case, Row
from .lab import Lab, Process, checked
from .loads import Run, quote_options
from .wire import PATIENCE, Nats, pub, require

SECTION = "One client's harm"
BUFFER_MIB = 32
SETTINGS = f"limits.max_buffer_memory = '{BUFFER_MIB}MiB'\nsave_interval = '0s'\n"
MOST_GROWTH_MIB = BUFFER_MIB + 64
MOST_WAIT_MS = 50


def harm(
    name: str,
    runs: Mapping[str, Run],
    rows: Sequence[Row] = (),
    note: str = "",
    peers: Mapping[str, Run] | None = None,
) -> Case:
    """`runs` are by title, and each gets a row for its memory and one for its bystander."""
    bounded = []
    for title in runs:
        row = partial(Row, title, ours=title)
        bounded.append(row("growth", "MiB more resident, at the peak", at_most=MOST_GROWTH_MIB))
        bounded.append(row("wait", "ms, a bystander's worst wait", at_most=MOST_WAIT_MS))
    everything = {**runs, **(peers or {})}
    return Case(f"harm-{name}", SECTION, everything, [*bounded, *rows], rounds=1, note=note)


@contextlib.contextmanager
def watched(lab: Lab, broker: Process, prefix: str = "md.other") -> Iterator[dict[str, float]]:
    """Gives figures, to which `growth` and `wait` are added when the block ends.

    The bystander has enough subjects to meet every lock of the cache.
    """
    done = lab.folder / "done"
    pace = {"rate": 1000, "secs": 600, "until": done, "patience": 20}
    bystander = lab.start_loadgen(broker, **quote_options(256), **pace, prefix=prefix)
    bystander.wait_for_log("publishing")
    before = broker.rss_mib()
    broker.forget_peak()
    figures: dict[str, float] = {}
    yield figures
    # What the client left behind may be cleared up a moment later.
    time.sleep(0.5)
    done.touch()
    figures["wait"] = checked(bystander)["worst_us"] / 1000
    figures["growth"] = max(0, broker.peak_mib() - before)


def with_images(lab: Lab, count: int) -> Process:
    """A broker that holds the images of `quotes.subjects(count)`."""
    broker = lab.tickwell(SETTINGS)
    lab.loadgen(broker, **quote_options(count), subs=0, count=count, secs=120)
    return broker


def quote_rounds(subjects: int, rounds: int) -> list[bytes]:
    """Frames that follow on from `with_images`, a thousand to each piece."""
    names = quotes.subjects(subjects)
    payloads = [quotes.encode(quotes.update(0, turn + 1)) for turn in range(rounds)]
    return [
        b"".join(pub(name, payload) for name in names[start : start + 1000])
        for payload in payloads
        for start in range(0, subjects, 1000)
    ]


def subscriptions(patterns: Sequence[bytes]) -> bytes:
    return b"".join(b"SUB %b %d\r\n" % (pattern, sid) for sid, pattern in enumerate(patterns))


def converse(client: Nats, commands: bytes, marker: bytes, count: int) -> None:
    """Sends the commands, and reads until `marker` has come `count` times. Keeps nothing."""
    unsent, tail = memoryview(commands), bytes(client.buffer)
    client.buffer.clear()
    while count > 0 or unsent:
        writers = [client.socket] if unsent else []
        readable, writable, _ = select.select([client.socket], writers, [], PATIENCE)
        require(readable or writable, f"{count} of {marker!r} never came")
        if writable:
            unsent = unsent[client.socket.send(unsent[: 1 << 20]) :]
        if readable:
            data = client.socket.recv(1 << 20)
            require(data, "the server hung up")
            count -= (tail + data).count(marker)
            tail = (tail + data[-len(marker) :])[1 - len(marker) :]


def book(kind: str, number: int, levels: int) -> bytes:
    bids = [{"wPlPrice": 200_000 - n, "wPlSide": "B", "wPlSize": 1 + n % 9} for n in range(levels)]
    return quotes.encode({"MdMsgType": kind, "MdSeqNum": number, "wPriceLevels": bids})
