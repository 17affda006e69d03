// Pictures of every view, wide and narrow, light and dark, to be looked at.
// Usage: TICKWELL=target/release/tickwell node tests/console/screenshots.js FOLDER [RECORDED_FEED]
//
// They are of the demo or, with a feed for `tickwell replay`, of that feed with 300 clients and a
// storm of events.

import { headers } from "@nats-io/transport-node";
import { chromium } from "playwright-core";

import { Broker, launchOptions } from "./broker.js";

const [folder = "target/screenshots", feed] = process.argv.slice(2);
const INCIDENT = `name = "incident"
cache.md = { subjects = ">", history = "1h" }
flow = { max_connection_buffer_size = "64KiB", max_persistent_store_size = "1MiB", enable_publisher_slowdown = false }`;

const broker = await (feed ? new Broker(INCIDENT) : new Broker('name = "demo"', ["--demo"])).start();
const browser = await chromium.launch(launchOptions());
let calm = () => {};
try {
  const page = await browser.newPage();
  const client = await broker.client({ name: "blotter" });
  client.subscribe("$SUB.durable=blotter.orders.>");
  const persistent = headers();
  persistent.set("Delivery-Mode", "persistent");
  await client.request("orders.new", "buy", { headers: persistent, timeout: 10_000 });
  await page.goto(`http://${broker.http}/`);
  if (feed) calm = await incident(client);
  // The charts need some history.
  await page.waitForTimeout(feed ? 20_000 : 45_000);
  await page.getByText(/\d slow/).waitFor({ timeout: 120_000 });
  const { items } = await (await fetch(`http://${broker.http}/api/v1/images`)).json();
  const [book, quote] = [true, false].map((kind) =>
    encodeURIComponent(items.findLast((i) => i.book === kind && !i.suspect).subject),
  );
  const views = { overview: "", sessions: "", book: `market/${book}`, quote: `market/${quote}` };
  Object.assign(views, {
    past: `market/${book}?at=${Date.now() - 10_000}`,
    durables: "",
    instances: "",
    events: "",
    pools: "",
  });
  for (const [name, place] of Object.entries(views)) {
    await page.goto(`http://${broker.http}/#${place || name}`);
    await page.waitForTimeout(1500);
    await shoot(page, name);
  }
} finally {
  calm();
  await browser.close();
  await broker.remove();
}

/** Returns a function that ends it. */
async function incident(client) {
  for (let number = 0; number < 300; number++) {
    const screen = await broker.client({ name: `screen-${number}` });
    if (number % 50 === 0) screen.subscribe("$SUB.image,window=10.>");
    else for (let symbol = 0; symbol < 12; symbol++) screen.subscribe(`NYSE.S${number + symbol}`);
  }
  const replay = broker.spawn("replay", "--rate=1000", feed);
  let number = 0;
  const storm = setInterval(
    () =>
      client.publish(
        `NOISE.S${number++ % 64}`,
        `{"MdMsgType":"${number % 3 ? "QUOTE" : "INITIAL"}","MdSeqNum":${number}}`,
      ),
    20,
  );
  return () => {
    clearInterval(storm);
    replay.kill();
  };
}

async function shoot(page, name) {
  for (const [size, width] of Object.entries({ wide: 1280, narrow: 390 })) {
    for (const colorScheme of ["light", "dark"]) {
      await page.setViewportSize({ width, height: 760 });
      await page.emulateMedia({ colorScheme });
      await page.waitForTimeout(200);
      const path = `${folder}/${name}-${size}-${colorScheme}.png`;
      await page.screenshot({ path, fullPage: size === "narrow" || Boolean(feed) });
    }
  }
}
