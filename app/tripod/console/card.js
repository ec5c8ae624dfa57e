// One image, or one region of it: its way to an answer, and what it shows meanwhile.

import { classify, picture, problem } from "./api.js";
import { chosenName, modelCalled } from "./choices.js";
import { nextAnswer, waitingFor } from "./health.js";
import { badge, bar, button, element, show } from "./page.js";
import { showComparison, showCurl, showHeat } from "./panes.js";
import { onDrag } from "./region.js";

const PASSING = ["unreachable", "unauthorized", "no_device", "queue_full"];
// While the server says that it is well. Waiting for one that is not has no limit.
const MOST_TRIES = 8;
const NO_LABELS = "This model has no labels, so these are class numbers. Serve it with --labels FILE, or --labels imagenet.";

export class Card {
  #abort = new AbortController();
  #image = Object.assign(element("img", "thumbnail"), { alt: "", draggable: false, loading: "lazy" });
  #frame = element("div", "frame", this.#image);
  #body = element("div");

  // `actions` has `again(card)`, and `part(card, region)` for a region that was dragged.
  constructor(file, name, region, actions) {
    Object.assign(this, { file, name, region, actions });
    const title = element("h3", "", name, region ? element("span", "quiet", ` region ${region}`) : null);
    this.element = element("article", "card result", this.#frame, element("div", "", title, this.#body));
  }

  ask(query) {
    Object.assign(this, { query: { ...query, region: this.region?.join() }, result: undefined, error: undefined });
    this.#say("Waiting…");
  }

  async run() {
    try {
      this.result = await this.#answer();
      Object.assign(this.query, { model: this.result.model });
      this.#showResult();
    } catch (error) {
      this.error = error;
      this.#body.replaceChildren(element("p", "problem", error.message), element("div", "actions", this.#again("Retry")));
    }
    if (!this.#image.src && !this.#abort.signal.aborted) this.#showThumbnail();
  }

  discard() {
    this.#abort.abort();
    for (const { src } of this.element.querySelectorAll("img")) URL.revokeObjectURL(src);
    this.element.remove();
  }

  #say(text) {
    if (this.#body.textContent !== text) this.#body.replaceChildren(element("p", "quiet", text));
  }

  #again = (text) => button(text, () => this.actions.again(this));

  async #answer() {
    await this.file.slice(0, 1).arrayBuffer().catch(() => {
      throw problem("unreadable", "The browser cannot read this file. If it has moved or changed, add it again.");
    });
    for (let tries = 1; ; tries++) {
      while (waitingFor()) {
        this.#abort.signal.throwIfAborted();
        this.#say(`Waiting for ${waitingFor()}…`);
        await nextAnswer();
      }
      this.query.model ??= chosenName();
      try {
        return await classify(this.file, this.query, this.#abort.signal);
      } catch (error) {
        this.#abort.signal.throwIfAborted();
        if (error.code === "not_an_image") error.message = `${error.message.split(";")[0]}; choose an image, or convert it.`;
        if (error.code === "empty_image") error.message = "This file is empty; copy it again.";
        if (error.message.includes("?classes=")) error.message = "This model chooses among words. Type some under Classes, and retry.";
        if (!PASSING.includes(error.code) || tries === MOST_TRIES) throw error;
        await nextAnswer();
      }
    }
  }

  #showResult() {
    const { file, result } = this;
    const query = { ...this.query, version: result.version };
    const model = modelCalled(result.model);
    const [heat, comparison, curl] = [element("div"), element("div"), element("div")];
    const shares = model?.recipe?.activation.value !== "none";
    const top = shares ? 1 : Math.max(...result.predictions.map(({ score }) => Math.abs(score)));
    const rows = result.predictions.map(({ index, label, score }) => {
      const name = button(label, () => showHeat(heat, file, query, label, model?.takes_words ? label : index), "label");
      name.title = "Show where the model finds this";
      const figure = element("span", "number", shares ? `${(100 * score).toFixed(1)}%` : score.toPrecision(4));
      return element("li", "", element("div", "title", name, figure), bar(score / top));
    });
    const version = model?.versions.length > 1 ? ` version ${result.version}` : "";
    const where = `${result.model}${version} on ${result.device}, ${result.milliseconds.toFixed(0)} ms `;
    const isNumbered = rows.length && !model?.labelled && result.predictions.every(({ index, label }) => label === `${index}`);
    this.#body.replaceChildren(
      element("p", "quiet", where, result.fallback ? badge("fallback") : null),
      rows.length ? element("ol", "", ...rows) : element("p", "none", "None of these: no score reaches the threshold."),
      ...(result.warnings ?? (isNumbered ? [NO_LABELS] : [])).map((text) => element("p", "note", text)),
      element(
        "div",
        "actions",
        this.#again("Run again"),
        button("Compare devices", () => showComparison(comparison, file, query)),
        button("Copy as curl", (own) => showCurl(own, curl, file, this.query)),
      ),
      heat,
      comparison,
      curl,
    );
  }

  // Browsers cannot show HEIC or TIFF. The server's crop stands in, but its pixels are not the image's.
  async #showThumbnail() {
    try {
      await show(this.#image, this.file);
      onDrag(this.#frame, this.#image, this.region, (region) => this.actions.part(this, region));
    } catch {
      this.#image.removeAttribute("src");
      const { model, version } = this.query;
      if (this.result) picture("preview", this.file, { model, version }).then((blob) => show(this.#image, blob)).catch(() => {});
    }
  }
}
