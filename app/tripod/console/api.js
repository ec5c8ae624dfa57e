// Calls the server. URLs are relative, so the console also works below a prefix.

import { byId } from "./page.js";

const key = () => sessionStorage.getItem("tripod-key");

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds bytes, and the server compares the key's UTF-8.
  sessionStorage.setItem("tripod-key", String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
  byId("key").value = "";
  byId("key-form").hidden = true;
});

export async function call(path, body) {
  const sent = key();
  const response = await fetch(path, { method: body ? "POST" : "GET", body, headers: sent ? { "X-API-Key": sent } : {} });
  if (response.status === 401 && sent === key() && byId("key-form").hidden) {
    byId("key-problem").textContent = sent ? "That key was refused." : "";
    byId("key-form").hidden = false;
    byId("key").focus();
  }
  if (response.headers.get("Content-Type") === "application/problem+json") {
    const problem = await response.json();
    throw Object.assign(new Error(problem.detail), { code: problem.code });
  }
  return response;
}

export const classifyPath = (query) => `v1/classify?${new URLSearchParams(query)}`;

export async function classify(file, query) {
  const started = performance.now();
  const { results } = await (await call(classifyPath(query), file)).json();
  return { ...results[0], milliseconds: performance.now() - started };
}

export function asCurl(file, query) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const header = key() ? ' -H "Authorization: Bearer $TRIPOD_API_KEY"' : "";
  return `curl${header} --data-binary ${quoted(`@${file.name}`)} ${quoted(new URL(classifyPath(query), location).href)}`;
}
