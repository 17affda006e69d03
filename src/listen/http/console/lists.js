// The views that are one table each.

import { Pages, action } from "./api.js";
import { Table, badge, card, el, meter, subjectLink } from "./dom.js";
import { bytes, clock, count, duration } from "./format.js";

/** @typedef {import("./api.js").Report} Report */
/** @typedef {import("./dom.js").Column<Report>} Column */

/**
 * @param {string} title
 * @param {string} path
 * @param {string} whenEmpty
 * @param {Column[]} columns
 * @param {(row: Report) => HTMLElement} [change] An admin's button for a row.
 * @returns {import("./api.js").View}
 */
function list(title, path, whenEmpty, columns, change) {
  let admin = false;
  if (change) columns = [...columns, ["", (row) => admin && change(row), "number"]];
  const pages = new Pages(path, new Table(columns, whenEmpty));
  return {
    element: card(title, pages.element),
    refresh(_, user) {
      admin = user.admin;
      return pages.refresh();
    },
  };
}

/** @param {Report} session */
const clientOf = (session) => session.client || session.address;

/** @param {Report} session */
function backoff({ blocked, wait_ms, slow, holding_up }) {
  const others = holding_up.length > 3 ? ` and ${count(holding_up.length - 3)} more` : "";
  const waiting = holding_up.length > 0 && `holds up ${holding_up.slice(0, 3).join(", ")}${others}`;
  let state = slow ? badge("warn", "behind") : badge("good", "keeping up");
  if (wait_ms) state = badge("bad", `wait ${duration(wait_ms)}`);
  if (blocked) state = badge("bad", "blocking");
  return el("div", state, waiting && el("small", waiting));
}

/** @param {Report} session */
function diskQueue({ disk_bytes, disk_limit, fill }) {
  if (disk_limit === 0) return el("small", "off");
  const limit = disk_limit === null ? "no limit" : `${Math.floor(fill * 100)}%`;
  return meter(fill, `${bytes(disk_bytes)} · ${limit}`);
}

/** @type {Record<"client" | "queued" | "queue" | "backoff", Column>} */
export const SESSION_COLUMNS = {
  client: [
    "Client",
    (s) => {
      const details = [s.user, s.protocol, s.client && s.address].filter(Boolean);
      return el("div", clientOf(s), el("small", details.join(" · ")));
    },
    "name",
  ],
  queued: ["Queued", (s) => count(s.queued_messages), "number"],
  queue: ["Disk queue", diskQueue],
  backoff: ["State", backoff],
};

/**
 * A count that should be 0.
 * @param {number} number
 */
const trouble = (number) => (number ? badge("bad", count(number)) : "0");

export const sessions = () =>
  list(
    "Sessions, slowest first",
    "sessions",
    "Nobody subscribes.",
    [
      SESSION_COLUMNS.client,
      SESSION_COLUMNS.backoff,
      ["Subscription", (s) => el("code", s.subscription), "name"],
      SESSION_COLUMNS.queued,
      ["Buffer", (s) => meter(s.buffer_bytes / s.buffer_limit, bytes(s.buffer_bytes), "plain")],
      SESSION_COLUMNS.queue,
      ["Unacknowledged", (s) => count(s.unacknowledged), "number"],
      ["Dropped", (s) => trouble(s.dropped), "number"],
    ],
    (session) =>
      action({
        label: "Close",
        method: "DELETE",
        collection: "sessions",
        name: String(session.id),
        question: `Close the connection of ${clientOf(session)}, with all its sessions?`,
        outcome: () => ["good", `Closed the connection of ${clientOf(session)}.`],
      }),
  );

const DEAD = "$QUEUE.dead";

/** @param {Report} durable */
const kindOfDurable = ({ queue, owner, replicated }) =>
  [queue ? "queue" : owner, replicated && "replicated"].filter(Boolean).join(" · ");

/** @param {Report} durable */
function subscribers({ subscribers: connected, name }) {
  if (connected === 0) return name === DEAD ? "–" : badge("warn", "away");
  return badge("good", connected === 1 ? "connected" : `${count(connected)} connected`);
}

