"""OpenMAMA's own performance programs, on Tickwell's bridge and on the stock one."""

import os
import re
import statistics
from functools import partial

from bench.case import Case, Figures, Row
from bench.lab import ROOT, Lab, Process, wait_for
from bench.wire import SkipError, require

SECOND = re.compile(r"^\S+ - \S+ +(\d+) +\d+ +\d+ +(\d+) +\d+ +(\d+) ", re.M)
"""The consumer's line for one second: its messages, their median latency in µs, and its gaps."""
PACE = ("-sleep", 100_000)


def carry(bridge: str, pace: tuple[object, ...], lab: Lab) -> Figures:
    home = os.environ.get("OPENMAMA_HOME", "")
    if not home:
        raise SkipError("`OPENMAMA_HOME` is not set")
    broker = lab.tickwell()
    properties = (ROOT / "docs/mama.properties").read_text()
    for usual, port in (("4222", broker.port), ("5672", broker.ports["amqp"])):
        properties = properties.replace(f"127.0.0.1:{usual}", f"127.0.0.1:{port}")
    (lab.folder / "mama.properties").write_text(properties)

    def start(program: str, *more: object) -> Process:
        scene = ("env", f"LD_LIBRARY_PATH={home}/lib:{lab.binary.parent}", "WOMBAT_PATH=.")
        common = ("-m", bridge, "-tport", "basic", "-s", "TOPIC")
        return lab.spawn(*scene, "stdbuf", "-oL", f"{home}/bin/{program}", *common, *more)

    buckets = ("-percentiles", 50, "-bucketWidth", 2, "-bucketCount", 50_000)
    consumer = start("mamaconsumerc_v2", *buckets)
    wait_for("the consumer", lambda: broker.metric("tickwell_subscriptions") > 0)
    start("mamaproducerc_v2", "-rt", *pace)

    def whole_seconds() -> list[tuple[str, ...]] | None:
        # It reports its first few messages one by one.
        seconds = SECOND.findall(consumer.log().partition("Begin Logging")[2])[2:]
        return seconds if len(seconds) >= lab.seconds else None

    rates, medians, gaps = zip(*wait_for("its figures", whole_seconds), strict=True)
    require(set(gaps) == {"0"}, "the consumer saw a gap")
    return {"rate": statistics.mean(map(int, rates)), "p50": statistics.median(map(int, medians))}


TITLE = "`mamaproducerc_v2` to `mamaconsumerc_v2`"
CASES = [
    Case(
        name,
        "Beside OpenMAMA",
        {"Tickwell": partial(carry, "tickwell", pace), "qpid bridge": partial(carry, "qpid", pace)},
        [row],
        note=note,
    )
    for name, pace, row, note in (
        (
            "bridge",
            (),
            Row(TITLE, "rate", "a second", peer="qpid bridge", target=3, higher_is_better=True),
            "Messages of 200 B go through the same broker on Tickwell's bridge, and on the stock "
            "one. It needs `OPENMAMA_HOME`.",
        ),
        (
            "bridge-latency",
            PACE,
            Row("The same, paced", "p50", "µs at the median", peer="qpid bridge", target=1),
            "The producer pauses for 100 µs after each message.",
        ),
    )
]
