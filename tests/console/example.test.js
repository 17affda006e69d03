// The example page in Chromium, served from an origin of its own.

import { context } from "esbuild";
import { test } from "node:test";
import { chromium } from "playwright-core";

import { Broker, PATIENCE_MILLIS, launchOptions, newToken } from "./broker.js";

test("the example page shows a watchlist and a ladder from another origin", async (scope) => {
  const folder = new URL("../../examples/browser", import.meta.url).pathname;
  const build = { entryPoints: [`${folder}/screen.js`], bundle: true, format: "esm", write: false };
  const site = await context({ ...build, outdir: `${folder}/bundle` });
  scope.after(() => site.dispose());
  const { port } = await site.serve({ host: "127.0.0.1", port: 0, servedir: folder });
  const [token, digest] = newToken();
  const broker = new Broker(
    `listen.http_origins = "http://127.0.0.1:${port}"\nusers.screen.token = "${digest}"`,
  );
  scope.after(() => broker.remove());
  const feed = await (await broker.start()).client({ token });
  const publish = (subject, MdMsgType, MdSeqNum, fields) =>
    feed.publish(`md.demo.${subject}`, JSON.stringify({ MdMsgType, MdSeqNum, ...fields }));
  const bid = (wPlPrice, wPlAction = "A") => ({ wPlSide: "B", wPlPrice, wPlSize: 7, wPlAction });
  publish("ALDER", "INITIAL", 1, { wBidPrice: 10.5, wAskPrice: 11 });
  publish("ALDER.book", "BOOK_INITIAL", 1, { wPriceLevels: [1, 2, 3, 4, 5, 6].map((price) => bid(price)) });

  const browser = await chromium.launch(launchOptions());
  scope.after(() => browser.close());
  const page = await browser.newPage();
  page.setDefaultTimeout(PATIENCE_MILLIS);
  const see = (selector, text) => page.locator(selector, { hasText: text }).first().waitFor();
  const connect = async (host) => {
    await page.goto(`http://${host}:${port}/`);
    await page.getByLabel("Broker").fill(`ws://${broker.http}`);
    await page.getByLabel("Token").fill(token);
    await page.getByRole("button").click();
  };
  await connect("localhost");
  await see("[role=status]", "Could not connect");

  await connect("127.0.0.1");
  await see("#watchlist tr", "md.demo.ALDER10.511live");
  publish("ALDER.book", "BOOK_UPDATE", 2, { wPriceLevels: [bid(6, "D")] });
  await see("#ladder tbody", /^75live74live73live72live71live$/);
  publish("ALDER", "QUOTE", 5, { wBidPrice: 10.75 });
  await see("#watchlist tr", "md.demo.ALDER10.7511suspect");
  broker.process.kill("SIGSTOP");
  await see("#ladder tr", "not live");
});
