"""Applying book updates and merging quotes in OpenMAMA's encodings, beside OpenMAMA itself."""

import gzip
import json
import os
import struct
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench import mama
from bench.case import Case, Figures, Row
from bench.lab import ROOT, Lab, recorded_feed
from bench.wire import Nats, SkipError, pub, require

Feed = Sequence[tuple[bytes, mama.Fields]]
"""Subjects and messages. A subject's first message is its image."""
Encode = Callable[[mama.Fields], bytes]

INITIAL, QUOTE, BOOK_INITIAL, BOOK_UPDATE = 1, 13, 16, 17
QUOTES = 20_000


def level(fields: dict[str, Any]) -> mama.Fields:
    return [
        (653, "PRICE", fields["wPlPrice"]),
        (654, "CHAR", fields["wPlSide"]),
        (652, "CHAR", fields["wPlAction"]),
        (655, "F64", fields["wPlSize"]),
    ]


@cache
def books() -> Feed:
    """The recorded books. An update of one level is flat, the form that OpenMAMDA reads fastest."""
    feed = []
    with gzip.open(recorded_feed()) as lines:
        for line in map(json.loads, lines):
            fields = line["fields"]
            if levels := [level(each) for each in fields.get("wPriceLevels", [])]:
                kind = BOOK_UPDATE if fields["MdMsgType"] == "BOOK_UPDATE" else BOOK_INITIAL
                flat = kind == BOOK_UPDATE and len(levels) == 1
                content: mama.Fields = levels[0] if flat else [(699, "VECTOR_MSG", levels)]
                head = [(1, "U8", kind), (10, "U32", fields["MdSeqNum"])]
                feed.append((f"md.{line['subject']}".encode(), [*head, *content]))
    return feed


@cache
def final_books() -> dict[str, Any]:
    expected = json.loads(recorded_feed().with_name("kraken-coinbase.expected.json").read_text())
    return {name: book["bids"] + book["asks"] for name, book in expected["books"].items()}


@cache
def quotes() -> Feed:
    """An image of 60 fields, with the quote's among them, and updates of 6."""

    def quote(kind: int, seq: int) -> mama.Fields:
        price, size = 100 + seq % 50 / 100, 100 * (1 + seq % 9)
        bid: mama.Fields = [(237, "PRICE", price), (238, "U32", size)]
        ask: mama.Fields = [(109, "PRICE", price + 0.01), (110, "U32", size)]
        return [(1, "U8", kind), (10, "U32", seq), *bid, *ask]

    first, others = quote(INITIAL, 1), [(fid, "F64", 1.5) for fid in range(9000, 9054)]
    image = [*first[:2], *others[:27], *first[2:], *others[27:]]
    return [(b"md.IBM", m) for m in (image, *(quote(QUOTE, seq) for seq in range(2, QUOTES + 1)))]


def image(client: Nats, subject: str) -> Any:
    reply = client.request(f"$GET.md.{subject}".encode(), b'{"format":"json"}')
    require(b"Tickwell-Cache: ok" in reply.headers, f"{subject} is not ok: {reply.headers!r}")
    return reply.json()


def check_books(client: Nats) -> None:
    for name, levels in final_books().items():
        held = [(each["wPlPrice"], each["wPlSize"]) for each in image(client, name)["wPriceLevels"]]
        require(held == [(each["price"], each["size"]) for each in levels], f"{name} is wrong")


def check_quote(client: Nats) -> None:
    held = image(client, "IBM")
    last = (QUOTES, quotes()[-1][1][2][2], len(quotes()[0][1]))
    require((held["MdSeqNum"], held["wBidPrice"], len(held)) == last, f"a wrong image: {held}")


