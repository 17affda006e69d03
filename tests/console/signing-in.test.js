// The console's sign-in page.

import assert from "node:assert/strict";

import { hash, newToken } from "./broker.js";
import { scenario } from "./scenario.js";

const [token, digest] = newToken();
const users = (password) => `[users.ann]\npassword = "${hash(password)}"\nsubscribe = ["md.open.>"]
[users.admin]\ntoken = "${digest}"\nadmin = true`;
const DESK = { toml: users("sésame"), login: { user: "admin", pass: token } };

async function signIn(page, user, password) {
  await page.getByLabel("User").fill(user);
  await page.getByLabel("Password").fill(password);
  await page.getByLabel("Password").press("Enter");
}

scenario("a user signs in, sees what it may, and signs out", DESK, async ({ page, open, see, publish }) => {
  await publish("md.open.A", "INITIAL", 1, { wBidPrice: 10.25 });
  await publish("md.closed.A", "INITIAL", 1, { wBidPrice: 66.5 });
  await open("market/md.open.A");
  await signIn(page, "ann", "wrong");
  await see(".alert", "Wrong user or password");
  await signIn(page, "ann", "sésame");
  await see(".tile", "10.25");
  await page.reload();
  await see(".tile", "10.25");
  await see(".results a", "md.open.A");
  assert.equal(await page.locator(".results a").count(), 1);
  assert.deepEqual(await page.getByRole("button").allTextContents(), ["Sign out"]);
  assert.equal(await page.getByRole("link", { name: "Events" }).count(), 0);
  await open("market/md.closed.A");
  await see(".alert", "Permissions Violation");

  await page.getByRole("button", { name: "Sign out" }).click();
  await see("h1", "Sign in");
  await page.reload();
  await signIn(page, "", token);
  await see(".tile", "66.5");
  await page.getByRole("link", { name: "Events" }).click();
  await see("tr", /login-refused.*user ann/);
});

scenario("a changed password is asked for once", DESK, async ({ broker, page, open, see, publish }) => {
  await publish("md.open.A", "INITIAL", 1, { wBidPrice: 10.25 });
  await open("market/md.open.A");
  await signIn(page, "ann", "sésame");
  await see(".state", /^live/);
  await page.clock.install();
  broker.configure(users("new"));
  broker.process.kill("SIGHUP");
  await see(".alert", "no longer accepts your login");
  const asked = [];
  page.on("request", (request) => asked.push(request.url()));
  page.on("websocket", (socket) => asked.push(socket.url()));
  await page.getByLabel("User").fill("ann");
  await page.clock.runFor(60_000);
  assert.deepEqual([asked, await page.getByLabel("User").inputValue()], [[], "ann"]);
  await signIn(page, "ann", "new");
  await see(".state", /^live/);
});

scenario(
  "a guest needs no login, and may still sign in",
  { ...DESK, toml: `no_auth_user = "ann"\n${DESK.toml}` },
  async ({ page, open, see }) => {
    await open("market/md.open.A");
    await see(".state", "no data");
    await page.getByRole("button", { name: "Sign in" }).click();
    await signIn(page, "admin", token);
    await see("#who", "admin");
  },
);
