// Fetches the details of one version of a model. The list of models describes only the default versions.

import { call } from "./api.js";

const FRESH_MILLISECONDS = 1000;
const asked = new Map();

// All who ask within a second share one request.
export function describe(name, version) {
  const path = `v1/models/${encodeURIComponent(name)}?${new URLSearchParams({ version })}`;
  if (!asked.has(path)) {
    const details = call(path).then((response) => response.json());
    details.then(
      () => setTimeout(() => asked.delete(path), FRESH_MILLISECONDS),
      () => asked.delete(path),
    );
    asked.set(path, details);
  }
  return asked.get(path);
}
