"""Runs the fuzz targets: `python3 fuzz/run.py [--seconds N] [--jobs N] [TARGET...]`.

It needs cargo-fuzz (`cargo install --locked cargo-fuzz`). There is no sanitizer, as no parser is
unsafe. An input that fails is kept under fuzz/artifacts/; make it a test beside its parser.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FUZZ = ROOT / "fuzz"
OPTIONS = ["--sanitizer=none", "--codegen-units=8"]


def read(path: str) -> bytes:
    return (ROOT / path).read_bytes()


def cases(name: str) -> list[Any]:
    return [json.loads(line) for line in read(f"tests/cases/{name}.jsonl").splitlines()]


def seeds() -> dict[str, list[bytes]]:
    """Good inputs to start from, by target."""
    messages = [json.dumps(case["messages"][-1]).encode() for case in cases("book-cases")[:60]]
    backup = read("tests/fixtures/data/0.1.0/images")
    payloads = [bytes.fromhex(case["hex"]) for case in cases("openmama/payloads")]
    conversations: dict[tuple[str, int], bytes] = defaultdict(bytes)
    for frame in cases("openmama/clients"):
        conversations[frame["conversation"], frame["connection"]] += bytes.fromhex(frame["hex"])
    return {
        "amqp": [*conversations.values(), *payloads],
        "backup": [backup],
        "binary": payloads,
        "bus": [
            b"1f ffffffffffff 0=1 1=2a",
            b'{"format":1,"answer":{"page":{"progress":[],"publishers":[1],"checksum":0}}}\n',
            b"NATS/1.0\r\nDesk: rates\r\n\r\n",
        ],
        "config": [
            b"[flow]\nPublishWait = 50\n[limits]\nmax_payload = '2MiB'\n"
            b"[cache.a]\nsubjects = ['a.>']\nlifetime = '5s'\n[vpn.b.bus]\nservers = ['nats://a:1']",
            b"mama.solace.cacheplugin.submsg_field_alg=merge\n",
            b"GLOBAL_DBQUANTA_SIZE_0 100\nCACHE_LOG_LEVEL WARN\n",
        ],
        "dictionary": [read("src/market/standard.dict")[:300]],
        "expression": [
            b"a - 1.5e3 * b > 0x1f OR NOT (c BETWEEN -1 AND 2L)",
            b"a NOT IN ('b', 'it''s') AND c LIKE '%d!__' ESCAPE '!' AND e IS NOT NULL",
        ],
        "connect": [b'{"verbose":false,"echo":null,"user":"ann","protocol":1}'],
        "headers": [b"NATS/1.0 503\r\nDelivery-Mode: persistent\r\nPayload-Version: 1\r\n\r\n"],
        "history": [read("tests/fixtures/history-1/00000001099511627777-1000000000.history")],
        # The records alone, without the file's header, their block's header and the end block.
        "image": [backup[21:-9]],
        "journal": [b"\xff" + bytes(12) + b"\1" + bytes(15) + b"\1" + bytes(19) + b"body\xff"],
        "json": [*messages, rb'{"a":[1,-2.5e3,null,true,{"b":"\u00e9\n"}]}'],
        "mplay": [read("tests/cases/openmama/sample.mplay")[:2000]],
        "bridge": [b"$MAMA.request.7._MD.NYSE", b"$MAMA.credit.7.512", b"$MAMA.reply.a%20b"],
        "nats": [b"PUB a.b 2\r\nhi\r\n", b"HPUB a r 2 3\r\nabc\r\n", b"SUB a q 1\r\nUNSUB 1 2\r\n"],
        "usage": [read("tests/fixtures/audit-1.jsonl")[:1500]],
        "options": [
            b"image,conflate,interval=1s,format=omnm.a.>",
            b"durable=d,ack=each,window=9.*",
        ],
        "recording": [b'{"subject":"md.A","fields":{"wBidPrice":1.5}}\r\n\n'],
    }


def run(target: str, seconds: int) -> bool:
    corpus = FUZZ / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    artifacts = FUZZ / "artifacts"
    artifacts.mkdir(exist_ok=True)
    flags = [f"-max_total_time={seconds}", "-timeout=25", f"-artifact_prefix={artifacts}/{target}-"]
    program = next(FUZZ.glob(f"target/*/release/{target}"))
    done = subprocess.run([program, corpus, *flags], capture_output=True, check=False)
    log = done.stderr.decode(errors="replace")
    summary = re.search(r"Done \d+ runs in \d+ second", log)
    sys.stdout.write(f"{target}: {summary[0] + 's' if summary else log[-3000:]}\n")
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("targets", nargs="*", default=list(seeds()))
    arguments = parser.parse_args()
    subprocess.run(["cargo", "fuzz", "build", *OPTIONS], cwd=ROOT, check=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = list(pool.map(lambda target: run(target, arguments.seconds), arguments.targets))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
