"""Subscribers that stop reading."""

import resource

from bench.case import Case, Figures, Row
from bench.lab import MIB, Lab, Process
from bench.loads import Run, Start, figures, numbered
from bench.wire import Nats, forwarded, require

SECTION = "Slow subscribers"
TUNED = "tuned nats-server"


def stall(start: Start, seconds: int) -> Run:
    def run(lab: Lab) -> Figures:
        server = start(lab)
        timing = {"stall_secs": seconds, "secs": seconds + 3, "patience": 120}
        report = lab.loadgen(server, rate=200_000, **timing)
        return {
            "share": 100 * report["delivered_to_stalled"] / report["sent"],
            "peak": server.peak_mib(),
            "p99": report["p99_us"] / 1000,
        }

    return run


def stalled(lab: Lab, broker: Process, count: int) -> list[Nats]:
    subscribers = [lab.connect(broker, narrow=True) for _ in range(count)]
    for subscriber in subscribers:
        subscriber.subscribe(b"load.>")
    return subscribers


def beside_stalled(count: int) -> Run:
    def run(lab: Lab) -> Figures:
        broker = lab.tickwell()
        stalled(lab, broker, count)
        # Any longer, and the disk queues would pass the threshold at which publishers wait.
        return figures(lab.loadgen(broker, rate=500_000, secs=min(lab.seconds, 6)))

    return run


def many_stalled(lab: Lab) -> Figures:
    broker = lab.tickwell()
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    subscribers, publisher = stalled(lab, broker, 500), lab.connect(broker)
    batches = forwarded(numbered(16_000), subscribers)
    buffered = files = 0.0
    for batch in batches:
        publisher.send(batch.sent)
        publisher.flush()
        buffered = max(buffered, broker.metric("tickwell_buffer_memory_bytes") / MIB)
        files = max(files, broker.open_files())
    require(broker.metric("tickwell_messages_spilled_total"), "nothing spilled")
    for batch in batches:
        for subscriber, expected in batch.expected:
            subscriber.expect(expected)
        files = max(files, broker.open_files())
    return {"buffered": buffered, "files": files, "peak": broker.peak_mib()}


def stall_rows(title: str) -> list[Row]:
    return [
        Row(title, "share", "% that it gets, in order", at_least=100),
        Row(title, "peak", "MiB peak resident", at_most=64),
    ]


SHORT = "One stalls for 15 s at 200,000 a second"
MANY = "500 stall"

CASES = [
    Case(
        "stall",
        SECTION,
        {
            "Tickwell": stall(Lab.tickwell, 15),
            TUNED: stall(
                lambda lab: lab.nats_server('max_pending: 2GB\nwrite_deadline: "60s"'), 15
            ),
        },
        [
            *stall_rows(SHORT),
            Row(SHORT, "peak", "MiB peak resident", peer=TUNED),
            Row(SHORT, "p99", "ms p99 of a healthy subscriber", peer=TUNED, target=1),
        ],
        rounds=1,
        note="nats-server has `max_pending: 2GB` and `write_deadline: 60s`.",
    ),
    Case(
        "stall-long",
        SECTION,
        {"Tickwell": stall(lambda lab: lab.tickwell("flow.max_persistent_store_size = -1"), 150)},
        stall_rows("One stalls for 150 s at 200,000 a second"),
        rounds=1,
        note="with `max_persistent_store_size = -1`.",
    ),
    Case(
        "two-stalled",
        SECTION,
        {"Tickwell": beside_stalled(2), "none stalled": beside_stalled(0)},
        [
            Row(
                "Two never read, at 500,000 a second",
                "rate",
                "a second to a healthy subscriber",
                base="none stalled",
                at_least=0.9,
            )
        ],
        rounds=2,
    ),
    Case(
        "many-stalled",
        SECTION,
        {"Tickwell": many_stalled},
        [
            Row(MANY, "buffered", "MiB in session buffers", at_most=512),
            Row(MANY, "peak", "MiB peak resident"),
            Row(MANY, "files", "open files", at_most=1024),
        ],
        rounds=1,
        note="each is sent 2.4 MB, more than its buffer, and must get it all afterwards. The "
        "broker is allowed 1,024 open files, and `max_buffer_memory` is its default of 512 MiB.",
    ),
]
