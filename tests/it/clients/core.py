"""The core protocol and the broker's requests through nats-py. Prints what it saw, as JSON."""

import asyncio
import json
import sys

import nats
from nats.errors import NoRespondersError


async def main(url):
    client = await nats.connect(url)
    seen = {}

    plain = await client.subscribe("core.*")
    await client.publish("core.a", b"\x00\xff\r\n", headers={"Key": "value"})
    message = await plain.next_msg(60)
    seen["message"] = [message.subject, message.headers["Key"], list(message.data)]

    async def echo(request):
        await request.respond(request.data.upper())

    await client.subscribe("service", queue="workers", cb=echo)
    seen["reply"] = (await client.request("service", b"hello", 60)).data.decode()
    try:
        await client.request("nobody", b"", 60)
    except NoRespondersError:
        seen["no_responders"] = True

    await client.publish("md.A", b'{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":1.5}')
    await client.publish("md.A", b'{"MdMsgType":"QUOTE","MdSeqNum":2,"wAskPrice":2.5}')
    image = await client.request("$GET.md.A", b"", 60)
    seen["image"] = [image.headers["Tickwell-Cache"], json.loads(image.data)]

    durable = await client.subscribe("$SUB.durable=desk.orders.>")
    await durable.next_msg(60)
    stored = await client.request("orders.1", b"buy", 60, headers={"Delivery-Mode": "persistent"})
    seen["persistent"] = [json.loads(stored.data), (await durable.next_msg(60)).data.decode()]

    print(json.dumps(seen))
    await client.close()


asyncio.run(main(sys.argv[1]))
