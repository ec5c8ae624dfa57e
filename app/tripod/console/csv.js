// Saves the results as a CSV file that tripod teach, eval and compare can read. They take each file's first row.

import { threshold } from "./choices.js";
import { byId, download } from "./page.js";
import { cards, update } from "./results.js";
import { judged, NONE } from "./scores.js";

const COLUMNS = "name rank index label score device fallback error region model version predicted reviewed frame seconds".split(" ");

// Spreadsheets run a cell that starts like a formula, and in some countries they split cells at semicolons.
function cell(value) {
  const inert = typeof value === "string" ? value.replace(/(^|;|[\r\n])(?=[\s"]*[=+\-@])/g, "$1'") : `${value ?? ""}`;
  return /[",\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
}

function about({ name, query, result, error }) {
  const { model = query.model, version, device, fallback } = result ?? {};
  return { name, model, version, device, fallback, region: query.region, error: result ? "" : (error?.message ?? "no answer yet") };
}

const scored = ({ index, label, score, region, frame, seconds }, place) => ({
  ...{ rank: place + 1, index, label, score, frame, seconds },
  ...(region && { region: region.join() }),
});

// The row with the card's own label. A video's has none, since teaching would give that label to its first frame.
function mainRow(card) {
  const place = card.predictions.findIndex(({ label }) => label === card.label);
  const found = place < 0 ? {} : scored(card.predictions[place], place);
  return { ...about(card), ...found, label: card.isVideo ? "" : card.label, predicted: card.predicted, reviewed: card.reviewed !== undefined };
}

function otherRows(card) {
  const { frames, details } = card.result ?? {};
  const frameRow = ({ predictions, ...frame }) => {
    const [best] = judged(predictions, details, threshold());
    return best?.passes ? scored(best, 0) : { ...frame, label: frame.error ? "" : NONE };
  };
  const rows = frames?.map(frameRow) ?? card.shown.map(scored).filter((row, place) => card.shown[place].passes && row.label !== card.label);
  return rows.map((row) => ({ ...about(card), ...row }));
}

// A file that was added twice is saved once, with the user's label if it has one.
function distinct(all) {
  const found = new Map();
  for (const card of all) {
    const identity = JSON.stringify([card.name, card.file.size]);
    if (found.get(identity)?.reviewed === undefined && (!found.has(identity) || card.reviewed !== undefined)) found.set(identity, card);
  }
  return [...found.values()];
}

function warnings(saved) {
  const names = saved.map(({ name }) => name);
  const repeated = names.find((name, place) => names.indexOf(name) !== place);
  const pasted = saved.find(({ isPasted }) => isPasted);
  return [
    !saved.length && "Nothing was saved, since no file has been reviewed.",
    repeated && `Different files are called ${repeated}, and teach would read only the first row. Drop their folders, so that the names differ.`,
    pasted && `${pasted.name} was pasted, so teach will not find it. "Copy as curl" on its card offers to save it.`,
  ].filter(Boolean);
}

byId("csv").addEventListener("click", () => {
  const kind = byId("rows").value;
  const saved = distinct(cards).filter(({ reviewed }) => kind !== "reviewed" || reviewed !== undefined);
  const rowsOf = (card) => (kind === "all" ? [card, ...card.regions].flatMap((each) => [mainRow(each), ...otherRows(each)]) : mainRow(card));
  const rows = [COLUMNS, ...saved.flatMap(rowsOf).map((row) => COLUMNS.map((column) => row[column]))];
  // The mark makes Excel read it as UTF-8.
  const blob = new Blob(["\ufeff", ...rows.map((row) => `${row.map(cell).join()}\r\n`)], { type: "text/csv" });
  if (saved.length) download(blob, "tripod.csv");
  byId("notice").textContent = warnings(saved).join(" ");
  for (const card of cards) card.saved = card.reviewed;
  update();
});
