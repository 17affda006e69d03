"""A watchlist: the best prices of a few quotes or books, at most four times a second each.

python3 examples/watchlist.py nats://127.0.0.1:4222 md.demo.ALDER md.demo.ALDER.book
"""

import asyncio
import sys

import nats
from late_joiner import Picture
from nats.aio.client import Client

VIEW = "image,fields=wBidPrice+wAskPrice,depth=1,interval=250ms,latest,format=json,ack=dups_ok"


async def watch(client: Client, subject: str) -> None:
    # Each subscription has its own `start` and `loss`, and so a picture of its own.
    picture = Picture()
    subscription = await client.subscribe(f"$SUB.{VIEW}.{subject}")
    async for message in subscription.messages:
        picture.take(message)
        print(picture.line(subject) if subject in picture.fields else f"{subject} -", flush=True)
        if message.reply:
            await client.publish(message.reply)


async def main(url: str, *subjects: str) -> None:
    client = await nats.connect(url)
    await asyncio.gather(*(watch(client, subject) for subject in subjects))


asyncio.run(main(*sys.argv[1:]))
