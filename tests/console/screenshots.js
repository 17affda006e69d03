// Pictures of every view of the demo, wide and narrow, light and dark, to be looked at.
// Usage: TICKWELL=target/release/tickwell node tests/console/screenshots.js FOLDER

import { headers } from "@nats-io/transport-node";
import { chromium } from "playwright-core";

import { Broker, launchOptions } from "./broker.js";

const folder = process.argv[2] ?? "target/screenshots";
const broker = await new Broker('name = "demo"', ["--demo"]).start();
const browser = await chromium.launch(launchOptions());
try {
  const page = await browser.newPage();
  const client = await broker.client({ name: "blotter" });
  client.subscribe("$SUB.durable=blotter.orders.>");
  const persistent = headers();
  persistent.set("Delivery-Mode", "persistent");
  await client.request("orders.new", "buy", { headers: persistent, timeout: 10_000 });
  await page.goto(`http://${broker.http}/`);
  // The charts need some history.
  await page.waitForTimeout(45_000);
  await page.getByText("1 slow").waitFor({ timeout: 120_000 });
  const { items } = await (await fetch(`http://${broker.http}/api/v1/images`)).json();
  const [book, quote] = [true, false].map((kind) => items.find((i) => i.book === kind).subject);
  const views = { overview: "", sessions: "", book: `market/${book}`, quote: `market/${quote}` };
  Object.assign(views, { durables: "", instances: "", events: "", pools: "" });
  for (const [name, place] of Object.entries(views)) {
    await page.goto(`http://${broker.http}/#${place || name}`);
    await page.waitForTimeout(1500);
    await shoot(page, name);
  }
} finally {
  await browser.close();
  await broker.remove();
}

async function shoot(page, name) {
  for (const [size, width] of Object.entries({ wide: 1360, narrow: 390 })) {
    for (const colorScheme of ["light", "dark"]) {
      await page.setViewportSize({ width, height: 760 });
      await page.emulateMedia({ colorScheme });
      await page.waitForTimeout(200);
      const path = `${folder}/${name}-${size}-${colorScheme}.png`;
      await page.screenshot({ path, fullPage: size === "narrow" });
    }
  }
}
