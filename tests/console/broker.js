// The binary that TICKWELL names, in a temporary directory on free loopback ports.

import { connect } from "@nats-io/transport-node";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

const binary = process.env.TICKWELL ?? "target/debug/tickwell";
const env = { PATH: process.env.PATH };

export function hash(password) {
  return execFileSync(binary, ["passwd"], { input: password, encoding: "utf8", env }).trim();
}

export class Broker {
  #directory = mkdtempSync(join(tmpdir(), "tickwell-console-"));
  #clients = [];
  #flags;
  // An address that the other tests leave alone, so that none takes a port during a restart.
  nats = "127.0.0.2:0";
  http = "127.0.0.2:0";

  constructor(toml = "", flags = []) {
    writeFileSync(join(this.#directory, "tickwell.toml"), toml);
    this.#flags = flags;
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
