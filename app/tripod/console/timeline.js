// Draws a video's labels over time: a strip for each label, and a list of the stretches in which one label is best.

import { threshold } from "./choices.js";
import { button, element, svg } from "./page.js";
import { judged, NONE, scoreText } from "./scores.js";

const MOST_STRIPS = 8;

export function clock(seconds) {
  const hundredths = Math.round(100 * seconds);
  const rest = (hundredths % 6000) / 100;
  return `${Math.floor(hundredths / 6000)}:${rest < 10 ? "0" : ""}${rest}`;
}

// Joins neighbouring frames that have the same best label. A stretch lasts until the next one starts.
function stretchesOf({ result: { frames, details }, query }) {
  const stretches = [];
  for (const [place, { seconds = place * query.every, predictions, error }] of frames.entries()) {
    const [best] = judged(predictions, details, threshold());
    const [label, score] = best?.passes ? [best.label, best.score] : [error ?? NONE];
    const last = stretches.at(-1);
    if (last?.label === label) Object.assign(last, { score: score > last.score ? score : last.score, lastSeen: seconds });
    else stretches.push({ label, score, hasFailed: Boolean(error), start: seconds, lastSeen: seconds });
  }
  return stretches.map((each, place) => ({ ...each, end: stretches[place + 1]?.start ?? each.lastSeen + query.every }));
}

export function timeline(card) {
  const stretches = stretchesOf(card);
  const lengths = new Map();
  for (const { label, start, end, hasFailed } of stretches) {
    if (!hasFailed) lengths.set(label, (lengths.get(label) ?? 0) + end - start);
  }
  const longest = [...lengths.keys()].sort((a, b) => lengths.get(b) - lengths.get(a)).slice(0, MOST_STRIPS);
  const strips = [...lengths.keys()].filter((label) => longest.includes(label)).flatMap((label) => strip(card, label, stretches));
  const more = lengths.size > MOST_STRIPS ? element("p", "quiet", `The list also has ${lengths.size - MOST_STRIPS} briefer labels.`) : null;
  const list = element("ol", "stretches", ...stretches.map((each) => listed(card, each)));
  return element("div", "timeline", element("div", "strips", ...strips), more, list);
}

function strip(card, label, stretches) {
  const length = stretches.at(-1).end;
  const blocks = stretches.filter((each) => each.label === label).map(({ start, end }) => svg("rect", { x: start, width: end - start, height: 1 }));
  const attributes = { class: label === NONE ? "empty" : "", viewBox: `0 0 ${length} 1`, preserveAspectRatio: "none", "aria-hidden": true };
  const drawing = svg("svg", attributes, ...blocks);
  drawing.addEventListener("click", ({ clientX }) => {
    const { left, width } = drawing.getBoundingClientRect();
    card.thumbnail.seek((length * (clientX - left)) / width);
  });
  return [element("span", "", label), drawing];
}

function listed(card, { label, score, hasFailed, start, lastSeen }) {
  const when = button(lastSeen > start ? `${clock(start)} to ${clock(lastSeen)}` : clock(start), () => card.thumbnail.seek(start), "link number");
  const figure = element("span", "number", score === undefined ? "" : scoreText(score, card.result.details));
  return element("li", "", when, element("span", hasFailed ? "problem" : "", label), figure);
}
