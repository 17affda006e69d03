"""The conversation of core.py through nats-core. Prints what it saw, as JSON."""

import asyncio
import json
import sys

from nats.client import connect
from nats.client.errors import NoRespondersError


async def main(url):
    client = await connect(url, timeout=60)
    seen = {}

    plain = await client.subscribe("core.*")
    await client.publish("core.a", b"\x00\xff\r\n", headers={"Key": "value"})
    message = await plain.next(60)
    seen["message"] = [message.subject, message.headers.get("Key"), list(message.data)]

    service = await client.subscribe("service", queue="workers")
    asking = asyncio.create_task(client.request("service", b"hello", timeout=60))
    request = await service.next(60)
    await client.publish(request.reply, request.data.upper())
    seen["reply"] = (await asking).data.decode()
    try:
        await client.request("nobody", b"", timeout=60)
    except NoRespondersError:
        seen["no_responders"] = True

    await client.publish("md.A", b'{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":1.5}')
    await client.publish("md.A", b'{"MdMsgType":"QUOTE","MdSeqNum":2,"wAskPrice":2.5}')
    image = await client.request("$GET.md.A", b"", timeout=60)
    seen["image"] = [image.headers.get("Tickwell-Cache"), json.loads(image.data)]

    durable = await client.subscribe("$SUB.durable=desk.orders.>")
    await durable.next(60)
    persistent = {"Delivery-Mode": "persistent"}
    stored = await client.request("orders.1", b"buy", timeout=60, headers=persistent)
    seen["persistent"] = [json.loads(stored.data), (await durable.next(60)).data.decode()]

    print(json.dumps(seen))
    await client.close()


asyncio.run(main(sys.argv[1]))
