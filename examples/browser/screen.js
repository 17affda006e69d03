// A watchlist and a ladder in a page on its own origin, through the stock NATS client and views.
//
//     tickwell serve --demo --set listen.http_origins=http://127.0.0.1:8000
//     npm install @nats-io/nats-core esbuild
//     cd examples/browser
//     npx esbuild screen.js --bundle --format=esm --outdir=bundle --servedir=. --serve=127.0.0.1:8000

import { wsconnect } from "@nats-io/nats-core";

// With `full` each message is a whole image, so the page merges nothing. With `interval` it gets
// at most four a second of a subject, and with `ack` a tab that sleeps has no backlog to work off.
const OPTIONS = "full,format=json,interval=250ms,latest,ack=dups_ok";

/** @typedef {Record<string, any>} Image */

/** One subscription, shown in one table. */
class Panel {
  /** @type {Map<string, Image>} */
  #images = new Map();
  /** @type {Set<string>} */
  #suspect = new Set();
  #isWhole = false;
  #body;
  #rowsOf;

  /**
   * @param {string} table
   * @param {(subject: string, image: Image) => unknown[][]} rowsOf
   */
  constructor(table, rowsOf) {
    this.#body = /** @type {HTMLElement} */ (document.querySelector(`${table} tbody`));
    this.#rowsOf = rowsOf;
  }

  /** @param {import("@nats-io/nats-core").Subscription} subscription */
  async follow(subscription) {
    for await (const message of subscription) {
      if (message.subject === "$SUB.event") this.#hear(message.json());
      else this.#take(message);
      this.#draw();
      if (message.reply) message.respond();
    }
  }

  /** For when the connection is lost. A new `start` follows the next one. */
  distrust() {
    this.#isWhole = false;
    this.#draw();
  }

  /** @param {Record<string, string>} event */
  #hear({ event, subject, reason }) {
    if (event === "start") [this.#images, this.#suspect].forEach((all) => all.clear());
    if (event === "start" || event === "loss") this.#isWhole = false;
    if (event === "end-of-images" || event === "mended") this.#isWhole = true;
    if (event === "suspect") this.#suspect.add(subject);
    if (event === "ok") this.#suspect.delete(subject);
    if (event === "refused") throw new Error(reason);
  }

  /** @param {import("@nats-io/nats-core").Msg} message */
  #take(message) {
    /** @type {Image} */
    const image = message.json();
    if (image.MdMsgType === "DELETE") this.#images.delete(message.subject);
    else this.#images.set(message.subject, image);
    if (message.headers?.get("Tickwell-Cache") === "suspect") this.#suspect.add(message.subject);
    else this.#suspect.delete(message.subject);
  }

  #draw() {
    const sorted = [...this.#images].sort(([one], [other]) => one.localeCompare(other));
    const rows = sorted.flatMap(([subject, image]) => {
      const state = this.#suspect.has(subject) ? "suspect" : this.#isWhole ? "live" : "not live";
      return this.#rowsOf(subject, image).map((cells) => {
        const row = document.createElement("tr");
        for (const cell of [...cells, state]) row.insertCell().textContent = String(cell ?? "");
        row.classList.toggle("doubtful", state !== "live");
        return row;
      });
    });
    this.#body.replaceChildren(...rows);
  }
}

const watchlist = new Panel("#watchlist", (subject, quote) => [[subject, quote.wBidPrice, quote.wAskPrice]]);
const ladder = new Panel("#ladder", (_, book) => {
  /** @type {Image[]} */
  const levels = book.wPriceLevels ?? [];
  return levels
    .toSorted((one, other) => other.wPlPrice - one.wPlPrice)
    .map(({ wPlSide, wPlPrice, wPlSize }) =>
      wPlSide === "B" ? [wPlSize, wPlPrice, ""] : ["", wPlPrice, wPlSize],
    );
});

const form = /** @type {HTMLFormElement} */ (document.querySelector("form"));
const status = /** @type {HTMLElement} */ (document.querySelector("[role=status]"));

/** @param {string} why */
function lose(why) {
  status.textContent = why;
  [watchlist, ladder].forEach((panel) => panel.distrust());
}

/** @param {import("@nats-io/nats-core").NatsConnection} client */
async function watchConnection(client) {
  status.textContent = "Connected.";
  for await (const { type } of client.status()) {
    // After unanswered pings, `disconnect` comes only when the browser has given up closing the socket.
    if (type === "disconnect" || type === "staleConnection") lose("Reconnecting…");
    if (type === "reconnect") status.textContent = "Connected.";
  }
  throw (await client.closed()) ?? new Error("The connection is closed.");
}

async function run() {
  const { server, token, quotes, book } = Object.fromEntries(
    [...new FormData(form)].map(([k, v]) => [k, String(v)]),
  );
  // A broker that hangs closes no socket. Unanswered pings tell.
  const patience = { maxReconnectAttempts: -1, pingInterval: 2000 };
  const client = await wsconnect({ servers: server, token: token || undefined, ...patience });
  await Promise.all([
    watchlist.follow(client.subscribe(`$SUB.${OPTIONS},fields=wBidPrice+wAskPrice.${quotes}`)),
    ladder.follow(client.subscribe(`$SUB.${OPTIONS},depth=5.${book}`)),
    watchConnection(client),
  ]).finally(() => client.close());
}

form.onsubmit = (event) => {
  event.preventDefault();
  form.hidden = true;
  run().catch((error) => {
    // A browser does not say why a WebSocket was refused.
    lose(error.message || "Could not connect. Is this page's origin in listen.http_origins?");
    form.hidden = false;
  });
};
