"""The cache: merging quotes, serving images and holding them."""

import json
from collections.abc import Sequence

from bench import quotes
from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab, Process
from bench.loads import loadgen, merged_quotes, pumped, quote_options
from bench.wire import Batch, Nats, Stream, pub, pump, require, resp

SUBJECTS = quotes.subjects(10_000)
BATCH = 250


def hset(key: bytes, fields: quotes.Fields) -> bytes:
    return resp(b"HSET", key, *(str(word).encode() for pair in fields.items() for word in pair))


def fill_redis(client: Stream, count: int) -> None:
    commands = [hset(key, quotes.image(n)) for n, key in enumerate(quotes.subjects(count))]
    starts = range(0, count, BATCH)
    replies = [(client, b":40\r\n" * BATCH)]
    pump(client, [Batch(b"".join(commands[at : at + BATCH]), replies) for at in starts], 0)


def redis_quotes(lab: Lab) -> Figures:
    server = lab.redis()
    publisher, subscriber = lab.stream(server.port), lab.stream(server.port)
    fill_redis(publisher, len(SUBJECTS))
    subscriber.send(resp(b"PSUBSCRIBE", b"md.*"))
    subscriber.expect(b"*3\r\n$10\r\npsubscribe\r\n$4\r\nmd.*\r\n:1\r\n")
    batches, total = [], 2 * len(SUBJECTS)
    for start in range(0, total, BATCH):
        sent = heard = b""
        for number in range(start, start + BATCH):
            turn, index = divmod(number, len(SUBJECTS))
            key, fields = SUBJECTS[index], quotes.update(number, turn + 1)
            payload = quotes.encode(fields)
            sent += hset(key, dict(list(fields.items())[:6])) + resp(b"PUBLISH", key, payload)
            heard += resp(b"pmessage", b"md.*", key, payload)
        batches.append(Batch(sent, [(publisher, b":0\r\n:1\r\n" * BATCH), (subscriber, heard)]))
    return pumped(lab, server, publisher, batches, total)


def redis_memory(lab: Lab) -> Figures:
    server = lab.redis()
    before = server.rss_mib()
    fill_redis(lab.stream(server.port), 100_000)
    return {"memory": server.rss_mib() - before}


def gets(lab: Lab, server: Process, client: Nats, requests: Sequence[bytes]) -> Figures:
    """Reads each image once with care, and from then on requires the same bytes."""
    batches, inbox = [], client.reply_subject()
    for start in range(0, len(requests), BATCH):
        sent = b"".join(pub(subject, reply=inbox) for subject in requests[start : start + BATCH])
        client.send(sent)
        replies = [client.message() for _ in range(BATCH)]
        for number, reply in enumerate(replies, start):
            require(reply.payload and reply.json() == quotes.image(number), "a wrong image")
        batches.append(Batch(sent, [(client, b"".join(reply.raw for reply in replies))]))
    return pumped(lab, server, client, batches, len(requests), ahead=4)


def publish_images(client: Nats, prefix: bytes) -> None:
    images = (pub(prefix + key, quotes.encode(quotes.image(n))) for n, key in enumerate(SUBJECTS))
    client.send(b"".join(images))


def tickwell_gets(lab: Lab) -> Figures:
    broker = lab.tickwell()
    client = lab.connect(broker)
    publish_images(client, b"")
    return gets(lab, broker, client, [b"$GET." + subject for subject in SUBJECTS])


def kv_gets(lab: Lab) -> Figures:
    server = lab.nats_server("", "-js", "-sd", ".")
    client = lab.connect(server)
    bucket = {"name": "KV_q", "subjects": ["$KV.q.>"], "max_msgs_per_subject": 1}
    config = json.dumps(bucket | {"allow_direct": True}).encode()
    made = client.request(b"$JS.API.STREAM.CREATE.KV_q", config).json()
    require("error" not in made, f"no bucket: {made}")
    publish_images(client, b"$KV.q.")
    require("seq" in client.request(b"$KV.q.last").json(), "the puts were not stored")
    direct = b"$JS.API.DIRECT.GET.KV_q.$KV.q."
    return gets(lab, server, client, [direct + subject for subject in SUBJECTS])


QUOTES = "JSON quotes on 10,000 subjects, merged"
MEMORY = "100,000 images of 40 fields"

CASES = [
    Case(
        "quotes",
        "Targets",
        {
            "Tickwell": merged_quotes(10_000),
            "nats-server": loadgen(Lab.nats_server, **quote_options(10_000)),
            "Redis": redis_quotes,
            "relay": loadgen(Lab.relay, **quote_options(10_000)),
        },
        [
            Row(QUOTES, "cpu", CPU, peer="nats-server", target=3, floor="relay"),
            Row(QUOTES, "cpu", CPU, peer="Redis"),
        ],
        note="Tickwell forwards and merges, and `$GET` must then show each subject's last update "
        "as `ok`. nats-server only forwards. Redis gets an HSET of 6 fields and a PUBLISH.",
    ),
    Case(
        "get",
        "Targets",
        {"Tickwell": tickwell_gets, "NATS KV": kv_gets},
        [Row("$GET of a 40-field image", "cpu", "ns CPU per reply", peer="NATS KV", target=4)],
        note="10,000 images, 1,000 requests in flight. The peer is a direct get from file storage.",
    ),
    Case(
        "memory",
        "Targets",
        {"Tickwell": merged_quotes(100_000, count=100_000, secs=60), "Redis": redis_memory},
        [
            Row(MEMORY, "memory", "MiB more resident", peer="Redis", target=1),
            Row(MEMORY, "memory", "MiB more resident", at_most=90),
        ],
        rounds=2,
    ),
]
