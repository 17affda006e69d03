// The sizes of the images against the five buffer sizes, and the five that would fit best.

import { get, sparingly } from "./api.js";
import { Table, card, el, fill, meter } from "./dom.js";
import { bytes, count } from "./format.js";

/** @typedef {import("./api.js").Report} Report */
/** @typedef {[size: number, images: number][]} Histogram */

/**
 * The memory that the images take in buffers of these sizes. A larger image takes whole pages.
 * @param {Histogram} histogram
 * @param {number[]} sizes
 */
function memoryWith(histogram, sizes) {
  const buffer = (/** @type {number} */ image) =>
    sizes.find((size) => size >= image) ?? Math.ceil(image / 4096) * 4096;
  return histogram.reduce((sum, [size, images]) => sum + buffer(size) * images, 0);
}

/** @param {Report} report */
function advice({ pools, histogram, best_sizes }) {
  if (!best_sizes) return [el("p.empty", "No image would fit a pool.")];
  const sizes = pools.map((/** @type {Report} */ pool) => pool.size);
  const [now, best] = [sizes, best_sizes].map((each) => bytes(memoryWith(histogram, each)));
  return [
    el("p", el("code", `buffer_sizes = [${best_sizes.join(", ")}]`)),
    el("p.muted", `With that under [pools], the buffers would take about ${best}, against ${now} now.`),
  ];
}

/** @param {Report} pool */
function usage({ size, images, used_bytes }) {
  const part = used_bytes / (size * images);
  return size && images ? meter(part, `${Math.round(part * 100)}%`, "plain") : "–";
}

/** @returns {import("./api.js").View} */
export function pools() {
  /** @type {Table<Report>} */
  const table = new Table(
    [
      ["Buffer", ({ size }) => (size ? bytes(size) : "Larger")],
      ["Images", ({ images }) => count(images), "number"],
      ["Their size", ({ used_bytes }) => bytes(used_bytes), "number"],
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
