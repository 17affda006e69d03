// What the console shows of a subject is what the cache holds.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { eventually, scenario } from "./scenario.js";

const level = (wPlSide, wPlPrice, wPlSize, wPlAction = "A") => ({ wPlSide, wPlPrice, wPlSize, wPlAction });

scenario("a book is found, and changes as it is watched", {}, async ({ page, open, see, publish }) => {
  const wPriceLevels = [level("B", 99.5, 10), level("B", 99, 20), level("A", 100.25, 30)];
  await publish("md.BTC/USD", "BOOK_INITIAL", 1, { wPriceLevels });
  await publish("md.OTHER", "INITIAL", 1, {});
  await open("market");
  await see(".results a", "md.OTHER");
  await page.getByRole("searchbox").fill("btc");
  await page.getByRole("link", { name: "md.OTHER" }).waitFor({ state: "detached" });
  await page.getByRole("link", { name: "md.BTC/USD" }).click();
  await see(".ladder", "spread 0.75");
  const changes = [level("B", 99.5, 0, "D"), level("A", 100.25, 7, "U"), level("A", 101, 5)];
  await publish("md.BTC/USD", "BOOK_UPDATE", 2, { wPriceLevels: changes });
  await see(".ladder", "spread 1.25");
  const column = (cell) => page.locator(`.ladder ${cell}`).allTextContents();
  assert.deepEqual(await column(".price"), ["101.00", "100.25", "99.00"]);
  assert.deepEqual(await column(".size"), ["5", "7", "20"]);
  await page.locator(".image canvas").waitFor();
});

scenario("a suspect mark comes and goes", {}, async ({ page, feed, open, see, publish }) => {
  await publish("md.IBM", "INITIAL", 1, { wBidPrice: 10 });
  await open("market/md.IBM");
  await see(".state", /^live/);
  await publish("md.IBM", "QUOTE", 5, { wBidPrice: 11.5 });
  await see(".alert", "Suspect: sequence-gap");
  await see(".tile", "11.5");
  assert.equal(await page.locator(".state").textContent(), "suspect");
  await open("overview");
  await see(".tile", "1 suspect");
  await page.getByRole("link", { name: "md.IBM" }).click();
  await see(".alert", "Suspect: sequence-gap");
  const recap = () => publish("md.IBM", "RECAP", 6, { wBidPrice: 12 });
  const requests = feed.subscribe("$RECAP.md.IBM", { callback: recap });
  await feed.flush();
  await page.getByRole("button", { name: "Ask for a recap" }).click();
  await see("#notice", "Asked the publisher");
  await see(".state", /^live/);
  assert.ok(await page.locator(".alert.bad").isHidden());
  // A late recap would bring the image back.
  requests.unsubscribe();
  await feed.flush();
  await page.getByRole("button", { name: "Delete the image" }).click();
  await see(".state", "no data");
});

/** The state, the ladder and the fields on the page. */
function onPage(page) {
  return page.evaluate(() => {
    const rows = (selector) =>
      [...document.querySelectorAll(selector)]
        .filter((row) => row.checkVisibility())
        .map((row) => [...row.cells].map((cell) => cell.textContent));
    const number = (text) => Number(text.replaceAll(",", ""));
    return {
      state: document.querySelector(".state")?.textContent,
      ladder: rows(".ladder :is(.bid, .ask)").map(([side, ...numbers]) => [side, ...numbers.map(number)]),
      fields: Object.fromEntries(rows(".image tr:has(td.key)")),
    };
  });
}

/** The same from `tickwell get`: the ladder that it draws of the cache's image, and the normal form's fields. */
function byGet(broker, subject) {
  const [heading, titles, drawing = ""] = broker
    .run("get", subject, "--text")
    .split(/^( *BID) +PRICE +ASK +ORDERS$/m);
  if (!heading) return { state: "no data", ladder: [], fields: {} };
  const ladder = drawing
    .split("\n")
    .filter((line) => line.includes("█"))
    .map((line) => {
      const [first, second, orders] = line.trim().split(/ +/).map(Number);
      const isAsk = line[titles.length - 1] === " ";
      return isAsk ? ["ask", first, second, orders] : ["bid", second, first, orders];
    });
  const image = JSON.parse(broker.run("get", subject, "--normal"));
  delete image.wPriceLevels;
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const fields = Object.fromEntries(Object.entries(image).map(([name, value]) => [name, text(value)]));
  return { state: heading.includes("SUSPECT") ? "suspect" : "live", ladder, fields };
}

