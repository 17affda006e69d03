// Is the data good, who is slow, and what was dropped? Then the last minutes as charts.

import { get, ofCaches, sparingly } from "./api.js";
import { Chart } from "./chart.js";
import { SESSION_COLUMNS } from "./clients.js";
import { badge, card, el, fill, link, subjectLink, tile } from "./dom.js";
import { bytes, count, counted, dated, duration, short } from "./format.js";
import { address } from "./place.js";
import { Table } from "./table.js";

const REMEMBERED_SECONDS = 300;
const WORST = 5;

/** @typedef {import("./api.js").Report} Report */

/** @type {{time: number, stats: Report}[]} */
let history = [];

/**
 * Keeps a sample for the charts, whichever view is shown.
 * @param {Report} stats
 */
export function remember(stats) {
  const [time, last] = [Date.now() / 1000, history.at(-1)];
  // A restarted broker counts from zero again, and a rate over a moment is noise.
  if (last && stats.uptime_seconds < last.stats.uptime_seconds) history = [];
  else if (last && time < last.time + 0.5) return;
  history = [...history.filter((old) => old.time > time - REMEMBERED_SECONDS), { time, stats }];
}

export function forgetSamples() {
  history = [];
}

/** @param {string} counter */
function rates(counter) {
  return history.map(({ time, stats }, index) => {
    const before = history[index - 1];
    if (!before) return null;
    return (stats.counters[counter] - before.stats.counters[counter]) / (time - before.time);
  });
}

/** @param {(stats: Report) => number} pick */
const levels = (pick) => history.map(({ stats }) => pick(stats));

const ALL_SUSPECTS = address("market", { suspect: "true" });

/** @param {Report} user */
const allDrops = ({ admin }) =>
  admin ? address("events", { kind: "drop" }) : address("sessions", { sort: "dropped" });

/**
 * @param {Report} stats
 * @param {Report} user
 */
function tiles(stats, user) {
  const [subjects, suspect] = [ofCaches(stats, "subjects"), ofCaches(stats, "suspect")];
  const { slow_sessions: slow, waiting_publishers: waiting } = stats;
  const dropped = stats.counters.messages_dropped;
  const lately = dropped - history[0].stats.counters.messages_dropped;
  const watched = duration(Date.now() - history[0].time * 1000);
  const data = suspect ? `${count(suspect)} suspect` : subjects ? "All good" : "No images";
  return [
    stats.health === "serving"
      ? tile(
          "Data",
          suspect ? "bad" : subjects ? "good" : "neutral",
          data,
          `${counted(subjects, "subject")} cached`,
          suspect ? ALL_SUSPECTS : "#market",
        )
      : tile("Data", "bad", "Not served", `This instance is ${stats.health}`, "#instances"),
    tile(
      "Subscribers",
      waiting ? "bad" : slow ? "warn" : "good",
      slow ? `${count(slow)} slow` : "Keeping up",
      `${counted(stats.sessions, "session")}, ${counted(waiting, "publisher")} waiting`,
      "#sessions",
    ),
    tile(
      "Dropped",
      lately ? "bad" : dropped ? "warn" : "good",
      dropped ? count(dropped) : "Nothing",
      dropped ? `since the start; ${count(lately)} in the last ${watched}` : "since the start",
      allDrops(user),
    ),
    tile(
      "Connections",
      "neutral",
      count(stats.connections),
      `Tickwell ${stats.version}, up ${duration(stats.uptime_seconds * 1000)}`,
      address("sessions", { sort: "newest" }),
    ),
  ];
}

/** @type {[string, (value: number) => string, Record<string, () => (number | null)[]>][]} */
const CHARTS = [
  [
    "Messages a second",
    short,
    {
      In: () => rates("messages_in"),
      Out: () => rates("messages_out"),
      Dropped: () => rates("messages_dropped"),
    },
  ],
  [
    "Memory",
    bytes,
    {
      Images: () => levels((stats) => ofCaches(stats, "bytes")),
      "Session buffers": () => levels((stats) => stats.buffer_bytes),
    },
  ],
  [
    "Disk",
    bytes,
    {
      "Disk queues": () => levels((stats) => stats.spill_bytes),
      Durables: () => levels((stats) => stats.durable_bytes),
    },
  ],
];

/**
 * A card with the worst few cases, and a way to the rest.
 * @param {string} title
 * @param {Table<Report>} table
 * @param {(user: Report) => Promise<Report[]>} list It may be a walk over all subjects, so it is not called in vain.
 */
