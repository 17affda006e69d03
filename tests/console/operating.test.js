// The console during an incident.

import { wsconnect } from "@nats-io/transport-node";
import assert from "node:assert/strict";

import { Broker, PATIENCE_MILLIS, startBus } from "./broker.js";
import { eventually, scenario } from "./scenario.js";

const MARKUP = "<img/src=x/onerror=document.title='run'>";

const SMALL_QUEUES = `[flow]
max_connection_buffer_size = "16KiB"
max_persistent_store_size = "256KiB"`;

scenario(
  "a stalled session is reached from the overview, and closed",
  { toml: SMALL_QUEUES },
  async (given) => {
    const { broker, page, feed, questions, open, see } = given;
    await open("overview");
    await see(".tile", "Keeping up");
    const [stalled, twin] = [
      await broker.client({ name: "risk-screen" }),
      await broker.client({ name: "risk-screen" }),
    ];
    stalled.subscribe("$SUB.window=1.ticks");
    twin.subscribe("other");
    await Promise.all([stalled.flush(), twin.flush()]);
    for (let sent = 0; sent < 40; sent++) feed.publish("ticks", "x".repeat(10_000));
    await see(".tile", "1 slow");
    await page.getByRole("link", { name: "risk-screen" }).click();
    await see("tr", /risk-screen.*holds up feed.*ticks/);
    const address = await page.getByRole("searchbox").inputValue();
    await page
      .getByRole("button", { name: `Close the connection of risk-screen at ${address}` })
      .first()
      .click();
    await stalled.closed();
    assert.match(questions[0], new RegExp(`risk-screen at ${address}.*\\$SUB.window=1.ticks`, "s"));
    await see(".empty", "No session matches");
    await twin.flush();
    await open("events?kind=closed");
    await see("tr", new RegExp(`undelivered [1-9].*${address}.*ticks`));
  },
);

scenario(
  "the overview says whose drops they are, and leads to every suspect",
  { toml: `${SMALL_QUEUES}\nstore_message_to_disk = false` },
  async (given) => {
    const { broker, page, feed, open, see, publish } = given;
    const stalled = await broker.client({ name: "risk-screen" });
    stalled.subscribe("$SUB.window=1.ticks");
    await stalled.flush();
    for (let sent = 0; sent < 10; sent++) feed.publish("ticks", "x".repeat(10_000));
    for (let n = 0; n < 64; n++) await publish(`md.S${n}`, "INITIAL", 1, { MdMsgStatus: "STALE" });
    await publish("md.GOOD", "INITIAL", 1, {});
    await open("overview");
    await see("tr", /risk-screen.*ticks.*queue-full/);
    await page.getByRole("link", { name: "All 64 in the market" }).click();
    await see(".pager", "1–50 of 64");
  },
);

scenario("clients are searched, sorted and listed in full", {}, async ({ broker, page, open, see }) => {
  for (const name of ["zeta", "alpha"]) {
    const client = await broker.client({ name });
    for (let n = 10; n < 40; n++) client.subscribe(`${name}.S${n}`);
    await client.flush();
  }
  await open("sessions");
  const names = () => page.locator("tbody").first().locator("td:first-child a").allTextContents();
  await eventually(names, ["zeta", "alpha"], "by age");
  await see("tr", /^feed/);
  await page.getByLabel("Sort by").selectOption("client");
  await eventually(names, ["alpha", "zeta"], "by name");
  await page.getByRole("searchbox").fill("zeta.S39");
  await eventually(names, ["zeta"], "by subject");
  await page.getByRole("button", { name: "All 30" }).click();
  assert.equal((await page.locator("dialog pre").textContent()).split("\n").length, 30);
});

scenario("no row moves under the pointer, and the focus stays", {}, async ({ broker, page, open }) => {
  const join = async (name) => {
    const client = await broker.client({ name });
    client.subscribe("a");
    await client.flush();
    return client;
  };
  const first = await join("b");
  await join("c");
  await open("sessions?sort=client");
  const names = () => page.locator("tbody").first().locator("td:first-child a").allTextContents();
  const close = page.getByRole("button", { name: "Close the connection of c at" }).first();
  await close.focus();
  await close.hover();
  await join("a");
  await first.close();
  await page.locator("tr.left").first().waitFor();
  assert.deepEqual(await names(), ["b", "c"]);
  await page.mouse.move(0, 0);
  await eventually(names, ["a", "c"], "once the pointer has gone");
  assert.ok(await close.evaluate((button) => button === document.activeElement));
});

