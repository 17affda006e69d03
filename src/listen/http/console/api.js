// The broker's HTTP API. /api/v1/openapi.json describes these shapes.

import { button, notify } from "./dom.js";
import { basic, currentLogin } from "./login.js";

const TIMEOUT_MILLIS = 5000;
/** About fifty times what a walk over the cache takes. */
const REST_MILLIS_PER_SUBJECT = 0.004;
const LONGEST_REST_MILLIS = 30_000;

/** @typedef {Record<string, any>} Report */
/** @typedef {Record<string, string | number | boolean | undefined>} Query */

/**
 * One view of the console. `refresh` is called each second, never twice at once.
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(stats: Report, user: Report) => Promise<void>} refresh
 * @property {(place: import("./place.js").Place) => void} [go] Called first, and when the address changes.
 * @property {() => void} [close]
 */

/** The broker answered, and said no. */
export class Refusal extends Error {
  /** @param {{code: string, message: string}} error */
  constructor({ code, message }) {
    super(`The broker refuses: ${message}.`);
    this.code = code;
  }
}

/**
 * @param {string} method
 * @param {string} path
 * @param {Query} [query]
 * @param {{login?: import("./login.js").Login | null, timeout?: number}} [options]
 * @returns {Promise<{text: string, headers: Headers}>}
 */
export async function request(
  method,
  path,
  query = {},
  { login = currentLogin(), timeout = TIMEOUT_MILLIS } = {},
) {
  // Not relative to the page's own URL, which fetch refuses if a password was typed into it.
  const url = new URL(`api/v1/${path}`, location.origin + location.pathname);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined && value !== "") url.searchParams.set(name, String(value));
  }
  // With X-Requested-With, a refused login does not bring up the browser's own password box.
  const headers = { "X-Requested-With": "console", ...(login && { Authorization: basic(login) }) };
  let refusal;
  try {
    const response = await fetch(url, { method, headers, signal: AbortSignal.timeout(timeout) });
    if (response.ok) return { text: await response.text(), headers: response.headers };
    refusal = new Refusal((await response.json()).error);
  } catch (cause) {
    throw new Error("The broker is not answering.", { cause });
  }
  throw refusal;
}

/**
 * @param {string} path
 * @param {Query} [query]
 * @returns {Promise<any>}
 */
export const get = async (path, query) => JSON.parse((await request("GET", path, query)).text);

/**
 * A button for an admin's change. Once that is made, the window gets the event `acted`.
 * @param {object} change
 * @param {string} change.label
 * @param {"POST" | "DELETE"} change.method
 * @param {string} change.collection
 * @param {string} change.name
 * @param {string} change.target What it acts on, in words that follow the label.
 * @param {Query} [change.query]
 * @param {string} [change.question] Asked first.
 * @param {(answer: Report) => [import("./dom.js").Tone, string]} change.outcome
 */
export function action({ label, method, collection, name, target, query, question, outcome }) {
  const act = () => {
    if (question && !confirm(question)) return;
    request(method, `${collection}/${encodeURIComponent(name)}`, query).then(
      ({ text }) => {
        notify(...outcome(JSON.parse(text || "{}")));
        dispatchEvent(new Event("acted"));
      },
      (error) =>
        notify("bad", error.message + (error instanceof Refusal ? "" : " This may not have been done.")),
    );
  };
  return button(label, act, target);
}

/**
 * @param {Report} stats
 * @param {string} field
 * @returns {number}
 */
export const ofCaches = (stats, field) =>
  stats.caches.reduce((/** @type {number} */ sum, /** @type {Report} */ cache) => sum + cache[field], 0);

let actions = 0;
addEventListener("acted", () => actions++);

/**
 * Makes a refresh that walks every subject skip turns, so that it keeps the broker busy for a small
 * part of the time however many subjects there are. It never skips the turn after an action.
 * @param {() => Promise<void>} refresh
 */
export function sparingly(refresh) {
  let due = 0;
  let actionsSeen = actions;
  return async (/** @type {Report} */ stats) => {
    const start = performance.now();
    if (start < due && actionsSeen === actions) return;
    actionsSeen = actions;
    await refresh();
    due = start + Math.min(ofCaches(stats, "subjects") * REST_MILLIS_PER_SUBJECT, LONGEST_REST_MILLIS);
  };
}
