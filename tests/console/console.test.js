// The console in Chromium, against the real broker. `cargo test chromium` runs this.

import { wsconnect } from "@nats-io/transport-node";
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { chromium } from "playwright-core";

import { Broker, hash, launchOptions } from "./broker.js";

const PATIENCE_MILLIS = 60_000;
const MARKUP = "<img/src=x/onerror=document.title='run'>";

let browser;
before(async () => (browser = await chromium.launch(launchOptions())));
after(() => browser.close());

/** A test with a broker and a page of its own. The page must throw nothing, and reach no other host. */
function scenario(name, { toml, login }, body) {
  test(name, { timeout: 5 * PATIENCE_MILLIS }, async (context) => {
    const broker = new Broker(toml);
    context.after(() => broker.remove());
    await broker.start();
    const page = await browser.newPage({ httpCredentials: login });
    context.after(() => page.close());
    const faults = [];
    page.setDefaultTimeout(PATIENCE_MILLIS);
    page.on("pageerror", (error) => faults.push(error));
    page.on("request", (sent) => new URL(sent.url()).host === broker.http || faults.push(sent.url()));
    page.on("console", (line) => line.text().includes("Content Security") && faults.push(line.text()));
    page.on("dialog", (dialog) => dialog.accept());
    const feed = await broker.client({ name: "feed", user: login?.username, pass: login?.password });
    await body({
      broker,
      page,
      feed,
      open: (view) => page.goto(`http://${broker.http}/#${view}`),
      see: (selector, text) => page.locator(selector, { hasText: text }).first().waitFor(),
      async publish(subject, MdMsgType, MdSeqNum, fields) {
        feed.publish(subject, JSON.stringify({ MdMsgType, MdSeqNum, ...fields }));
        await feed.flush();
      },
    });
    assert.deepEqual(faults, []);
  });
}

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
  await page.locator(".watch canvas").waitFor();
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
  assert.ok(await page.locator(".alert").isHidden());
  // A late recap would bring the image back.
  requests.unsubscribe();
  await feed.flush();
  await page.getByRole("button", { name: "Delete the image" }).click();
  await see(".state", "no data");
});

const SMALL_QUEUES = `[flow]
max_connection_buffer_size = "16KiB"
max_persistent_store_size = "256KiB"`;

scenario("a stalled session appears, and is closed", { toml: SMALL_QUEUES }, async (given) => {
  const { broker, page, feed, open, see } = given;
  await open("overview");
  await see(".tile", "Keeping up");
  const stalled = await broker.client({ name: "risk-screen" });
  stalled.subscribe("$SUB.window=1.ticks");
  await stalled.flush();
  for (let sent = 0; sent < 40; sent++) feed.publish("ticks", "x".repeat(10_000));
  await see(".tile", "1 slow");
  await see("tr", "risk-screen");
  await open("sessions");
  await see("tr", /risk-screen.*holds up feed/);
  await page.getByRole("button", { name: "Close" }).click();
  await stalled.closed();
  await see(".empty", "Nobody subscribes");
});

scenario("a dead letter is shown, and moved back", {}, async ({ page, feed, open, see }) => {
  const jobs = feed.subscribe("$SUB.ack=each.$QUEUE.jobs")[Symbol.asyncIterator]();
  feed.publish("$QUEUE.jobs", "print");
  await jobs.next();
  (await jobs.next()).value.respond("+TERM");
  await open("durables");
  await see("tr", /\$QUEUE\.dead/);
  await page.getByRole("button", { name: "Retry the dead letters of $QUEUE.jobs" }).click();
  await see("#notice", "Moved 1 back");
  assert.equal((await jobs.next()).value.string(), "print");
});

scenario("markup shows as text", {}, async ({ broker, page, feed, open, see }) => {
  const subject = `md.${MARKUP}`;
  feed.publish(subject, `{"MdMsgType":"INITIAL","MdSeqNum":1,"<b>":"${MARKUP}","id":9007199254740993}`);
  feed.publish(subject, `{"MdMsgType":"UPDATE","MdSeqNum":3}`);
  await feed.flush();
  (await broker.client({ name: MARKUP })).subscribe(`$SUB.durable=d.${subject}`);
  for (const view of ["overview", "sessions", "durables", "events", `market/${encodeURIComponent(subject)}`]) {
    await open(view);
    await see(`nav [aria-current]`, view.split("/")[0]);
    await see("td", MARKUP);
    assert.equal(await page.locator("main img").count(), 0);
  }
  await see("tr", `<b>${MARKUP}`);
  await see("td", "9007199254740993");
});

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
  await broker.start();
  await see(".alert", "Suspect: restart");
  await page.locator("#lost").waitFor({ state: "hidden" });
});

const ANN = {
  toml: `[users.ann]\npassword = "${hash("secret")}"\nsubscribe = ["md.open.>"]`,
  login: { username: "ann", password: "secret" },
};

scenario("a user sees what it may, and has no buttons", ANN, async ({ page, open, see, publish }) => {
  await publish("md.open.A", "INITIAL", 1, { wBidPrice: 10.25 });
  await publish("md.closed.A", "INITIAL", 1, { wBidPrice: 66.5 });
  await open("market/md.open.A");
  await see(".tile", "10.25");
  await see(".results a", "md.open.A");
  assert.equal(await page.locator(".results a").count(), 1);
  assert.equal(await page.getByRole("button").count(), 0);
  await open("market/md.closed.A");
  await see(".alert", "Permissions Violation");
  await open("events");
  await see(".empty", "not permitted");
});

scenario("lists are paged, and the pools are weighed", {}, async ({ page, open, see, publish }) => {
  for (let n = 100; n < 160; n++) await publish(`md.S${n}`, "INITIAL", 1, { wBidPrice: n });
  await open("market");
  await page.getByRole("button", { name: "Next" }).click();
  await see(".pager", "51–60 of 60");
  assert.equal(await page.locator(".results a").first().textContent(), "md.S150");
  await open("pools");
  await see("code", /buffer_sizes = \[\d+(, \d+){4}\]/);
  await open("instances");
  await see("tr", /serving.*md.*60/);
});

scenario("a stock client on /ws sends and gets a large message", {}, async ({ broker, feed }) => {
  feed.subscribe("echo", { callback: (_, request) => request.respond(request.data) });
  await feed.flush();
  const client = await wsconnect({ servers: `ws://${broker.http}/ws`, reconnect: false });
  const payload = Uint8Array.from({ length: 3 << 20 }, (_, index) => index % 251);
  const reply = await client.request("echo", payload, { timeout: PATIENCE_MILLIS });
  assert.ok(Buffer.from(payload).equals(reply.data));
  await client.close();
});
