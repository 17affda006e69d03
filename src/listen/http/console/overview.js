// Is the data good, who is slow, and what was dropped? Then the last minutes as charts.

import { get, sparingly } from "./api.js";
import { Chart } from "./chart.js";
import { Table, badge, card, el, fill, subjectLink } from "./dom.js";
import { bytes, count, counted, duration, short } from "./format.js";
import { SESSION_COLUMNS } from "./lists.js";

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

/**
 * @param {Report} stats
 * @param {string} field
 * @returns {number}
 */
const ofCaches = (stats, field) =>
  stats.caches.reduce((/** @type {number} */ sum, /** @type {Report} */ c) => sum + c[field], 0);

/**
 * @param {string} title
 * @param {import("./dom.js").Tone | "neutral"} tone
 * @param {string} answer
 * @param {string} detail
 */
export function tile(title, tone, answer, detail) {
  return el(`section.card.tile.${tone}`, el("h2", title), el("strong", answer), el("small", detail));
}

/** @param {Report} stats */
function tiles(stats) {
  const [subjects, suspect] = [ofCaches(stats, "subjects"), ofCaches(stats, "suspect")];
  const { slow_sessions: slow, waiting_publishers: waiting } = stats;
  const dropped = stats.counters.messages_dropped;
  const lately = dropped - history[0].stats.counters.messages_dropped;
  const watched = duration(Date.now() - history[0].time * 1000);
  const data = suspect ? `${count(suspect)} suspect` : subjects ? "All good" : "No images";
  return [
    stats.health === "serving"
      ? tile("Data", suspect ? "bad" : subjects ? "good" : "neutral", data, `${counted(subjects, "subject")} cached`)
      : tile("Data", "bad", "Not served", `This instance is ${stats.health}`),
    tile(
      "Subscribers",
      waiting ? "bad" : slow ? "warn" : "good",
      slow ? `${count(slow)} slow` : "Keeping up",
      `${counted(stats.sessions, "session")}, ${counted(waiting, "publisher")} waiting`,
    ),
    tile(
      "Dropped",
      lately ? "bad" : dropped ? "warn" : "good",
      dropped ? count(dropped) : "Nothing",
      dropped ? `since the start; ${count(lately)} in the last ${watched}` : "since the start",
    ),
    tile(
      "Connections",
      "neutral",
      count(stats.connections),
      `Tickwell ${stats.version}, up ${duration(stats.uptime_seconds * 1000)}`,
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
 * Keeps a table of the worst cases, given how many there are. Listing is a walk over all subjects
 * or sessions, so it is not asked for in vain, and may lag behind the count.
 * @param {Table<Report>} table
 * @param {() => Promise<Report[]>} list
 */
function worst(table, list) {
  /** @type {Report[]} */
  let rows = [];
  const refresh = sparingly(async () => void (rows = await list()));
  return async (/** @type {number} */ total) => {
    if (total) await refresh();
    else rows = [];
    table.show(rows, total ? `${count(total)} not listed yet, or not yours to see.` : undefined);
  };
}

/** @returns {import("./api.js").View} */
export function overview() {
  const answers = el("div.tiles");
  /** @type {Table<Report>} */
  const suspects = new Table(
    [
      ["Subject", (image) => subjectLink(image.subject), "name"],
      ["Reason", (image) => badge("bad", image.suspect)],
      ["Cache", (image) => image.cache],
      ["Last message", (image) => `${duration(image.age_ms)} ago`, "number"],
    ],
    "No subject is suspect.",
  );
  const { client, backoff, queued, queue } = SESSION_COLUMNS;
  const slow = new Table([client, backoff, queued, queue], "Every session is keeping up.");
  const listSuspects = worst(suspects, async () => {
    return (await get("images", { suspect: true, limit: WORST })).items;
  });
  const listSlow = worst(slow, async () => {
    const { items } = await get("sessions", { limit: WORST });
    return items.filter((/** @type {Report} */ session) => session.slow);
  });
  const charts = CHARTS.map(([title, y, sources]) => {
    const colours = ["accent", "second", "bad"];
    const lines = Object.keys(sources).map((label, index) => ({ label, colour: colours[index] }));
    return { title, sources, chart: new Chart({ lines, height: 230, y, binary: y === bytes }) };
  });
  return {
    element: el(
      "div.stack",
      answers,
      el(
        "div.columns",
        card("Suspect subjects", suspects.element),
        card("Slow sessions", slow.element),
      ),
      el("div.columns", ...charts.map(({ title, chart }) => card(title, chart.element))),
    ),
    async refresh(stats) {
      fill(answers, ...tiles(stats));
      const times = history.map(({ time }) => time);
      for (const { chart, sources } of charts) {
        chart.show(times, ...Object.values(sources).map((source) => source()));
      }
      await Promise.all([listSuspects(ofCaches(stats, "suspect")), listSlow(stats.slow_sessions)]);
    },
    close: () => charts.forEach(({ chart }) => chart.close()),
  };
}
