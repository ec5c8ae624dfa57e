// Dragging a rectangle over a thumbnail. Regions are in pixels of the upright image, as browsers show it.

import { element } from "./page.js";

const LEAST_DRAG_PIXELS = 8;

export function outline(frame, image, [x, y, width, height]) {
  const box = frame.querySelector(".outline") ?? frame.appendChild(element("div", "outline"));
  const [across, down] = [image.naturalWidth, image.naturalHeight].map((side) => (value) => `${(100 * value) / side}%`);
  Object.assign(box.style, { left: across(x), top: down(y), width: across(width), height: down(height) });
}

// `own` is the region that the thumbnail shows between drags, if it has one.
export function onDrag(frame, image, own, chosen) {
  let start;
  const within = (value, side) => Math.round(Math.min(Math.max(value, 0), 1) * side);
  const point = ({ clientX, clientY }) => {
    const { left, top, width, height } = image.getBoundingClientRect();
    return [within((clientX - left) / width, image.naturalWidth), within((clientY - top) / height, image.naturalHeight)];
  };
  const region = (event) => {
    const [[x0, y0], [x1, y1]] = [point(start), point(event)];
    return [Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0) || 1, Math.abs(y1 - y0) || 1];
  };
  const rest = () => {
    start = undefined;
    if (own) outline(frame, image, own);
    else frame.querySelector(".outline")?.remove();
  };
  frame.classList.add("draggable");
  frame.title = "Drag to classify a part";
  frame.onpointerdown = (event) => {
    if (event.button) return;
    start = event;
    frame.setPointerCapture(event.pointerId);
  };
  frame.onpointermove = (event) => start && outline(frame, image, region(event));
  frame.onpointercancel = rest;
  frame.onpointerup = (event) => {
    const moved = start && Math.min(Math.abs(event.clientX - start.clientX), Math.abs(event.clientY - start.clientY));
    if (moved >= LEAST_DRAG_PIXELS) chosen(region(event));
    rest();
  };
  rest();
}
