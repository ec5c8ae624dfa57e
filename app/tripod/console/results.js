// The list of all cards: adding to it, running it again, and clearing it.

import { Card } from "./card.js";
import { showCrop } from "./crop.js";
import { byId } from "./page.js";
import { arrange, keepVisible } from "./view.js";

export const MOST_CARDS = 2000;
const ARRANGE_MILLISECONDS = 100;

// The cards of whole files, newest first.
export const cards = [];

const withRegions = () => cards.flatMap((card) => [card, ...card.regions]);
const unsaved = () => cards.filter(({ reviewed, saved }) => reviewed !== saved).length;

let timer;
const events = {
  // Answers can come by the hundred each second, so the list is arranged only so often.
  changed(card) {
    if (card.element.contains(document.activeElement)) keepVisible(card);
    timer ??= setTimeout(update, ARRANGE_MILLISECONDS);
  },
  async dragged(parent, region) {
    const card = new Card({ file: parent.file, name: parent.name, isPasted: parent.isPasted, region, parent }, events);
    // The server's picture comes after the answer. On a phone it lies above the answer, and would push that out of sight.
    card.thumbnail.element.style.minHeight = `${parent.thumbnail.element.offsetHeight}px`;
    parent.regions.unshift(card);
    update();
    await card.run({ isUrgent: true });
    card.element.scrollIntoView({ block: "nearest" });
  },
};

export function update() {
  clearTimeout(timer);
  timer = undefined;
  arrange(cards, unsaved());
  if (cards.every(({ result, error }) => result || error)) showCrop(cards.find(({ result }) => result));
}

export function add(files) {
  const added = files.slice(0, MOST_CARDS - cards.length).map((each) => new Card(each, events));
  const first = files[added.length]?.name;
  byId("notice").textContent = first
    ? `This page holds ${MOST_CARDS} files, so ${first} and those after it were not added. Clear it, or use tripod classify.`
    : "";
  cards.unshift(...added);
  for (const card of added) card.run();
  update();
}

for (const id of ["top-k", "min-score"]) byId(id).addEventListener("input", () => withRegions().forEach((card) => card.refresh()));
for (const type of ["input", "change"]) byId("choices").addEventListener(type, update);
byId("view").addEventListener("change", () => (keepVisible(undefined), update()));
byId("again").addEventListener("click", () => withRegions().forEach((card) => card.run()));
byId("classes").addEventListener("keydown", ({ key }) => key === "Enter" && byId("again").click());
byId("retry").addEventListener("click", () => {
  byId("again").focus(); // This button is about to be hidden.
  for (const card of withRegions()) if (card.error) card.run();
});
byId("clear").addEventListener("click", () => {
  if (unsaved() && !confirm(`Clear the page, and lose the labels that you have not saved (${unsaved()})?`)) return;
  for (const card of withRegions()) card.discard();
  cards.length = 0;
  byId("notice").textContent = byId("filter").value = "";
  byId("pick").focus();
  update();
});
addEventListener("beforeunload", (event) => unsaved() && event.preventDefault());
