// The sizes of the images against the five buffer sizes, and the five that would fit best.

import { get, sparingly } from "./api.js";
import { card, el, fill, meter } from "./dom.js";
import { bytes, count } from "./format.js";
import { Table } from "./table.js";

/** Other sizes are advised if the buffers would then take no more than this part of what they do. */
const WORTH_A_CHANGE = 0.95;

/** @typedef {import("./api.js").Report} Report */
/** @typedef {[size: number, images: number][]} Histogram */

/** @param {Report} report */
function advice({ pools, larger, best_sizes, best_bytes }) {
  const held = [...pools, larger].reduce((sum, pool) => sum + pool.held_bytes, 0);
  const now = el("p", `The buffers take ${bytes(held)} now. A book's levels are held apart from them.`);
  if (!best_sizes || best_bytes > held * WORTH_A_CHANGE)
    return [now, el("p.muted", "No other five sizes would save much.")];
  return [
    now,
    el("p", el("code", `buffer_sizes = [${best_sizes.join(", ")}]`)),
    el("p.muted", `With that under [pools], they would take about ${bytes(best_bytes)}.`),
  ];
}

/** @param {Report} pool */
function usage({ used_bytes, held_bytes }) {
  const part = used_bytes / held_bytes;
  return held_bytes ? meter(part, `${Math.round(part * 100)}%`, "plain") : "–";
}

/** @returns {import("./api.js").View} */
export function pools() {
  /** @type {Table<Report>} */
  const table = new Table(
    [
      ["Buffer", ({ size }) => (size ? bytes(size) : "Larger")],
      ["Images", ({ images }) => count(images), "number"],
      ["Their size", ({ used_bytes }) => bytes(used_bytes), "number"],
      ["Memory", ({ held_bytes }) => bytes(held_bytes), "number"],
      ["Filled", usage],
    ],
    "",
  );
  /** @type {Table<Report>} */
  const sizes = new Table(
    [
      ["Up to", ({ size }) => bytes(size), "number"],
      ["Buffer", ({ pool }) => (pool ? bytes(pool.size) : "alone"), "number"],
      ["Images", ({ images, most }) => meter(images / most, count(images), "plain"), "wide"],
    ],
    "The cache is empty.",
  );
  const best = el("div");
  const summary = el("div.stack", card("Pools", table.element), card("The best five", best));
  return {
    element: el("div.columns", summary, card("Images by size", sizes.element)),
    refresh: sparingly(async () => {
      const report = await get("pools");
      /** @type {Histogram} */
      const histogram = report.histogram;
      const most = Math.max(...histogram.map(([, images]) => images));
      const poolOf = (/** @type {number} */ size) =>
        report.pools.find((/** @type {Report} */ pool) => pool.size >= size);
      table.show([...report.pools, report.larger]);
      sizes.show(histogram.map(([size, images]) => ({ size, images, most, pool: poolOf(size) })));
      fill(best, ...advice(report));
    }),
  };
}
