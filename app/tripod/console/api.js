// Calls the server. URLs are relative, so the console also works below a prefix.

import { byId } from "./page.js";

export const key = () => sessionStorage.getItem("tripod-key");

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds bytes, and the server compares the key's UTF-8.
  sessionStorage.setItem("tripod-key", String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
  byId("key").value = "";
  byId("key-form").hidden = true;
});

export const problem = (code, message) => Object.assign(new Error(message), { code });

// Throws only errors that have a code, and a message that can be shown.
export async function call(path, { body, signal, accept = "application/json" } = {}) {
  const sent = key();
  const headers = { Accept: accept, ...(sent && { "X-API-Key": sent }) };
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal, credentials: credentials(path) });
  } catch (error) {
    throw problem(error.name === "TimeoutError" ? "silent" : "unreachable", "The server cannot be reached.");
  }
  if (response.status === 401 && sent === key() && byId("key-form").hidden) {
    byId("key-problem").textContent = sent ? "That key was refused." : "";
    byId("key-form").hidden = false;
    byId("key").focus();
  }
  const type = response.headers.get("Content-Type") ?? "";
  if (type === "application/problem+json") {
    const { code, detail } = await response.json();
    throw problem(code, detail);
  }
  if (type.startsWith(accept)) return response;
  const code = response.status >= 500 ? "unreachable" : "proxy";
  throw problem(code, `Something in front of the server answered with status ${response.status}; check the proxy.`);
}

// Tripod's own challenge for this file would open the browser's password dialog, on top of the page's form.
const credentials = (path) => (path === "openapi.json" ? "omit" : "same-origin");

// A list becomes a repeated parameter, and an empty value is left out.
export function pathOf(route, query) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  return `v1/${route}?${new URLSearchParams(pairs.filter(([, value]) => value !== undefined && value !== ""))}`;
}

export async function classify(file, query, signal) {
  const started = performance.now();
  const response = await call(pathOf("classify", query), { body: file, signal });
  const answer = await response.json().catch(() => {
    throw problem("unreachable", "The answer was cut short.");
  });
  return { ...answer, milliseconds: performance.now() - started };
}

export const picture = (route, file, query, signal) => call(pathOf(route, query), { body: file, signal, accept: "image/png" });

export function asCurl(file, query) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const header = key() ? ' -H "Authorization: Bearer $TRIPOD_API_KEY"' : "";
  const url = new URL(pathOf("classify", query), location).href;
  return `curl${header} --data-binary ${quoted(`@${file.name}`)} ${quoted(url)}`;
}
