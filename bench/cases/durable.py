"""Persistent messages: confirming them, and starting with a backlog of them."""

import json
import time
from collections.abc import Callable

from bench.case import Case, Figures, Row
from bench.lab import Lab, Process
from bench.loads import Run
from bench.wire import Nats, pub, require

PAYLOAD = b"%0128d"
PERSISTENT = b"Delivery-Mode: persistent"
CYCLE = 1000
"""The payloads are the numbers below this, again and again."""


def confirm(
    client: Nats,
    headers: bytes,
    window: int,
    goes_on: Callable[[int], bool],
    subject: bytes = b"orders",
) -> int:
    """Keeps `window` publishes unanswered while `goes_on(sent)`, and returns how many it sent.

    A `%010d` in `headers` is filled with each message's number.
    Both servers answer with one JSON object, which has `error` in it if it is a refusal.
    """
    is_numbered = b"%010d" in headers
    # The lengths in a frame are those that it has once the number is filled in.
    sized = headers.replace(b"%010d", b"#" * 10)
    frames = [pub(subject, PAYLOAD % n, client.reply_subject(), sized) for n in range(CYCLE)]
    frames = [frame.replace(b"#" * 10, b"%010d") for frame in frames]
    size, ring = len(frames[0]), b"".join(frames * 2)
    sent = answered = 0
    while (more := goes_on(sent)) or answered < sent:
        if more:
            count, start = window - (sent - answered), sent % CYCLE
            batch = ring[start * size : (start + count) * size]
            client.send(batch % tuple(range(sent, sent + count)) if is_numbered else batch)
            sent += count
        client.fill()
        lines = client.take(client.buffer.rfind(b"\n") + 1)
        require(b"error" not in lines and b"-ERR" not in lines, f"refused: {lines[:200]!r}")
        require(b'"durables":0' not in lines, "a message matched no durable")
        if b"PING\r\n" in lines:
            client.send(b"PONG\r\n")
        answered += lines.count(b"}\r\n")
    return sent


def timed(lab: Lab, server: Process, headers: bytes, window: int) -> tuple[int, Figures]:
    client = lab.connect(server)
    start, cpu = time.monotonic(), server.cpu_ns()
    sent = confirm(client, headers, window, lambda _: time.monotonic() < start + lab.seconds)
    return sent, {"rate": sent / (time.monotonic() - start), "cpu": (server.cpu_ns() - cpu) / sent}


def attach(lab: Lab, broker: Process) -> Nats:
    client = lab.connect(broker)
    client.subscribe(b"$SUB.durable=away,ack=dups_ok.orders")
    require(client.message().json()["event"] == "start", "the durable was refused")
    return client


def with_absent_durable(lab: Lab) -> Process:
    broker = lab.tickwell("[flow]\ndups_ok_batch_size = 1000")
    client = attach(lab, broker)
    client.send(b"UNSUB 1\r\n")
    client.flush()
    return broker


def restart(lab: Lab, broker: Process) -> Process:
    broker.kill()
    return lab.tickwell("[flow]\ndups_ok_batch_size = 1000")


def receive_all(client: Nats, count: int) -> None:
    """Requires the payloads that `confirm` sent, in order, and acknowledges them."""
    expected = [PAYLOAD % n for n in range(CYCLE)] * 8
    received = 0
    while received < count:
        client.fill()
        lines = client.take(client.buffer.rfind(b"\n") + 1).split(b"\r\n")
        payloads = [line for line in lines if len(line) == len(expected[0])]
        start = received % CYCLE
        require(payloads == expected[start : start + len(payloads)], f"wrong after {received}")
        received += len(payloads)
        # The broker's own reply subjects start with a dollar sign.
        heads = (line.split() for line in lines if line.startswith(b"HMSG orders 1 $"))
        client.send(b"".join(pub(words[3]) for words in heads) + b"PONG\r\n")
    require(received == count, "more came than was published")


def tickwell(window: int) -> Run:
    def run(lab: Lab) -> Figures:
        broker = with_absent_durable(lab)
        sent, figures = timed(lab, broker, PERSISTENT, window)
        receive_all(attach(lab, restart(lab, broker)), sent)
        return figures

    return run


def jetstream(window: int) -> Run:
    def run(lab: Lab) -> Figures:
        server = lab.nats_server("", "-js", "-sd", ".")
        admin = lab.connect(server)
        stream = {"name": "O", "subjects": ["orders"], "storage": "file"}
        consumer = {
            "stream_name": "O",
            "config": {"durable_name": "away", "ack_policy": "explicit"},
        }
        for call, body in (
            (b"STREAM.CREATE.O", stream),
            (b"CONSUMER.DURABLE.CREATE.O.away", consumer),
        ):
            made = admin.request(b"$JS.API." + call, json.dumps(body).encode()).json()
            require("error" not in made, f"JetStream refused: {made}")
        sent, figures = timed(lab, server, b"", window)
        state = admin.request(b"$JS.API.STREAM.INFO.O").json()["state"]
        require(state["messages"] == sent, f"{sent} were sent, but it has {state}")
        return figures

    return run


def backlog(count: int) -> Run:
    def run(lab: Lab) -> Figures:
        broker = with_absent_durable(lab)
        sent = confirm(lab.connect(broker), PERSISTENT, CYCLE, lambda sent: sent < count)
        peak, recoveries = broker.peak_mib(), []
        for _ in range(3):
            start = time.monotonic()
            broker = restart(lab, broker)
            recoveries.append(time.monotonic() - start)
        receive_all(attach(lab, broker), sent)
        return {"recovery": min(recoveries) * 1000, "memory": max(peak, broker.peak_mib())}

    return run


SECTION = "Persistent messages"
RATE = "confirmed a second"

CASES = [
    Case(
        "durable",
        SECTION,
        {"Tickwell": tickwell(1000), "JetStream": jetstream(1000)},
        [
            Row(
                "128 B, 1,000 in flight",
                "rate",
                RATE,
                peer="JetStream",
                target=1,
                higher_is_better=True,
            ),
            Row("128 B, 1,000 in flight", "cpu", "ns CPU per message", peer="JetStream"),
        ],
        rounds=2,
        note="One durable, whose subscriber is away. Tickwell syncs before each confirmation, and "
        "must deliver every message after SIGKILL. JetStream has file storage and does not sync.",
    ),
    Case(
        "durable-one",
        SECTION,
        {"Tickwell": tickwell(1), "JetStream": jetstream(1)},
        [Row("128 B, one in flight", "rate", RATE, peer="JetStream", higher_is_better=True)],
        rounds=1,
        note="With one in flight, Tickwell's rate is that of the disk's syncs.",
    ),
    Case(
        "backlog",
        SECTION,
        {"small": backlog(1_000_000), "large": backlog(10_000_000)},
        [
            Row("Recovery of 1 million", "recovery", "ms", ours="small"),
            Row("Recovery of 10 million", "recovery", "ms", ours="large", base="small", at_most=10),
            Row("Backlog of 10 million", "memory", "MiB at the peak", ours="large", at_most=64),
        ],
        rounds=1,
        note="Recovery is from SIGKILL to the ready line, the best of three, with the files in "
        "the page cache. The peak is the whole broker's, while it stores, recovers and delivers.",
    ),
]
