// A table that is drawn again each second, and can still be read, pointed at and tabbed through.

import { el, fill } from "./dom.js";

/** After an action, its outcome shows also under the pointer. */
const AFTER_ACTION_MILLIS = 2500;

let lastAction = -Infinity;
addEventListener("acted", () => (lastAction = performance.now()));

/** Any table counts, since one that grows moves those below it. */
function isPointedAt() {
  const isTouch = matchMedia("(pointer: coarse)").matches;
  const hasActed = performance.now() < lastAction + AFTER_ACTION_MILLIS;
  return !isTouch && !hasActed && document.querySelector(".steady tbody:hover") !== null;
}

/**
 * @template Row
 * @typedef {[title: string, cell: (row: Row) => import("./dom.js").Child, style?: string]} Column
 */

/** @typedef {string | number} Key */

/** @template Row */
export class Table {
  /** @type {Map<Key, HTMLTableRowElement>} */
  #rows = new Map();
  #body = el("tbody");
  #empty = el("p.empty");
  #table;
  #columns;
  #whenEmpty;
  #keyOf;

  /**
   * @param {Column<Row>[]} columns
   * @param {string} whenEmpty
   * @param {(row: Row) => Key} [keyOf] Tells rows apart. With it, none moves under the pointer.
   */
  constructor(columns, whenEmpty, keyOf) {
    this.#columns = columns;
    this.#whenEmpty = whenEmpty;
    this.#keyOf = keyOf;
    const titles = columns.map(([title, , style = "text"]) => el(`th.${style}`, title));
    this.#table = el("table", el("thead", el("tr", ...titles)), this.#body);
    this.#table.classList.toggle("records", columns.length > 3);
    this.#table.classList.toggle("steady", keyOf !== undefined);
    this.#table.hidden = this.#empty.hidden = true;
    this.element = Object.assign(el("div.scroll", this.#table, this.#empty), { tabIndex: -1 });
  }

  /**
   * @param {Row[]} rows
   * @param {{whenEmpty?: string, isNewList?: boolean}} [options] A new list replaces the old one at once.
   */
  show(rows, { whenEmpty = this.#whenEmpty, isNewList = false } = {}) {
    const wanted = new Map(rows.map((row, index) => [this.#keyOf?.(row) ?? index, row]));
    const isHeld = this.#keyOf !== undefined && !isNewList && isPointedAt();
    if (!isHeld) this.#arrange([...wanted.keys()]);
    for (const [key, element] of this.#rows) {
      const row = wanted.get(key);
      element.classList.toggle("left", row === undefined);
      element.title =
        row === undefined ? "No longer in this list. It stays while you point at the table." : "";
      if (row !== undefined)
        this.#columns.forEach(([, cell], column) => fill(element.cells[column], cell(row)));
    }
    fill(this.#empty, whenEmpty);
    this.#table.hidden = this.#rows.size === 0;
    this.#empty.hidden = this.#rows.size > 0 || wanted.size > 0;
  }

  /**
   * Leaves just these rows, in this order.
   * @param {Key[]} keys
   */
  #arrange(keys) {
    const old = this.#rows;
    this.#rows = new Map(keys.map((key) => [key, old.get(key) ?? this.#newRow()]));
    for (const [key, element] of old) {
      if (this.#rows.has(key)) continue;
      if (element.contains(document.activeElement)) this.element.focus({ preventScroll: true });
      element.remove();
    }
    // A row that is moved loses the focus, so the others move around that one.
    /** @type {Element | null} */
    let next = null;
    for (const element of [...this.#rows.values()].reverse()) {
      const isInPlace = element.parentNode !== null && element.nextElementSibling === next;
      if (element.contains(document.activeElement)) {
        while (element.nextElementSibling && element.nextElementSibling !== next)
          element.before(element.nextElementSibling);
      } else if (!isInPlace) {
        this.#body.insertBefore(element, next);
      }
      next = element;
    }
  }

  #newRow() {
    const row = document.createElement("tr");
    for (const [title, , className = "text"] of this.#columns) {
      Object.assign(row.insertCell(), { className }).dataset.title = title;
    }
    return row;
  }
}
