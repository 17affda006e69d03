// Market data's numbers with the digits that the broker sent, which a double would round or drop.

/** Past this, a number is easier to read with its exponent. */
const MAX_EXPONENT = 30;

/** @typedef {Record<string, any>} Fields Every number in it is a `Digits`. */

export class Digits {
  /** @param {string} text A JSON number. */
  constructor(text) {
    const [, sign, whole, fraction = "", exponent = "0"] =
      /^(-?)(\d+)(?:\.(\d+))?(?:e(.+))?$/i.exec(text) ?? [];
    this.text = text;
    /** The nearest double, for sorting and drawing. */
    this.value = Number(text);
    this.isExtreme = Math.abs(Number(exponent)) > MAX_EXPONENT;
    const places = this.isExtreme ? 0 : fraction.length - Number(exponent);
    this.places = Math.max(places, 0);
    /** The number times ten to the power of `places`. */
    this.units = BigInt(sign + whole + fraction) * 10n ** BigInt(this.places - places);
  }

  toString() {
    return this.text;
  }

  /** Without zeros at the end of its fraction. */
  trimmed() {
    return new Digits(/^[^e]*\.[^e]*$/i.test(this.text) ? this.text.replace(/\.?0*$/, "") : this.text);
  }

  /** @param {number} places No fewer than its own. */
  unitsOf(places) {
    return this.units * 10n ** BigInt(places - this.places);
  }

  /** @param {Digits} other */
  minus(other) {
    if (this.isExtreme || other.isExtreme) return new Digits(String(this.value - other.value));
    const places = Math.max(this.places, other.places);
    return new Digits(decimal(this.unitsOf(places) - other.unitsOf(places), places));
  }
}

/**
 * @param {bigint} units
 * @param {number} places
 */
function decimal(units, places) {
  const digits = String(units < 0n ? -units : units).padStart(places + 1, "0");
  const point = digits.length - places;
  return `${units < 0n ? "-" : ""}${digits.slice(0, point)}${places ? "." : ""}${digits.slice(point)}`;
}

/**
 * A formatter with the decimals that the most exact of `numbers` has, so that a column lines up.
 * @param {Digits[]} numbers
 */
export function aligned(numbers) {
  const most = Math.max(0, ...numbers.map(({ places }) => places));
  return (/** @type {Digits} */ number) => {
    if (number.isExtreme) return number.text;
    const places = Math.max(most, number.places);
    return decimal(number.unitsOf(places), places).replace(/\d+/, (whole) =>
      BigInt(whole).toLocaleString("en"),
    );
  };
}

/**
 * A payload that is no JSON object, as the raw plug-in may keep, becomes one field.
 * @param {string} text
 * @returns {Fields}
 */
export function parseFields(text) {
  /** @type {(key: string, value: unknown, context?: {source?: string}) => unknown} */
  const exact = (_, value, context) =>
    typeof value === "number" ? new Digits(context?.source ?? String(value)) : value;
  try {
    if (text.trimStart().startsWith("{")) return JSON.parse(text, exact);
  } catch {
    // Shown as it is, below.
  }
  return { payload: text };
}

/**
 * A field's value as JSON.
 * @param {unknown} value
 * @returns {string}
 */
export function toJson(value) {
  if (value instanceof Digits) return value.text;
  if (Array.isArray(value)) return `[${value.map(toJson).join(",")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value)
    .map(([name, member]) => `${JSON.stringify(name)}:${toJson(member)}`)
    .join(",")}}`;
}
