// One image: its quote, its book and its fields.

import { Book, levelsOf } from "./book.js";
import { Digits, aligned, toJson } from "./digits.js";
import { card, el, fill, tile } from "./dom.js";
import { Table } from "./table.js";

/** @typedef {import("./digits.js").Fields} Fields */

export class ImagePanel {
  #quote = el("div.tiles");
  #book = new Book();
  /** @type {Table<[string, unknown]>} */
  #fields = new Table(
    [
      ["Field", ([name]) => el("code", name), "key"],
      ["Value", ([, value]) => (typeof value === "string" ? value : toJson(value)), "wide"],
    ],
    "",
  );
  element = el("div.stack.image", this.#quote, this.#book.element, card("Fields", this.#fields.element));

  /**
   * @param {Fields} fields
   * @param {string} whenEmpty
   */
  show(fields, whenEmpty) {
    const isBook = fields.MdMsgType === "BOOK_INITIAL";
    this.#book.element.hidden = !isBook;
    if (isBook) this.#book.show(levelsOf(fields, "B"), levelsOf(fields, "A"));
    fill(this.#quote, ...quoteTiles(fields));
    this.#quote.hidden = !this.#quote.hasChildNodes();
    this.#fields.show(
      Object.entries(fields).filter(([name]) => !isBook || name !== "wPriceLevels"),
      { whenEmpty },
    );
  }

  close() {
    this.#book.close();
  }
}

/** @param {Fields} fields */
function quoteTiles(fields) {
  const sides = [
    { title: "Bid", price: fields.wBidPrice, size: fields.wBidSize },
    { title: "Ask", price: fields.wAskPrice, size: fields.wAskSize },
    { title: "Last trade", price: fields.wTradePrice, size: fields.wTradeVolume },
  ].filter(({ price }) => price instanceof Digits);
  const format = aligned(sides.map(({ price }) => price));
  return sides.map(({ title, price, size }) =>
    tile(title, "neutral", format(price), size == null ? "" : `size ${toJson(size)}`),
  );
}
