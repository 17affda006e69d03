// Searching the subjects, and watching one.

import { sparingly } from "./api.js";
import { badge, card, el, link } from "./dom.js";
import { checkbox, searchBox } from "./filters.js";
import { Pages } from "./pages.js";
import { address, here } from "./place.js";
import { SubjectPage } from "./subject.js";
import { Table } from "./table.js";

const WILDCARD = /(^|\.)[*>](\.|$)/;

/** @returns {import("./api.js").View} */
export function market() {
  /** @type {SubjectPage | undefined} */
  let page;
  const subjectCell = (/** @type {import("./api.js").Report} */ { subject }) => {
    const { q, suspect, span } = here().settings;
    const anchor = link("a.subject", address("market", { q, suspect, span }, subject), subject);
    if (subject === page?.subject) anchor.ariaCurrent = "true";
    return anchor;
  };
  const table = new Table(
    [
      ["Subject", subjectCell, "name"],
      ["State", (image) => image.suspect && badge("bad", "suspect"), "number"],
    ],
    "No subject matches.",
    (image) => image.subject,
  );
  table.element.classList.add("results");
  const results = new Pages("images", table);
  const search = sparingly(() => results.refresh());
  const controls = [
    searchBox("Search the subjects", "Part of a subject, or md.*.USD"),
    checkbox("suspect", "Suspect only"),
  ];
  const hint = el("section.card", el("p.empty", "Choose a subject to watch it live."));
  const detail = el("div", hint);
  return {
    element: el(
      "div.market",
      card("Subjects", ...controls.map(({ element }) => element), results.element),
      detail,
    ),
    go({ subject, settings }) {
      const { q = "", suspect } = settings;
      controls.forEach((control) => control.show(settings));
      results.filter(
        { [WILDCARD.test(q) ? "pattern" : "contains"]: q, suspect: Boolean(suspect) },
        wildcardHint(q),
      );
      if (subject !== (page?.subject ?? "")) {
        page?.close();
        // White space would end the subject in the protocol, and a wildcard is many subjects.
        page =
          !subject || /[\0- ]/.test(subject) || WILDCARD.test(subject) ? undefined : new SubjectPage(subject);
        detail.replaceChildren(page?.element ?? hint);
      }
      page?.go(settings);
      results.redraw();
    },
    refresh(stats, user) {
      page?.refresh(stats, user);
      return search(stats);
    },
    close: () => page?.close(),
  };
}

/** @param {string} typed */
function wildcardHint(typed) {
  if (!/[^.][*>]|[*>][^.]/.test(typed)) return undefined;
  const [longest] = typed.split(/[*>]/).sort((one, other) => other.length - one.length);
  return `No subject matches. A * stands for a whole part between dots, as in md.*.USD. To find text anywhere, leave it out: ${longest}`;
}