function worst(title, table, list) {
  /** @type {Report[]} */
  let rows = [];
  /** @type {Report} */
  let caller = {};
  const rest = el("div.pager");
  const reload = sparingly(async () => void (rows = await list(caller)));
  return {
    element: card(title, table.element, rest),
    /**
     * @param {Report} stats
     * @param {Report} user
     * @param {{total: number, href: string, words: string}} all
     */
    async refresh(stats, user, { total, href, words }) {
      caller = user;
      if (total) await reload(stats);
      else rows = [];
      table.show(rows, { whenEmpty: total ? "None is listed yet, or yours to see." : undefined });
      fill(rest, total > 0 && link("a", href, words));
    },
  };
}

function suspectSubjects() {
  /** @type {Table<Report>} */
  const table = new Table(
    [
      ["Subject", (image) => subjectLink(image.subject), "name"],
      ["Reason", (image) => badge("bad", image.suspect)],
      ["Cache", (image) => image.cache],
      ["Last message", (image) => `${duration(image.age_ms)} ago`, "number"],
    ],
    "No subject is suspect.",
    (image) => image.subject,
  );
  return worst(
    "Suspect subjects",
    table,
    async () => (await get("images", { suspect: true, limit: WORST })).items,
  );
}

function slowSessions() {
  const { client, backoff, queued, queue } = SESSION_COLUMNS;
  const table = new Table([client, backoff, queued, queue], "Every session is keeping up.", ({ id }) => id);
  return worst("Slow sessions", table, async () => {
    const { items } = await get("sessions", { limit: WORST });
    return items.filter((/** @type {Report} */ session) => session.slow);
  });
}

/** An admin's are from the events, which outlast a session. Others see their own sessions. */
function drops() {
  /** @type {Table<Report>} */
  const table = new Table(
    [
      SESSION_COLUMNS.client,
      ["Subscription", (drop) => el("code", drop.subscription), "name"],
      [
        "Last drop",
        (drop) => (drop.unix_ms ? `${dated(drop.unix_ms)}, ${drop.cause}` : `${count(drop.dropped)} so far`),
      ],
    ],
    "",
    (drop) => drop.session ?? drop.id,
  );
  return worst("Whose messages were dropped", table, async ({ admin }) => {
    /** @type {{items: Report[]}} */
    const { items } = await (admin
      ? get("events", { kind: "drop", limit: 200 })
      : get("sessions", { sort: "dropped", limit: WORST }));
    const latest = new Map();
    for (const drop of items.filter(({ dropped }) => dropped)) {
      const session = drop.session ?? drop.id;
      // The link to the bus has no address, and no subscription.
      if (!latest.has(session)) latest.set(session, { address: String(session), subscription: "", ...drop });
    }
    return [...latest.values()].slice(0, WORST);
  });
}

/** @returns {import("./api.js").View} */
export function overview() {
  const answers = el("div.tiles");
  const [suspects, slow, dropped] = [suspectSubjects(), slowSessions(), drops()];
  dropped.element.hidden = true;
  const charts = CHARTS.map(([title, y, sources]) => {
    const colours = ["accent", "second", "bad"];
    const lines = Object.keys(sources).map((label, index) => ({ label, colour: colours[index] }));
    return { title, sources, chart: new Chart({ lines, height: 230, y, binary: y === bytes }) };
  });
  return {
    element: el(
      "div.stack",
      answers,
      el("div.columns", suspects.element, slow.element),
      dropped.element,
      el("div.columns", ...charts.map(({ title, chart }) => card(title, chart.element))),
    ),
    async refresh(stats, user) {
      fill(answers, ...tiles(stats, user));
      const times = history.map(({ time }) => time);
      for (const { chart, sources } of charts) {
        chart.show(times, ...Object.values(sources).map((source) => source()));
      }
      const suspect = ofCaches(stats, "suspect");
      const lost = stats.counters.messages_dropped;
      dropped.element.hidden = lost === 0;
      await Promise.all([
        suspects.refresh(stats, user, {
          total: suspect,
          href: ALL_SUSPECTS,
          words: `All ${count(suspect)} in the market`,
        }),
        slow.refresh(stats, user, { total: stats.slow_sessions, href: "#sessions", words: "All sessions" }),
        dropped.refresh(stats, user, { total: lost, href: allDrops(user), words: "All drops" }),
      ]);
    },
    close: () => charts.forEach(({ chart }) => chart.close()),
  };
}
