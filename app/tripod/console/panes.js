// What a card can unfold: a heat map, a comparison of devices, and the request as curl. Closing a pane cancels its work.

import { asCurl, classify, key, picture } from "./api.js";
import { labelCount, threshold } from "./choices.js";
import { describe } from "./models.js";
import { button, download, element, show, table } from "./page.js";
import { asScore, NONE } from "./scores.js";
import { inSlowTurn } from "./turns.js";

const TIMED_RUNS = 3;

export class Panes {
  element = element("div");
  #card;
  // The controller that closes each open pane, by the pane's title.
  #open = new Map();

  constructor(card) {
    this.#card = card;
    const forImages = [
      button("Heat map", () => this.showHeat(card.predictions[0])),
      button("Compare devices", () => this.#unfold("Devices compared", (signal) => comparison(card.file, this.#asAnswered(), signal))),
    ];
    const curl = button("Copy as curl", () => this.#unfold("The request as curl", () => command(card, this.#asShown())));
    this.buttons = element("span", "contents", ...(card.isVideo ? [] : forImages), curl);
  }

  refresh() {
    this.buttons.hidden = !this.#card.result;
  }

  close() {
    for (const controller of this.#open.values()) controller.abort();
  }

  showHeat({ label, index, region }) {
    const { file, result, thumbnail } = this.#card;
    const { model, version, classes, region: own } = this.#asAnswered();
    const query = { model, version, classes, region: region?.join() ?? own, class: result.details.takes_words ? label : index };
    if (region) thumbnail.highlight(region);
    this.#unfold("Heat map", (signal) => heatMap(file, query, label, signal));
  }

  #asAnswered = () => ({ ...this.#card.query, model: this.#card.result.model, version: this.#card.result.version, min_score: this.#minScore() });
  #asShown = () => ({ ...this.#card.query, model: this.#card.result.model, top_k: labelCount(), min_score: this.#minScore() });
  #minScore = () => (threshold() === undefined ? undefined : asScore(threshold(), this.#card.result.details));

  // Opens a pane in place of any with that title, and fills it with the elements that `content` resolves to.
  async #unfold(title, content) {
    this.#open.get(title)?.abort();
    const controller = new AbortController();
    this.#open.set(title, controller);
    const body = element("div", "", element("p", "quiet", "Working…"));
    const close = button("Close", () => (this.#card.element.focus({ preventScroll: true }), controller.abort()), "link");
    const pane = element("section", "pane", element("div", "title", element("h4", "", title), close), body);
    controller.signal.onabort = () => {
      URL.revokeObjectURL(pane.querySelector("img")?.src);
      pane.remove();
    };
    this.element.prepend(pane);
    body.replaceChildren(...(await content(controller.signal).catch((error) => [element("p", "problem", error.message)])));
  }
}

async function heatMap(file, query, label, signal) {
  const blob = await inSlowTurn(async () => (await picture("explain", file, query, signal)).blob(), signal);
  const image = Object.assign(element("img", "heat"), { alt: `Heat map for ${label}` });
  await show(image, blob);
  return [element("figure", "", image, element("figcaption", "", `Where ${query.model} finds ${label}, in the crop that it saw`))];
}

async function command({ file, isPasted }, query) {
  const text = element("pre", "", asCurl(file, query));
  // A page on plain HTTP has no clipboard.
  const isCopied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  const where = `Run it in the folder that holds the file${key() ? ", with TRIPOD_API_KEY set to the key" : ""}.`;
  const save = button(`Save it as ${file.name}`, () => download(file, file.name), "link");
  return [
    text,
    ...(isPasted ? [element("p", "note", "A pasted image is not a file yet. ", save)] : []),
    element("p", "quiet", `${isCopied ? "Copied." : "Click the command to select it."} ${where}`),
  ];
}

async function comparison(file, query, signal) {
  const ask = (more) => inSlowTurn(() => classify(file, { ...query, ...more }, signal), signal);
  const { placements } = await describe(query.model, query.version);
  const rows = [];
  let first;
  for (const { device } of placements) {
    try {
      const [{ predictions }] = (await ask({ device, top_k: 1 })).results;
      const runs = [];
      while (runs.length < TIMED_RUNS) runs.push(await ask({ device, top_k: 0 }));
      const [{ scores }] = runs[0].results;
      const gap = first && scores.reduce((most, score, i) => Math.max(most, Math.abs(score - first[i])), 0);
      const fastest = `${Math.min(...runs.map((run) => run.milliseconds)).toFixed(0)}\u00a0ms`;
      rows.push([device, predictions[0]?.label ?? NONE, fastest, first ? gap.toExponential(1) : "reference"]);
      first ??= scores;
    } catch (error) {
      rows.push([device, element("span", "problem", error.message), "", ""]);
    }
  }
  const note = rows.length > 1 ? "Times are the best of three round trips." : "To compare, serve on more: --device cpu,opencl";
  return [element("div", "comparison", table(["Device", "Label", "Time", "Largest difference"], rows)), element("p", "quiet", note)];
}
