"""What history costs to record, and how quickly it answers when it is large."""

import json
import statistics
import time

from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab, Process, recorded_feed
from bench.loads import Run, figures
from bench.wire import Nats, pub, require

SECTION = "History"
KEEPS = "[cache.md]\nhistory = '1d'"
SUBJECTS = 10_000
QUESTIONS = 200
REPLAYED = 5_000_000


def require_no_hole(broker: Process) -> None:
    require(broker.metric("tickwell_history_holes_total") == 0, "history has a hole")


def recording(settings: str, feed: str) -> Run:
    def run(lab: Lab) -> Figures:
        broker = lab.tickwell(settings)
        file = {"file": recorded_feed()} if feed == "recorded" else {}
        report = lab.loadgen(broker, feed=feed, check_cache=True, **file)
        require_no_hole(broker)
        published = broker.metric("tickwell_bytes_in_total")
        broker.stop()
        stored = sum(file.stat().st_size for file in lab.folder.glob("data/history/md/*"))
        return {**figures(report), "size": 100 * stored / published}

    return run


def last(client: Nats, subject: bytes) -> None:
    client.send(pub(b"$HISTORY." + subject, b'{"last":100}', client.reply_subject()))
    while b"end-of-history" not in (payload := client.message().payload):
        require(b'"error"' not in payload, payload.decode())
    require(json.loads(payload)["messages"] > 0, payload.decode())


def at(client: Nats, subject: bytes, moment: float) -> None:
    image = client.request(b"$GET." + subject, b'{"at":%d}' % (moment * 1000))
    require(b"Tickwell-Cache: ok" in image.headers, image.payload.decode())


def replay(lab: Lab, broker: Process, start: float) -> float:
    """Messages a second, from `end-of-images` on."""
    client = lab.connect(broker)
    client.subscribe(b"$SUB.image,from=%d,to=-0s.md.>" % (start * 1000))
    while b"end-of-images" not in client.message().payload:
        pass
    began, tail = time.monotonic(), b""
    room = bytearray(1 << 20)
    while b"end-of-history" not in tail or not tail.endswith(b"}\r\n"):
        count = client.socket.recv_into(room)
        require(count, "the broker closed the connection")
        tail = (tail + room[max(0, count - 100) : count])[-100:]
    messages: int = json.loads(tail.splitlines()[-1])["messages"]
    return messages / (time.monotonic() - began)


def asking(messages: int) -> Run:
    def run(lab: Lab) -> Figures:
        broker = lab.tickwell(KEEPS)
        began = time.time()
        lab.loadgen(broker, feed="equities", subjects=SUBJECTS, count=messages, secs=3600)
        ended = time.time()
        require_no_hole(broker)
        images = json.loads(broker.http("/api/v1/images?limit=10000"))["items"]
        subjects = [image["subject"].encode() for image in images][:: SUBJECTS // QUESTIONS]
        client = lab.connect(broker)
        memory = broker.rss_mib()
        broker.forget_peak()
        seconds: dict[str, list[float]] = {"at": [], "last": []}
        for number, subject in enumerate(subjects):
            start = time.monotonic()
            at(client, subject, ended - (ended - began) * 0.5 * number / len(subjects))
            middle = time.monotonic()
            last(client, subject)
            seconds["at"].append(middle - start)
            seconds["last"].append(time.monotonic() - middle)
        return {
            "at": 1000 * statistics.median(seconds["at"]),
            "slowest at": 1000 * max(seconds["at"]),
            "slowest last": 1000 * max(seconds["last"]),
            "replay": replay(lab, broker, ended - (ended - began) * REPLAYED / messages),
            "memory": broker.peak_mib() - memory,
        }

    return run


LARGE, SMALL = "100 million", "10 million"

CASES = [
    Case(
        "history-recording",
        SECTION,
        {
            "history on": recording(KEEPS, "equities"),
            "history off": recording("", "equities"),
            "recorded": recording(KEEPS, "recorded"),
        },
        [
            Row(
                "Equities, 1→1, with history",
                "cpu",
                CPU,
                "history on",
                base="history off",
                at_most=1.3,
            ),
            Row("Their history on disk", "size", "% of the JSON", "history on", at_most=25),
            Row("The recorded feed's", "size", "% of the JSON", "recorded", at_most=50),
        ],
        note="the CPU time includes that of the thread that compresses and writes.",
    ),
    Case(
        "history-asking",
        SECTION,
        {LARGE: asking(100_000_000), SMALL: asking(10_000_000)},
        [
            Row("`at` among 100 million messages, slowest", "slowest at", "ms", LARGE, at_most=100),
            Row("`at`, median", "at", "ms", LARGE, base=SMALL, at_most=2),
            Row("`last` 100, slowest", "slowest last", "ms", LARGE, at_most=100),
            Row("`from`, to one subscriber", "replay", "messages/s", LARGE, at_least=1e6),
            Row("Memory for all three", "memory", "MiB more", LARGE, at_most=64),
        ],
        rounds=1,
        note="equities on 10,000 subjects, of which 200 are asked about. `from` replays the last 5 "
        "million messages of all subjects. The files are in the page cache.",
    ),
]
