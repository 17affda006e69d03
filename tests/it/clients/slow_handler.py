"""An application that sleeps in its handler while more arrives than nats-py would hold for it.

It wakes once the file named by its third argument exists, and then prints what it got.
"""

import asyncio
import json
import sys
from pathlib import Path

import nats


async def main(url, total, published):
    seen = {"in_order": 0, "out_of_order": 0, "errors": 0, "events": []}
    done = asyncio.Event()

    async def on_error(_):
        seen["errors"] += 1

    async def handle(message):
        if message.subject == "$SUB.event":
            seen["events"].append(json.loads(message.data)["event"])
            print("subscribed", file=sys.stderr, flush=True)
            return
        number = int(message.data)
        while number == 0 and not Path(published).exists():
            await asyncio.sleep(0.05)
        if number % 5000 == 0:
            await asyncio.sleep(0.01)
        seen["in_order" if number == seen["in_order"] else "out_of_order"] += 1
        if message.reply:
            await client.publish(message.reply)
        if number == int(total) - 1:
            done.set()

    client = await nats.connect(url, error_cb=on_error)
    await client.subscribe("$SUB.ack=dups_ok.load", cb=handle)
    await done.wait()
    print(json.dumps(seen))
    await client.close()


asyncio.run(main(*sys.argv[1:]))