def tickwell(
    feed: Callable[[], Feed], check: Callable[[Nats], None], encode: Encode, lab: Lab
) -> Figures:
    images: dict[bytes, bytes] = {}
    updates = []
    for subject, fields in feed():
        frame = pub(subject, encode(fields))
        if images.setdefault(subject, frame) is not frame:
            updates.append(frame)
    broker = lab.tickwell()
    client, stream = lab.connect(broker), b"".join(updates)
    spent = count = 0
    deadline = time.monotonic() + lab.seconds / 2
    while time.monotonic() < deadline:
        client.send(b"".join(images.values()))
        client.flush()
        before = broker.cpu_ns()
        client.send(stream)
        client.flush()
        spent, count = spent + broker.cpu_ns() - before, count + len(updates)
    check(client)
    return {"cpu": spent / count}


@cache
def peer_program(home: str) -> Path:
    """Where the peer is compiled to, once in each benchmark run."""
    program = ROOT / "target/bench" / f"openmama_peer-{Path(home).name}"
    program.unlink(missing_ok=True)
    return program


def openmama(mode: str, feed: Callable[[], Feed], proof: Callable[[], int], lab: Lab) -> Figures:
    home = os.environ.get("OPENMAMA_HOME", "")
    if not home:
        raise SkipError("`OPENMAMA_HOME` is not set")
    program = peer_program(home)
    if not program.exists():
        source, places = ROOT / "bench/openmama_peer.cpp", [f"-I{home}/include", f"-L{home}/lib"]
        libraries = [f"-l{name}" for name in ("mamdabook", "mamda", "mamacpp", "mama")]
        link = f"-Wl,-rpath-link,{home}/lib"
        lab.output("c++", "-O2", "-w", source, "-o", program, *places, *libraries, link)
    numbers: dict[bytes, int] = {}
    with (lab.folder / "records").open("wb") as records:
        for subject, fields in feed():
            number, payload = numbers.setdefault(subject, len(numbers)), mama.qpidmsg(fields)
            records.write(struct.pack("=II", number, len(payload)) + payload)
    (lab.folder / "mama.properties").touch()
    environment = ["env", f"LD_LIBRARY_PATH={home}/lib", "WOMBAT_PATH=."]
    arguments = [mode, "records", ROOT / "src/market/standard.dict", lab.seconds / 4]
    cpu, shown = lab.output(*environment, program, *arguments).partition("result ")[2].split()[:2]
    require(int(shown) == proof(), f"OpenMAMA ended with {shown}, not {proof()}")
    return {"cpu": float(cpu)}


def case(name: str, title: str, runs: Sequence[Any], recorded_omnm: int, note: str) -> Case:
    ours, theirs = runs
    unit, bound = "ns CPU per update", recorded_omnm / 2
    return Case(
        name,
        "Beside OpenMAMA",
        {
            "Tickwell": partial(ours, mama.qpidmsg),
            "OpenMAMA": theirs,
            "Tickwell, omnm": partial(ours, mama.omnm),
        },
        [
            Row(f"{title}, qpidmsg", "cpu", unit, peer="OpenMAMA", target=2),
            Row(f"{title}, omnm", "cpu", unit, ours="Tickwell, omnm", at_most=bound),
        ],
        note=f"{note} omnm is not measured again: its bound is half of {recorded_omnm:,} ns, "
        "recorded earlier for omnm 1.0.0 on a two-core AMD EPYC virtual machine.",
    )


CASES = [
    case(
        "openmama-books",
        "A book update of the recorded feed",
        [
            partial(tickwell, books, check_books),
            partial(openmama, "books", books, lambda: sum(map(len, final_books().values()))),
        ],
        1200,
        "Tickwell's figure is the whole broker's, from the socket to the cache; OpenMAMA's is "
        "its library's alone, decoding and applying. It needs `OPENMAMA_HOME` and a C++ compiler.",
    ),
    case(
        "openmama-merge",
        "6 fields merged into 60",
        [
            partial(tickwell, quotes, check_quote),
            partial(openmama, "merge", quotes, lambda: QUOTES),
        ],
        1400,
        "In the merge OpenMAMA does not decode: it runs `mamaMsg_applyMsg` on ready messages.",
    ),
]
