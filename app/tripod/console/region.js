// Drags and outlines a rectangle on a thumbnail. A region, like `size`, is in pixels of the upright image.

import { element } from "./page.js";

const LEAST_DRAG_PIXELS = 8;

// Without a region, removes the outline.
export function outline(frame, size, region) {
  if (!region) return frame.querySelector(".outline")?.remove();
  const box = frame.querySelector(".outline") ?? frame.appendChild(element("div", "outline"));
  const [left, top, width, height] = region.map((value, place) => `${(100 * value) / size[place % 2]}%`);
  Object.assign(box.style, { left, top, width, height });
}

// `ended` is called after each drag, with its region unless the drag was cancelled or tiny.
export function onDrag(frame, size, ended) {
  let start;
  const within = (value, side) => Math.round(Math.min(Math.max(value, 0), 1) * side);
  const point = ({ clientX, clientY }) => {
    const { left, top, width, height } = frame.getBoundingClientRect();
    return [within((clientX - left) / width, size[0]), within((clientY - top) / height, size[1])];
  };
  const region = (event) => {
    const [[x0, y0], [x1, y1]] = [point(start), point(event)];
    return [Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0) || 1, Math.abs(y1 - y0) || 1];
  };
  frame.classList.add("draggable");
  frame.onpointerdown = (event) => {
    if (event.button) return;
    start = event;
    frame.setPointerCapture(event.pointerId);
  };
  frame.onpointermove = (event) => start && outline(frame, size, region(event));
  frame.onpointerup = frame.onpointercancel = (event) => {
    const moved = start && Math.min(Math.abs(event.clientX - start.clientX), Math.abs(event.clientY - start.clientY));
    const chosen = event.type === "pointerup" && moved >= LEAST_DRAG_PIXELS ? region(event) : undefined;
    start = undefined;
    ended(chosen);
  };
}
