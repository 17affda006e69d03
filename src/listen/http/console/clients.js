// The sessions and the connections, under one search.

import { action, get } from "./api.js";
import { badge, button, card, el, link, meter, notify, showList, trouble } from "./dom.js";
import { choice, searchBox } from "./filters.js";
import { bytes, count, dated, duration } from "./format.js";
import { Pages } from "./pages.js";
import { address } from "./place.js";
import { Table } from "./table.js";

/** As many as the API names in a session's `subscription`. */
const NAMED = 4;

/** @typedef {import("./api.js").Report} Report */
/** @typedef {import("./table.js").Column<Report>} Column */

/**
 * Enough to tell it from every other client.
 * @param {string} name
 * @param {Report} client
 */
const inFull = (name, { user, address }) =>
  `${name || "a client with no name"}${user && ` (user ${user})`} at ${address}`;

/**
 * @param {string} name
 * @param {Report} client
 */
function clientCell(name, client) {
  const details = [client.user, client.protocol, name && client.address].filter(Boolean);
  const only = address("sessions", { q: client.address });
  return el("div", link("a", only, name || client.address), el("small", details.join(" · ")));
}

/** @param {Report} session */
function backoff(session) {
  const { blocked, wait_ms, slow, holding_up } = session;
  let state = slow ? badge("warn", "slow") : badge("good", "keeping up");
  if (wait_ms) state = badge("bad", `wait ${duration(wait_ms)}`);
  if (blocked) state = badge("bad", "blocking");
  const whose = `publishers that wait for ${inFull(session.client, session)}`;
  const all = button(`All ${count(holding_up.length)}`, () => showList(`The ${whose}`, holding_up), whose);
  const waiting = holding_up.length > 0 && el("small", `holds up ${holding_up.slice(0, NAMED).join(", ")}`);
  return el("div", state, waiting, holding_up.length > NAMED && all);
}

/** @param {Report} session */
function subscription(session) {
  const whose = `subscriptions of ${inFull(session.client, session)}`;
  const list = async () => {
    const patterns = [];
    for (let after; after !== null;) {
      const page = await get(`sessions/${session.id}/patterns`, { after, limit: 10_000 });
      patterns.push(...page.items);
      after = page.next;
    }
    showList(`The ${whose}`, patterns);
  };
  const all = button(
    `All ${count(session.patterns)}`,
    () => list().catch((error) => notify("bad", error.message)),
    whose,
  );
  return el("div", el("code", session.subscription), " ", session.patterns > 1 && all);
}

/** @param {Report} session */
function diskQueue({ disk_bytes, disk_limit, fill }) {
  if (disk_limit === 0) return el("small", "off");
  const limit = disk_limit === null ? "no limit" : `${Math.floor(fill * 100)}%`;
  return meter(fill, `${bytes(disk_bytes)} · ${limit}`);
}

/** @type {Record<"client" | "queued" | "queue" | "backoff" | "dropped", Column>} */
export const SESSION_COLUMNS = {
  client: ["Client", (session) => clientCell(session.client, session), "name"],
  queued: ["Queued", (session) => count(session.queued_messages), "number"],
  queue: ["Disk queue", diskQueue],
  backoff: ["State", backoff],
  dropped: ["Dropped", (session) => trouble(session.dropped), "number"],
};

/**
 * @param {number} id The connection's.
 * @param {string} who
 * @param {string} what
 */
function close(id, who, what) {
  return action({
    label: "Close",
    method: "DELETE",
    collection: "connections",
    name: String(id),
    target: `the connection of ${who}`,
    question: `Close the connection of ${who}?\n${what}`,
    outcome: () => ["good", `Closed the connection of ${who}.`],
  });
}

/** @param {Report} session */
function closeSession(session) {
  const what = `It is subscribed to ${session.subscription}, with ${count(session.queued_messages)} queued. All its sessions will end.`;
  return close(session.connection, inFull(session.client, session), what);
}

const ORDERS = {
  "": "slowest",
  queued: "most queued",
  dropped: "most dropped",
  newest: "newest",
  client: "client",
  user: "user",
};

/** @returns {import("./api.js").View} */
export function sessions() {
  let isAdmin = false;
  const { client, queued, queue, dropped } = SESSION_COLUMNS;
  /** @type {Column[]} */
  const ofSessions = [
    client,
    SESSION_COLUMNS.backoff,
    ["Subscription", subscription, "name"],
    queued,
    ["Buffer", (s) => meter(s.buffer_bytes / s.buffer_limit, bytes(s.buffer_bytes), "plain")],
    queue,
    ["Unacknowledged", (s) => count(s.unacknowledged), "number"],
    dropped,
    ["", (s) => isAdmin && closeSession(s), "number"],
  ];
  /** @type {Column[]} */
  const ofConnections = [
    ["Client", (c) => clientCell(c.name, c), "name"],
    [
      "State",
      (c) =>
        c.waiting_for.length > 0 &&
        link(
          "a",
          address("sessions", { q: String(c.waiting_for[0]) }),
          badge("bad", "waits for a slow session"),
        ),
    ],
    ["Subscriptions", (c) => count(c.subscriptions), "number"],
    ["Since", (c) => dated(c.since_unix_ms), "number"],
    [
      "",
      (c) => isAdmin && close(c.id, inFull(c.name, c), `It has ${count(c.subscriptions)} subscriptions.`),
      "number",
    ],
  ];
  const subscribers = new Pages("sessions", new Table(ofSessions, "Nobody subscribes.", ({ id }) => id));
  const connections = new Pages(
    "connections",
    new Table(ofConnections, "Nobody is connected.", ({ id }) => id),
  );
  const controls = [
    searchBox("Search the clients", "A name, user, address or subject"),
    choice("sort", "Sort by", ORDERS),
  ];
  return {
    element: el(
      "div.stack",
      el("div.row.filters", ...controls.map(({ element }) => element)),
      card("Sessions", subscribers.element),
      card("Connections, with those that only publish", connections.element),
    ),
    go({ settings }) {
      const { q: contains, sort } = settings;
      controls.forEach((control) => control.show(settings));
      subscribers.filter({ contains, sort }, contains && "No session matches.");
      connections.filter({ contains }, contains && "No connection matches.");
    },
    async refresh(_, user) {
      isAdmin = user.admin;
      await Promise.all([subscribers.refresh(), connections.refresh()]);
    },
  };
}
