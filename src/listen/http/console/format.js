// Numbers as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} number */
export const count = (number) => Math.round(number).toLocaleString("en");

/** @param {number} number */
export const short = (number) => compact.format(number);

/**
 * @param {number} number
 * @param {string} noun
 */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  const scaled = size / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 2 : scaled < 100 ? 1 : 0))} ${units[power]}`;
}

/** @param {number} millis */
export function duration(millis) {
  const seconds = millis / 1000;
  if (seconds < 1) return `${Math.round(millis)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} days`;
}

// Swedish is the locale that writes dates as ISO 8601 does.
const withDate = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });
const zone = new Intl.DateTimeFormat("en-GB", { timeZoneName: "short" });

/**
 * In the browser's time zone.
 * @param {number | string} time
 */
export function dated(time) {
  const date = new Date(time);
  return Number.isNaN(date.getTime()) ? String(time) : withDate.format(date);
}

/**
 * To the millisecond, and with its zone.
 * @param {number | string} time
 */
export function moment(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return String(time);
  return `${dated(time)}.${String(date.getMilliseconds()).padStart(3, "0")} ${zone.formatToParts(date).at(-1)?.value}`;
}
