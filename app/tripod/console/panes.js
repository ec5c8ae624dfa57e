// What a card can unfold: a heat map, a comparison of devices, and the request as curl. Each has a place of its own.

import { asCurl, call, classify, picture } from "./api.js";
import { element, show, table } from "./page.js";

const TIMED_RUNS = 3;

export async function showHeat(place, file, { top_k, min_score, ...query }, label, index) {
  const caption = element("figcaption", "", `Masking parts of the image to find ${label}…`);
  const image = Object.assign(element("img", "heat"), { alt: `Heat map for ${label}`, hidden: true });
  URL.revokeObjectURL(place.querySelector("img")?.src);
  place.replaceChildren(element("figure", "", image, caption));
  try {
    await show(image, await picture("explain", file, { ...query, class: index }));
    image.hidden = false;
    caption.textContent = `Where ${query.model} finds ${label}, in the crop that it saw`;
  } catch (error) {
    caption.replaceWith(element("p", "problem", error.message));
  }
}

export async function showCurl(own, place, file, query) {
  const { command, needs } = asCurl(file, query);
  place.replaceChildren(element("pre", "", command), element("p", "quiet", needs));
  try {
    await navigator.clipboard.writeText(command);
    own.textContent = "Copied";
    setTimeout(() => (own.textContent = "Copy as curl"), 1500);
  } catch {
    getSelection().selectAllChildren(place.firstChild); // Pages on plain HTTP have no clipboard.
  }
}

export async function showComparison(place, file, query) {
  place.replaceChildren(element("p", "quiet", "Comparing…"));
  let placements;
  try {
    const path = `v1/models/${encodeURIComponent(query.model)}?${new URLSearchParams({ version: query.version })}`;
    ({ placements } = await (await call(path)).json());
  } catch (error) {
    return place.replaceChildren(element("p", "problem", error.message));
  }
  const rows = [];
  let first;
  for (const { device } of placements) {
    try {
      const { predictions } = await classify(file, { ...query, device, top_k: 1 });
      const runs = [];
      while (runs.length < TIMED_RUNS) runs.push(await classify(file, { ...query, device, top_k: 0 }));
      const { scores } = runs[0];
      const gap = first && scores.reduce((most, score, i) => Math.max(most, Math.abs(score - first[i])), 0);
      const fastest = `${Math.min(...runs.map((run) => run.milliseconds)).toFixed(0)} ms`;
      rows.push([device, predictions[0]?.label ?? "none of these", fastest, first ? gap.toExponential(1) : "reference"]);
      first ??= scores;
    } catch (error) {
      rows.push([device, element("span", "problem", error.message), "", ""]);
    }
  }
  const note = rows.length > 1 ? "Times are the best of three round trips." : "To compare, serve on more: --device cpu,opencl";
  const headings = ["Device", "Label", "Time", "Largest difference"];
  place.replaceChildren(element("div", "comparison", table(headings, rows), element("p", "quiet", note)));
}
