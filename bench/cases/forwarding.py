"""Forwarding that no cache sees, beside nats-server and a relay that parses nothing."""

from bench.case import CPU, Case, Row
from bench.loads import side_by_side


def forwarding(name: str, title: str, target: float, note: str = "", **options: object) -> Case:
    row = Row(title, "cpu", CPU, peer="nats-server", target=target, floor="relay")
    return Case(name, "Targets", side_by_side(**options), [row], note=note)


LATENCY = "Median latency at 50,000 a second"

CASES = [
    forwarding("fanout-1", "128 B, 1→1", 4),
    forwarding("fanout-10", "128 B, 1→10", 4, subs=10),
    forwarding("fanout-100", "128 B, 1→100", 4, subs=100),
    forwarding("subjects", "128 B on 10,000 subjects", 8, subjects=10_000),
    forwarding("large", "1 KiB, 1→1", 3, "at most 2,048 in flight.", size=1024, window=2048),
    Case(
        "latency",
        "Targets",
        side_by_side(rate=50_000),
        [
            Row(LATENCY, "p50", "µs", peer="nats-server", target=1),
            Row(LATENCY, "p50", "µs", base="relay", at_most=1.5),
        ],
    ),
]
