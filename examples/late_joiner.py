"""Joins a feed late: each quote's image, then every update, merged into a picture.

pip install nats-py
python3 examples/late_joiner.py nats://127.0.0.1:4222 'md.demo.*'
"""

import asyncio
import json
import sys

import nats


async def main(url: str = "nats://127.0.0.1:4222", pattern: str = "md.demo.*") -> None:
    client = await nats.connect(url)
    # With acknowledgements a backlog waits at the broker, and the library drops nothing.
    subscription = await client.subscribe(f"$SUB.image,format=json,ack=dups_ok.{pattern}")
    quotes: dict[str, dict[str, object]] = {}
    async for message in subscription.messages:
        subject, fields = message.subject, json.loads(message.data)
        if subject == "$SUB.event":
            # A new start follows each reconnection. A screen would also show `suspect` and `ok`.
            if fields["event"] == "start":
                quotes.clear()
            print(message.data.decode(), flush=True)
            continue
        kind = fields.get("MdMsgType")
        if kind in ("INITIAL", "RECAP", "SNAPSHOT", "DELETE"):
            quotes.pop(subject, None)
        if kind == "DELETE":
            print(subject, "deleted", flush=True)
        else:
            quote = quotes.setdefault(subject, {})
            quote.update(fields)
            print(subject, quote.get("wBidPrice"), "/", quote.get("wAskPrice"), flush=True)
        if message.reply:
            await client.publish(message.reply)


asyncio.run(main(*sys.argv[1:]))
