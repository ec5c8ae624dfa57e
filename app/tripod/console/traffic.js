// Two small charts, from the server's own counters of answered requests.

import { call } from "./api.js";
import { byId, element, svg } from "./page.js";

const STEP_MILLISECONDS = 2000;
const SPAN_MILLISECONDS = 120_000;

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
  draw(now);
}

// While the server gives no counters, the charts move on and their present values are unknown.
export function showNoTraffic() {
  last = undefined;
  const now = performance.now();
  points.push({ now, rate: null, milliseconds: null });
  draw(now);
}

function draw(now) {
  points = points.filter((point) => now - point.now < SPAN_MILLISECONDS);
  byId("traffic").replaceChildren(...chart(now, "rate", "Requests a second", ""), ...chart(now, "milliseconds", "Mean latency", " ms"));
}

function chart(now, field, title, unit) {
  const values = points.map((point) => point[field]).filter((value) => value !== null);
  const top = Math.max(...values, 0);
  const steps = points.map((point, index) => {
    if (point[field] === null) return "";
    const place = `${100 - (100 * (now - point.now)) / SPAN_MILLISECONDS} ${19 - (18 * point[field]) / (top || 1)}`;
    return index && points[index - 1][field] !== null ? `L${place}` : `M${place}h0`;
  });
  const attributes = { class: "chart", viewBox: "0 0 101 20", preserveAspectRatio: "none", "aria-hidden": true };
  const latest = points.at(-1)?.[field]?.toFixed(1).concat(unit) ?? (last ? "none now" : "unknown");
  const figures = values.length ? `${latest}, at most ${top.toFixed(1)}${unit}` : last ? "none yet" : "unknown";
  const heading = element("div", "title quiet", element("span", "", title), element("span", "number", figures));
  return [heading, svg("svg", attributes, svg("path", { d: steps.join("") }))];
}
