"""Everything at once for as long as `--seconds` says: use must level off, and pictures be right."""

import contextlib
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any

from bench import quotes
from bench.case import Case, Figures, Row
from bench.lab import MIB, Lab, Process, wait_for
from bench.wire import Message, Nats, pub, require

FEEDS = 2
SUBJECTS_PER_FEED = 200
SETTINGS = f"""flow.max_connection_buffer_size = '256KiB'
[cache.md]
subjects = {[f"md.{seed}.>" for seed in range(FEEDS)]}
history = '30s'
[cache.lines]
subjects = 'md.lines.>'
history = '30s'
arbitrate = 'sequence'
arbitrate_wait = '5s'
"""
EVENTS = ("start", "end-of-images", "live")
IMAGES = ("INITIAL", "RECAP", "BOOK_INITIAL", "BOOK_RECAP")

Picture = dict[bytes, dict[object, Any]]
"""By subject, its fields by name and the sizes of its levels by side and price."""


def apply(picture: Picture, subject: bytes, fields: dict[str, Any]) -> None:
    kind = fields["MdMsgType"]
    if kind == "DELETE":
        picture.pop(subject, None)
        return
    if kind in IMAGES:
        picture[subject] = {}
    else:
        before = fields["MdSeqNum"] - fields.get("wConflateCount", 1)
        require(picture.get(subject, {}).get("MdSeqNum") == before, f"a gap on {subject!r}")
    state = picture[subject]
    state |= {name: fields[name] for name in ("MdSeqNum", "wBidSize", "wAskSize") if name in fields}
    for level in fields.get("wPriceLevels", []):
        place = (level["wPlSide"], level["wPlPrice"])
        if level.get("wPlAction") == "D":
            state.pop(place, None)
        else:
            state[place] = level["wPlSize"]


def next_message(chance: random.Random, is_book: bool, last: int | None) -> dict[str, Any]:
    if last and chance.random() < 0.002:
        return {"MdMsgType": "DELETE", "MdSeqNum": last + 1}
    size = chance.randint(1, 999)
    if is_book:
        kind = "BOOK_UPDATE" if last else "BOOK_INITIAL"
        level = {"wPlSide": chance.choice("AB"), "wPlPrice": chance.randint(90, 110)}
        action = chance.choice("UUD") if last else "A"
        body: quotes.Fields = {"wPriceLevels": [level | {"wPlAction": action, "wPlSize": size}]}
    else:
        kind = chance.choice(["QUOTE"] * 9 + ["TRADE"]) if last else "INITIAL"
        body = {chance.choice(["wBidSize", "wAskSize"]): size}
    return {"MdMsgType": kind, "MdSeqNum": (last or 0) + 1, **body}


def arrived(client: Nats) -> list[Message]:
    client.flush()
    return [client.early.popleft() for _ in range(len(client.early))]


