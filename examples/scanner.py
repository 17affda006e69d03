"""A scanner: prints the subjects that meet a condition, whenever that list changes.

python3 examples/scanner.py nats://127.0.0.1:4222 'md.demo.*' 'wAskPrice - wBidPrice > 0.02'
"""

import asyncio
import sys
from urllib.parse import quote

import nats
from late_joiner import Picture


async def main(url: str, pattern: str, condition: str) -> None:
    client = await nats.connect(url)
    # A dot would end the options, and `quote` leaves dots alone.
    where = quote(condition, safe="").replace(".", "%2E")
    # One field that seldom changes: this screen needs only the comings and goings.
    view = f"image,where={where},fields=wSymbol,format=json,ack=dups_ok"
    subscription = await client.subscribe(f"$SUB.{view}.{pattern}")
    picture = Picture()
    shown = None
    async for message in subscription.messages:
        picture.take(message)
        # A suspect subject may belong on the list, whether it is on it or not.
        unsure = ["all"] if picture.mending else sorted(picture.suspect)
        line = f"matching: {' '.join(sorted(picture.fields))}; unsure: {' '.join(unsure)}"
        if line != shown:
            print(line, flush=True)
            shown = line
        if message.reply:
            await client.publish(message.reply)


asyncio.run(main(*sys.argv[1:]))
