// The controls that narrow a list. Each keeps its value in the page's address.

import { el, fill, input } from "./dom.js";
import { adjust } from "./place.js";

const TYPING_MILLIS = 150;

/** @typedef {{element: HTMLElement, show: (settings: import("./place.js").Settings) => void}} Control */

/**
 * Its setting is `q`.
 * @param {string} ariaLabel
 * @param {string} placeholder
 * @returns {Control}
 */
export function searchBox(ariaLabel, placeholder) {
  const element = input({ type: "search", ariaLabel, placeholder });
  /** @type {number | undefined} */
  let typing;
  element.oninput = () => {
    clearTimeout(typing);
    typing = window.setTimeout(() => {
      typing = undefined;
      if (element.isConnected) adjust({ q: element.value.trim() });
    }, TYPING_MILLIS);
  };
  return {
    element,
    show({ q = "" }) {
      if (typing === undefined && element.value.trim() !== q) element.value = q;
    },
  };
}

/**
 * @param {string} setting
 * @param {string} label
 * @returns {Control}
 */
export function checkbox(setting, label) {
  const box = input({ type: "checkbox" });
  box.onchange = () => adjust({ [setting]: box.checked ? "true" : "" });
  return { element: el("label", box, label), show: (settings) => (box.checked = Boolean(settings[setting])) };
}

/**
 * @param {string} setting
 * @param {string} label
 * @param {Record<string, string>} choices Their names, by value. The default's value is empty.
 */
export function choice(setting, label, choices) {
  const select = document.createElement("select");
  let chosen = "";
  select.onchange = () => adjust({ [setting]: select.value });
  const draw = () => {
    const all = Object.hasOwn(choices, chosen) ? choices : { ...choices, [chosen]: chosen };
    fill(select, ...Object.entries(all).map(([value, name]) => new Option(name, value)));
    if (select.value !== chosen) select.value = chosen;
  };
  return {
    element: el("label", label, select),
    /** @param {import("./place.js").Settings} settings */
    show(settings) {
      chosen = settings[setting] ?? "";
      draw();
    },
    /** @param {Record<string, string>} others */
    offer(others) {
      choices = others;
      draw();
    },
  };
}
