"""What views cost the broker, and what they save a subscriber."""

import gzip
from collections.abc import Callable, Sequence
from itertools import islice
from urllib.parse import quote

from bench import quotes
from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab, Process, recorded_feed
from bench.loads import Run, pumped, quote_options
from bench.wire import Batch, Message, Nats, pub, require

SECTION = "Views"
FILTERS = 1000
END = pub(b"md.END", b'{"MdMsgType":"INITIAL","wBidSize":1}')


def join(lab: Lab, broker: Process, subject: bytes) -> Nats:
    client = lab.connect(broker)
    client.subscribe(subject)
    while b"end-of-images" not in (event := client.message()).payload:
        require(b"refused" not in event.payload, f"{subject!r}: {event.payload!r}")
    return client


def until_end(reader: Nats) -> list[Message]:
    heard = [reader.message()]
    while heard[-1].subject != b"md.END":
        heard.append(reader.message())
    return heard


def rehearse(feed: Nats, readers: Sequence[Nats], frames: bytes) -> tuple[Batch, list[Message]]:
    """Publishes frames once. Returns a batch that requires the same deliveries each later time."""
    feed.send(frames + END)
    heard = until_end(readers[0])
    expected = b"".join(message.raw for message in heard)
    for reader in readers[1:]:
        reader.expect(expected)
    return Batch(frames + END, [(reader, expected) for reader in readers]), heard[:-1]


def shared(options: bytes) -> Run:
    """100 subscribers with the same options, on 100 subjects."""

    def run(lab: Lab) -> Figures:
        broker = lab.tickwell()
        feed = lab.connect(broker)
        readers = [join(lab, broker, b"$SUB.%b.md.>" % options) for _ in range(100)]
        batches = []
        for turns in (range(start, start + 4) for start in range(0, 100, 4)):
            sent = [
                (subject, quotes.update(number, turn) if turn else quotes.image(number))
                for turn in turns
                for number, subject in enumerate(quotes.subjects(100))
            ]
            frames = b"".join(pub(subject, quotes.encode(fields)) for subject, fields in sent)
            batch, heard = rehearse(feed, readers, frames)
            bids = [message.json()["wBidPrice"] for message in heard]
            require(bids == [fields["wBidPrice"] for _, fields in sent], "a price is wrong")
            batches.append(batch)
        return pumped(lab, broker, feed, batches, 100 * 100 * len(readers), ahead=4)

    return run


def touched(number: int) -> str:
    """Conditions on what every update changes."""
    return [
        f"wBidPrice > {200 + number / 100}",
        f"wBidSize >= {2000 + number} AND wAskPrice > 100.5",
        f"wAskPrice - wBidPrice > {1 + number / 1000}",
        f"wAskSize BETWEEN {1000 + number} AND 5000",
    ][number % 4]


def untouched(number: int) -> str:
    """Conditions of the same shapes, on what no update changes."""
    return [
        f"wPrice1 > {200 + number / 100}",
        f"wVolume2 >= {3000 + number} AND wPrice4 > 100.5",
        f"wPrice4 - wPrice1 > {4 + number / 1000}",
        f"wVolume5 BETWEEN {1000 + number} AND 4000",
    ][number % 4]


MATCHES_ALL = {
    "MdMsgType": "INITIAL",
    **{"wBidPrice": 300, "wAskPrice": 400, "wBidSize": 5000, "wAskSize": 4000},
    **{"wPrice1": 300, "wPrice4": 400, "wVolume2": 5000, "wVolume5": 4000},
}


def filtered(condition: Callable[[int], str], count: int = FILTERS, prefix: bytes = b"md") -> Run:
    """Quotes on 10,000 subjects, none of which meets any of `count` conditions on `prefix.>`."""

    def run(lab: Lab) -> Figures:
        broker = lab.tickwell("[cache.md]\nsubjects = ['md.>', 'other.>']")
        scanner = lab.connect(broker)
        for number in range(count):
            where = quote(condition(number), safe="").replace(".", "%2E").encode()
            scanner.send(b"SUB $SUB.image,where=%b.%b.> %d\r\n" % (where, prefix, number))
        events = [scanner.message().json()["event"] for _ in range(2 * count)]
        require(events.count("end-of-images") == count, "a filter was refused")
        report = lab.loadgen(broker, **quote_options(10_000), subs=0)
        require(report["sent"] > 30_000, "too few of the messages were updates")
        scanner.send(pub(prefix + b".ALL", quotes.encode(MATCHES_ALL)))
        found = [scanner.message() for _ in range(count)]
        require(all(one.subject.endswith(b".ALL") for one in found), "a filter let a quote through")
        return {"cpu": report["server_cpu_ns"], "each": report["server_cpu_ns"] / FILTERS}

    return run


def bids(msg_type: str, *levels: tuple[int, int]) -> bytes:
    """Levels by their distance from the best, with their sizes. A size of 0 deletes."""
    vector = [{"wPlPrice": 200_000 - rank, "wPlSize": size} for rank, size in levels]
    return pub(b"md.BOOK", quotes.encode({"MdMsgType": msg_type, "wPriceLevels": vector}))


