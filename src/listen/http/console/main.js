// The frame: who is signed in, which view is shown, the poll that feeds it, and what is wrong with the node.

import { Refusal, get } from "./api.js";
import { sessions } from "./clients.js";
import { badge, button, el, fill, link, part } from "./dom.js";
import { events } from "./events.js";
import { dated } from "./format.js";
import { durables, instances } from "./lists.js";
import { currentLogin, forgetLogin } from "./login.js";
import { market } from "./market.js";
import { forgetSamples, overview, remember } from "./overview.js";
import { here } from "./place.js";
import { pools } from "./pools.js";
import { signIn } from "./sign-in.js";

const POLL_MILLIS = 1000;

/** @typedef {import("./api.js").Report} Report */

/** @type {Map<string, () => import("./api.js").View>} */
const VIEWS = new Map(Object.entries({ overview, market, sessions, durables, instances, events, pools }));

/** @type {{name: string, view: import("./api.js").View} | undefined} */
let shown;
/** @type {Report | undefined} Unset until the broker has said who is signed in. */
let user;
/** @type {string | undefined} Set when the sign-in page is wanted, to what it is to say. */
let reasonToSignIn;
/** @type {number | undefined} */
let lastHeard;
let pollNow = () => {};

function route() {
  if (!user) return;
  const place = here();
  const offered = [...VIEWS.keys()].filter((name) => name !== "events" || user?.admin);
  const name = offered.includes(place.view) ? place.view : "overview";
  if (shown?.name !== name) {
    const hadFocus = part("main").contains(document.activeElement);
    shown?.view.close?.();
    shown = { name, view: (VIEWS.get(name) ?? overview)() };
    part("main").replaceChildren(shown.view.element);
    if (hadFocus) part("main").focus({ preventScroll: true });
  }
  const tabs = offered.map((each) => {
    const tab = link("a", `#${each}`, each[0].toUpperCase() + each.slice(1));
    if (each === name) tab.ariaCurrent = "page";
    return tab;
  });
  fill(part("nav"), ...tabs);
  shown.view.go?.(place);
}

async function poll() {
  const lost = part("#lost");
  try {
    const isFirst = !user;
    // A refused login is an event, so the first request goes alone.
    const caller = await get("user");
    const stats = await get("stats");
    const hasNewRights = caller.admin !== user?.admin;
    user = caller;
    if (isFirst || hasNewRights) route();
    remember(stats);
    showNode(stats, caller.name);
    await shown?.view.refresh(stats, caller);
    lastHeard = Date.now();
    lost.hidden = true;
  } catch (error) {
    if (error instanceof Refusal && error.code === "login-refused") {
      reasonToSignIn = currentLogin() ? "The broker no longer accepts your login. Sign in again." : "";
      return pollNow();
    }
    const age = lastHeard !== undefined && ` What is shown dates from ${dated(lastHeard)}.`;
    fill(lost, /** @type {Error} */ (error).message, age);
    fill(part("#health"), badge("bad", "no contact"));
    lost.hidden = false;
  }
}

/**
 * @param {Report} stats
 * @param {string} name The user's, which is empty when there are no users.
 */
function showNode({ node, vpn, health, bus, replication, audit_writable }, name) {
  document.title = `${node} · Tickwell`;
  const who = [node, vpn !== "default" && `VPN ${vpn}`, name].filter(Boolean).join(" · ");
  const state = bus === "cut-off" ? "cut off" : health;
  const leave = button(currentLogin() ? "Sign out" : "Sign in", () => {
    forgetLogin();
    reasonToSignIn = "";
    pollNow();
  });
  fill(part("#who"), el("span.muted", who), name && leave);
  fill(part("#health"), badge(state === "serving" ? "good" : "bad", state));
  const troubles = [
    bus === "cut-off" && "This node is cut off from its bus, and knows nothing of the other nodes.",
    bus === "connected" &&
      replication &&
      replication !== "ready" &&
      `Nothing can be replicated: ${replication}.`,
    audit_writable === false && "The audit file cannot be written, so logins and subscriptions are refused.",
  ].filter(Boolean);
  fill(part("#troubles"), troubles.join(" "));
  part("#troubles").hidden = troubles.length === 0;
}

/** Leaves nothing of the last user's on the page, and nothing that would ask the broker again. */
function clear() {
  shown?.view.close?.();
  shown = user = lastHeard = undefined;
  forgetLogin();
  forgetSamples();
  ["nav", "#who", "#health"].forEach((selector) => fill(part(selector)));
  ["#lost", "#troubles", "#notice"].forEach((selector) => (part(selector).hidden = true));
  document.querySelector("dialog")?.close();
}

async function pollForEver() {
  for (;;) {
    if (reasonToSignIn !== undefined) {
      clear();
      await signIn(part("main"), reasonToSignIn);
      reasonToSignIn = undefined;
    }
    const due = new Promise((resolve) => {
      pollNow = () => resolve(null);
      setTimeout(resolve, POLL_MILLIS);
    });
    await poll();
    await due;
  }
}

addEventListener("hashchange", () => {
  route();
  pollNow();
});
addEventListener("acted", () => pollNow());
pollForEver();
