"""Each load at its usual size and at ten times that."""

import selectors
import time
from collections.abc import Callable, Mapping, Sequence

from bench import quotes
from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab, checked, recorded_feed
from bench.loads import Run, Start, figures, loadgen, merged_quotes, quote_options
from bench.wire import Nats, require

SECTION = "Growth at ten times the size"
WATCH_LIST = 20


def grown(
    name: str,
    title: str,
    sizes: tuple[str, str],
    run: Callable[[int], Run],
    metrics: Sequence[tuple[str, str]] = (("cpu", CPU),),
    note: str = "",
    peer: Run | None = None,
    floor: Run | None = None,
    at_most: Mapping[str, float] | None = None,
    rounds: int = 2,
) -> Case:
    """`run` takes the scale, 1 or 10. `peer` and `floor` are at the usual size.

    `at_most` bounds, by metric, the large run's multiple of the usual one.
    """
    usual, large = sizes
    bounds = at_most or {}
    rows = [
        Row(f"{title}: {large}", metric, unit, large, base=usual, at_most=bounds.get(metric))
        for metric, unit in metrics
    ]
    runs = {usual: run(1), large: run(10)}
    if floor:
        runs["relay"] = floor
    if peer:
        runs["nats-server"] = peer
        relay = "relay" if floor else None
        rows.insert(0, Row(f"{title}: {usual}", "cpu", CPU, usual, "nats-server", floor=relay))
    return Case(name, SECTION, runs, rows, rounds=rounds, note=note)


def book_feed(scale: int) -> Run:
    def run(lab: Lab) -> Figures:
        feed = {"feed": "recorded", "file": recorded_feed(), "copies": scale}
        return figures(lab.loadgen(lab.tickwell(), **feed, check_cache=True))

    return run


def image_subscribers(scale: int) -> Run:
    return merged_quotes(1000, subs=5 * scale, options="image")


def publishers(start: Start, count: int) -> Run:
    def run(lab: Lab) -> Figures:
        server = start(lab)
        before = server.cpu_ns()
        loads = [lab.start_loadgen(server, prefix=f"load{n}") for n in range(count)]
        delivered = sum(checked(load)["delivered"] for load in loads)
        return {"cpu": (server.cpu_ns() - before) / delivered}

    return run


def many_subjects(scale: int) -> Run:
    subjects = 100_000 * scale
    return merged_quotes(subjects, count=5 * subjects, secs=120)


def read_until_joined(screens: Sequence[Nats]) -> None:
    """Only collects bytes, so that Python adds little to the time."""
    with selectors.DefaultSelector() as waiting:
        for screen in screens:
            waiting.register(screen.socket, selectors.EVENT_READ, screen)
        while waiting.get_map():
            ready = waiting.select(60)
            require(ready, "a joiner did not get its images")
            for key, _ in ready:
                key.data.fill()
                if key.data.buffer.count(b"end-of-images") == WATCH_LIST:
                    waiting.unregister(key.fileobj)


def follow(screen: Nats, last_number: int) -> None:
    """Requires of each subject one image, and then every update up to the last."""
    numbers: dict[bytes, int] = {}
    while len(numbers) < WATCH_LIST or min(numbers.values()) < last_number:
        message = screen.message()
        if message.subject != b"$SUB.event":
            fields, before = message.json(), numbers.get(message.subject)
            number = numbers[message.subject] = fields["MdSeqNum"]
            is_image = quotes.OK in message.headers and len(fields) == 40
            require(is_image if before is None else number == before + 1, "a gap or a repeat")


def the_open(scale: int) -> Run:
    def run(lab: Lab) -> Figures:
        broker, subjects, rate, seconds = lab.tickwell(), 10_000, 20_000, 3
        screens = [lab.connect(broker) for _ in range(100 * scale)]
        last = lab.connect(broker)
        last.subscribe(b"md.S%d" % (subjects - 1))
        options = quote_options(subjects) | {"rate": rate, "secs": seconds}
        feed = lab.start_loadgen(broker, **options)
        last.message()
        began = time.monotonic()
        for index, screen in enumerate(screens):
            watched = [(index * 7 + n * 499) % subjects for n in range(WATCH_LIST)]
            screen.send(b"".join(b"SUB $SUB.image.md.S%d %d\r\n" % (n, n) for n in watched))
        read_until_joined(screens)
        took = time.monotonic() - began
        report = checked(feed)
        for screen in screens:
            follow(screen, rate * seconds // subjects)
        return {"join": took * 1000, "p99": report["p99_us"] / 1000}

    return run


CASES = [
    grown(
        "book-feed",
        "Recorded book feed",
        ("40 subjects", "400 subjects"),
        book_feed,
        note="30 s of Kraken and Coinbase, flat out and repeated.",
    ),
    grown(
        "image-subscribers",
        "Quotes to `image` subscribers",
        ("5 subscribers", "50 subscribers"),
        image_subscribers,
        note="1,000 subjects. nats-server's subscribers are plain.",
        peer=loadgen(Lab.nats_server, subs=5, **quote_options(1000)),
        floor=loadgen(Lab.relay, subs=5, **quote_options(1000)),
    ),
    grown(
        "publishers",
        "Several publishers",
        ("2 publishers", "20 publishers"),
        lambda scale: publishers(Lab.tickwell, 2 * scale),
        note="each has its own subject and subscriber; the relay has one.",
        peer=publishers(Lab.nats_server, 2),
        floor=loadgen(Lab.relay),
    ),
    grown(
        "million-subjects",
        "An image and 4 quotes each",
        ("100,000 subjects", "1,000,000 subjects"),
        many_subjects,
        [("cpu", CPU), ("memory", "MiB more resident")],
    ),
    grown(
        "the-open",
        "Joining at once",
        ("100 subscribers", "1,000 subscribers"),
        the_open,
        [("join", "ms until all have their images"), ("p99", "ms p99 of the feed meanwhile")],
        note="each subscriber joins 20 of 10,000 subjects with `image` while 20,000 quotes a "
        "second flow, and must then get every update.",
        at_most={"join": 10, "p99": 2},
        rounds=3,
    ),
]
