"""Nodes on a nats-server: keeping up with it, copying a peer, and taking over from one."""

import math
import time

from bench import quotes
from bench.case import Case, Figures, Row
from bench.cases import durable, queues
from bench.lab import Lab, Process, checked, free_port, wait_for
from bench.loads import Run, quote_options
from bench.wire import HOST, pub, require

SUBJECTS = 10_000
WINDOW = 60_000
PACE = 100_000
IN_FLIGHT = 1000
SECTION = "Clusters"
PLANNED = 10_000_000
"""The subjects, and the updates a second, that docs/cluster.md does its arithmetic for."""


def node(lab: Lab, server: Process, name: str, more: str = "") -> Process:
    settings = f'name = "{name}"\nsave_interval = "0s"\n[bus]\nservers = ["{server.url}"]\n{more}'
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


def keep_up(lab: Lab, entry: Process, broker: Process, progress: str) -> Figures:
    """Feeds `entry` as far ahead of the node's counter `progress` as `WINDOW` allows."""
    feed, names = lab.connect(entry), quotes.subjects(SUBJECTS)
    watcher = lab.connect(broker)

    def wait_until_at(count: int) -> None:
        def is_there() -> bool:
            return bool(watcher.request(b"$TICKWELL.stats").json()["counters"][progress] >= count)

        wait_for("the node", is_there)

    feed.send(b"".join(pub(name, quotes.encode(quotes.image(n))) for n, name in enumerate(names)))
    wait_until_at(sent := SUBJECTS)
    # A field update may repeat the last number, so the same bytes can be sent again and again.
    updates = (quotes.update(n, 1) | {"wBidSize": n} for n in range(SUBJECTS))
    turn = b"".join(map(pub, names, map(quotes.encode, updates)))
    before, began = broker.cpu_ns(), time.monotonic()
    while time.monotonic() < began + lab.seconds:
        feed.send(turn)
        sent += SUBJECTS
        wait_until_at(sent - WINDOW)
    wait_until_at(sent)
    took, cpu, count = time.monotonic() - began, broker.cpu_ns() - before, sent - SUBJECTS
    for lost in ("bus_losses", "bus_messages_unsent"):
        require(counter(lab, broker, lost) == 0, "the node lost messages")
    for number, reply in enumerate(quotes.get_all(watcher, names)):
        require(reply.json()["wBidSize"] == number, "an image lacks its update")
    rate = count / took
    return {"cpu": cpu / count, "rate": rate, "nodes": math.ceil(PLANNED / (rate / 2))}


def importing(lab: Lab) -> Figures:
    server = lab.nats_server()
    return keep_up(lab, server, node(lab, server, "a"), "bus_messages_in")


def exporting(lab: Lab) -> Figures:
    broker = node(lab, lab.nats_server(), "a")
    return keep_up(lab, broker, broker, "bus_messages_out")


def server_paced(lab: Lab) -> Figures:
    report = lab.loadgen(lab.nats_server(), rate=PACE, **quote_options(SUBJECTS))
    return {"out": report["server_cpu_ns"], "in": report["server_cpu_ns"]}


def through_a_node(lab: Lab) -> Figures:
    server = lab.nats_server()
    nodes = [node(lab, server, name) for name in "ab"]
    before = [broker.cpu_ns() for broker in nodes]
    report = lab.loadgen(nodes[0], rate=PACE, **quote_options(SUBJECTS))
    wait_for_import(lab, nodes[1], report["sent"])
    out, into = ((n.cpu_ns() - at) / report["sent"] for n, at in zip(nodes, before, strict=True))
    quotes.verify(lab, nodes[1], report["sent"], SUBJECTS)
    return {"out": out, "in": into}


def jetstream_cluster(lab: Lab) -> list[Process]:
    routes = [f"nats://{HOST}:{free_port()}" for _ in range(3)]
    cluster = ("-js", "--cluster_name", "bench", "--routes", ",".join(routes))
    return [
        lab.nats_server("", *cluster, "-n", f"s{n}", "-sd", f"s{n}", "--cluster", route)
        for n, route in enumerate(routes)
    ]


