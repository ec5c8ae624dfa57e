// One file, or one region of it: its answer, the label that the user has given it, and the element that shows both.

import { answerElements } from "./answer.js";
import { answerFor, queryFor } from "./asking.js";
import { choices, labelCount, threshold } from "./choices.js";
import { button, element } from "./page.js";
import { Panes } from "./panes.js";
import { judged, NONE } from "./scores.js";
import { Thumbnail } from "./thumbnail.js";
import { inUploadTurn } from "./turns.js";
import { Verdict } from "./verdict.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|avi|mkv|webm)$/i;

export class Card {
  // The answer's predictions, as `judged` gives them.
  predictions = [];
  // The label that the user has given, and the one that was last saved.
  reviewed;
  saved;
  // The cards of the regions that were dragged on this one, newest first.
  regions = [];

  #request = new AbortController();
  #body = element("div");
  #again = button("Run again", () => this.run({ isUrgent: true }));
  #drawn;

  // `events` has `changed(card)`, and `dragged(card, region)`. A region's card has its `parent`.
  constructor({ file, name, isPasted, region, parent }, events) {
    Object.assign(this, { file, name, isPasted, region, parent, events });
    this.isVideo = file.type.startsWith("video/") || VIDEO_NAME.test(name);
    this.thumbnail = new Thumbnail(this, (dragged) => events.dragged(parent ?? this, dragged));
    this.panes = new Panes(this);
    this.verdict = region || this.isVideo ? undefined : new Verdict(this);
    const title = element("h3", "", name, region ? element("span", "quiet", ` region ${region}`) : null);
    const actions = element("div", "actions tools", this.#again, this.panes.buttons);
    const text = element("div", "", title, this.#body, this.verdict?.element ?? null, actions, this.panes.element);
    this.element = element("article", `card result${region ? " part" : ""}`, this.thumbnail.element, text);
    Object.assign(this.element, { tabIndex: 0, ariaLabel: title.textContent });
  }

  // The model's label under the present threshold, or undefined while there is no answer.
  get predicted() {
    if (this.result) return this.predictions[0]?.passes ? this.predictions[0].label : NONE;
  }

  get label() {
    return this.reviewed ?? this.predicted;
  }

  get isCorrected() {
    return Boolean(this.result) && this.label !== this.predicted;
  }

  get shown() {
    return this.predictions.slice(0, labelCount());
  }

  // Asks the server with the present choices, in place of any earlier request. The user's label stays.
  async run({ isUrgent = false } = {}) {
    this.#request.abort();
    const { signal } = (this.#request = new AbortController());
    const query = queryFor(this, choices());
    const say = (text) => this.#drawn !== text && this.#draw(text, element("p", "quiet", text));
    Object.assign(this, { query, result: undefined, error: undefined, predictions: [] });
    this.panes.close();
    say("Waiting…");
    this.refresh();
    const outcome = await inUploadTurn(() => answerFor(this.file, query, signal, say), signal, isUrgent).then(
      (result) => ({ result }),
      (error) => ({ error }),
    );
    if (signal.aborted) return;
    Object.assign(this, outcome);
    if (this.error) this.#draw(undefined, element("p", "problem", this.error.message));
    this.refresh();
  }

  // Sets the user's label. Undefined takes it back.
  review(label) {
    this.reviewed = label;
    this.refresh();
  }

  // Applies Labels and Threshold to the answer, and redraws the card if that changes what it shows.
  refresh() {
    if (this.result) {
      const { predictions, details, frames } = this.result;
      this.predictions = judged(predictions, details, threshold());
      const look = `${this.shown.map(({ index, passes }) => [index, passes])} ${frames ? threshold() : ""}`;
      if (look !== this.#drawn) this.#draw(look, ...answerElements(this));
    }
    this.#again.textContent = this.error ? "Retry" : "Run again";
    this.thumbnail.refresh();
    this.panes.refresh();
    this.verdict?.refresh();
    this.events.changed(this);
  }

  discard() {
    this.#request.abort();
    this.panes.close();
    this.thumbnail.discard();
    this.element.remove();
  }

  #draw(look, ...children) {
    if (this.#body.contains(document.activeElement)) this.element.focus({ preventScroll: true });
    this.#drawn = look;
    this.#body.replaceChildren(...children);
  }
}
