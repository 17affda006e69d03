"""Loads that several cases put on a server."""

from collections.abc import Callable, Sequence

from . import quotes
from .case import Figures
from .lab import Lab, Process, Report
from .wire import Batch, Stream, pump

Run = Callable[[Lab], Figures]
Start = Callable[[Lab], Process]

SERVERS: dict[str, Start] = {"Tickwell": Lab.tickwell, "nats-server": Lab.nats_server}


def figures(report: Report) -> Figures:
    return {
        "cpu": report["server_cpu_ns_per_msg"],
        "rate": report["delivered_per_sec"],
        "p50": report["p50_us"],
        "p99": report["p99_us"],
    }


def loadgen(start: Start | None, scenario: str = "fanout", **options: object) -> Run:
    """A run of loadgen against a fresh server, or against its own relay."""
    if start is None:
        return lambda lab: figures(lab.loadgen("relay", None, **options))
    return lambda lab: figures(lab.loadgen(scenario, start(lab), **options))


def side_by_side(scenario: str = "fanout", **options: object) -> dict[str, Run]:
    """The same load on Tickwell, nats-server and the relay."""
    starts = {**SERVERS, "relay": None}
    return {name: loadgen(start, scenario, **options) for name, start in starts.items()}


def quote_options(subjects: int) -> dict[str, object]:
    return {"payload": "quote", "prefix": "md", "subjects": subjects}


def merged_quotes(subjects: int, **options: object) -> Run:
    """Quotes through Tickwell, whose cache must then hold each subject's last."""

    def run(lab: Lab) -> Figures:
        broker = lab.tickwell()
        before = broker.rss_mib()
        report = lab.loadgen("fanout", broker, **quote_options(subjects), **options)
        memory = broker.rss_mib() - before
        quotes.verify(lab, broker, report["sent"], subjects)
        return {**figures(report), "memory": memory}

    return run


def pumped(
    lab: Lab,
    server: Process,
    sender: Stream,
    batches: Sequence[Batch],
    messages: int,
    ahead: int = 8,
) -> Figures:
    """The server's CPU time for each of the `messages` that the batches hold."""
    before = server.cpu_ns()
    passes = pump(sender, batches, lab.seconds, ahead)
    return {"cpu": (server.cpu_ns() - before) / (passes * messages)}


def numbered(count: int) -> list[tuple[bytes, bytes]]:
    """Messages of 128 bytes on one subject, each different."""
    return [(b"load.S0", b"%0128d" % number) for number in range(count)]