def top_five(levels: int) -> Run:
    """Half the updates take one of the best levels away or put it back, and half lie deep."""

    def run(lab: Lab) -> Figures:
        broker = lab.tickwell()
        feed = lab.connect(broker)
        feed.send(bids("BOOK_INITIAL", *((rank, 1) for rank in range(levels))))
        feed.flush()
        reader = join(lab, broker, b"$SUB.image,depth=5.md.>")
        batches = []
        for start in range(0, 2000, 100):
            frames = b"".join(
                bids("BOOK_UPDATE", (rank, size))
                for turn in range(start, start + 100)
                for rank in (turn % 5, 10 + turn * 7919 % (levels - 10))
                for size in (0, 1)
            )
            batch, heard = rehearse(feed, [reader], frames)
            counts = [len(message.json()["wPriceLevels"]) for message in heard]
            require(counts == [2] * 200, "a level did not make way for another")
            batches.append(batch)
        return pumped(lab, broker, feed, batches, 8000)

    return run


def conflated_books(lab: Lab) -> Figures:
    """The bytes that three subscribers get of the same ten seconds."""
    with gzip.open(recorded_feed(), "rt") as lines:
        file = lab.write(".jsonl", "".join(islice(lines, 4700)))
    broker = lab.tickwell("[cache.md]\nsubjects = ['COINBASE_BOOK.>']")
    options = {
        "unconflated": b"image,normal",
        "conflated": b"image,normal,interval=250ms",
        "top": b"image,depth=5,interval=250ms",
    }
    readers = {
        name: join(lab, broker, b"$SUB.%b.COINBASE_BOOK.>" % view) for name, view in options.items()
    }
    lab.output(lab.binary, "replay", "--rate=470", "--server", broker.url, file)
    # An update that waits out an interval is sent after all that were waiting before it.
    level = b'"wPriceLevels":[{"wPlPrice":1,"wPlSize":%d}]'
    for size, kind in enumerate([b"INITIAL", b"UPDATE", b"UPDATE"], 1):
        payload = b'{"MdMsgType":"BOOK_%b",%b}' % (kind, level % size)
        readers["top"].send(pub(b"COINBASE_BOOK.END", payload))
    sizes = dict.fromkeys(readers, 0.0)
    for name, reader in readers.items():
        while not (
            (message := reader.message()).subject.endswith(b".END")
            and b'"wPlSize":3' in message.payload
        ):
            sizes[name] += len(message.raw) / 1e6
    return {**sizes, "ratio": sizes["conflated"] / sizes["unconflated"]}


EACH = "ns CPU per expression and update"
BOOKS = "Recorded Coinbase books"

CASES = [
    Case(
        "views-shared",
        SECTION,
        {
            "Tickwell": shared(b"image,fields=wBidPrice+wAskPrice,where=wBidSize>0"),
            "normal": shared(b"image,normal"),
            "plain image": shared(b"image"),
        },
        [
            Row(
                "100 subscribers, one view of two fields",
                "cpu",
                CPU,
                base="plain image",
                at_most=1.5,
            ),
            Row("100 subscribers, `normal`", "cpu", CPU, "normal", base="plain image", at_most=1.5),
        ],
        rounds=2,
    ),
    Case(
        "views-filters",
        SECTION,
        {"Tickwell": filtered(touched), "untouched": filtered(untouched)},
        [
            Row("1,000 `where` expressions on 10,000 subjects", "each", EACH, at_most=50),
            Row(
                "The same, on fields that stay",
                "each",
                EACH,
                "untouched",
                base="Tickwell",
                at_most=1,
            ),
        ],
        rounds=1,
        note="the whole broker's time, divided by 1,000. No quote matches, so none is sent.",
    ),
    Case(
        "views-elsewhere",
        SECTION,
        {"Tickwell": filtered(touched, prefix=b"other"), "no views": filtered(touched, count=0)},
        [
            Row(
                "Quotes, beside 1,000 views of other subjects",
                "cpu",
                "ns CPU per update",
                base="no views",
                at_most=1.1,
            )
        ],
        rounds=2,
    ),
    Case(
        "views-depth",
        SECTION,
        {"Tickwell": top_five(100_000), "1,000 levels": top_five(1000)},
        [
            Row(
                "`depth=5` of 100,000 levels",
                "cpu",
                "ns CPU per update",
                base="1,000 levels",
                at_most=2,
            )
        ],
        rounds=2,
    ),
    Case(
        "views-conflation",
        SECTION,
        {"Tickwell": conflated_books},
        [
            Row(f"{BOOKS}, `normal`", "unconflated", "MB"),
            Row(f"{BOOKS}, `normal,interval=250ms`", "conflated", "MB"),
            Row(f"{BOOKS}, conflated over unconflated", "ratio", "×", at_most=1),
            Row(f"{BOOKS}, `depth=5,interval=250ms`", "top", "MB"),
        ],
        rounds=1,
        note="the feed's first 4,700 lines, at 470 a second.",
    ),
]
