// All the cards: their turns, their counts, and their CSV.

import { picture } from "./api.js";
import { Card } from "./card.js";
import { choices } from "./choices.js";
import { byId, element, show } from "./page.js";

export const MOST_CARDS = 2000;
const UPLOADS_AT_ONCE = 4;

let cards = [];
let uploads = 0;
let cropsAsked = 0;
const waiting = [];
const actions = { again: enqueue, part: ({ file, name }, region) => add([{ file, name, region }]) };

export function add(images) {
  const added = images.slice(0, MOST_CARDS - cards.length).map(({ file, name, region }) => new Card(file, name, region, actions));
  const first = images[added.length]?.name;
  byId("notice").textContent = first
    ? `This page holds ${MOST_CARDS} images, so ${first} and those after it were not added. Clear it, or use tripod classify.`
    : "";
  cards = [...added, ...cards];
  byId("results").prepend(...added.map((card) => card.element));
  added.forEach(enqueue);
}

function enqueue(card) {
  card.ask(choices());
  waiting.push(card);
  count();
  if (uploads < UPLOADS_AT_ONCE) work();
}

async function work() {
  uploads++;
  while (waiting.length) {
    await waiting.shift().run();
    count();
  }
  if (!--uploads) showCrop();
}

function count() {
  const [done, failed] = ["result", "error"].map((field) => cards.filter((card) => card[field]).length);
  const parts = { done, failed, waiting: cards.length - done - failed };
  byId("counts").textContent = Object.entries(parts).filter(([, n]) => n).map(([word, n]) => `${n} ${word}`).join(", ");
  byId("summary").hidden = !cards.length;
  byId("retry").hidden = !failed;
}

// Of the top card that has an answer, for the model that the panel around it describes.
export async function showCrop() {
  const [asked, card, { model, version }] = [++cropsAsked, cards.find(({ result }) => result), choices()];
  const [image, caption] = byId("crop").children;
  byId("crop").hidden = true;
  if (!card) return;
  const blob = await picture("preview", card.file, { model, version, region: card.query.region }).catch(() => {});
  if (!blob || asked !== cropsAsked) return;
  await show(image, blob);
  caption.textContent = `What ${model} sees of ${card.name}`;
  byId("crop").hidden = asked !== cropsAsked;
}

// Spreadsheets run a cell that starts like a formula, and in some countries they split cells at semicolons.
function cell(value = "") {
  const inert = typeof value === "string" ? value.replace(/(^|;|[\r\n])(?=[\s"]*[=+\-@])/g, "$1'") : `${value}`;
  return /[",\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
}

function rowsOf({ name, query, result, error }) {
  const about = [query.region, result?.model ?? query.model, result?.version];
  if (!result) return [[name, "", "", "", "", "", "", error?.message ?? "no answer yet", ...about]];
  const found = result.predictions.map(({ index, label, score }, place) => [place + 1, index, label, score]);
  return (found.length ? found : [["", "", "", ""]]).map((cells) => [name, ...cells, result.device, result.fallback, "", ...about]);
}

byId("csv").addEventListener("click", () => {
  const heading = ["name", "rank", "index", "label", "score", "device", "fallback", "error", "region", "model", "version"];
  const lines = [heading, ...cards.flatMap(rowsOf)].map((row) => `${row.map(cell).join()}\r\n`);
  // The mark makes Excel read it as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(element("a"), { href, download: "tripod.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
byId("retry").addEventListener("click", () => cards.filter(({ error }) => error).forEach(enqueue));
byId("clear").addEventListener("click", () => {
  waiting.length = 0;
  for (const card of cards.splice(0)) card.discard();
  byId("notice").textContent = "";
  count();
  showCrop();
});
