// Joins a feed late, and keeps a picture of its quotes and books.
//
//     npm install @nats-io/transport-node
//     node examples/late_joiner.mjs nats://127.0.0.1:4222 'md.demo.>'
//
// Each change prints its subject's best prices, or with --json after the pattern all that is held.

import { connect } from "@nats-io/transport-node";

/**
 * Each subject's fields, and for each side the size at each price.
 * @type {Map<string, {fields: Record<string, unknown>, B: Map<number, number>, A: Map<number, number>}>}
 */
const picture = new Map();
/** @type {Set<string>} */
const suspect = new Set();
// Messages were dropped, and fresh images are on their way.
let mending = false;

/** @param {import("@nats-io/transport-node").Msg} message */
function apply(message) {
  const { subject, headers } = message;
  const { wPriceLevels = [], ...fields } = JSON.parse(message.string());
  if (["INITIAL", "BOOK_INITIAL", "DELETE"].includes(fields.MdMsgType)) {
    picture.delete(subject);
    if (headers?.get("Tickwell-Cache") === "suspect") suspect.add(subject);
    else if (headers?.get("Tickwell-Reason") !== "filter") suspect.delete(subject);
  }
  if (fields.MdMsgType === "DELETE") return;
  const held = picture.get(subject) ?? { fields: {}, B: new Map(), A: new Map() };
  picture.set(subject, held);
  Object.assign(held.fields, fields);
  for (const { wPlSide, wPlPrice, wPlSize } of wPriceLevels) {
    const side = wPlSide === "B" ? held.B : held.A;
    if (wPlSize === 0) side.delete(wPlPrice);
    else side.set(wPlPrice, wPlSize);
  }
}

/** @param {Record<string, string>} event */
function hear({ event, subject, reason }) {
  // A new start follows each reconnection.
  if (event === "start") [picture, suspect].forEach((all) => all.clear());
  if (["start", "loss", "mended"].includes(event)) mending = event === "loss";
  if (event === "suspect") suspect.add(subject);
  if (event === "ok") suspect.delete(subject);
  if (event === "refused") throw new Error(reason);
}

/** @param {string} subject */
function line(subject) {
  const held = picture.get(subject);
  if (!held) return undefined;
  const { fields, B, A } = held;
  const unsure = mending || suspect.has(subject);
  if (how === "--json") {
    return `${subject} ${JSON.stringify({ suspect: unsure, fields, B: [...B], A: [...A] })}`;
  }
  const bid = B.size ? [...B.keys()].reduce((a, b) => Math.max(a, b)) : fields.wBidPrice;
  const ask = A.size ? [...A.keys()].reduce((a, b) => Math.min(a, b)) : fields.wAskPrice;
  return `${subject} ${bid} / ${ask}${unsure ? " SUSPECT" : ""}`;
}

const [url = "nats://127.0.0.1:4222", pattern = "md.demo.>", how] = process.argv.slice(2);
const client = await connect({ servers: url });
// With acknowledgements a backlog waits at the broker, and not in this process's memory.
const options = "image,normal,format=json,ack=dups_ok";
for await (const message of client.subscribe(`$SUB.${options}.${pattern}`)) {
  if (message.subject === "$SUB.event") {
    const event = JSON.parse(message.string());
    hear(event);
    console.log(line(event.subject) ?? message.string());
  } else {
    apply(message);
    console.log(line(message.subject) ?? `${message.subject} deleted`);
  }
  if (message.reply) message.respond();
}
