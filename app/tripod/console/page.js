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
  made.type = "button";
  made.addEventListener("click", () => action(made));
  return made;
}

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", headings && row("th", headings), ...rows.map((cells) => row("td", cells)));
}

// Sets a menu's options, which are pairs of a value and its text. An open menu is disturbed only by a change.
export function offer(select, options, chosen) {
  const shown = [...select.options].map(({ value, textContent }) => [value, textContent]);
  if (JSON.stringify(shown) !== JSON.stringify(options)) {
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  }
}

export function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(element("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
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