scenario(
  "Enter on a tab, a result or Next leaves the focus there",
  {},
  async ({ page, open, see, publish }) => {
    for (let n = 100; n < 160; n++) await publish(`md.S${n}`, "INITIAL", 1, { wBidPrice: n });
    const focused = () => page.evaluate(() => document.activeElement.textContent);
    await open("overview");
    for (const [role, name, selector, text] of [
      ["link", "Market", ".results a", "md.S100"],
      ["link", "md.S101", ".subject[aria-current]", "md.S101"],
      ["button", "Next", ".pager", "51–60 of 60"],
    ]) {
      await page.getByRole(role, { name, exact: true }).press("Enter");
      await see(selector, text);
      assert.equal(await focused(), name);
    }
    assert.equal(await page.locator(".results a").first().textContent(), "md.S150");
    await open("pools");
    await see("code", /buffer_sizes = \[\d+(, \d+){4}\]/);
    await see("p", "The buffers take 15 KiB now");
    await open("instances");
    await see("tr", /serving.*md.*60/);
  },
);

scenario(
  "an incident is found in a storm of events, and held still",
  {},
  async ({ page, feed, context, open, see, publish }) => {
    await publish("md.IBM", "INITIAL", 1, {});
    await publish("md.IBM", "QUOTE", 5, {});
    const storm = setInterval(() => feed.publish("md.NOISE", "unreadable"), 5);
    const calm = () => clearInterval(storm);
    context.signal.addEventListener("abort", calm);
    await open("events");
    await see(".pager", "1–50 of");
    await page.getByRole("button", { name: "Pause" }).click();
    await see(".badge", "paused at");
    await page.getByRole("button", { name: "Next" }).click();
    await see(".pager", "51–");
    const held = await page.locator("main").textContent();
    for (let polls = 0; polls < 2; polls++) await page.waitForResponse("**/stats");
    assert.equal(await page.locator("main").textContent(), held);
    await page.getByRole("button", { name: "Resume" }).click();
    await page.getByLabel("Kind").selectOption("suspect");
    await page.getByRole("searchbox").fill("ibm");
    await see("tbody", /^\d{4}-\d\d-\d\d \d\d:\d\d:\d\dsuspectsubject md.IBM reason sequence-gap \S+$/);
    calm();
  },
);

scenario("every badge can be read, in the light and in the dark", {}, async ({ page, open, see }) => {
  await open("overview");
  await see(".badge", "serving");
  const contrast = (tone) => {
    const badge = Object.assign(document.querySelector("main").appendChild(document.createElement("span")), {
      className: `badge ${tone}`,
    });
    const { color, backgroundColor } = getComputedStyle(badge);
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    // The relative luminance of WCAG 2, with its allowance for flare.
    const light = [color, backgroundColor].map((colour) => {
      Object.assign(canvas, { fillStyle: colour }).fillRect(0, 0, 1, 1);
      const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) =>
        byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4,
      );
      return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    });
    return Math.max(...light) / Math.min(...light);
  };
  for (const colorScheme of ["light", "dark"]) {
    await page.emulateMedia({ colorScheme });
    for (const tone of ["plain", "good", "warn", "bad", "past"]) {
      const ratio = await page.evaluate(contrast, tone);
      assert.ok(ratio >= 4.5, `${tone} in the ${colorScheme}: ${ratio}`);
    }
  }
});

scenario(
  "a node says that it is cut off, and blames no peer",
  {},
  async ({ page, broker, context, open, see }) => {
    const bus = await startBus();
    context.after(() => bus.process.kill());
    const settings = (name) => `name = "${name}"\nbus.servers = ["${bus.url}"]`;
    const peer = new Broker(settings("b"));
    context.after(() => peer.remove());
    await broker.stop();
    broker.configure(settings("a"));
    await Promise.all([broker.start(), peer.start()]);
    await open("instances");
    await see("tr", /^bserving/);
    bus.process.kill();
    await see("#troubles", "This node is cut off");
    await see("tr", /^bunknown/);
    assert.equal(await page.locator("#health").textContent(), "cut off");
  },
);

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
  for (const view of [
    "overview",
    "sessions",
    "durables",
    "events",
    `market/${encodeURIComponent(subject)}`,
  ]) {
    await open(view);
    await see(`nav [aria-current]`, view.split("/")[0]);
    await see("td", MARKUP);
    assert.equal(await page.locator("main img").count(), 0);
  }
  await see("tr", `<b>${MARKUP}`);
  await see("td", "9007199254740993");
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
