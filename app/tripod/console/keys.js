// Reviews results from the keyboard. A key acts on the card that has the focus, and a decision moves on to the next.

import { cards } from "./results.js";
import { NONE } from "./scores.js";

const STEPS = { j: 1, k: -1, arrowdown: 1, arrowup: -1 };

const visible = () => [...document.querySelectorAll(".result:not([hidden], .part)")];

function focus(article) {
  article?.focus({ preventScroll: true });
  article?.scrollIntoView({ block: "center" });
}

function move(from, step) {
  const articles = visible();
  focus(articles[articles.indexOf(from) + step]);
}

// Returns the label that a key gives to a card, if it gives one.
function labelFor(key, card) {
  if (key === "a" || key === "enter") return card.predicted;
  return key === "0" || key === "n" ? NONE : /^[1-9]$/.test(key) ? card.shown[key - 1]?.label : undefined;
}

// Returns whether the key was used.
function act(key, card) {
  const next = () => move(card.element, 1);
  if (Object.hasOwn(STEPS, key)) move(card.element, STEPS[key]);
  else if (!card.verdict || card.verdict.element.hidden) return false;
  else if (key === "l") card.verdict.askForLabel(next);
  else if (key === "u") card.review(undefined);
  else if (labelFor(key, card) === undefined) return false;
  else (card.review(labelFor(key, card)), next());
  return true;
}

addEventListener("keydown", (event) => {
  const [{ target }, key] = [event, event.key?.toLowerCase()];
  // Sorting and filtering leave the focus in their menus, and reviewing comes next.
  const startsReview = key === "j" && target.matches("#view select");
  if (event.ctrlKey || event.metaKey || event.altKey || (target.matches("input, select, video") && !startsReview)) return;
  if (startsReview) event.preventDefault();
  if (key === "enter" && !target.matches(".result")) return; // Enter presses a button.
  if (event.repeat && !Object.hasOwn(STEPS, key)) return; // A held key must not label images unseen.
  const article = target.closest(".result");
  const card = cards.find((each) => [each, ...each.regions].some(({ element }) => element === article));
  if (!card && key === "j") focus(visible()[0]);
  else if (card && (article === card.element || Object.hasOwn(STEPS, key)) && act(key, card)) event.preventDefault();
});
