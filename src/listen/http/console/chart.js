// Charts, drawn by uPlot in the page's colours.

import { el } from "./dom.js";

/** @typedef {import("uplot")} Plot */
/** @type {typeof import("uplot")} */
const uPlot = Reflect.get(globalThis, "uPlot");

const FONT = "11px system-ui, sans-serif";

/**
 * Read at each drawing, so that a chart follows a change between light and dark.
 * @param {string} name
 * @param {string} [opacity] Two hex digits.
 */
const colour = (name, opacity = "") => {
  return () => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim() + opacity;
};

/**
 * @typedef {object} Line
 * @property {string} label
 * @property {string} colour A variable of style.css.
 * @property {1 | -1} [step] Draws steps, holding each value to the right or the left.
 */

/**
 * @typedef {object} Layout
 * @property {Line[]} lines
 * @property {number} height In pixels.
 * @property {(value: number) => string} y
 * @property {boolean} [isOfPrices] Fits the y axis to the values, and marks each of them.
 * @property {(x: number) => void} [pick] Takes the place of a click.
 * @property {boolean} [binary] Puts the y axis's marks at powers of two.
 * @property {{label: string, format: (value: number) => string}} [x] By default, the time.
 */

export class Chart {
  element = el("div.chart");
  #plot;
  #resizing;
  #scheme = matchMedia("(prefers-color-scheme: dark)");
  #redraw = () => this.#plot.redraw();

  /** @param {Layout} layout */
  constructor(layout) {
    const { height, pick } = layout;
    this.#plot = new uPlot(options(layout), undefined, this.element);
    this.#plot.over.onclick = () => {
      const index = this.#plot.cursor.idx;
      if (index != null) pick?.(this.#plot.data[0][index]);
    };
    this.#resizing = new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width) this.#plot.setSize({ width: contentRect.width, height });
    });
    this.#resizing.observe(this.element);
    this.#scheme.addEventListener("change", this.#redraw);
  }

  /**
   * @param {number[]} xs
   * @param {(number | null)[][]} lines
   */
  show(xs, ...lines) {
    this.#plot.setData([xs, ...lines]);
  }

  close() {
    this.#scheme.removeEventListener("change", this.#redraw);
    this.#resizing.disconnect();
    this.#plot.destroy();
  }
}

/**
 * @param {Layout} layout
 * @returns {import("uplot").Options}
 */
function options({ lines, height, y, isOfPrices, binary, x }) {
  const grid = { stroke: colour("line"), width: 1 };
  const axis = { stroke: colour("muted"), font: FONT, grid, ticks: { show: false } };
  const time = (/** @type {number} */ seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
  const showX = x?.format ?? time;
  /** @type {(_: Plot, first: number, last: number) => [number, number]} */
  const atLeastAMinute = (_, first, last) => [Math.min(first, last - 60), last];
  return {
    width: 300,
    height,
    cursor: { drag: { x: false, y: false }, y: false },
    scales: {
      x: x ? { time: false } : isOfPrices ? {} : { range: atLeastAMinute },
      y: isOfPrices ? {} : { range: (_, __, most) => [0, most > 0 ? most * 1.1 : 1] },
    },
    axes: [
      { ...axis, size: 28, space: 90, values: (_, marks) => marks.map(showX) },
      {
        ...axis,
        size: isOfPrices ? 84 : 62,
        values: (_, marks) => marks.map(y),
        ...(binary && { incrs: Array.from({ length: 53 }, (_, power) => 2 ** power) }),
      },
    ],
    series: [
      { label: x?.label ?? "Time", value: (_, value) => (value == null ? "–" : showX(value)) },
      ...lines.map((line, index) => ({
        ...series(line, y, x ? undefined : index + 1),
        ...(isOfPrices && { fill: undefined, points: { show: true, size: 4, fill: colour(line.colour) } }),
      })),
    ],
  };
}

/**
 * @param {Line} line
 * @param {(value: number) => string} format
 * @param {number} [latestOf] The series whose last value the legend shows when nothing is pointed at.
 * @returns {import("uplot").Series}
 */
function series(line, format, latestOf) {
  return {
    label: line.label,
    stroke: colour(line.colour),
    fill: colour(line.colour, line.step ? "38" : "14"),
    width: 1.75,
    points: { show: false },
    ...(line.step && { paths: uPlot.paths.stepped?.({ align: line.step }) }),
    value: (plot, value, _, index) => {
      const shown = index == null && latestOf ? plot.data[latestOf]?.at(-1) : value;
      return shown == null ? "–" : format(shown);
    },
  };
}