/** Numbers go by their values, since `JSON.parse` has not kept their digits. A suspect's status is the page's state. */
function comparable({ state, ladder, fields }) {
  const plain = (text) => (/^[-\d[{]/.test(text) ? text.replace(/-?\d+\.?\d*(e[-+]?\d+)?/gi, Number) : text);
  const kept = Object.entries(fields).filter(([name]) => state !== "suspect" || name !== "MdMsgStatus");
  return { state, ladder, fields: Object.fromEntries(kept.map(([name, text]) => [name, plain(text)])) };
}

const agree = ({ page, broker }, subject, what) =>
  eventually(async () => comparable(await onPage(page)), comparable(byGet(broker, subject)), what);

const HEADER_SOURCE = readFileSync(new URL("../../src/market/header.rs", import.meta.url), "utf8");
const TYPES = /MsgType \{([^}]*)/.exec(HEADER_SOURCE)[1].match(/[A-Z_]+/g);

scenario("after a message of any type, the page is as get", {}, async (given) => {
  const { page, feed, open, see, publish } = given;
  assert.ok(TYPES.includes("MISC") && TYPES.includes("BOOK_CLEAR"));
  for (const type of [...TYPES, undefined]) {
    const subject = `md.${type}`;
    await publish(subject, "INITIAL", 1, { wBidPrice: 10, wAskPrice: 11 });
    await open(`market/${subject}`);
    await see(".watch", new RegExp(`^${subject}live`));
    await publish(subject, type, type && 2, { wBidPrice: 5 });
    // Where nothing is to change, a later message shows that the page has had its chance.
    const { MdSeqNum } = JSON.parse((await feed.request(`$GET.${subject}`)).string() || "{}");
    if (MdSeqNum) await publish(subject, "UPDATE", MdSeqNum + 1, { wSymbol: "later" });
    await agree(given, subject, type);
  }
  assert.equal(await page.locator(".tile strong").first().textContent(), "10");
});

const BOOKS = readFileSync(new URL("../cases/book-cases.jsonl", import.meta.url), "utf8")
  .trim()
  .split("\n")
  .map((line) => JSON.parse(line));

scenario("a book in any form is the one that get draws", {}, async (given) => {
  const { feed, open, see } = given;
  for (const [number, { name, messages }] of BOOKS.entries()) {
    const subject = `md.book${number}`;
    const send = (message, index) =>
      feed.publish(subject, JSON.stringify({ MdSeqNum: index + 1, ...message }));
    send(messages[0], 0);
    await feed.flush();
    await open(`market/${subject}`);
    await see("h1", new RegExp(`^${subject}$`));
    await agree(given, subject, `${name}, as published`);
    messages.slice(1).forEach((message, index) => send(message, index + 1));
    await feed.flush();
    await agree(given, subject, name);
  }
});

scenario("a subject that no cache holds is not drawn", {}, async ({ page, open, see, publish }) => {
  await open("market/other.X");
  await see(".state", "not cached");
  await publish("other.X", "BOOK_UPDATE", 7, { wPriceLevels: [level("B", 1, 1)] });
  await see(".empty", "No cache of this node holds this subject");
  assert.deepEqual(await onPage(page), { state: "not cached", ladder: [], fields: {} });
});

scenario(
  "a raw payload is shown as it is",
  { toml: 'cache.md.plugin = "raw"' },
  async ({ feed, open, see }) => {
    feed.publish("md.X", "not JSON");
    await open("market/md.X");
    await see("tr", "payloadnot JSON");
    feed.publish("md.X", '{"a":1.50}');
    await see("tr", "a1.50");
  },
);

scenario(
  "numbers keep their digits",
  { toml: "cache.md.price_decimals = 12" },
  async ({ page, feed, open, see, publish }) => {
    const numbers = {
      a: "101.20",
      b: "0.00000012",
      c: "1234567890.123456789012",
      d: "[1.10,9007199254740993]",
      wBidPrice: "1.2e-10",
    };
    const members = Object.entries(numbers).map(([name, text]) => `"${name}":${text}`);
    feed.publish("md.A", `{"MdMsgType":"INITIAL","MdSeqNum":1,${members.join(",")}}`);
    await open("market/md.A");
    await see(".tile strong", /^0\.00000000012$/);
    const { fields } = await onPage(page);
    assert.deepEqual(
      Object.keys(numbers).map((name) => fields[name]),
      Object.values(numbers),
    );
    await publish("md.B", "BOOK_INITIAL", 1, { wPriceLevels: [level("B", 1.2e-10, 1), level("A", 0.3, 1)] });
    await open("market/md.B");
    await see(".ladder", "spread 0.29999999988");
    assert.deepEqual(await page.locator(".price").allTextContents(), ["0.30000000000", "0.00000000012"]);
  },
);

scenario("a ladder fits, and says how much of the book it is", {}, async ({ page, open, see, publish }) => {
  const wPriceLevels = Array.from({ length: 60 }, (_, n) =>
    level("B", (54110 + n) / 1e8, 12345678.1234567 + n),
  );
  await publish("md.DEEP", "BOOK_INITIAL", 1, { wPriceLevels });
  await open("market/md.DEEP");
  await see(".pager", "The best 10 a side, of 60 bids and 0 asks");
  await see("small", "The best 50 a side");
  for (const width of [1280, 360]) {
    await page.setViewportSize({ width, height: 800 });
    const overflow = (ladder) =>
      Math.max(0, ladder.getBoundingClientRect().right - ladder.parentElement.getBoundingClientRect().right);
    await eventually(() => page.locator(".ladder").evaluate(overflow), 0, `at ${width}`);
  }
  for (let times = 0; times < 2; times++) await page.getByRole("button", { name: "More levels" }).click();
  await see(".pager", "All 60 bids");
  assert.equal(await page.locator(".price").count(), 60);

  await publish("md.THIN", "BOOK_INITIAL", 1, { wPriceLevels: [level("B", 10, 5), level("A", 11, 5)] });
  await open("market/md.THIN");
  await see(".ladder", "spread 1");
  const isColoured = (canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((red, at) => at % 4 === 0 && data[at + 1] > red + 50).length > 1000;
  };
  await eventually(() => page.locator(".image canvas").evaluate(isColoured), true, "the bids' area");
});

scenario("the search is in the address, in any letter case", {}, async ({ page, open, see, publish }) => {
  for (const subject of ["md.Zürich", "md.BTCUSD", "md.100%"])
    await publish(subject, "INITIAL", 1, { wBidPrice: 1 });
  await open("market/md.100%");
  await see(".state", /^live/);
  await page.getByRole("searchbox").fill("ZÜR");
  const found = () => page.locator(".results a").allTextContents();
  await eventually(found, ["md.Zürich"], "the search");
  await page.reload();
  await eventually(found, ["md.Zürich"], "after a reload");
  assert.equal(await page.getByRole("searchbox").inputValue(), "ZÜR");
  await page.getByRole("searchbox").fill("*USD");
  await see(".empty", "leave it out: USD");
});

scenario(
  "on a slow link, a deleted image leaves the list at the next look",
  {},
  async ({ page, open, see, publish }) => {
    await publish("md.A", "INITIAL", 1, {});
    const looks = { stats: 0, images: 0 };
    await page.route("**/api/v1/**", async (route) => {
      const name = new URL(route.request().url()).pathname.split("/").at(-1);
      if (name in looks) looks[name]++;
      await new Promise((resolve) => setTimeout(resolve, 200));
      await route.continue().catch(() => {});
    });
    await open("market/md.A");
    await see(".results a", "md.A");
    await page.getByRole("button", { name: "Delete the image" }).click();
    await see(".empty", "No subject matches");
    assert.ok(looks.images >= looks.stats - 1, JSON.stringify(looks));
  },
);

scenario(
  "a subject's page goes back in time",
  { toml: 'cache.md.history = "1h"' },
  async ({ page, open, see, publish }) => {
    await publish("md.A", "BOOK_INITIAL", 1, { wPriceLevels: [level("B", 10, 5), level("A", 11, 5)] });
    await publish("md.A", "TRADE", 2, { wTradePrice: 10.5, wTradeVolume: 300 });
    await publish("md.A", "BOOK_UPDATE", 9, { wPriceLevels: [level("B", 10.25, 1)] });
    await publish("md.A", "BOOK_RECAP", 9, { wPriceLevels: [level("B", 20, 5), level("A", 21, 5)] });
    await open("market/md.A");
    await see(".history small", "sampled every");
    await see(".history .u-legend", /Bid20Ask21/);
    const prices = () => page.locator(".price").allTextContents();
    await page.locator(".history tr", { hasText: "10.5300" }).getByRole("link").click();
    await see(".alert.past", "This is the past");
    await eventually(prices, ["11", "10"], "the book at the trade");
    assert.equal(await page.locator(".state").textContent(), "past");
    await page.locator(".history tr", { hasText: "sequence-gap" }).getByRole("link").click();
    await see(".alert", "Suspect then: sequence-gap");
    await page.getByLabel("At", { exact: true }).fill("2020-01-01T10:31:05");
    await page.getByRole("button", { name: "Show that moment" }).click();
    await see(".alert.past", "2020-01-01 10:31:05.000 UTC");
    await see(".alert.bad", "The broker refuses");
    await page.getByRole("link", { name: "Back to live" }).click();
    await see(".state", /^live/);
    assert.deepEqual(await prices(), ["21", "20"]);
  },
);

scenario("the page says when it has lost the broker", {}, async ({ broker, page, open, see, publish }) => {
  await publish("md.IBM", "INITIAL", 1, { wBidPrice: 10 });
  await open("market/md.IBM");
  await see(".state", /^live/);
  broker.process.kill("SIGSTOP");
  await see(".state", "not live");
  await see("#lost", "not answering");
  broker.process.kill("SIGCONT");
  await see(".state", /^live/);
  await broker.stop("SIGTERM");
  await see(".state", "not live");
  await page.getByRole("button", { name: "Ask for a recap" }).click();
  await see("#notice", "The broker is not answering");
  await broker.start();
  await see(".alert", "Suspect: restart");
  await page.locator("#lost").waitFor({ state: "hidden" });
});
