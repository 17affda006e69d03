// An order book as a ladder and a depth chart.

import { Chart } from "./chart.js";
import { card, el, fill } from "./dom.js";
import { aligned, short } from "./format.js";

const LADDER_DEPTH = 10;
const CHART_DEPTH = 50;

/** @typedef {{price: number, size: number, orders: number}} Level */

/**
 * One side, best first. The defaults are OpenMAMDA's, which also hides a level of size 0.
 * @param {import("./feed.js").Fields} fields
 * @param {"A" | "B"} side
 * @returns {Level[]}
 */
export function levelsOf(fields, side) {
  // A book of one level may be flattened into the message.
  const levels = Array.isArray(fields.wPriceLevels) ? fields.wPriceLevels : [fields];
  const isAsk = (/** @type {unknown} */ given) => given === "A" || given === 65;
  return levels
    .filter((level) => level?.wPlSize > 0 && level.wPlAction !== "D")
    .filter((level) => isAsk(level.wPlSide) === (side === "A"))
    .map((level) => ({
      price: Number(level.wPlPrice) || 0,
      size: Number(level.wPlSize),
      orders: level.wPlNumEntries ?? 1,
    }))
    .sort((one, other) => (side === "A" ? 1 : -1) * (one.price - other.price));
}

export class Book {
  #rows = el("tbody");
  #depth = new Chart({
    lines: [
      { label: "Bids", colour: "bid", step: -1 },
      { label: "Asks", colour: "ask", step: 1 },
    ],
    height: 420,
    y: short,
    x: { label: "Price", format: (price) => String(Number(price.toPrecision(10))) },
  });
  #titles = ["Orders", "Bid size", "Price", "Ask size", "Orders"].map((title) => el("th", title));
  element = el(
    "div.columns",
    card("Ladder", el("div.scroll", el("table.ladder", el("thead", el("tr", ...this.#titles)), this.#rows))),
    card("Depth", this.#depth.element),
  );

  /**
   * @param {Level[]} bids
   * @param {Level[]} asks
   */
  show(bids, asks) {
    this.#showLadder(bids.slice(0, LADDER_DEPTH), asks.slice(0, LADDER_DEPTH));
    const [bidTotals, askTotals] = [bids, asks].map(runningTotals);
    // A crossed book has prices on both sides, so the two share one sorted axis.
    const prices = [...new Set([...bidTotals.keys(), ...askTotals.keys()])].sort((a, b) => a - b);
    const along = (/** @type {Map<number, number>} */ totals) =>
      prices.map((price) => totals.get(price) ?? null);
    this.#depth.show(prices, along(bidTotals), along(askTotals));
  }

  close() {
    this.#depth.close();
  }

  /**
   * @param {Level[]} bids
   * @param {Level[]} asks
   */
  #showLadder(bids, asks) {
    const shown = [...bids, ...asks];
    const price = aligned(shown.map((level) => level.price));
    const size = aligned(shown.map((level) => level.size));
    const largest = Math.max(...shown.map((level) => level.size));
    const row = (/** @type {"bid" | "ask"} */ side, /** @type {Level} */ level) => {
      const bar = el("td.size", size(level.size));
      bar.style.setProperty("--part", `${((level.size / largest) * 100).toFixed(1)}%`);
      const cells = [el("td.muted", String(level.orders)), bar, el("td.price", price(level.price))];
      cells.push(el("td"), el("td"));
      return el(`tr.${side}`, ...(side === "bid" ? cells : cells.reverse()));
    };
    const spread = bids[0] && asks[0] && `spread ${price(asks[0].price - bids[0].price)}`;
    const middle = el("td.muted", spread ?? (shown.length ? "one side only" : "The book is empty."));
    middle.setAttribute("colspan", "5");
    fill(
      this.#rows,
      ...asks.map((level) => row("ask", level)).reverse(),
      el("tr.spread", middle),
      ...bids.map((level) => row("bid", level)),
    );
  }
}

/**
 * The size on offer at each price or better.
 * @param {Level[]} levels
 */
function runningTotals(levels) {
  let total = 0;
  return new Map(levels.slice(0, CHART_DEPTH).map(({ price, size }) => [price, (total += size)]));
}
