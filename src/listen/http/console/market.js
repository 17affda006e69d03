// Searching the subjects, and watching one.

import { Pages, action, sparingly } from "./api.js";
import { Book, levelsOf } from "./book.js";
import { Table, badge, card, el, fill, subjectLink } from "./dom.js";
import { Feed } from "./feed.js";
import { aligned } from "./format.js";
import { tile } from "./overview.js";

const TYPING_MILLIS = 150;
const WILDCARD = /(^|\.)[*>](\.|$)/;

/** @typedef {import("./feed.js").Fields} Fields */

/** @returns {import("./api.js").View} */
export function market() {
  let selected = "";
  /** @type {Watch | undefined} */
  let watch;
  const subjectCell = (/** @type {Fields} */ { subject }) => {
    const anchor = subjectLink(subject);
    if (subject === selected) anchor.ariaCurrent = "true";
    return anchor;
  };
  const table = new Table(
    [
      ["Subject", subjectCell, "name"],
      ["State", (image) => image.suspect && badge("bad", "suspect"), "number"],
    ],
    "No subject matches.",
  );
  table.element.classList.add("results");
  const results = new Pages("images", table);
  const search = sparingly(() => results.refresh());
  const detail = el("div");
  return {
    element: el("div.market", card("Subjects", searchForm(results), results.element), detail),
    select(subject) {
      watch?.close();
      // White space would end the subject in the protocol, and a wildcard is many subjects.
      selected = /[\0- ]/.test(subject) || WILDCARD.test(subject) ? "" : subject;
      watch = selected ? new Watch(selected) : undefined;
      const hint = el("section.card", el("p.empty", "Choose a subject to watch it live."));
      detail.replaceChildren(watch?.element ?? hint);
      results.redraw();
    },
    refresh(_, user) {
      watch?.offerActions(user.admin);
      return search();
    },
    close: () => watch?.close(),
  };
}

/** @param {Pages} results */
function searchForm(results) {
  const text = Object.assign(document.createElement("input"), {
    type: "search",
    placeholder: "Part of a subject, or md.*.USD",
    ariaLabel: "Search the subjects",
  });
  const suspect = Object.assign(document.createElement("input"), { type: "checkbox" });
  const search = () => {
    const typed = text.value.trim();
    const key = WILDCARD.test(typed) ? "pattern" : "contains";
    results.filter({ [key]: typed, suspect: suspect.checked });
  };
  let timer = 0;
  text.oninput = suspect.oninput = () => {
    clearTimeout(timer);
    timer = window.setTimeout(search, TYPING_MILLIS);
  };
  return el("div", text, el("label", suspect, "Suspect only"));
}

/** One subject, live. */
class Watch {
  #state = el("span.state");
  #actions = el("div.row.end");
  #alert = el("div.alert.bad");
  #quote = el("div.tiles");
  #book = new Book();
  /** @type {Table<[string, unknown]>} */
  #fields = new Table(
    [
      ["Field", ([name]) => el("code", name), "key"],
      ["Value", ([, value]) => (typeof value === "string" ? value : JSON.stringify(value)), "wide"],
    ],
    "The cache holds no image of this subject.",
  );
  #picture = el("div.stack", this.#quote, this.#book.element, card("Fields", this.#fields.element));
  #subject;
  #feed;

  /** @param {string} subject */
  constructor(subject) {
    const heading = el("div.row", el("h1", subject), this.#state, this.#actions);
    this.element = el("div.stack.watch", heading, this.#alert, this.#picture);
    this.#alert.role = "alert";
    this.#subject = subject;
    this.#feed = new Feed(subject, (picture) => this.#show(picture));
  }

  /** @param {boolean} admin */
  offerActions(admin) {
    const name = this.#subject;
    const recap = action({
      label: "Ask for a recap",
      method: "POST",
      collection: "recaps",
      name,
      outcome: ({ heard }) =>
        heard
          ? ["good", `Asked the publisher for a recap of ${name}.`]
          : ["warn", `No publisher listens for recap requests on ${name}.`],
    });
    const remove = action({
      label: "Delete the image",
      method: "DELETE",
      collection: "images",
      name,
      question: `Delete the image of ${name}? Its subscribers will be sent a DELETE.`,
      outcome: () => ["good", `Deleted the image of ${name}.`],
    });
    fill(this.#actions, admin && recap, admin && remove);
  }

  close() {
    this.#feed.close();
    this.#book.close();
  }

  /** @param {import("./feed.js").Picture} picture */
  #show(picture) {
    const [tone, state, warning] = standing(picture);
    fill(this.#state, badge(tone, state));
    fill(this.#alert, warning);
    this.#alert.hidden = !warning;
    this.#picture.classList.toggle("outdated", picture.link !== "live");
    const fields = picture.fields ?? {};
    const isBook = String(fields.MdMsgType).startsWith("BOOK_");
    const [bids, asks] = [levelsOf(fields, "B"), levelsOf(fields, "A")];
    this.#book.element.hidden = !isBook;
    if (isBook) this.#book.show(bids, asks);
    fill(this.#quote, ...quoteTiles(fields));
    this.#quote.hidden = !this.#quote.hasChildNodes();
    this.#fields.show(Object.entries(fields).filter(([name]) => !isBook || name !== "wPriceLevels"));
  }
}

/**
 * @param {import("./feed.js").Picture} picture
 * @returns {[import("./dom.js").Tone, state: string, warning?: string]}
 */
function standing({ link, fields, suspect, refusal }) {
  if (link === "connecting") return ["plain", "connecting"];
  if (link === "refused") return ["bad", "refused", `The broker refuses: ${refusal}`];
  if (link === "lost") return ["bad", "not live", "The link to the broker is lost. Trying again."];
  if (suspect) return ["bad", "suspect", `Suspect: ${suspect}. These values may be wrong.`];
  return fields ? ["good", "live"] : ["warn", "no data"];
}

/** @param {Fields} fields */
function quoteTiles(fields) {
  const sides = [
    { title: "Bid", price: fields.wBidPrice, size: fields.wBidSize },
    { title: "Ask", price: fields.wAskPrice, size: fields.wAskSize },
    { title: "Last trade", price: fields.wTradePrice, size: fields.wTradeVolume },
  ].filter(({ price }) => typeof price === "number");
  const format = aligned(sides.map(({ price }) => price));
  return sides.map(({ title, price, size }) =>
    tile(title, "neutral", format(price), size == null ? "" : `size ${size}`),
  );
}
