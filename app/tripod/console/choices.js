// The controls above the results. A model that was chosen stays chosen, even while the server does not have it.

import { byId, offer } from "./page.js";
import { isPercent } from "./scores.js";

const RULES = {
  "top-k": "Labels must be a whole number from 1 to 100",
  "min-score": "Threshold must be a percentage from 0 to 100",
  every: "Seconds between frames must be 0.01 or more",
};

let models = [];
let unit = "%";
// A field that holds a bad value keeps its last good one.
const numbers = { "top-k": 5, "min-score": undefined, every: 1 };

export const modelCalled = (name) => models.find((each) => each.name === name);
export const chosenName = () => sessionStorage.getItem("tripod-model") ?? undefined;
export const chosenVersion = () => sessionStorage.getItem("tripod-version") ?? "";
export const labelCount = () => numbers["top-k"];
// In the unit that scores are shown in, or undefined for the model's own thresholds.
export const threshold = () => numbers["min-score"];

// The choices that need a new request to take effect.
export function choices() {
  const typed = byId("classes").value.trim();
  // The server splits a single value at its commas, and takes each of several values whole.
  const classes = typed.split(";").map((each) => each.trim()).filter(Boolean);
  return { model: chosenName(), version: chosenVersion(), classes, tiles: byId("tiles").checked, every: numbers.every };
}

export function listModels(served) {
  models = served ?? models;
  if (!chosenName() && models.length) {
    sessionStorage.setItem("tripod-model", (models.find(({ state }) => state !== "failed") ?? models[0]).name);
  }
  const model = modelCalled(chosenName());
  offerServed(byId("model"), models.map(({ name }) => [name, name]), chosenName());
  const versions = (model?.versions ?? []).map((number) => [number, number]);
  offerServed(byId("version"), [["", `default (${model?.default_version ?? "?"})`], ...versions], chosenVersion());
  byId("version").parentElement.hidden = versions.length < 2 && !chosenVersion();
}

// Fits the hints, and the threshold's unit, to the chosen version of the chosen model.
export function fitTo(model) {
  byId("classes").placeholder = model.takes_words ? "any words: cat, red fox, something else" : "all, or labels to keep";
  const field = byId("min-score");
  const own = model.min_score == null ? "none" : +(model.min_score * (isPercent(model) ? 100 : 1)).toPrecision(4);
  field.placeholder = Object.keys(model.min_score_by_label ?? {}).length ? "by label" : own;
  if (unit === (isPercent(model) ? "%" : "")) return;
  byId("unit").textContent = unit = isPercent(model) ? "%" : "";
  Object.assign(field, unit ? { min: 0, max: 100 } : { min: "", max: "" });
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

function offerServed(select, options, chosen) {
  const isGone = chosen && !options.some(([value]) => value === chosen);
  offer(select, isGone ? [...options, [chosen, `${chosen} (not served)`]] : options, chosen);
}

function readNumbers() {
  const remarks = [];
  for (const [id, rule] of Object.entries(RULES)) {
    const field = byId(id);
    field.setAttribute("aria-invalid", !field.validity.valid);
    if (field.validity.valid) numbers[id] = field.value ? field.valueAsNumber : undefined;
    else remarks.push(`${id === "min-score" && !unit ? "Threshold must be a number" : rule}; ${numbers[id] ?? "the model's own"} is still in use.`);
  }
  if (unit && threshold() > 0 && threshold() < 1) remarks.push(`Threshold is in percent, so this is ${threshold()}%. For a half, type 50.`);
  byId("remarks").textContent = remarks.join(" ");
}

for (const id of Object.keys(RULES)) byId(id).addEventListener("input", readNumbers);
byId("model").addEventListener("change", ({ target }) => {
  sessionStorage.setItem("tripod-model", target.value);
  sessionStorage.removeItem("tripod-version");
  listModels();
});
byId("version").addEventListener("change", ({ target }) => sessionStorage.setItem("tripod-version", target.value));
readNumbers(); // A browser may have restored the fields.
