// Two small charts, from the server's own counters of answered requests.

import { call } from "./api.js";
import { byId, element } from "./page.js";

const STEP_MILLISECONDS = 2000;
const SPAN_MILLISECONDS = 120_000;
const SVG = "http://www.w3.org/2000/svg";

let last;
let points = [];

export async function showTraffic(signal) {
  const now = performance.now();
  if (last && now - last.now < STEP_MILLISECONDS) return;
  const text = await (await call("metrics", { signal, accept: "text/plain" })).text();
  const [count, seconds] = ["count", "sum"].map((part) =>
    Number(text.match(new RegExp(`^tripod_stage_seconds_${part}{stage="total"} (.+)`, "m"))?.[1] ?? 0),
  );
  if (last && count >= last.count) {
    const answered = count - last.count; // Counters fall only when the server restarts.
    const isAfterGap = now - last.now > 3 * STEP_MILLISECONDS;
    const milliseconds = answered ? (1000 * (seconds - last.seconds)) / answered : null;
    points.push({ now, rate: isAfterGap ? null : (1000 * answered) / (now - last.now), milliseconds });
  }
  last = { now, count, seconds };
  points = points.filter((point) => now - point.now < SPAN_MILLISECONDS);
  byId("traffic").replaceChildren(...chart("rate", "Requests a second", ""), ...chart("milliseconds", "Mean latency", " ms"));
}

function chart(field, title, unit) {
  const values = points.map((point) => point[field]).filter((value) => value !== null);
  const top = Math.max(...values, 0);
  const steps = points.map((point, index) => {
    if (point[field] === null) return "";
    const place = `${100 - (100 * (last.now - point.now)) / SPAN_MILLISECONDS} ${19 - (18 * point[field]) / (top || 1)}`;
    return index && points[index - 1][field] !== null ? `L${place}` : `M${place}h0`;
  });
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  const attributes = { class: "chart", viewBox: "0 0 101 20", preserveAspectRatio: "none", "aria-hidden": true };
  for (const [name, value] of Object.entries(attributes)) svg.setAttribute(name, value);
  path.setAttribute("d", steps.join(""));
  svg.append(path);
  const figures = values.length ? `${values.at(-1).toFixed(1)}${unit}, at most ${top.toFixed(1)}` : "none yet";
  return [element("div", "title quiet", element("span", "", title), element("span", "number", figures)), svg];
}
