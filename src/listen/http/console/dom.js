// Building the page. Text only ever enters it as text nodes, so a client's words cannot be markup.

import { count } from "./format.js";
import { address } from "./place.js";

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
 * Gives an element this content by changing only what differs, so that the focus, a selection or a
 * click in progress survives a refresh. The children are copied from, and must be made for it.
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  const fresh = [...el("div", ...children).childNodes];
  const old = [...element.childNodes];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, index) => (old[index] ? patch(old[index], node) : element.append(node)));
}

/**
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function patch(old, fresh) {
  if (!(old instanceof HTMLElement && fresh instanceof HTMLElement && old.tagName === fresh.tagName)) {
    if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    // The page's security policy forbids setting it as an attribute.
    else if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  fill(old, ...fresh.childNodes);
}

/**
 * @param {Record<string, string | boolean>} properties
 * @returns {HTMLInputElement}
 */
export const input = (properties) => Object.assign(document.createElement("input"), properties);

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
  return link("a.subject", address("market", {}, subject), subject);
}

/**
 * @param {string} label
 * @param {() => void} action
 * @param {string} [target] What it acts on, for screen readers.
 */
export function button(label, action, target) {
  const element = /** @type {HTMLButtonElement} */ (el("button", label));
  if (target) element.ariaLabel = `${label} ${target}`;
  element.onclick = action;
  return element;
}

/** @typedef {"good" | "warn" | "bad" | "plain" | "past"} Tone */

/**
 * @param {Tone} tone
 * @param {string} text
 */
export function badge(tone, text) {
  return el(`span.badge.${tone}`, text);
}

/**
 * A count that should be 0.
 * @param {number} number
 */
export const trouble = (number) => (number ? badge("bad", count(number)) : "0");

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
 * @param {string} title
 * @param {Tone | "neutral"} tone
 * @param {string} answer
 * @param {string} detail
 * @param {string} [href] Where there is more about it.
 */
export function tile(title, tone, answer, detail, href) {
  const parts = [el("h2", title), el("strong", answer), el("small", detail)];
  return href ? link(`a.card.tile.${tone}`, href, ...parts) : el(`section.card.tile.${tone}`, ...parts);
}

/**
 * Shows a list that is too long for a table's cell.
 * @param {string} title
 * @param {string[]} items
 */
export function showList(title, items) {
  const dialog = /** @type {HTMLDialogElement} */ (el("dialog.card"));
  dialog.ariaLabel = title;
  dialog.append(
    el(
      "div.row",
      el("h2", title),
      el(
        "div.end",
        button("Done", () => dialog.close()),
      ),
    ),
    el("pre", items.join("\n")),
  );
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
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
