// The ways in which files reach the page: picked, dropped or pasted.

import { byId } from "./page.js";
import { add, MOST_CARDS } from "./results.js";

let pastes = 0;

const named = (files) => [...files].map((file) => ({ file, name: file.name }));

// Browsers call every pasted picture image.png. A file that was copied in a file manager keeps its own name.
function pasted(file) {
  if (file.name !== "image.png") return { file, name: file.name };
  const name = `pasted-${++pastes}.png`;
  return { file: new File([file], name, { type: file.type }), name, isPasted: true };
}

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
addEventListener("paste", ({ clipboardData: { files } }) => files.length && add([...files].map(pasted)));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") dropped(event.dataTransfer);
  });
}
