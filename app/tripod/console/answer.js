// Draws a card's answer: who answered, the labels with their scores, and any warnings.

import { badge, bar, button, element } from "./page.js";
import { isPercent, scoreText } from "./scores.js";
import { clock, timeline } from "./timeline.js";

const NO_LABELS = "This model has no labels, so these are class numbers. Serve it with --labels FILE, or --labels imagenet.";

export function answerElements(card) {
  const { result, query, shown } = card;
  const version = query.version || result.details.versions.length > 1 ? ` version ${result.version}` : "";
  const tiles = query.tiles ? ", in tiles" : "";
  const source = `${result.model}${version} on ${result.device}${tiles}, ${result.milliseconds.toFixed(0)} ms `;
  const top = isPercent(result.details) ? 1 : Math.max(...shown.map(({ score }) => Math.abs(score)));
  return [
    element("p", "quiet", source, result.fallback ? badge("fallback") : null),
    ...notes(card).map((text) => element("p", "note", text)),
    ...(shown[0]?.passes ? [] : [element("p", "none", "None of these: no score reaches the threshold.")]),
    ...(result.frames ? [timeline(card), element("p", "quiet", "Each label's best moment")] : []),
    element("ol", "scores", ...shown.map((prediction, place) => row(card, prediction, place, top))),
  ];
}

function notes({ result: { warnings, version, details }, query, shown }) {
  const isNumbered = !details.labelled && shown.every(({ index, label }) => label === `${index}`);
  const isReplaced = query.version && query.version !== version;
  return [
    ...(isReplaced ? [`Version ${query.version} is not served any more, so the default, version ${version}, answered.`] : []),
    ...(warnings.length || !isNumbered ? warnings : [NO_LABELS]),
  ];
}

function row(card, prediction, place, top) {
  const { label, score, passes, seconds } = prediction;
  const name = button(label, () => (card.isVideo ? card.thumbnail.seek(seconds) : card.panes.showHeat(prediction)), "label");
  name.title = card.isVideo ? "Go to this moment" : "Show this label's heat map";
  const remark = [seconds == null ? "" : `at ${clock(seconds)}`, passes ? "" : "below threshold"].filter(Boolean).join(", ");
  const figure = element("span", "number", element("span", "quiet", `${remark} `), scoreText(score, card.result.details));
  const scored = element("div", "", element("div", "title", name, figure), bar(score / top));
  return element("li", passes ? "" : "below", card.verdict?.choice(label, place) ?? null, scored);
}
