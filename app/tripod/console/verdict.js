// The buttons with which a user accepts or corrects one file's label, and the line that says what was decided.

import { button, element } from "./page.js";
import { NONE } from "./scores.js";

const MOST_CHARACTERS = 200;

export class Verdict {
  #card;
  #state = element("span", "state");
  #accept = button("Accept", () => this.#decide(this.#card.predicted), "accept");
  #none = button("None of these", () => this.#decide(NONE));
  #undo = button("Undo", () => (this.#card.element.focus({ preventScroll: true }), this.#decide(undefined)));
  #form = element("form", "other");

  constructor(card) {
    this.#card = card;
    const other = button("Other…", () => this.askForLabel(() => {}));
    this.#form.hidden = true;
    this.element = element("div", "actions verdict", this.#accept, this.#none, other, this.#undo, this.#state, this.#form);
  }

  // Returns the button that gives the file one of the labels listed. It shows the key that does the same.
  choice(label, place) {
    const made = button(place < 9 ? `${place + 1}` : "✓", () => this.#decide(label), "choice");
    return Object.assign(made, { value: label, title: `This is ${label}`, ariaLabel: `Choose label ${place + 1}` });
  }

  // Opens a field for any label, and calls `done` if one is entered.
  askForLabel(done) {
    const field = Object.assign(element("input"), { maxLength: MOST_CHARACTERS, ariaLabel: "The right label", placeholder: "The right label" });
    field.setAttribute("list", "known-labels");
    const close = () => {
      this.#card.element.focus({ preventScroll: true });
      this.#form.hidden = true;
    };
    field.addEventListener("keydown", ({ key }) => key === "Escape" && close());
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      close();
      if (!field.value.trim()) return;
      this.#decide(this.#spelling(field.value.trim()));
      done();
    };
    this.#form.replaceChildren(field, element("button", "primary", "Set"));
    this.#form.hidden = false;
    field.focus();
  }

  refresh() {
    const { result, reviewed, isCorrected, element: article } = this.#card;
    const isReviewed = reviewed !== undefined;
    this.element.hidden = !result && !isReviewed;
    this.#accept.hidden = !result;
    this.#undo.hidden = !isReviewed;
    this.#state.textContent = isReviewed ? `${isCorrected ? "Corrected to" : result ? "Accepted as" : "Labelled"} ${reviewed}` : "";
    article.classList.toggle("reviewed", isReviewed);
    article.classList.toggle("corrected", isCorrected);
    for (const each of article.querySelectorAll(".choice")) each.ariaPressed = each.value === reviewed;
  }

  #decide = (label) => this.#card.review(label);

  // "Fox" must not become a second class beside "fox".
  #spelling(typed) {
    const offered = [...document.getElementById("known-labels").options].map(({ value }) => value);
    const known = [NONE, ...this.#card.predictions.map(({ label }) => label), ...offered];
    return known.includes(typed) ? typed : (known.find((label) => label.toLowerCase() === typed.toLowerCase()) ?? typed);
  }
}
