// The controls. A model that was chosen stays chosen, even while the server does not have it.

import { byId } from "./page.js";

let models = [];

export const modelCalled = (name) => models.find((each) => each.name === name);
export const chosenName = () => sessionStorage.getItem("tripod-model") ?? undefined;
const chosenVersion = () => sessionStorage.getItem("tripod-version") ?? "";

export function choices() {
  return {
    model: chosenName(),
    version: chosenVersion(),
    top_k: Math.max(1, Math.round(byId("top-k").valueAsNumber) || 5),
    classes: byId("classes").value.trim(),
    min_score: byId("min-score").value,
  };
}

export function listModels(served) {
  models = served ?? models;
  if (!chosenName() && models.length) {
    sessionStorage.setItem("tripod-model", (models.find(({ state }) => state !== "failed") ?? models[0]).name);
  }
  const model = modelCalled(chosenName());
  offer(byId("model"), models.map(({ name }) => [name, name]), chosenName());
  const versions = (model?.versions ?? []).map((number) => [number, number]);
  offer(byId("version"), [["", `default (${model?.default_version ?? "?"})`], ...versions], chosenVersion());
  byId("version").parentElement.hidden = versions.length < 2 && !chosenVersion();
  byId("classes").placeholder = model?.takes_words ? "any words: cat, red fox, something else" : "all, or labels to keep";
  byId("min-score").placeholder = model?.min_score ?? "none";
}

function offer(select, options, chosen) {
  if (chosen && !options.some(([value]) => value === chosen)) options.push([chosen, `${chosen} (not served)`]);
  const shown = [...select.options].map(({ value, textContent }) => [value, textContent]);
  if (JSON.stringify(shown) !== JSON.stringify(options)) {
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  }
}

byId("model").addEventListener("change", ({ target }) => {
  sessionStorage.setItem("tripod-model", target.value);
  sessionStorage.removeItem("tripod-version");
  listModels();
});
byId("version").addEventListener("change", ({ target }) => sessionStorage.setItem("tripod-version", target.value));
