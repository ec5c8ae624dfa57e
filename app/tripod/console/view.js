// Puts the cards on the page, sorted and filtered, with the counts above them.

import { queryFor } from "./asking.js";
import { choices } from "./choices.js";
import { byId, offer } from "./page.js";

const STATES = {
  unreviewed: ["Not reviewed", (card) => card.verdict && card.result && card.reviewed === undefined],
  corrected: ["Corrected", (card) => card.isCorrected],
  failed: ["Failed", (card) => card.error],
};
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const bestScore = (card) => card.result?.predictions[0]?.score ?? Number.MAX_VALUE;
const ORDERS = {
  added: () => 0,
  doubt: (a, b) => bestScore(a) - bestScore(b),
  name: (a, b) => byName(a.name, b.name),
};

// A card that the user has just changed stays in sight until the filter changes, so that a slip can be undone.
const kept = new Set();

// Without a card, forgets those that were kept.
export const keepVisible = (card) => (card ? kept.add(card) : kept.clear());

export function arrange(cards, unsaved) {
  if (!cards.length) kept.clear();
  offerLabels(cards);
  const filter = byId("filter").value;
  const matches = STATES[filter]?.[1] ?? ((card) => !filter || `=${card.label}` === filter);
  const isShown = (card) => Boolean(matches(card)) || kept.has(card);
  const sorted = cards.toSorted(ORDERS[byId("order").value]);
  place(sorted.flatMap((card) => [card, ...card.regions].map(({ element }) => Object.assign(element, { hidden: !isShown(card) }))));
  summarise(cards, unsaved);
}

// Moves as few elements as it can, and keeps the one with the focus where it is, since a move would take the focus away.
function place(elements) {
  const list = byId("results");
  const focused = document.activeElement.closest(".result");
  let next = list.firstElementChild;
  for (const each of elements) {
    if (each === next || each === focused) next = each.nextElementSibling;
    else list.insertBefore(each, next);
  }
}

function offerLabels(cards) {
  const chosen = byId("filter").value;
  const counts = new Map(chosen.startsWith("=") ? [[chosen.slice(1), 0]] : []);
  for (const { label } of cards) if (label !== undefined) counts.set(label, (counts.get(label) ?? 0) + 1);
  const labels = [...counts.keys()].sort(byName);
  const states = Object.entries(STATES).map(([value, [text, test]]) => [value, `${text} (${cards.filter(test).length})`]);
  offer(byId("filter"), [["", "All"], ...states, ...labels.map((label) => [`=${label}`, `${label} (${counts.get(label)})`])], chosen);
  const ofModel = cards.find(({ result }) => result)?.predictions.map(({ label }) => label) ?? [];
  offer(byId("known-labels"), [...new Set([...labels, ...ofModel])].sort(byName).map((label) => [label, ""]));
}

function summarise(cards, unsaved) {
  const count = (test) => cards.filter(test).length;
  const [done, failed] = [count(({ result }) => result), count(({ error }) => error)];
  const reviewed = count((card) => card.reviewed !== undefined);
  const parts = { done, failed, waiting: cards.length - done - failed, reviewed, corrected: count((card) => card.isCorrected), "not saved": unsaved };
  const text = Object.entries(parts).filter(([, n]) => n).map(([word, n]) => `${n} ${word}`).join(", ");
  if (byId("counts").textContent !== text) byId("counts").textContent = text;
  const now = choices();
  const isStale = cards.some((card) => card.query.model && JSON.stringify(card.query) !== JSON.stringify(queryFor(card, now)));
  byId("stale").hidden = !isStale;
  byId("again").classList.toggle("primary", isStale);
  byId("csv").classList.toggle("primary", unsaved > 0);
  byId("summary").hidden = !cards.length;
  byId("retry").hidden = !failed;
  byId("every").parentElement.hidden = !cards.some(({ isVideo }) => isVideo);
  byId("no-match").hidden = !cards.length || cards.some(({ element }) => !element.hidden);
}
