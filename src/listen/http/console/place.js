// The page's address, `#view/subject?name=value`, which holds all that is needed to show the same again.

/** @typedef {Record<string, string>} Settings */
/** @typedef {{view: string, subject: string, settings: Settings}} Place */

/** @returns {Place} */
export function here() {
  const [, view, encoded, query] = /^#?([^/?]*)\/?([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  let subject = encoded;
  try {
    subject = decodeURIComponent(encoded);
  } catch {
    // It was typed by hand, and its `%` is part of the subject.
  }
  return { view, subject, settings: Object.fromEntries(new URLSearchParams(query)) };
}

/**
 * Settings that are empty are left out.
 * @param {string} view
 * @param {Settings} [settings]
 * @param {string} [subject]
 */
export function address(view, settings = {}, subject = "") {
  const query = String(new URLSearchParams(Object.entries(settings).filter(([, value]) => value)));
  return `#${view}${subject && `/${encodeURIComponent(subject)}`}${query && `?${query}`}`;
}

/**
 * This place with some settings changed.
 * @param {Settings} changes
 */
export function changed(changes) {
  const { view, subject, settings } = here();
  return address(view, { ...settings, ...changes }, subject);
}

/**
 * Goes there without a step in the browser's history.
 * @param {Settings} changes
 */
export const adjust = (changes) => location.replace(changed(changes));
