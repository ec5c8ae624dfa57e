import { call } from "./api.js";
import { byId } from "./page.js";
import { addCard, preview, show } from "./results.js";
import { showDevices, showModel } from "./status.js";

const REFRESH_MILLISECONDS = 500;
const UPLOADS_AT_ONCE = 4;

let models = [];
let lastFile;
const chosen = () => models.find(({ name }) => name === byId("model").value);

async function refresh() {
  let status;
  try {
    const [health, served] = await Promise.all(["health", "v1/models"].map(async (path) => (await call(path)).json()));
    ({ status } = health);
    ({ models } = served);
    listModels();
    showDevices(health.devices);
    showModel(chosen());
  } catch (error) {
    status = error.code === "unauthorized" ? "locked" : "unreachable";
    showDevices([]); // Old cards would go on saying "ready".
  }
  if (byId("health").textContent !== status) Object.assign(byId("health"), { textContent: status, className: `badge ${status}` });
  setTimeout(refresh, REFRESH_MILLISECONDS);
}

function listModels() {
  const select = byId("model");
  const names = models.map(({ name }) => name);
  if (names.join("/") === [...select.options].map(({ value }) => value).join("/")) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === select.value)));
}

async function showCrop() {
  try {
    await show(byId("crop").firstElementChild, await preview(lastFile, chosen()));
    byId("crop").hidden = false;
  } catch {
    byId("crop").hidden = true; // The image's own card says what is wrong.
  }
}

async function submit(files) {
  if (!files.length) return;
  const topK = Math.max(1, Math.round(byId("top-k").valueAsNumber) || 5);
  const jobs = [...files].reverse().map((file) => addCard(file, chosen(), topK));
  [lastFile] = files;
  const work = async () => {
    while (jobs.length) await jobs.pop()();
  };
  await Promise.all(Array.from({ length: UPLOADS_AT_ONCE }, work));
  await showCrop();
}

byId("pick").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  submit([...target.files]);
  target.value = "";
});
byId("model").addEventListener("change", () => lastFile && showCrop());
addEventListener("paste", (event) => submit([...event.clipboardData.files]));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") submit([...event.dataTransfer.files]);
  });
}
refresh();
