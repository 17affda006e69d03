"""Runs the script that its first argument names, with a sleep before each message that it sends."""

import asyncio
import runpy
import sys

from nats.aio.client import Client

publish = Client.publish


async def publish_slowly(*args, **options):
    await asyncio.sleep(0.01)
    await publish(*args, **options)


Client.publish = publish_slowly
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