def replicated(is_direct: bool, *headers: bytes) -> Run:
    """Both publish to the stream that the node has made, through the server that leads it."""

    def run(lab: Lab) -> Figures:
        servers = jetstream_cluster(lab)
        more = 'replicated = ["orders"]'
        broker = node(lab, servers[0], "a", more)
        broker.wait_for_log('replication: {"state":"ready"}')
        durable.attach(lab, broker).close()
        broker.stop()
        admin = lab.connect(servers[0])
        streams = admin.request(b"$JS.API.STREAM.LIST").json()["streams"]
        stream = next(each for each in streams if "MESSAGES" in each["config"]["name"])
        entry = leader = servers[int(stream["cluster"]["leader"][1:])]
        subject = stream["config"]["subjects"][0].replace(">", "orders").encode()
        if not is_direct:
            entry, subject = node(lab, leader, "a", more), b"orders"
            entry.wait_for_log('replication: {"state":"ready"}')
        began = time.monotonic()
        sent = durable.confirm(
            lab.connect(entry),
            b"\r\n".join(headers if is_direct else (durable.PERSISTENT, *headers)),
            IN_FLIGHT,
            lambda _: time.monotonic() < began + lab.seconds,
            subject,
        )
        rate = sent / (time.monotonic() - began)
        info = admin.request(b"$JS.API.STREAM.INFO." + stream["config"]["name"].encode()).json()
        require(info["state"]["messages"] == sent, f"{sent} were sent, but it has {info['state']}")
        return {"rate": rate}

    return run


def replicated_queue(lab: Lab) -> Figures:
    broker = node(lab, jetstream_cluster(lab)[0], "a", 'replicated = ["$QUEUE.>"]')
    broker.wait_for_log('replication: {"state":"ready"}')
    return queues.work_on(lab, broker)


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
SENT = "Quotes merged and sent to the bus"
ID = b"Nats-Msg-Id: %010d"
COPY = "Copying 1 million images"

CASES = [
    Case(
        "bus",
        SECTION,
        {"Tickwell": importing, "nats-server": server_alone, "sending": exporting},
        [
            Row("Quotes from the bus, merged", "cpu", PER_MESSAGE, base="nats-server", at_most=0.5),
            Row("The same, taken without loss", "rate", "a second", base="nats-server", at_least=1),
            Row(SENT, "cpu", PER_MESSAGE, ours="sending", base="nats-server", at_most=0.5),
            Row("The same, sent without loss", "rate", "a second", "sending", base="nats-server"),
            Row("Computed: to apply 10 million a second", "nodes", "clusters"),
            Row("Computed: to send 10 million a second", "nodes", "nodes", ours="sending"),
        ],
        note="Beside the node is what nats-server costs, and can deliver, with loadgen as its one "
        "subscriber. The node is then its one subscriber, or its one publisher, instead.",
    ),
    Case(
        "bus-paced",
        SECTION,
        {"Tickwell": through_a_node, "nats-server": server_paced},
        [
            Row("Paced: merged, delivered and sent", "out", PER_MESSAGE, base="nats-server"),
            Row("Paced: merged by another node", "in", PER_MESSAGE, base="nats-server"),
        ],
        rounds=2,
        note="Paced is 100,000 quotes a second, where waking costs more than the work does.",
    ),
    Case(
        "replicated",
        SECTION,
        {
            "Tickwell": replicated(False),
            "JetStream": replicated(True),
            "with ids": replicated(False, ID),
            "JetStream, with ids": replicated(True, ID),
            "queue": replicated_queue,
        },
        [
            Row("Replicated publishes", "rate", durable.RATE, base="JetStream", at_least=0.8),
            Row(
                "The same, each with a `Nats-Msg-Id`",
                "rate",
                durable.RATE,
                ours="with ids",
                base="JetStream, with ids",
                at_least=0.8,
            ),
            Row("Four workers on a replicated queue", "rate", "handled a second", ours="queue"),
        ],
        note="Three nats-servers keep three replicas of messages of 128 B, with 1,000 in flight. "
        "Beside the node, the same stream is published to directly.",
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
