// One card for each image.

import { asCurl, call, classify } from "./api.js";
import { badge, bar, button, byId, element, table } from "./page.js";

const MOST_CARDS = 200;
const TIMED_RUNS = 3;

export function addCard(file, model, topK) {
  const thumbnail = Object.assign(element("img", "thumbnail"), { alt: "" });
  const body = element("div", "", element("h3", "", file.name), element("p", "quiet", "Waiting…"));
  const cards = byId("results");
  cards.prepend(element("article", "card result", thumbnail, body));
  if (cards.children.length > MOST_CARDS) {
    URL.revokeObjectURL(cards.lastChild.firstChild.src);
    cards.lastChild.remove();
  }
  return async () => {
    const query = { ...(model && { model: model.name }), top_k: topK };
    const extra = element("div");
    const copy = button("Copy as curl", (own) => showCurl(own, extra, asCurl(file, query)));
    try {
      const result = await classify(file, query);
      const compare = button("Compare devices", () => showComparison(extra, file, model));
      body.lastChild.replaceWith(...described(result, model), element("div", "actions", compare, copy), extra);
      await show(thumbnail, file).catch(async () => show(thumbnail, await preview(file, model))).catch(() => {});
    } catch (error) {
      body.lastChild.replaceWith(element("p", "problem", error.message), element("div", "actions", copy), extra);
    }
  };
}

// Browsers cannot show HEIC or TIFF, so a thumbnail may have to come from the server too.
export const preview = async (file, model) =>
  (await call(`v1/preview?${new URLSearchParams({ model: model.name })}`, file)).blob();

export function show(image, blob) {
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(blob);
  return image.decode();
}

function described(result, model) {
  const shares = model.recipe?.activation.value !== "none";
  const top = shares ? 1 : Math.max(...result.predictions.map(({ score }) => Math.abs(score)));
  const rows = result.predictions.map(({ label, score }) => {
    const figure = element("span", "number", shares ? `${(100 * score).toFixed(1)}%` : score.toPrecision(4));
    return element("li", "", element("div", "title", element("span", "label", label), figure), bar(score / top));
  });
  const where = `${model.name} on ${result.device}, ${result.milliseconds.toFixed(0)} ms `;
  return [element("p", "quiet", where, result.fallback ? badge("fallback") : null), element("ol", "", ...rows)];
}

async function showCurl(own, place, command) {
  place.replaceChildren(element("pre", "", command));
  try {
    await navigator.clipboard.writeText(command);
    own.textContent = "Copied";
    setTimeout(() => (own.textContent = "Copy as curl"), 1500);
  } catch {
    getSelection().selectAllChildren(place); // Pages on plain HTTP have no clipboard.
  }
}

async function showComparison(place, file, model) {
  place.replaceChildren(element("p", "quiet", "Comparing…"));
  const rows = [];
  let first;
  for (const { device } of model.placements) {
    try {
      const { predictions } = await classify(file, { model: model.name, device, top_k: 1 });
      const runs = [];
      while (runs.length < TIMED_RUNS) runs.push(await classify(file, { model: model.name, device, top_k: 0 }));
      const { scores } = runs[0];
      const gap = first && scores.reduce((most, score, i) => Math.max(most, Math.abs(score - first[i])), 0);
      const fastest = Math.min(...runs.map((run) => run.milliseconds));
      rows.push([device, predictions[0].label, `${fastest.toFixed(0)}\u00a0ms`, first ? gap.toExponential(1) : "reference"]);
      first ??= scores;
    } catch (error) {
      rows.push([device, element("span", "problem", error.message), "", ""]);
    }
  }
  const note = rows.length > 1 ? "Times are the best of three round trips." : "To compare, serve on more: --device cpu,opencl";
  const headings = ["Device", "Label", "Time", "Largest difference"];
  place.replaceChildren(element("div", "comparison", table(headings, rows), element("p", "quiet", note)));
}
