// Building the page. Text only ever enters it as text nodes, so a client's words cannot be markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * An element from `"tag.class.class"`.
 * @param {string} selector
 * @param {Child[]} children
 */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  element.append(...present(children));
  return element;
}

/** @param {Child[]} children */
function present(children) {
  return children.filter((child) => child !== false && child != null);
}

/**
 * Replaces an element's content only if it differs, so that a selection or a click in progress
 * survives a refresh.
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  const fresh = el("div", ...children).childNodes;
  const old = element.childNodes;
  const same = fresh.length === old.length && [...fresh].every((n, i) => n.isEqualNode(old[i]));
  if (!same) element.replaceChildren(...fresh);
}

/**
 * @param {string} selector
 * @param {string} href
 * @param {Child[]} children
 */
export function link(selector, href, ...children) {
  const anchor = el(selector, ...children);
  anchor.setAttribute("href", href);
  return anchor;
}

/** @param {string} subject */
export function subjectLink(subject) {
  return link("a.subject", `#market/${encodeURIComponent(subject)}`, subject);
}

/**
 * @param {string} label
 * @param {() => void} action
 * @param {string} [target] What it acts on, for screen readers. It also tells `fill` that two
 *   buttons with one label differ.
 */
export function button(label, action, target) {
  const element = /** @type {HTMLButtonElement} */ (el("button", label));
  if (target) element.ariaLabel = `${label} ${target}`;
  element.onclick = action;
  return element;
}

/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */

/**
 * @param {Tone} tone
 * @param {string} text
 */
export function badge(tone, text) {
  return el(`span.badge.${tone}`, text);
}

/**
 * A bar that is `part` full, from 0 to 1, under its caption.
 * @param {number} part
 * @param {string} caption
 * @param {Tone} [tone]
 */
export function meter(part, caption, tone = part >= 0.9 ? "bad" : part >= 0.6 ? "warn" : "plain") {
  const bar = el("i");
  bar.style.width = `${(Math.min(1, part) * 100).toFixed(1)}%`;
  return el(`div.meter.${tone}`, el("span", caption), el("b", bar));
}

/**
 * @param {string} title
 * @param {Child[]} children
 */
export function card(title, ...children) {
  return el("section.card", el("h2", title), ...children);
}

/**
 * @template Row
 * @typedef {[title: string, cell: (row: Row) => Child, style?: string]} Column
 */

/** @template Row */
export class Table {
  /**
   * @param {Column<Row>[]} columns
   * @param {string} whenEmpty
   */
  constructor(columns, whenEmpty) {
    this.columns = columns;
    this.whenEmpty = whenEmpty;
    this.body = /** @type {HTMLTableSectionElement} */ (el("tbody"));
    const titles = columns.map(([title, , style = "text"]) => el(`th.${style}`, title));
    this.table = el("table", el("thead", el("tr", ...titles)), this.body);
    this.table.classList.toggle("records", columns.length > 3);
    this.empty = el("p.empty");
    this.table.hidden = this.empty.hidden = true;
    this.element = el("div.scroll", this.table, this.empty);
  }

  /**
   * @param {Row[]} rows
   * @param {string} [whenEmpty]
   */
  show(rows, whenEmpty = this.whenEmpty) {
    fill(this.empty, whenEmpty);
    this.table.hidden = rows.length === 0;
    this.empty.hidden = rows.length > 0;
    while (this.body.rows.length > rows.length) this.body.deleteRow(-1);
    while (this.body.rows.length < rows.length) {
      const row = this.body.insertRow();
      for (const [title, , className = "text"] of this.columns) {
        Object.assign(row.insertCell(), { className }).dataset.title = title;
      }
    }
    rows.forEach((row, index) => {
      const { cells } = this.body.rows[index];
      this.columns.forEach(([, cell], column) => fill(cells[column], cell(row)));
    });
  }
}

let noticeTimer = 0;

/**
 * Shows the outcome of an action for a few seconds.
 * @param {Tone} tone
 * @param {string} text
 */
export function notify(tone, text) {
  const notice = part("#notice");
  Object.assign(notice, { className: tone, textContent: text, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = window.setTimeout(() => (notice.hidden = true), 6000);
}

/**
 * An element of index.html.
 * @param {string} selector
 */
export function part(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}
