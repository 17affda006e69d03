// The binary that TICKWELL names, in a temporary directory on free loopback ports.

import { connect } from "@nats-io/transport-node";
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

export const PATIENCE_MILLIS = 60_000;

const binary = process.env.TICKWELL ?? "target/debug/tickwell";
const env = { PATH: process.env.PATH };

export function hash(password) {
  return execFileSync(binary, ["passwd"], { input: password, encoding: "utf8", env }).trim();
}

/** A token, and its digest for the settings. */
export function newToken() {
  return execFileSync(binary, ["token"], { encoding: "utf8", env }).trim().split("\n");
}

export class Broker {
  #directory = mkdtempSync(join(tmpdir(), "tickwell-console-"));
  #clients = [];
  #flags;
  // An address that the other tests leave alone, so that none takes a port during a restart.
  nats = "127.0.0.2:0";
  http = "127.0.0.2:0";

  constructor(toml = "", flags = []) {
    this.configure(toml);
    this.#flags = flags;
  }

  /** For the next start or SIGHUP. */
  configure(toml) {
    writeFileSync(join(this.#directory, "tickwell.toml"), toml);
  }

  /** Starts a command against it. */
  spawn(...args) {
    return spawn(binary, [...args, "--server", this.nats], { env, stdio: "ignore" });
  }

  /** What a command prints, whatever its exit status. */
  run(...args) {
    return spawnSync(binary, [...args, "--server", this.nats], { encoding: "utf8", env }).stdout;
  }

  /** A second start takes the same ports. */
  async start() {
    const listen = [`listen.nats=${this.nats}`, `listen.http=${this.http}`, "listen.amqp=off"];
    const sets = [...listen, `data_dir=${join(this.#directory, "data")}`];
    const args = ["--config", join(this.#directory, "tickwell.toml"), ...this.#flags];
    this.process = spawn(binary, ["serve", ...args, ...sets.map((set) => `--set=${set}`)], { env });
    let log = "";
    this.process.stderr.on("data", (text) => (log += text));
    for await (const line of createInterface(this.process.stdout)) {
      const ready = /^tickwell ready nats=(\S+) http=(\S+)/.exec(line);
      if (ready) return Object.assign(this, { nats: ready[1], http: ready[2] });
    }
    throw new Error(`the broker did not start: ${log}`);
  }

  async client(options = {}) {
    const client = await connect({ servers: this.nats, reconnect: false, ...options });
    this.#clients.push(client);
    return client;
  }

  async stop(signal = "SIGKILL") {
    if (this.process?.kill(signal)) await once(this.process, "exit");
  }

  async remove() {
    await this.stop();
    await Promise.all(this.#clients.map((client) => client.close()));
    rmSync(this.#directory, { recursive: true });
  }
}

export function launchOptions() {
  return { executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim() };
}

/** A nats-server on a free loopback port. */
export async function startBus() {
  const server = spawn("nats-server", ["-a", "127.0.0.1", "-p", "-1"], {
    env: { PATH: `${env.PATH}:/usr/sbin` },
  });
  for await (const line of createInterface(server.stderr)) {
    const address = /client connections on (\S+)/.exec(line)?.[1];
    if (address) return { process: server, url: `nats://${address}` };
  }
  throw new Error("nats-server did not start");
}
