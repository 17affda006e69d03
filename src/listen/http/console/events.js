// The events that the broker has kept, to search and to hold still.

import { badge, button, card, el, fill, link, subjectLink } from "./dom.js";
import { choice, searchBox } from "./filters.js";
import { count, dated } from "./format.js";
import { Pages } from "./pages.js";
import { address, adjust } from "./place.js";
import { Table } from "./table.js";

/** @typedef {import("./api.js").Report} Report */

const RECOVERIES = ["ok", "off", "drained", "serving", "connected", "back", "ready"];
const LOSSES = ["drop", "suspect", "disk", "limit", "closed", "damage", "history", "audit"];
const ROUTINE = ["admin", "cleared"];
const IN_OTHER_COLUMNS = ["event", "node", "number", "unix_ms", "total"];

/** @param {Report} event */
function kindOf({ event, state }) {
  let tone = /** @type {import("./dom.js").Tone} */ ("warn");
  if (ROUTINE.includes(event)) tone = "plain";
  if (LOSSES.includes(event)) tone = "bad";
  if (RECOVERIES.includes(state ?? event)) tone = "good";
  return badge(tone, event);
}

/** @param {Report} event */
function detailOf(event) {
  const pairs = Object.entries(event)
    .filter(([name, value]) => !IN_OTHER_COLUMNS.includes(name) && value !== "" && value !== null)
    .map(([name, value]) => {
      const text = typeof value === "string" ? value : JSON.stringify(value);
      /** @type {import("./dom.js").Child} */
      let shown = text;
      if (name === "subject") shown = subjectLink(text);
      if (name === "address") shown = link("a", address("sessions", { q: text }), text);
      return el("span.pair", el("span.muted", `${name} `), shown, " ");
    });
  return el("div", event.cut_off && el("strong.pair", "This node is cut off"), ...pairs);
}

/** @returns {import("./api.js").View} */
export function events() {
  const table = new Table(
    [
      ["Time", (event) => dated(event.unix_ms), "time"],
      ["Event", kindOf],
      ["Detail", detailOf, "wide"],
      ["Node", (event) => event.node],
      ["So far", (event) => count(event.total), "number"],
    ],
    "Nothing has happened yet.",
    (/** @type {Report} */ { node, number, unix_ms }) => `${node} ${number} ${unix_ms}`,
  );
  const pages = new Pages("events", table);
  const search = searchBox("Search the events", "A subject, user, address or any other value");
  const kinds = choice("kind", "Kind", { "": "all" });
  const pause = el("div.row.end");
  let brokerTime = 0;
  let isPaused = false;
  let isLoaded = false;
  return {
    element: el(
      "div.stack",
      el("div.row.filters", search.element, kinds.element, pause),
      card("Events, newest first", pages.element),
    ),
    go({ settings }) {
      const { q: contains, kind, until } = settings;
      isPaused = Boolean(until);
      [search, kinds].forEach((control) => control.show(settings));
      const toggle = button(isPaused ? "Resume" : "Pause", () =>
        adjust({ until: isPaused ? "" : String(brokerTime || Date.now()) }),
      );
      fill(pause, toggle, isPaused && badge("warn", `paused at ${dated(Number(until))}`));
      pages.filter({ contains, kind, until }, contains || kind || until ? "No event matches." : undefined);
    },
    async refresh(stats) {
      brokerTime = stats.unix_ms;
      kinds.offer({
        "": "all",
        ...Object.fromEntries(Object.keys(stats.events).map((kind) => [kind, kind])),
      });
      // A paused page keeps its events, also those that the broker has forgotten since.
      if (!isPaused || !isLoaded) await pages.refresh();
      isLoaded = true;
    },
  };
}
