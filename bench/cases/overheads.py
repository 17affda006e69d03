"""What it costs to be idle, to check rights and to encrypt."""

import ssl
import subprocess
import time
from typing import Any

from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab, Process
from bench.loads import SERVERS, Run, Start, numbered, pumped
from bench.wire import forwarded

SECTION = "Connections and access"
LOGIN = ("desk", "sesame")


def forwarding(lab: Lab, server: Process, **connection: Any) -> Figures:
    """128 B from one to one, in place of loadgen, which can neither log in nor encrypt."""
    publisher, subscriber = lab.connect(server, **connection), lab.connect(server, **connection)
    subscriber.subscribe(b"load.>")
    messages = numbered(20_000)
    return pumped(lab, server, publisher, forwarded(messages, [subscriber]), len(messages))


def with_users(lab: Lab) -> Figures:
    hashed = subprocess.check_output([lab.binary, "passwd"], input=LOGIN[1], text=True).strip()
    rights = "['md.>', 'orders.*.new', 'load.>']"
    user = f"[users.{LOGIN[0]}]\npassword = '{hashed}'\npublish = {rights}\nsubscribe = {rights}"
    return forwarding(lab, lab.tickwell(user), login=LOGIN)


def over_tls(start: str) -> Run:
    def run(lab: Lab) -> Figures:
        cert, key = lab.write(".pem"), lab.write(".pem")
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
        lab.output("openssl", *request.split(), "-keyout", key, "-out", cert)
        if start == "Tickwell":
            server = lab.tickwell(f"[tls]\ncert = '{cert}'\nkey = '{key}'")
        else:
            server = lab.nats_server("", "--tls", "--tlscert", cert, "--tlskey", key)
        return forwarding(lab, server, tls=ssl.create_default_context(cafile=cert))

    return run


def idle(start: Start, connections: int) -> Run:
    def run(lab: Lab) -> Figures:
        server = start(lab)
        clients = [lab.connect(server) for _ in range(connections)]
        for number, client in enumerate(clients):
            client.subscribe(b"idle.%d" % number)
        before = server.cpu_ns()
        time.sleep(lab.seconds)
        cpu = (server.cpu_ns() - before) / lab.seconds / 1e6
        memory = server.rss_mib()
        for client in clients:
            client.flush()
        return {"cpu": cpu, "memory": memory}

    return run


IDLE = "10,000 idle connections"
IDLE_CPU = "ms CPU a second"

CASES = [
    Case(
        "idle",
        SECTION,
        {name: idle(start, 0) for name, start in SERVERS.items()},
        [Row("An idle broker", "cpu", IDLE_CPU, base="nats-server")],
        rounds=1,
    ),
    Case(
        "idle-connections",
        SECTION,
        {name: idle(start, 10_000) for name, start in SERVERS.items()},
        [
            Row(IDLE, "memory", "MiB resident", peer="nats-server", target=1),
            Row(IDLE, "memory", "MiB resident", at_most=200),
            Row(IDLE, "cpu", IDLE_CPU),
        ],
        rounds=1,
        note="each has one subscription.",
    ),
    Case(
        "users",
        SECTION,
        {"Tickwell": with_users, "no users": lambda lab: forwarding(lab, lab.tickwell())},
        [Row("128 B, 1→1, with users and rights", "cpu", CPU, base="no users", at_most=1.1)],
    ),
    Case(
        "tls",
        SECTION,
        {name: over_tls(name) for name in SERVERS},
        [Row("128 B, 1→1, over TLS", "cpu", CPU, peer="nats-server")],
        rounds=2,
    ),
]
