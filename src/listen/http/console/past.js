// A subject's history: its prices, its trades, when it was in doubt, and a way to any moment.

import { Refusal, request } from "./api.js";
import { levelsOf } from "./book.js";
import { Chart } from "./chart.js";
import { parseFields, toJson } from "./digits.js";
import { badge, button, card, el, fill, input, link } from "./dom.js";
import { choice } from "./filters.js";
import { duration, moment } from "./format.js";
import { changed } from "./place.js";
import { Table } from "./table.js";

/** Images that the chart is drawn from. The broker makes each, so the page merges nothing. */
const SAMPLES = 60;
const TRADES = 20;
const MAX_DOUBTS = 50;
const TIMEOUT_MILLIS = 60_000;
const MINUTE = 60_000;
/** @type {Record<string, [name: string, millis: number]>} */
const SPANS = { "": ["5 minutes", 5 * MINUTE], "1h": ["hour", 60 * MINUTE], "1d": ["day", 24 * 60 * MINUTE] };

/** @typedef {import("./digits.js").Fields} Fields */
/** @typedef {{fields: Fields | null, suspect: string | null}} Image */
/** @typedef {{from: string, to?: string, reason: string}} Doubt */

/**
 * @param {string} collection
 * @param {string} subject
 * @param {import("./api.js").Query} query
 */
const ask = (collection, subject, query) =>
  request("GET", `${collection}/${encodeURIComponent(subject)}`, query, { timeout: TIMEOUT_MILLIS });

/**
 * @param {string} subject
 * @param {string | number} at
 * @param {import("./api.js").Query} view
 * @returns {Promise<Image>}
 */
export async function imageAt(subject, at, view) {
  try {
    const { text, headers } = await ask("images", subject, { at, ...view });
    const isGood = headers.get("Tickwell-Cache") === "ok";
    return {
      fields: parseFields(text),
      suspect: isGood ? null : (headers.get("Tickwell-Reason") ?? "unknown"),
    };
  } catch (error) {
    if (error instanceof Refusal && error.code === "no-data") return { fields: null, suspect: null };
    throw error;
  }
}

/** @param {string} time */
const linkTo = (time) => link("a", changed({ at: time }), moment(time));