/** @param {Report} durable */
function moveBack({ name, dead_letters, backlog }) {
  const whose = name === DEAD ? "all dead letters" : `the dead letters of ${name}`;
  return (
    (name === DEAD ? backlog : dead_letters) > 0 &&
    action({
      label: "Retry",
      method: "POST",
      collection: "dead-letters",
      name: "retry",
      target: whose,
      query: { from: name === DEAD ? undefined : name },
      question: `Move ${whose} back, to be delivered again?`,
      outcome: ({ moved, left }) =>
        left
          ? ["warn", `Moved ${count(moved)} back. ${count(left)} have nowhere to go back to.`]
          : ["good", `Moved ${count(moved)} back.`],
    })
  );
}

/** @param {Report} durable */
function remove({ name, queue }) {
  const what = `the ${queue ? "queue" : "durable"} ${name}`;
  return action({
    label: "Delete",
    method: "DELETE",
    collection: "durables",
    name,
    question: `Delete ${what} for good, with the messages that it keeps?`,
    outcome: () => ["good", `Deleted ${what}.`],
  });
}

export const durables = () =>
  list(
    "Durable subscriptions and queues",
    "durables",
    "There is no durable subscription and no queue.",
    [
      ["Name", (d) => el("div", d.name, el("small", kindOfDurable(d))), "name"],
      ["Subscriber", subscribers],
      [
        "Pattern",
        (d) => !d.queue && el("div", el("code", d.pattern), d.selector && el("small", d.selector)),
        "name",
      ],
      ["Backlog", (d) => count(d.backlog), "number"],
      ["Unacknowledged", (d) => count(d.unacknowledged), "number"],
      ["Oldest", (d) => (d.oldest_age_ms === null ? "–" : duration(d.oldest_age_ms)), "number"],
      ["Dead letters", (d) => trouble(d.name === DEAD ? d.backlog : d.dead_letters), "number"],
    ],
    (durable) => el("div.row.end", moveBack(durable), remove(durable)),
  );

export const instances = () =>
  list("Cache instances", "instances", "There is no cache.", [
    ["Node", (i) => i.node, "name"],
    ["State", (i) => badge(i.state === "serving" ? "good" : "bad", i.state)],
    ["Cluster", (i) => i.cluster],
    ["Distributed cache", (i) => i.distributed_cache],
    ["Subjects", (i) => count(i.subjects), "number"],
    ["Suspect", (i) => trouble(i.suspect), "number"],
    [
      "Last loss",
      ({ last_loss_unix_ms: loss }) => (loss ? new Date(loss).toLocaleString("en-GB") : "none"),
      "number",
    ],
  ]);

const RECOVERIES = ["ok", "off", "drained", "serving", "connected", "back"];
const LOSSES = ["drop", "suspect", "disk", "limit"];

/** @param {Report} event */
function kindOf({ event, state }) {
  if (RECOVERIES.includes(state ?? event)) return badge("good", event);
  return badge(LOSSES.includes(event) ? "bad" : event === "admin" ? "plain" : "warn", event);
}

/** @param {Report} event */
function detailOf(event) {
  const shownElsewhere = ["event", "node", "number", "unix_ms", "total"];
  const pairs = Object.entries(event)
    .filter(([name, value]) => !shownElsewhere.includes(name) && value !== "" && value !== null)
    .map(([name, value]) => {
      const text = typeof value === "string" ? value : JSON.stringify(value);
      const shown = name === "subject" ? subjectLink(text) : text;
      return el("span.pair", el("span.muted", `${name} `), shown, " ");
    });
  return el("div", ...pairs);
}

export const events = () =>
  list("Recent events, newest first", "events", "Nothing has happened yet.", [
    ["Time", (e) => clock(e.unix_ms)],
    ["Event", kindOf],
    ["Detail", detailOf, "wide"],
    ["Node", (e) => e.node],
    ["So far", (e) => count(e.total), "number"],
  ]);
