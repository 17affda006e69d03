// One subject's live image, from a conflating subscription over the NATS protocol on /ws.

import { parseFields } from "./digits.js";
import { currentLogin } from "./login.js";

// Each message is then the whole image as the cache has it, with a book's levels in one form.
const OPTIONS = "full,normal,interval=200ms,latest,format=json,window=64";
const RETRY_MILLIS = 1000;
const PING_MILLIS = 3000;

/** @typedef {import("./digits.js").Fields} Fields */

/**
 * What is known of the subject. Unless `link` is "live", the fields may be out of date.
 * @typedef {object} Picture
 * @property {"connecting" | "live" | "mending" | "lost" | "refused"} link
 * @property {Fields | null} fields `null` when the cache has no image.
 * @property {string | null} suspect Why the image is suspect.
 * @property {string} [refusal]
 */

export class Feed {
  /** @type {Picture} */
  #picture = { link: "connecting", fields: null, suspect: null };
  /** @type {WebSocket | undefined} */
  #socket;
  #unread = new Uint8Array();
  #hasImages = false;
  #heard = true;
  #timer = 0;
  #subject;
  #show;

  /**
   * @param {string} subject
   * @param {(picture: Picture) => void} show
   */
  constructor(subject, show) {
    this.#subject = subject;
    this.#show = show;
    show(this.#picture);
    this.#connect();
  }

  close() {
    clearTimeout(this.#timer);
    if (!this.#socket) return;
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
  }

  #connect() {
    // With no login of its own, the page is whoever the browser is over HTTP.
    const url = new URL(currentLogin() ? "ws" : "ws?login=http", location.origin + location.pathname);
    url.protocol = url.protocol.replace("http", "ws");
    this.#socket = Object.assign(new WebSocket(url), { binaryType: "arraybuffer" });
    this.#socket.onmessage = ({ data }) => this.#read(new Uint8Array(data));
    this.#socket.onclose = () => this.#lose();
    this.#unread = new Uint8Array();
    this.#heard = true;
    this.#watch();
  }

  /** A broker that hangs closes no socket, so silence after a PING counts as losing it. */
  #watch() {
    if (!this.#heard) return this.#lose();
    this.#heard = false;
    this.#send("PING\r\n");
    this.#timer = window.setTimeout(() => this.#watch(), PING_MILLIS);
  }

  #lose() {
    this.close();
    this.#picture.link = "lost";
    this.#show(this.#picture);
    this.#timer = window.setTimeout(() => this.#connect(), RETRY_MILLIS);
  }

  /** @param {string} text */
  #send(text) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(text);
  }

  /** @param {Uint8Array} chunk */
  #read(chunk) {
    this.#heard = true;
    let bytes = new Uint8Array(this.#unread.length + chunk.length);
    bytes.set(this.#unread);
    bytes.set(chunk, this.#unread.length);
    for (let used; (used = this.#frame(bytes));) bytes = bytes.subarray(used);
    this.#unread = bytes;
    this.#show(this.#picture);
  }

  /**
   * Acts on the first frame and gives its length, or 0 if it is not all there.
   * @param {Uint8Array} bytes
   */
  #frame(bytes) {
    const start = bytes.indexOf(10) + 1;
    const line = decode(bytes.subarray(0, start)).replace(/\r\n$/, "");
    const [verb, ...words] = line.split(" ");
    if (verb === "INFO") {
      const options = { name: "console", headers: true, verbose: false, ...currentLogin() };
      this.#send(`CONNECT ${JSON.stringify(options)}\r\nSUB $SUB.${OPTIONS}.${this.#subject} 1\r\n`);
    } else if (verb === "PING") {
      this.#send("PONG\r\n");
    } else if (verb === "-ERR") {
      this.#event({ event: "refused", reason: words.join(" ") });
    } else if (verb === "MSG" || verb === "HMSG") {
      const end = start + Number(words.pop());
      if (bytes.length < end + 2) return 0;
      const body = start + (verb === "HMSG" ? Number(words.pop()) : 0);
      const [subject, , reply] = words;
      const fields = parseFields(decode(bytes.subarray(body, end)));
      if (subject === "$SUB.event") this.#event(fields);
      else this.#image(fields, decode(bytes.subarray(start, body)));
      if (reply) this.#send(`PUB ${reply} 0\r\n\r\n`);
      return end + 2;
    }
    return start;
  }

  /** @param {Fields} event */
  #event({ event, reason }) {
    const picture = this.#picture;
    if (event === "start") this.#picture = { link: "connecting", fields: null, suspect: null };
    else if (event === "end-of-images") this.#hasImages = true;
    else if (event === "loss") picture.link = "mending";
    else if (event === "mended") picture.link = "connecting";
    else if (event === "suspect") picture.suspect = reason;
    else if (event === "ok") picture.suspect = null;
    else if (event === "refused")
      Object.assign(picture, { link: "refused", refusal: `The broker refuses: ${reason}` });
    if (event === "start") this.#hasImages = false;
    if (this.#hasImages && picture.link === "connecting") picture.link = "live";
  }

  /**
   * @param {Fields} fields
   * @param {string} headers
   */
  #image(fields, headers) {
    const picture = this.#picture;
    const removed = fields.MdMsgType === "DELETE";
    picture.fields = removed ? null : fields;
    if (removed) picture.suspect = null;
    else if (/^Tickwell-Cache:/m.test(headers)) {
      picture.suspect = /^Tickwell-Reason: *(.*)$/m.exec(headers)?.[1] ?? null;
    }
  }
}

const decoder = new TextDecoder();

/** @param {Uint8Array} bytes */
const decode = (bytes) => decoder.decode(bytes);
