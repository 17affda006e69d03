// One subject's page: its image, live or at the moment that the address names, and its past.

import { action } from "./api.js";
import { badge, el, fill, link } from "./dom.js";
import { Feed } from "./feed.js";
import { moment } from "./format.js";
import { ImagePanel } from "./image.js";
import { Past, imageAt } from "./past.js";
import { changed } from "./place.js";

/** @typedef {import("./api.js").Report} Report */
/** @typedef {import("./feed.js").Picture} Picture */

export class SubjectPage {
  #state = el("span.state");
  #actions = el("div.row.end");
  #then = el("div.alert.past.row");
  #alert = el("div.alert.bad");
  #image = new ImagePanel();
  /** @type {Picture} */
  #live = { link: "connecting", fields: null, suspect: null };
  /** The moment that is shown, or empty for the present. */
  #at = "";
  /** @type {Picture | undefined} */
  #asItWas;
  #isCached = true;
  #past;
  #feed;

  /** @param {string} subject */
  constructor(subject) {
    this.subject = subject;
    this.#past = new Past(subject);
    this.#alert.role = "alert";
    const heading = el("div.row", el("h1", subject), this.#state, this.#actions);
    this.element = el(
      "div.stack.watch",
      heading,
      this.#then,
      this.#alert,
      this.#image.element,
      this.#past.element,
    );
    this.#feed = new Feed(subject, (picture) => {
      this.#live = picture;
      if (!this.#at) this.#draw();
    });
  }

  /** @param {import("./place.js").Settings} settings */
  async go(settings) {
    const { at = "" } = settings;
    this.#past.go(settings);
    if (at === this.#at) return;
    this.#at = at;
    this.#asItWas = undefined;
    this.#draw();
    if (!at) return;
    this.#then.scrollIntoView({ block: "nearest" });
    /** @type {Picture} */
    const picture = await imageAt(this.subject, at, { normal: true }).then(
      (image) => ({ link: "live", ...image }),
      (error) => ({ link: "refused", fields: null, suspect: null, refusal: error.message }),
    );
    if (at !== this.#at) return;
    this.#asItWas = picture;
    this.#draw();
  }

  /**
   * @param {Report} stats
   * @param {Report} user
   */
  refresh(stats, user) {
    /** @type {Report | undefined} */
    const cache = stats.caches.find((/** @type {Report} */ { patterns }) =>
      patterns.some((/** @type {string} */ pattern) => covers(pattern, this.subject)),
    );
    this.#past.offer(cache?.history?.from, stats.unix_ms);
    fill(this.#actions, ...(user.admin && !this.#at ? actions(this.subject) : []));
    if (this.#isCached !== Boolean(cache)) {
      this.#isCached = Boolean(cache);
      this.#draw();
    }
  }

  close() {
    this.#at = "";
    this.#feed.close();
    this.#image.close();
    this.#past.close();
  }

  #draw() {
    const at = this.#at;
    const picture = at ? (this.#asItWas ?? { link: "connecting", fields: null, suspect: null }) : this.#live;
    const [tone, state, warning] = at ? standingThen(picture) : standing(picture, this.#isCached);
    fill(this.#state, badge(tone, state));
    fill(this.#alert, warning);
    this.#alert.hidden = !warning;
    const when = at && moment(/^\d+$/.test(at) ? Number(at) : at);
    fill(
      this.#then,
      el("strong", `This is the past: ${when}`),
      link("a.end", changed({ at: "" }), "Back to live"),
    );
    this.#then.hidden = !at;
    this.#image.element.classList.toggle("outdated", picture.link !== "live");
    this.#image.element.classList.toggle("past", Boolean(at));
    let whenEmpty = this.#isCached
      ? "The cache holds no image of this subject."
      : "No cache of this node holds this subject.";
    if (at) whenEmpty = "The cache held no image of this subject then.";
    this.#image.show(picture.fields ?? {}, picture.link === "live" ? whenEmpty : "");
  }
}

/** @typedef {[import("./dom.js").Tone, state: string, warning?: string]} Standing */

/**
 * @param {Picture} picture
 * @param {boolean} isCached
 * @returns {Standing}
 */
function standing({ link, fields, suspect, refusal }, isCached) {
  if (link === "connecting") return ["plain", "connecting"];
  if (link === "refused") return ["bad", "refused", refusal];
  if (link === "lost") return ["bad", "not live", "The link to the broker is lost. Trying again."];
  if (link === "mending")
    return ["bad", "not live", "This page has missed messages. A fresh image is on its way."];
  if (suspect) return ["bad", "suspect", `Suspect: ${suspect}. These values may be wrong.`];
  return fields ? ["good", "live"] : ["warn", isCached ? "no data" : "not cached"];
}

/**
 * @param {Picture} picture
 * @returns {Standing}
 */
function standingThen({ suspect, refusal }) {
  if (suspect) return ["bad", "past, suspect", `Suspect then: ${suspect}. These values may have been wrong.`];
  return ["past", "past", refusal];
}

/**
 * @param {string} pattern
 * @param {string} subject
 */
function covers(pattern, subject) {
  const wanted = pattern.split(".");
  const tokens = subject.split(".");
  const fits = wanted.at(-1) === ">" ? tokens.length >= wanted.length : tokens.length === wanted.length;
  return fits && wanted.every((token, index) => ["*", ">", tokens[index]].includes(token));
}

/** @param {string} name */
function actions(name) {
  return [
    action({
      label: "Ask for a recap",
      method: "POST",
      collection: "recaps",
      name,
      target: `of ${name}`,
      outcome: ({ heard }) =>
        heard
          ? ["good", `Asked the publisher for a recap of ${name}.`]
          : ["warn", `No publisher listens for recap requests on ${name}.`],
    }),
    action({
      label: "Delete the image",
      method: "DELETE",
      collection: "images",
      name,
      target: `of ${name}`,
      question: `Delete the image of ${name}? Its subscribers will be sent a DELETE.`,
      outcome: () => ["good", `Deleted the image of ${name}.`],
    }),
  ];
}
