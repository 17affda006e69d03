// The broker's HTTP API. /api/v1/openapi.json describes these shapes.

import { button, el, fill, notify } from "./dom.js";
import { count } from "./format.js";

const TIMEOUT_MILLIS = 5000;
const PAGE = 50;
const REST_FACTOR = 50;
const LONGEST_REST_MILLIS = 30_000;

/** @typedef {Record<string, any>} Report */
/** @typedef {Record<string, string | number | boolean | undefined>} Query */

/**
 * One view of the console. `refresh` is called each second, never twice at once.
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(stats: Report, user: Report) => Promise<void>} refresh
 * @property {(argument: string) => void} [select] Takes what follows the view's name in the URL.
 * @property {() => void} [close]
 */

/** The broker answered, and said no. */
export class Refusal extends Error {}

/**
 * @param {string} method
 * @param {string} path
 * @param {Query} [query]
 * @returns {Promise<any>}
 */
async function call(method, path, query = {}) {
  // Not relative to the page's own URL, which fetch refuses if a password was typed into it.
  const url = new URL(`api/v1/${path}`, location.origin + location.pathname);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined) url.searchParams.set(name, String(value));
  }
  const response = await fetch(url, { method, signal: AbortSignal.timeout(TIMEOUT_MILLIS) });
  if (!response.ok) throw new Refusal((await response.json()).error.message);
  return response.status === 204 ? null : response.json();
}

/**
 * @param {string} path
 * @param {Query} [query]
 */
export const get = (path, query) => call("GET", path, query);

/**
 * A button for an admin's change.
 * @param {object} change
 * @param {string} change.label
 * @param {"POST" | "DELETE"} change.method
 * @param {string} change.collection
 * @param {string} change.name
 * @param {string} [change.target] What it acts on, in words, if `name` does not say.
 * @param {Query} [change.query]
 * @param {string} [change.question] Asked first.
 * @param {(answer: Report) => [import("./dom.js").Tone, string]} change.outcome
 */
export function action({ label, method, collection, name, target, query, question, outcome }) {
  const act = () => {
    if (question && !confirm(question)) return;
    call(method, `${collection}/${encodeURIComponent(name)}`, query).then(
      (answer) => notify(...outcome(answer)),
      (error) => notify("bad", error.message),
    );
  };
  return button(label, act, target ?? name);
}

/**
 * Makes a refresh that walks every subject skip turns, so that it keeps the broker busy for a small
 * part of the time however many subjects there are.
 * @param {() => Promise<void>} refresh
 */
export function sparingly(refresh) {
  let due = 0;
  return async () => {
    const start = performance.now();
    if (start < due) return;
    await refresh();
    due = start + Math.min((performance.now() - start) * REST_FACTOR, LONGEST_REST_MILLIS);
  };
}

/** A table of one of the API's lists, a page at a time. */
export class Pages {
  #pager = el("div.row.pager");
  /** @type {string[]} The `after` of each page up to the one shown. */
  #trail = [];
  /** @type {Report[]} */
  #items = [];
  /** @type {string | null} */
  #next = null;
  #requests = 0;
  /** @type {Query} */
  #filter = {};
  #path;
  #table;

  /**
   * @param {string} path
   * @param {import("./dom.js").Table<Report>} table
   */
  constructor(path, table) {
    this.#path = path;
    this.#table = table;
    this.element = el("div", table.element, this.#pager);
  }

  /** @param {Query} filter */
  filter(filter) {
    this.#filter = filter;
    this.#turnTo([]);
  }

  /** Draws the same items again. */
  redraw() {
    if (this.#items.length) this.#table.show(this.#items);
  }

  async refresh() {
    const [trail, request] = [this.#trail, ++this.#requests];
    const query = { ...this.#filter, after: trail.at(-1), limit: PAGE };
    const { items, total, next, refusal } = await get(this.#path, query).catch((error) => {
      if (!(error instanceof Refusal)) throw error;
      return { items: [], total: 0, next: null, refusal: error.message };
    });
    if (request !== this.#requests) return;
    if (trail.length > 0 && items.length === 0) return this.#turnTo([]);
    this.#table.show((this.#items = items), refusal && `The broker refuses: ${refusal}.`);
    this.#next = next;
    const back = button("Previous", () => this.#turnTo(this.#trail.slice(0, -1)));
    const on = button("Next", () => this.#next && this.#turnTo([...this.#trail, this.#next]));
    [back.disabled, on.disabled] = [trail.length === 0, next === null];
    const before = trail.length * PAGE;
    const range = `${count(before + 1)}–${count(before + items.length)} of ${count(total)}`;
    fill(this.#pager, el("small", range), el("div.row.end", back, on));
    this.#pager.hidden = back.disabled && on.disabled;
  }

  /** @param {string[]} trail */
  #turnTo(trail) {
    [this.#trail, this.#next] = [trail, null];
    this.refresh().catch((error) => notify("bad", error.message));
  }
}
