// The core protocol and the broker's requests through the JavaScript client. Prints what it saw.

import { connect, headers } from "@nats-io/transport-node";

const client = await connect({ servers: process.argv[2] });
const timeout = 60_000;
const seen = {};

function header(name, value) {
  const all = headers();
  all.set(name, value);
  return all;
}

function subscribe(subject) {
  const messages = client.subscribe(subject)[Symbol.asyncIterator]();
  return async () => (await messages.next()).value;
}

const plain = subscribe("core.*");
client.publish("core.a", Uint8Array.of(0, 255, 13, 10), { headers: header("Key", "value") });
const message = await plain();
seen.message = [message.subject, message.headers.get("Key"), [...message.data]];

const callback = (_, request) => request.respond(request.string().toUpperCase());
client.subscribe("service", { queue: "workers", callback });
seen.reply = (await client.request("service", "hello", { timeout })).string();
seen.no_responders = await client.request("nobody", "", { timeout }).catch((e) => e.isNoResponders());

client.publish("md.A", '{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":1.5}');
client.publish("md.A", '{"MdMsgType":"QUOTE","MdSeqNum":2,"wAskPrice":2.5}');
const image = await client.request("$GET.md.A", "", { timeout });
seen.image = [image.headers.get("Tickwell-Cache"), image.json()];

const durable = subscribe("$SUB.durable=desk.orders.>");
await durable();
const persistent = { timeout, headers: header("Delivery-Mode", "persistent") };
const stored = await client.request("orders.1", "buy", persistent);
seen.persistent = [stored.json(), (await durable()).string()];

console.log(JSON.stringify(seen));
await client.close();
