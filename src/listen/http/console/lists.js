// The durables and the instances, which are one table each.

import { action } from "./api.js";
import { badge, card, el, trouble } from "./dom.js";
import { count, dated, duration } from "./format.js";
import { Pages } from "./pages.js";
import { Table } from "./table.js";

/** @typedef {import("./api.js").Report} Report */
/** @typedef {import("./table.js").Column<Report>} Column */

/**
 * @param {string} title
 * @param {string} path
 * @param {string} whenEmpty
 * @param {(row: Report) => string} keyOf
 * @param {Column[]} columns
 * @param {(row: Report) => HTMLElement} [change] An admin's button for a row.
 * @returns {import("./api.js").View}
 */
function list(title, path, whenEmpty, keyOf, columns, change) {
  let admin = false;
  if (change) columns = [...columns, ["", (row) => admin && change(row), "number"]];
  const pages = new Pages(path, new Table(columns, whenEmpty, keyOf));
  return {
    element: card(title, pages.element),
    refresh(_, user) {
      admin = user.admin;
      return pages.refresh();
    },
  };
}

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
    target: what,
    question: `Delete ${what} for good, with the messages that it keeps?`,
    outcome: () => ["good", `Deleted ${what}.`],
  });
}

export const durables = () =>
  list(
    "Durable subscriptions and queues",
    "durables",
    "There is no durable subscription and no queue.",
    (d) => `${d.replicated} ${d.name}`,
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
  list("Cache instances", "instances", "There is no cache.", (i) => `${i.node} ${i.cluster}`, [
    ["Node", (i) => i.node, "name"],
    ["State", (i) => badge(i.state === "serving" ? "good" : i.state === "unknown" ? "warn" : "bad", i.state)],
    ["Cluster", (i) => i.cluster],
    ["Distributed cache", (i) => i.distributed_cache],
    ["Subjects", (i) => count(i.subjects), "number"],
    ["Suspect", (i) => trouble(i.suspect), "number"],
    ["Last loss", ({ last_loss_unix_ms: loss }) => (loss ? dated(loss) : "none"), "number"],
  ]);
