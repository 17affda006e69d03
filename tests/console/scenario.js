// A test of the console in Chromium, against the real broker. `cargo test chromium` runs them all.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { chromium } from "playwright-core";

import { Broker, PATIENCE_MILLIS, launchOptions } from "./broker.js";

let browser;
before(async () => (browser = await chromium.launch(launchOptions())));
after(() => browser.close());

/** A test with a broker and a page of its own. The page must throw nothing, and reach no other host. */
export function scenario(name, { toml, login }, body) {
  test(name, { timeout: 600_000 }, async (context) => {
    const broker = new Broker(toml);
    context.after(() => broker.remove());
    await broker.start();
    const page = await browser.newPage({ timezoneId: "UTC" });
    context.after(() => page.close());
    const faults = [];
    const questions = [];
    page.setDefaultTimeout(PATIENCE_MILLIS);
    page.on("pageerror", (error) => faults.push(error));
    page.on("request", (sent) => new URL(sent.url()).host === broker.http || faults.push(sent.url()));
    page.on("console", (line) => line.text().includes("Content Security") && faults.push(line.text()));
    page.on("dialog", (dialog) => questions.push(dialog.message()) && dialog.accept());
    const feed = await broker.client({ name: "feed", user: login?.user, pass: login?.pass });
    await body({
      broker,
      page,
      feed,
      questions,
      context,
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

/** Asks `probe` until it gives `expected`, and fails with the difference if it never does. */
export async function eventually(probe, expected, what) {
  const deadline = Date.now() + PATIENCE_MILLIS;
  for (;;) {
    try {
      return assert.deepEqual(await probe(), expected);
    } catch (error) {
      if (Date.now() > deadline) throw new Error(`${what}: ${error.message}`);
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
  }
}
