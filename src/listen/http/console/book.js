// An order book in the normal form, as a ladder and a depth chart.

import { Chart } from "./chart.js";
import { Digits, aligned } from "./digits.js";
import { button, card, el, fill } from "./dom.js";
import { count, counted, short } from "./format.js";

const FIRST_DEPTH = 10;
const CHART_DEPTH = 50;

/** @typedef {{price: Digits, size: Digits, orders: unknown}} Level */

/**
 * One side, best first. A level of size 0 only holds entries, and is not shown.
 * @param {import("./digits.js").Fields} fields
 * @param {"A" | "B"} side
 * @returns {Level[]}
 */
export function levelsOf({ wPriceLevels }, side) {
  return (Array.isArray(wPriceLevels) ? wPriceLevels : [])
    .filter(
      (level) => level?.wPlSide === side && level.wPlPrice instanceof Digits && level.wPlSize?.value > 0,
    )
    .map((level) => ({
      price: level.wPlPrice.trimmed(),
      size: level.wPlSize.trimmed(),
      orders: level.wPlNumEntries,
    }));
}

export class Book {
  #rows = el("tbody");
  #ladderNote = el("div.row.pager");
  #chartNote = el("small");
  #depth = FIRST_DEPTH;
  #chart = new Chart({
    lines: [
      { label: "Bids", colour: "bid", step: -1 },
      { label: "Asks", colour: "ask", step: 1 },
    ],
    height: 420,
    y: short,
    x: { label: "Price", format: (price) => String(Number(price.toPrecision(10))) },
  });
  #titles = ["Side", "Price", "Size", "Orders"].map((title) => el("th", title));
  element = el(
    "div.columns",
    card("Ladder", el("table.ladder", el("thead", el("tr", ...this.#titles)), this.#rows), this.#ladderNote),
    card("Depth", this.#chart.element, this.#chartNote),
  );

  /**
   * @param {Level[]} bids
   * @param {Level[]} asks
   */
  show(bids, asks) {
    const deepest = Math.max(bids.length, asks.length);
    const extent = (/** @type {number} */ depth) =>
      `${depth < deepest ? `The best ${count(depth)} a side, of` : "All"} ${counted(bids.length, "bid")} and ${counted(asks.length, "ask")}`;
    const hasMore = this.#depth < deepest;
    const resize = button(hasMore ? "More levels" : "Fewer levels", () => {
      this.#depth = hasMore ? this.#depth * 5 : FIRST_DEPTH;
      this.show(bids, asks);
    });
    this.#showLadder(bids.slice(0, this.#depth), asks.slice(0, this.#depth));
    fill(this.#ladderNote, el("small", extent(this.#depth)), deepest > FIRST_DEPTH && el("div.end", resize));
    const chartDepth = Math.max(CHART_DEPTH, this.#depth);
    this.#showChart(bids.slice(0, chartDepth), asks.slice(0, chartDepth));
    fill(this.#chartNote, extent(chartDepth));
  }

  close() {
    this.#chart.close();
  }

  /**
   * @param {Level[]} bids
   * @param {Level[]} asks
   */
  #showLadder(bids, asks) {
    const shown = [...bids, ...asks];
    const price = aligned(shown.map((level) => level.price));
    const size = aligned(shown.map((level) => level.size));
    const largest = Math.max(...shown.map((level) => level.size.value));
    const row = (/** @type {"bid" | "ask"} */ side, /** @type {Level} */ level) => {
      const bar = el("td.size", size(level.size));
      bar.style.setProperty("--part", `${((level.size.value / largest) * 100).toFixed(1)}%`);
      const orders = el("td.orders.muted", String(level.orders ?? ""));
      return el(`tr.${side}`, el("td.muted", side), el("td.price", price(level.price)), bar, orders);
    };
    const spread = bids[0] && asks[0] && `spread ${price(asks[0].price.minus(bids[0].price))}`;
    const middle = el("td.muted", spread ?? (shown.length ? "one side only" : "The book is empty."));
    middle.setAttribute("colspan", "4");
    fill(
      this.#rows,
      ...asks.map((level) => row("ask", level)).reverse(),
      el("tr.spread", middle),
      ...bids.map((level) => row("bid", level)),
    );
  }

  /**
   * @param {Level[]} bids
   * @param {Level[]} asks
   */
  #showChart(bids, asks) {
    const all = [...bids, ...asks].map((level) => level.price.value);
    const margin = (Math.max(...all) - Math.min(...all)) / 10 || Math.abs(all[0]) / 100 || 1;
    const sides = [runningTotals(bids, -margin), runningTotals(asks, margin)];
    // A crossed book has prices on both sides, so the two share one sorted axis.
    const prices = [...new Set(sides.flatMap((totals) => [...totals.keys()]))].sort((a, b) => a - b);
    this.#chart.show(prices, ...sides.map((totals) => prices.map((price) => totals.get(price) ?? null)));
  }
}

/**
 * The size on offer at each price or better.
 * @param {Level[]} levels
 * @param {number} margin The last step is drawn this wide, as a lone level would be a point.
 */
function runningTotals(levels, margin) {
  let total = 0;
  const totals = new Map(levels.map(({ price, size }) => [price.value, (total += size.value)]));
  const last = levels.at(-1);
  return last ? totals.set(last.price.value + margin, total) : totals;
}
