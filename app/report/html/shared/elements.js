// Text and elements, for the report and the web page. Names come from the model file, so they reach a page only as
// text nodes or canvas text, and are used as keys only in a Map.
"use strict";

// Bottom to top in the stack: what changes least lies lowest.
const KINDS = ["weights", "optimizer", "gradients", "activations"];
const MARKS = { fits: "✓", tight: "~", no: "✗" };
const VERDICTS = { fits: "Fits", tight: "Tight", no: "Does not fit" };
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

const byId = (id) => document.getElementById(id);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const count = (number) => number.toLocaleString("en-US");
const percent = (fraction) => `${(100 * fraction).toFixed(fraction > 0 && fraction < 0.1 ? 1 : 0)}%`;
const spell = (shape) => (shape?.length ? shape.join("×") : "scalar");
const totalBytes = (parts) => parts.reduce((sum, { bytes }) => sum + bytes, 0);
const distinct = (values) => [...new Set(values)];
const labelOf = ({ scenario }) => scenario.label ?? `${scenario.mode} ${scenario.precision}`;
const verdictOf = (verdict) => `${MARKS[verdict]} ${VERDICTS[verdict].toLowerCase()}`;
const inputsOf = (result) => Object.values(result.inputs).map(spell).join(", ");
const nameOf = (device) => (device.name ?? device.id) + (device.replicas > 1 ? ` ×${device.replicas}` : "");

function size(bytes) {
  const power = bytes < 1 ? 0 : Math.floor(Math.log2(bytes) / 10);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power === 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2)} ${UNITS[power]}`;
}

function speedOf({ samples_per_second: speed, safe_batch: batch }) {
  return `about ${count(Number(speed.toPrecision(2)))} samples/s at batch ${count(batch)}`;
}

function quantity(number) {
  const power = Math.min(5, number < 1 ? 0 : Math.floor(Math.log10(number) / 3));
  return power === 0 ? `${number} ` : `${(number / 1000 ** power).toFixed(1)} ${" kMGTP"[power]}`;
}

function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const row = (...cells) => element("tr", "", ...cells);
const cell = (className, ...children) => element("td", className, ...children);
const clipped = (text, className = "") => Object.assign(cell(`clip ${className}`, text), { title: text });
const sizeCell = (bytes, prefix = "") =>
  Object.assign(cell("number", prefix + size(bytes)), { title: `${count(bytes)} bytes` });

function swatch(kind) {
  const node = element("span", "swatch");
  node.style.background = `var(--${kind})`;
  return node;
}

function bar(className, fraction, side = "width") {
  const node = element("div", className);
  node.style[side] = `${100 * fraction}%`;
  return node;
}

function pickable(node, action) {
  node.classList.add("pickable");
  node.tabIndex = 0;
  node.onclick = (event) => {
    event.stopPropagation();
    action();
  };
  node.onkeydown = (event) => event.key === "Enter" && node.onclick(event);
  return node;
}

/** Shows or hides a part of the page, and says which. */
function reveal(id, shown) {
  byId(id).hidden = !shown;
  return Boolean(shown);
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** Each result with each of its devices. */
const placements = (some) => some.flatMap((result) => result.devices.map((device) => ({ result, device })));

/** Follows the system's theme and the #theme button. A canvas ignores the style sheet, so `redraw` is called too. */
function followTheme(redraw) {
  const { dataset } = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const setTheme = (dark) => {
    dataset.theme = dark ? "dark" : "light";
    redraw();
  };
  prefersDark.onchange = () => setTheme(prefersDark.matches);
  byId("theme").onclick = () => setTheme(dataset.theme !== "dark");
  setTheme(prefersDark.matches);
}