export class Past {
  #span = choice(
    "span",
    "The last",
    Object.fromEntries(Object.entries(SPANS).map(([key, [name]]) => [key, name])),
  );
  #note = el("small");
  #chart = new Chart({
    lines: [
      { label: "Bid", colour: "bid" },
      { label: "Ask", colour: "ask" },
      { label: "Last trade", colour: "accent" },
    ],
    height: 240,
    y: (price) => String(Number(price.toPrecision(10))),
    isOfPrices: true,
    pick: (seconds) => (location.hash = changed({ at: String(Math.round(seconds * 1000)) })),
  });
  /** @type {Table<Fields>} */
  #trades = new Table(
    [
      ["Time", ({ time }) => linkTo(time)],
      ["Price", ({ fields }) => toJson(fields?.wTradePrice ?? null), "number"],
      ["Size", ({ fields }) => toJson(fields?.wTradeVolume ?? null), "number"],
    ],
    "No trade in this time.",
  );
  /** @type {Table<Doubt>} */
  #doubts = new Table(
    [
      ["From", ({ from }) => linkTo(from)],
      [
        "For",
        ({ from, to }) => (to ? duration(Date.parse(to) - Date.parse(from)) : "until the end"),
        "number",
      ],
      ["Reason", ({ reason }) => badge("bad", reason)],
    ],
    "It was never suspect in this time, and history has no gap.",
  );
  /** The start of what is kept, and the broker's time. Unset while there is no history. @type {[number, number] | undefined} */
  #kept;
  #chosenSpan = "";
  #loads = 0;
  #subject;

  /** @param {string} subject */
  constructor(subject) {
    this.#subject = subject;
    const time = input({ type: "datetime-local", step: "0.001", required: true });
    const form = el("form.row.end", el("label", "At", time), el("button", "Show that moment"));
    form.onsubmit = (event) => {
      event.preventDefault();
      location.hash = changed({ at: String(new Date(time.value).getTime()) });
    };
    const controls = el(
      "div.row",
      this.#span.element,
      button("Refresh", () => this.#load(), "the history"),
      form,
    );
    this.element = el(
      "div.stack.history",
      card("History", controls, this.#chart.element, this.#note),
      el(
        "div.columns",
        card(`The last ${TRADES} trades`, this.#trades.element),
        card("When it was in doubt", this.#doubts.element),
      ),
    );
    this.element.hidden = true;
  }

  /** @param {import("./place.js").Settings} settings */
  go(settings) {
    const span = Object.hasOwn(SPANS, settings.span) ? settings.span : "";
    const isNew = span !== this.#chosenSpan;
    this.#chosenSpan = span;
    this.#span.show({ span });
    if (isNew) this.#load();
  }

  /**
   * @param {string | null | undefined} from The earliest time that is kept, if any is.
   * @param {number} now
   */
  offer(from, now) {
    this.element.hidden = !from;
    this.#kept = from ? [Date.parse(from) + 1, now] : undefined;
    if (this.#loads === 0) this.#load();
  }

  close() {
    this.#loads++;
    this.#chart.close();
  }

  async #load() {
    if (!this.#kept) return;
    const load = ++this.#loads;
    const isWanted = () => load === this.#loads;
    const [earliest, to] = this.#kept;
    const from = Math.min(to, Math.max(earliest, to - SPANS[this.#chosenSpan][1]));
    const items = async (/** @type {import("./api.js").Query} */ query) =>
      /** @type {Fields[]} */ (
        parseFields((await ask("history", this.#subject, { from, to, ...query })).text).items
      );
    fill(this.#note, "Reading history…");
    try {
      const trades = (await items({ last: TRADES, where: "MdMsgType = 'TRADE'" })).filter(
        ({ event }) => !event,
      );
      // No message matches, which leaves the events.
      const doubts = doubtsOf(await items({ where: "1 = 0" }));
      const times = [
        ...new Set(
          Array.from({ length: SAMPLES + 1 }, (_, n) => Math.round(from + ((to - from) * n) / SAMPLES)),
        ),
      ];
      const prices = await this.#sample(times, isWanted);
      if (!isWanted()) return;
      this.#trades.show(trades.reverse());
      this.#doubts.show(doubts.slice(-MAX_DOUBTS).reverse());
      this.#chart.show(
        times.map((time) => time / 1000),
        ...[0, 1, 2].map((line) => prices.map((at) => at[line] ?? null)),
      );
      fill(
        this.#note,
        `Up to ${moment(to)}, sampled every ${duration((to - from) / SAMPLES)}. Suspect prices are left out. Click to see a moment.`,
        doubts.length > MAX_DOUBTS &&
          ` The last ${MAX_DOUBTS} of ${doubts.length} times of doubt are listed.`,
      );
    } catch (error) {
      if (isWanted()) fill(this.#note, badge("bad", "not read"), ` ${/** @type {Error} */ (error).message}`);
    }
  }

  /**
   * The bid, the ask and the last trade at each time, as far as they were good.
   * @param {number[]} times
   * @param {() => boolean} isWanted
   */
  async #sample(times, isWanted) {
    /** @type {(number | undefined)[][]} */
    const prices = times.map(() => []);
    const left = times.entries();
    const work = async () => {
      for (const [index, time] of left) {
        if (!isWanted()) return;
        const { fields, suspect } = await imageAt(this.#subject, time, { depth: 1 }).catch((error) => {
          if (error instanceof Refusal && error.code === "no-history") return { fields: null, suspect: null };
          throw error;
        });
        if (!fields || suspect) continue;
        const best = (/** @type {"A" | "B"} */ side) => levelsOf(fields, side)[0]?.price;
        prices[index] = [
          best("B") ?? fields.wBidPrice,
          best("A") ?? fields.wAskPrice,
          fields.wTradePrice,
        ].map((price) => price?.value);
      }
    };
    // The browser's other connections stay free for the rest of the page.
    await Promise.all([work(), work(), work()]);
    return prices;
  }
}

/**
 * @param {Fields[]} events
 * @returns {Doubt[]}
 */
function doubtsOf(events) {
  /** @type {Doubt[]} */
  const doubts = [];
  /** @type {Doubt | undefined} */
  let open;
  for (const { event, time, reason, from, to } of events) {
    if (event === "history-gap") doubts.push({ from, to, reason: "a gap in history" });
    if (event !== "suspect" && event !== "ok") continue;
    if (open) open.to = time;
    open = event === "suspect" ? { from: time, reason } : undefined;
    if (open) doubts.push(open);
  }
  return doubts;
}
