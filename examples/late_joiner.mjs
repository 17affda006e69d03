// Joins a feed late: each quote's image, then every update, merged into a picture.
//
//     npm install @nats-io/transport-node
//     node examples/late_joiner.mjs nats://127.0.0.1:4222 'md.demo.*'

import { connect } from "@nats-io/transport-node";

const [url = "nats://127.0.0.1:4222", pattern = "md.demo.*"] = process.argv.slice(2);
const client = await connect({ servers: url });
/** @type {Map<string, Record<string, unknown>>} */
const quotes = new Map();

// With acknowledgements a backlog waits at the broker, and not in this process's memory.
for await (const message of client.subscribe(`$SUB.image,format=json,ack=dups_ok.${pattern}`)) {
  const { subject } = message;
  const fields = JSON.parse(message.string());
  if (subject === "$SUB.event") {
    // A new start follows each reconnection. A screen would also show `suspect` and `ok`.
    if (fields.event === "start") quotes.clear();
    console.log(message.string());
    continue;
  }
  if (["INITIAL", "RECAP", "SNAPSHOT", "DELETE"].includes(fields.MdMsgType)) quotes.delete(subject);
  if (fields.MdMsgType === "DELETE") {
    console.log(`${subject} deleted`);
  } else {
    const quote = { ...quotes.get(subject), ...fields };
    quotes.set(subject, quote);
    console.log(`${subject} ${quote.wBidPrice} / ${quote.wAskPrice}`);
  }
  if (message.reply) message.respond();
}