@dataclass
class Soak:
    lab: Lab
    broker: Process
    stopping: Event = field(default_factory=Event)
    published: Event = field(default_factory=Event)
    """Set once the publishers have ended, so that `truth` and `confirmed` are final."""
    truth: Picture = field(default_factory=dict)
    confirmed: int = 0
    jobs: int = 0
    jobs_done: set[bytes] = field(default_factory=set)

    def connect(self) -> contextlib.closing[Nats]:
        return contextlib.closing(Nats(self.broker.port, narrow=True))

    def feed(self, seed: int) -> None:
        """Quotes and books, from a publisher that reconnects every few seconds."""
        chance = random.Random(seed)
        while not self.stopping.is_set():
            with self.connect() as client:
                for _ in range(100):
                    for number in chance.sample(range(SUBJECTS_PER_FEED), 20):
                        subject = b"md.%d.%d" % (seed, number)
                        last = self.truth.get(subject, {}).get("MdSeqNum")
                        fields = next_message(chance, number % 2 == 0, last)
                        apply(self.truth, subject, fields)
                        client.send(pub(subject, quotes.encode(fields)))
                    client.flush()
                    self.stopping.wait(0.02)

    def two_lines(self) -> None:
        """The same quotes on two connections, each of which misses some that the other has."""
        chance = random.Random(FEEDS)
        with self.connect() as one, self.connect() as other:
            while not self.stopping.wait(0.02):
                for number in chance.sample(range(SUBJECTS_PER_FEED), 20):
                    subject = b"md.lines.%d" % number
                    last = self.truth.get(subject, {}).get("MdSeqNum", 0)
                    kind = "QUOTE" if last else "INITIAL"
                    fields = {"MdMsgType": kind, "MdSeqNum": last + 1, "wBidSize": last % 999}
                    apply(self.truth, subject, fields)
                    for line in chance.sample([one, other], 1 if chance.random() < 0.05 else 2):
                        line.send(pub(subject, quotes.encode(fields)))
                one.flush()
                other.flush()

    def add_jobs(self) -> None:
        with self.connect() as client:
            while not self.stopping.wait(0.01):
                job = b"%d" % self.jobs
                reply = client.request(b"$QUEUE.jobs", job, b"Delivery-Mode: persistent").json()
                require(reply == {"ok": True, "durables": 1}, f"not confirmed: {reply}")
                self.jobs += 1

    def worker(self, stay: int) -> None:
        """Leaves after `stay` reads, with jobs in hand. None may come twice without its flag."""
        last_visits = count(3, -1)
        while not self.published.is_set() or len(self.jobs_done) < self.jobs:
            require(not self.published.is_set() or next(last_visits), "a job never came")
            with self.connect() as client:
                client.subscribe(b"$SUB.ack=each.$QUEUE.jobs")
                for _ in range(stay):
                    for job in (m for m in arrived(client) if m.reply):
                        is_new = job.payload not in self.jobs_done
                        require(is_new or b"Tickwell-Redelivered" in job.headers, f"{job} twice")
                        self.jobs_done.add(job.payload)
                        client.send(pub(job.reply))
                    time.sleep(0.1)

    def orders(self) -> None:
        with self.connect() as client:
            while not self.stopping.wait(0.005):
                order = b"%01000d" % self.confirmed
                reply = client.request(b"orders", order, b"Delivery-Mode: persistent").json()
                require(reply == {"ok": True, "durables": 1}, f"not confirmed: {reply}")
                self.confirmed += 1

    def bulk(self) -> None:
        """50,000 checked messages a second, with a subscriber that spills in each turn."""
        while not self.stopping.is_set():
            self.lab.loadgen(self.broker, rate=50_000, stall_secs=5, secs=10)

    def screen(self, options: bytes, stall: float, stay: float) -> None:
        """A subscriber that stalls for `stall` s in every 20, and reconnects after `stay` s."""
        if b"from=" in options:
            time.sleep(3)
        while True:
            with self.connect() as client:
                client.subscribe(b"$SUB.%b.md.>" % options)
                picture: Picture = {}
                began = time.monotonic()
                while not self.published.is_set() and time.monotonic() - began < stay:
                    self.read(client, picture)
                    self.published.wait(stall if (time.monotonic() - began) % 20 < stall else 0.05)
                if self.published.is_set():
                    return self.settle(client, picture, b"fields=" in options)

    def settle(self, client: Nats, picture: Picture, skips_updates: bool) -> None:
        """A view sends no update that changes nothing in it, so its last number may be older."""

        def compared(subjects: Picture) -> Picture:
            unnumbered = {subject: state | {"MdSeqNum": 0} for subject, state in subjects.items()}
            return unnumbered if skips_updates else subjects

        truth = compared(self.truth)
        wait_for("a picture to be right", lambda: compared(self.read(client, picture)) == truth)

    def read(self, client: Nats, picture: Picture) -> Picture:
        for message in arrived(client):
            if message.subject == b"$SUB.event":
                require(message.json()["event"] in EVENTS, f"{message}")
            else:
                apply(picture, message.subject, message.json())
            if message.reply:
                client.send(pub(message.reply))
        return picture

    def durable(self) -> None:
        """Away for half of the time. It must get every order, in order, with repeats flagged."""
        expected, last_visits = 0, count(3, -1)
        while not self.published.wait(5) or expected < self.confirmed:
            require(not self.published.is_set() or next(last_visits), "an order never came")
            with self.connect() as client:
                client.subscribe(b"$SUB.durable=desk.orders")
                for _ in range(50):
                    for message in (m for m in arrived(client) if m.subject == b"orders"):
                        number = int(message.payload)
                        repeat = number < expected and b"Tickwell-Redelivered" in message.headers
                        require(number == expected or repeat, f"order {number}, not {expected}")
                        expected += not repeat
                        client.send(pub(message.reply))
                    time.sleep(0.1)


