// The device cards and the model's details.

import { badge, bar, byId, element, size, table } from "./page.js";

const SENSORS = { utilisation_percent: "% busy", temperature_celsius: " °C", ecc_errors: " ECC errors" };
const counted = new Map();
const drawn = new Map();

// Drawing only on a change lets people select a reason and copy it.
function draw(place, children) {
  const text = children.map((child) => child.textContent).join();
  if (drawn.get(place) !== text) place.replaceChildren(...children);
  drawn.set(place, text);
}

export function showDevices(devices) {
  if (!devices.length) counted.clear(); // A rate must not span a time in which the server was away.
  draw(byId("devices"), devices.map(deviceCard));
}

function deviceCard(device) {
  const card = element(
    "article",
    "card device",
    element("div", "title", element("h3", "", device.id), badge(device.state)),
    element("p", "quiet", device.name),
    device.reason && element("p", device.state === "unused" ? "quiet" : "problem", device.reason),
  );
  const { used_bytes: used, limit_bytes: limit, enforced, covers } = device.memory;
  if (limit === null) return card;
  const memory = element("p", "", `${size(used)} of ${size(limit)}, ${enforced ? "enforced" : "estimated"}`);
  memory.title = `Covers ${covers}`;
  const figures = [
    `${throughput(device).toFixed(1)} images/s`,
    `${device.restarts} restart${device.restarts === 1 ? "" : "s"}`,
    ...Object.entries(device.sensors).map(([name, value]) => value + (SENSORS[name] ?? ` ${name}`)),
    device.models.join(", "),
  ];
  card.append(memory, bar(used / limit), element("p", "quiet", figures.filter(Boolean).join(" · ")));
  return card;
}

function throughput({ id, images }) {
  const now = performance.now();
  const history = [...(counted.get(id) ?? []).slice(-9), { images, now }];
  counted.set(id, history);
  return Math.max(0, (1000 * (images - history[0].images)) / (now - history[0].now) || 0);
}

// Takes a model, or the reason why there is none to show.
export function showModel(model) {
  if (typeof model === "string") return draw(byId("details"), [element("p", "quiet", model)]);
  const versions = Object.entries(model.version_states).map(([number, { state, reason }]) => [
    `version ${number}${number === model.default_version ? " (default)" : ""}`,
    element("span", state === "failed" ? "problem" : "quiet", reason ?? ""),
    badge(state),
  ]);
  const settings = Object.entries(model.recipe ?? {}).map(([name, { value, origin }]) => [
    name,
    [value].flat().join(", "),
    origin === "guess" ? badge("guess") : element("span", "quiet", origin.replace(" ", "\u00a0")),
  ]);
  const placements = model.placements.map(
    (each) => `${each.device}: ${each.engine}, ${each.precision}, batches of ${each.max_batch}${each.fallback ? ", fallback" : ""}`,
  );
  const classes = model.takes_words ? "classes from words" : model.recipe ? `${model.classes} classes` : "";
  const version = model.versions.length > 1 ? ` version ${model.version}` : "";
  draw(byId("details"), [
    element("div", "title", element("h3", "", model.name, version), element("span", "quiet", classes)),
    ...[...placements, ...(model.repairs ?? [])].map((text) => element("p", "quiet", text)),
    ...(model.notes ?? []).map((text) => element("p", "note", text)),
    table(null, [...versions, ...settings]),
  ]);
}
