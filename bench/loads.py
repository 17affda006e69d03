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
    """Only a paced run has latencies."""
    keys = {"cpu": "server_cpu_ns", "rate": "delivered_per_sec", "p50": "p50_us", "p99": "p99_us"}
    return {metric: report[key] for metric, key in keys.items() if report[key] is not None}


def loadgen(start: Start, **options: object) -> Run:
    """A run of loadgen against a fresh server."""
    return lambda lab: figures(lab.loadgen(start(lab), **options))


def side_by_side(**options: object) -> dict[str, Run]:
    """The same load on Tickwell, nats-server and the relay."""
    starts = {**SERVERS, "relay": Lab.relay}
    return {name: loadgen(start, **options) for name, start in starts.items()}


def released(run: Run) -> Run:
    """The same run on the released Tickwell."""
    return lambda lab: run(lab.released())


def quote_options(subjects: int) -> dict[str, object]:
    return {"feed": "quotes", "subjects": subjects}


def merged_quotes(subjects: int, **options: object) -> Run:
    """Quotes through Tickwell, whose cache must then hold each subject's last."""

    def run(lab: Lab) -> Figures:
        broker = lab.tickwell()
        before = broker.rss_mib()
        report = lab.loadgen(broker, **quote_options(subjects), **options)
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
