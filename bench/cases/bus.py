"""Nodes on a nats-server: keeping up with it, copying a peer, and taking over from one."""

import math
import time

from bench import quotes
from bench.case import Case, Figures, Row
from bench.lab import Lab, Process, checked, wait_for
from bench.loads import Run, quote_options
from bench.wire import pub, require

SUBJECTS = 10_000
WINDOW = 60_000
SECTION = "Clusters"
PLANNED = 10_000_000
"""The subjects, and the updates a second, that docs/cluster.md does its arithmetic for."""


def node(lab: Lab, server: Process, name: str) -> Process:
    settings = f'name = "{name}"\nsave_interval = "0s"\n[bus]\nservers = ["{server.url}"]'
    return lab.tickwell(settings, data=name)


def counter(lab: Lab, broker: Process, name: str) -> int:
    client = lab.connect(broker)
    count = int(client.request(b"$TICKWELL.stats").json()["counters"][name])
    client.close()
    return count


def wait_for_import(lab: Lab, broker: Process, sent: int) -> None:
    require(counter(lab, broker, "bus_losses") == 0, "the node lost messages")
    wait_for("the last message", lambda: counter(lab, broker, "bus_messages_in") >= sent)
    require(counter(lab, broker, "bus_losses") == 0, "the node lost messages")


def server_alone(lab: Lab) -> Figures:
    report = lab.loadgen(lab.nats_server(), **quote_options(SUBJECTS))
    return {"cpu": report["server_cpu_ns"], "rate": report["delivered_per_sec"]}


def importing(lab: Lab) -> Figures:
    """The node is the only subscriber, and the feed runs as far ahead of it as `WINDOW` allows."""
    server = lab.nats_server()
    broker = node(lab, server, "a")
    feed, names = lab.connect(server), quotes.subjects(SUBJECTS)
    feed.send(b"".join(pub(name, quotes.encode(quotes.image(n))) for n, name in enumerate(names)))
    wait_for_import(lab, broker, SUBJECTS)
    # A field update may repeat the last number, so the same bytes can be sent again and again.
    updates = (quotes.update(n, 1) | {"wBidSize": n} for n in range(SUBJECTS))
    turn = b"".join(map(pub, names, map(quotes.encode, updates)))
    watcher, sent = lab.connect(broker), SUBJECTS
    before, began = broker.cpu_ns(), time.monotonic()

    def is_near() -> bool:
        counters = watcher.request(b"$TICKWELL.stats").json()["counters"]
        return bool(counters["bus_messages_in"] >= sent - WINDOW)

    while time.monotonic() < began + lab.seconds:
        feed.send(turn)
        sent += SUBJECTS
        wait_for("the node", is_near)
    wait_for_import(lab, broker, sent)
    took, cpu, count = time.monotonic() - began, broker.cpu_ns() - before, sent - SUBJECTS
    for number, reply in enumerate(quotes.get_all(watcher, names)):
        require(reply.json()["wBidSize"] == number, "an image lacks its update")
    rate = count / took
    return {"cpu": cpu / count, "rate": rate, "clusters": math.ceil(PLANNED / (rate / 2))}


def through_a_node(lab: Lab) -> Figures:
    server = lab.nats_server()
    nodes = [node(lab, server, name) for name in "ab"]
    before = [broker.cpu_ns() for broker in nodes]
    report = lab.loadgen(nodes[0], rate=100_000, **quote_options(SUBJECTS))
    wait_for_import(lab, nodes[1], report["sent"])
    out, into = ((n.cpu_ns() - at) / report["sent"] for n, at in zip(nodes, before, strict=True))
    quotes.verify(lab, nodes[1], report["sent"], SUBJECTS)
    return {"out": out, "in": into, "entries": math.ceil(PLANNED / (1e9 / out / 2))}


def copying(images: int) -> Run:
    def run(lab: Lab) -> Figures:
        server = lab.nats_server()
        peer = node(lab, server, "a")
        options = quote_options(images) | {"count": images, "secs": 120}
        lab.loadgen(peer, **options)
        wait_for("the export", lambda: counter(lab, peer, "bus_messages_out") >= images)
        seconds = 2 + images // 125_000
        feed = lab.start_loadgen(peer, rate=10_000, prefix="md.live", secs=seconds)
        began = time.monotonic()
        joiner = node(lab, server, "b")
        joiner.wait_for_log("copied from a peer")
        took = time.monotonic() - began
        report = checked(feed)
        require(counter(lab, joiner, "bus_images_copied") == images, "images are missing")
        sample = quotes.subjects(images)[:: images // 1000]
        require(len(list(quotes.get_all(lab.connect(joiner), sample))) == 1000, "a wrong copy")
        memory = joiner.rss_mib() / 1024 * PLANNED / images
        return {"seconds": took, "silence": report["longest_silence_ms"], "memory": memory}

    return run


def failover(lab: Lab) -> Figures:
    """The time from a kill to the first request after which 100 in a row are answered."""
    server = lab.nats_server()
    nodes = [node(lab, server, name) for name in "ab"]
    client = lab.connect(server)
    client.send(pub(b"md.S0", quotes.encode(quotes.image(0))))
    for broker in nodes:
        wait_for_import(lab, broker, 1)
    inbox, killed = client.reply_subject(), time.monotonic()
    nodes[0].kill()

    def all_answered() -> float | None:
        asked = time.monotonic()
        client.early.clear()
        client.send(pub(b"$GET.md.S0", reply=inbox) * 100)
        time.sleep(0.05)
        client.flush()
        return asked if sum(quotes.OK in m.headers for m in client.early) == 100 else None

    return {"ms": (wait_for("the other node", all_answered) - killed) * 1000}


PER_MESSAGE = "ns CPU per message"
COPY = "Copying 1 million images"

CASES = [
    Case(
        "bus",
        SECTION,
        {"Tickwell": importing, "nats-server": server_alone, "two nodes": through_a_node},
        [
            Row("Quotes from the bus, merged", "cpu", PER_MESSAGE, base="nats-server"),
            Row("The same, taken without loss", "rate", "a second", base="nats-server", at_least=1),
            Row("Quotes merged and sent to the bus", "out", PER_MESSAGE, ours="two nodes"),
            Row("The same, merged by another node", "in", PER_MESSAGE, ours="two nodes"),
            Row("Computed: to apply 10 million a second", "clusters", "clusters"),
            Row("Computed: to send 10 million a second", "entries", "nodes", ours="two nodes"),
        ],
        rounds=2,
        note="Beside the node is what nats-server costs, and can deliver, with loadgen as its one "
        "subscriber. The node is then the one subscriber instead. Between two nodes the feed is "
        "100,000 a second.",
    ),
    Case(
        "copy",
        SECTION,
        {"100,000": copying(100_000), "1 million": copying(1_000_000)},
        [
            Row(COPY, "seconds", "s", ours="1 million", base="100,000", at_most=12),
            Row("The peer's longest pause meanwhile", "silence", "ms", ours="1 million"),
            Row("Computed: to hold 10 million images", "memory", "GiB", ours="1 million"),
        ],
        rounds=1,
        note="From starting a node until it answers, with images of 40 fields. The peer delivers "
        "10,000 messages a second meanwhile.",
    ),
    Case(
        "failover",
        SECTION,
        {"Tickwell": failover},
        [Row("Requests answered again after a node is killed", "ms", "ms", at_most=2000)],
        rounds=1,
    ),
]
