// Builds elements. Strings always become text nodes, so a file name or a label can never be markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

export const badge = (word) => element("span", `badge ${word}`, word.replace("_", " "));

export function bar(fraction) {
  const filled = element("div");
  filled.style.width = `${100 * Math.min(1, Math.max(0, fraction))}%`;
  return element("div", "bar", filled);
}

export function button(text, action, className = "") {
  const made = element("button", className, text);
  made.addEventListener("click", () => action(made));
  return made;
}

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", headings && row("th", headings), ...rows.map((cells) => row("td", cells)));
}

export function show(image, blob) {
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(blob);
  return new Promise((resolve, reject) => Object.assign(image, { onload: resolve, onerror: reject }));
}

export function size(bytes) {
  const [unit, shift] = bytes >= 2 ** 30 ? ["GiB", 30] : bytes >= 2 ** 20 ? ["MiB", 20] : ["KiB", 10];
  return `${(bytes / 2 ** shift).toFixed(1)} ${unit}`;
}
