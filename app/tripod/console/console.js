// The ways in which images reach the page.

import { poll } from "./health.js";
import { byId } from "./page.js";
import { add, MOST_CARDS, showCrop } from "./results.js";

const named = (files) => [...files].map((file) => ({ file, name: file.name }));

async function* filesIn(entry) {
  if (entry.isFile) {
    yield { file: await new Promise((...ends) => entry.file(...ends)), name: entry.fullPath.slice(1) };
    return;
  }
  const [reader, entries] = [entry.createReader(), []];
  for (let more; (more = await new Promise((...ends) => reader.readEntries(...ends))).length; ) entries.push(...more);
  for (const each of entries.sort((a, b) => a.name.localeCompare(b.name))) {
    if (!each.name.startsWith(".")) yield* filesIn(each);
  }
}

async function dropped({ items, files }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.some(({ isDirectory }) => isDirectory)) return add(named(files));
  const found = [];
  let trouble;
  try {
    for (const entry of entries) {
      for await (const image of filesIn(entry)) if (found.push(image) > MOST_CARDS) break;
    }
  } catch (error) {
    trouble = `The browser could read only ${found.length} files of that folder (${error.message}); check its permissions.`;
  }
  add(found);
  if (trouble || !found.length) byId("notice").textContent = trouble ?? "That folder holds no files.";
}

byId("pick").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  add(named(target.files));
  target.value = "";
});
for (const id of ["model", "version"]) byId(id).addEventListener("change", showCrop);
addEventListener("paste", ({ clipboardData: { files } }) => files.length && add(named(files)));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") dropped(event.dataTransfer);
  });
}
poll();
