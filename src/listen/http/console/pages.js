// A table of one of the API's lists, a page at a time.

import { Refusal, get } from "./api.js";
import { button, el, fill, notify } from "./dom.js";
import { count } from "./format.js";

const PAGE = 50;

/** @typedef {import("./api.js").Report} Report */

export class Pages {
  #pager = el("div.row.pager");
  /** @type {string[]} The `after` of each page up to the one shown. */
  #trail = [];
  /** @type {Report[]} */
  #items = [];
  /** @type {string | null} */
  #next = null;
  #requests = 0;
  #isNewList = true;
  /** @type {import("./api.js").Query | undefined} */
  #filter;
  /** @type {string | undefined} */
  #whenEmpty;
  #path;
  #table;

  /**
   * @param {string} path
   * @param {import("./table.js").Table<Report>} table
   */
  constructor(path, table) {
    this.#path = path;
    this.#table = table;
    this.element = el("div", table.element, this.#pager);
  }

  /**
   * @param {import("./api.js").Query} filter
   * @param {string} [whenEmpty] In place of the table's own words.
   */
  filter(filter, whenEmpty) {
    const old = this.#filter;
    this.#filter = filter;
    this.#whenEmpty = whenEmpty;
    if (old && JSON.stringify(old) !== JSON.stringify(filter)) this.#turnTo([]);
  }

  /** Draws the same items again. */
  redraw() {
    if (this.#items.length) this.#table.show(this.#items);
  }

  async refresh() {
    const trail = this.#trail;
    const request = ++this.#requests;
    const query = { ...this.#filter, after: trail.at(-1), limit: PAGE };
    const { items, total, next, refusal } = await get(this.#path, query).catch((error) => {
      if (!(error instanceof Refusal) || error.code === "login-refused") throw error;
      return { items: [], total: 0, next: null, refusal: error.message };
    });
    if (request !== this.#requests) return;
    if (trail.length > 0 && items.length === 0) return this.#turnTo([]);
    this.#table.show(items, { whenEmpty: refusal ?? this.#whenEmpty, isNewList: this.#isNewList });
    this.#items = items;
    this.#next = next;
    this.#isNewList = false;
    const back = button("Previous", () => this.#trail.length && this.#turnTo(this.#trail.slice(0, -1)));
    const on = button("Next", () => this.#next && this.#turnTo([...this.#trail, this.#next]));
    // A button that is `disabled` would lose the focus.
    back.ariaDisabled = String(trail.length === 0);
    on.ariaDisabled = String(next === null);
    const before = trail.length * PAGE;
    const range = `${count(before + 1)}–${count(before + items.length)} of ${count(total)}`;
    fill(this.#pager, el("small", range), el("div.row.end", back, on));
    this.#pager.hidden = trail.length === 0 && next === null;
  }

  /** @param {string[]} trail */
  #turnTo(trail) {
    this.#trail = trail;
    this.#next = null;
    this.#isNewList = true;
    this.refresh().catch((error) => notify("bad", error.message));
  }
}
