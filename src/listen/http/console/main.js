// The frame: which view is shown, the poll that feeds it, and the warning when the broker is lost.

import { Refusal, get } from "./api.js";
import { badge, el, fill, link, part } from "./dom.js";
import { clock } from "./format.js";
import { durables, events, instances, sessions } from "./lists.js";
import { market } from "./market.js";
import { overview, remember } from "./overview.js";
import { pools } from "./pools.js";

const POLL_MILLIS = 1000;

/** @type {Map<string, () => import("./api.js").View>} */
const VIEWS = new Map(
  Object.entries({ overview, market, sessions, durables, instances, events, pools }),
);

/** @type {{name: string, view: import("./api.js").View} | undefined} */
let shown;
/** @type {number | undefined} */
let lastHeard;
let pollNow = () => {};

function route() {
  const [, asked, argument] = /^#?([^/]*)\/?(.*)$/.exec(location.hash) ?? [];
  const name = VIEWS.has(asked) ? asked : "overview";
  if (shown?.name !== name) {
    shown?.view.close?.();
    shown = { name, view: (VIEWS.get(name) ?? overview)() };
    part("main").replaceChildren(shown.view.element);
  }
  const tabs = [...VIEWS.keys()].map((each) => {
    const tab = link("a", `#${each}`, each[0].toUpperCase() + each.slice(1));
    if (each === name) tab.ariaCurrent = "page";
    return tab;
  });
  fill(part("nav"), ...tabs);
  shown.view.select?.(decodeURIComponent(argument));
  pollNow();
}

async function poll() {
  const lost = part("#lost");
  try {
    const [stats, user] = await Promise.all([get("stats"), get("user")]);
    remember(stats);
    showNode(stats, user.name);
    await shown?.view.refresh(stats, user);
    lastHeard = Date.now();
    lost.hidden = true;
  } catch (error) {
    const cause = error instanceof Refusal ? `The broker refuses: ${error.message}.` : "The broker is not answering.";
    fill(lost, cause, lastHeard !== undefined && ` What is shown dates from ${clock(lastHeard)}.`);
    fill(part("#node"), badge("bad", "no contact"));
    lost.hidden = false;
  }
}

/**
 * @param {import("./api.js").Report} stats
 * @param {string} user
 */
function showNode({ node, vpn, health }, user) {
  document.title = `${node} · Tickwell`;
  const who = [node, vpn !== "default" && `VPN ${vpn}`, user].filter(Boolean).join(" · ");
  fill(part("#node"), el("span.muted", who), badge(health === "serving" ? "good" : "bad", health));
}

async function pollForEver() {
  for (;;) {
    const due = new Promise((resolve) => {
      pollNow = () => resolve(null);
      setTimeout(resolve, POLL_MILLIS);
    });
    await poll();
    await due;
  }
}

addEventListener("hashchange", route);
pollForEver();
route();