def disk_mib(folder: Path) -> float:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total / MIB


def soak(lab: Lab) -> Figures:
    broker = lab.tickwell(SETTINGS)
    run = Soak(lab, broker)
    with run.connect() as client:
        client.subscribe(b"$SUB.durable=desk.orders")
        client.message()
    gauges: dict[str, Callable[[], float]] = {
        "memory": broker.rss_mib,
        "files": broker.open_files,
        "disk": lambda: disk_mib(lab.folder / "data"),
    }
    samples: dict[str, list[float]] = {name: [] for name in gauges}
    screens = [
        (b"image", 0, 2),
        (b"image,ack=dups_ok", 10, 45),
        (b"image", 10, lab.seconds * 2),
        (b"image,conflate", 10, lab.seconds * 2),
        (b"full,interval=250ms", 0, 30),
        (b"image,fields=wBidSize+wAskSize+wPriceLevels", 10, 45),
        (b"image,where=MdSeqNum%20>%200,interval=250ms", 0, 30),
        (b"image,from=-2s", 0, 5),
    ]
    with ThreadPoolExecutor(24) as pool:
        senders = [pool.submit(run.feed, seed) for seed in range(FEEDS)]
        senders += map(pool.submit, [run.two_lines, run.orders, run.add_jobs, run.bulk])
        readers = [pool.submit(run.screen, *screen) for screen in screens]
        readers += [
            pool.submit(run.durable),
            pool.submit(run.worker, 20),
            pool.submit(run.worker, 70),
        ]
        try:
            for _ in range(max(3, lab.seconds)):
                time.sleep(1)
                for name, gauge in gauges.items():
                    samples[name].append(gauge())
                for ended in (task for task in senders + readers if task.done()):
                    ended.result()
            run.stopping.set()
            for task in senders:
                task.result()
        finally:
            run.stopping.set()
            run.published.set()
        for task in readers:
            task.result()
    result = {
        "pictures": float(len(screens)),
        "orders": float(run.confirmed),
        "jobs": float(run.jobs),
    }
    for name, values in samples.items():
        third = len(values) // 3
        result[name] = max(values)
        result[f"{name} growth"] = max(values[-third:]) / max(values[third:-third])
    return result


def levels_off(title: str, metric: str, unit: str, at_most: float) -> list[Row]:
    growth = "peak of the last third over the middle's"
    return [Row(title, metric, unit), Row(title, f"{metric} growth", growth, at_most=at_most)]


CASES = [
    Case(
        "soak",
        "Soak",
        {"Tickwell": soak},
        [
            Row("Subscribers", "pictures", "pictures right at the end"),
            Row("Durable subscription", "orders", "confirmed, and delivered in order"),
            Row("Queue", "jobs", "confirmed, and handled"),
            *levels_off("Memory", "memory", "MiB peak resident", 1.1),
            *levels_off("Open files", "files", "peak", 1.25),
            *levels_off("Disk", "disk", "MiB peak", 1.25),
        ],
        rounds=1,
        note="two reconnecting publishers of quotes, trades, books and deletes, and a feed on two "
        "lines; eight `image` subscribers that join, stall, conflate and reconnect, two with views "
        "and one from history; a durable that is away half of the time; a queue whose two workers "
        "come and go; and 50,000 messages a second with a subscriber that spills. Buffers are "
        "256 KiB, and history keeps 30 s.",
        by_default=False,
    )
]
