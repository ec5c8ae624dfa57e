// Polls the server, and says what images must wait for.

import { call } from "./api.js";
import { chosenName, chosenVersion, fitTo, listModels, modelCalled } from "./choices.js";
import { describe } from "./models.js";
import { byId } from "./page.js";
import { showDevices, showModel } from "./status.js";
import { showNoTraffic, showTraffic } from "./traffic.js";

const REFRESH_MILLISECONDS = 500;
const PATIENCE_MILLISECONDS = 4000;
const WORDS = { silent: "not answering" };
const REASONS = { locked: "the API key", starting: "the server to start", silent: "the server", unreachable: "the server" };

let status = "unreachable";
const waiters = [];

export const waitingFor = () => REASONS[status];
export const nextAnswer = () => new Promise((resolve) => waiters.push(resolve));

export async function poll() {
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  try {
    const [health, { models }] = await Promise.all(
      ["health", "v1/models"].map(async (path) => (await call(path, { signal })).json()),
    );
    listModels(models);
    status = health.starting || (health.status === "ok" && !models.length) ? "starting" : health.status;
    showDevices(health.devices);
    showChosen(); // Not awaited, since the server may have to import an older version first.
    await showTraffic(signal);
  } catch (error) {
    status = error.code === "unauthorized" ? "locked" : signal.aborted ? "silent" : "unreachable";
    showDevices([]); // Old cards would go on saying "ready".
    showNoTraffic();
    showChosen();
  }
  const text = WORDS[status] ?? status;
  if (byId("health").textContent !== text) Object.assign(byId("health"), { textContent: text, className: `badge ${status}` });
  for (const resolve of waiters.splice(0)) resolve();
  setTimeout(poll, REFRESH_MILLISECONDS);
}

async function showChosen() {
  const [name, version] = [chosenName(), chosenVersion()];
  const found = await detailsOf(name, version);
  if (name !== chosenName() || version !== chosenVersion()) return;
  showModel(waitingFor() ? `Waiting for ${waitingFor()}.` : found);
  if (typeof found !== "string") fitTo(found);
}

// Returns a version's details, or the reason why there are none.
async function detailsOf(name, version) {
  const model = modelCalled(name);
  if (!model || waitingFor()) return name ? `This server has no model called ${name}; choose another.` : "No model is served.";
  if (!version || version === model.version) return model;
  if (!model.versions.includes(version)) return `${name} has no version ${version} any more; choose another.`;
  return describe(name, version).catch((error) => error.message);
}
