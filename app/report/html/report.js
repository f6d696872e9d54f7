// Draws the report from the JSON in #data. Names come from the model file, so they reach the page only as text nodes
// or canvas text, and are used as keys only in a Map.
"use strict";

const { results, errors, notes } = JSON.parse(document.getElementById("data").textContent);

// Bottom to top in the stack: what changes least lies lowest.
const KINDS = ["weights", "optimizer", "gradients", "activations"];
const MARKS = { fits: "✓", tight: "~", no: "✗" };
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIMELINE_POINTS = 1200;
const BREAKDOWN_ROWS = 10;
const TENSOR_PAGE = 200;

const view = {
  result: results.find((result) => result.timeline && result.scenario.mode === "train") ?? results[0],
  zoom: null, // [first step, last step]
  step: 0, // the step that "alive at" filters by
  sort: { key: "bytes", descending: true },
  tensorRows: TENSOR_PAGE,
};

// ---- Text and elements

const byId = (id) => document.getElementById(id);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const count = (number) => number.toLocaleString("en-US");
const percent = (fraction) => `${(100 * fraction).toFixed(fraction > 0 && fraction < 0.1 ? 1 : 0)}%`;
const spell = (shape) => (shape?.length ? shape.join("×") : "scalar");
const totalBytes = (parts) => parts.reduce((sum, { bytes }) => sum + bytes, 0);
const distinct = (values) => [...new Set(values)];
const varies = (read) => distinct(results.map(read)).length > 1;
const labelOf = ({ scenario }) => scenario.label ?? `${scenario.mode} ${scenario.precision}`;
const inputsOf = (result) => Object.values(result.inputs).map(spell).join(", ");
const nameOf = (device) => (device.name ?? device.id) + (device.replicas > 1 ? ` ×${device.replicas}` : "");
const fileOf = (result) => result.model.split("/").pop();
const filesAreDistinct = distinct(results.map(fileOf)).length === distinct(results.map(({ model }) => model)).length;
const modelOf = (result) => (filesAreDistinct ? fileOf(result) : result.model);

function size(bytes) {
  const power = bytes < 1 ? 0 : Math.floor(Math.log2(bytes) / 10);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power === 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2)} ${UNITS[power]}`;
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

// ---- Charts

function drawChart(id, config) {
  Chart.getChart(id)?.destroy();
  Object.assign(Chart.defaults, { color: color("muted"), borderColor: color("line"), animation: false });
  Chart.defaults.font.family = "system-ui, sans-serif";
  Object.assign(config.options, { maintainAspectRatio: false, parsing: false });
  new Chart(byId(id), config);
}

/** An axis whose ticks are round in binary units. */
function byteAxis(lowest, max, text) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2((max - lowest) / 8)));
  const min = step * Math.floor(lowest / step);
  const afterBuildTicks = (axis) => {
    const length = Math.floor((max - min) / step) + 1;
    axis.ticks = Array.from({ length }, (_, index) => ({ value: min + index * step }));
  };
  const ticks = { callback: (bytes) => size(bytes).replace(/\.0+ /, " ") };
  return { type: "linear", min, max, afterBuildTicks, ticks, title: { display: Boolean(text), text } };
}

function stroke(context, style, dash, from, to) {
  context.strokeStyle = style;
  context.lineWidth = 1;
  context.setLineDash(dash);
  context.beginPath();
  context.moveTo(...from);
  context.lineTo(...to);
  context.stroke();
}

// ---- Every result at once

function drawErrors() {
  reveal("errors", errors.length);
  const describe = ({ model, message, help }) =>
    element("li", "", element("b", "no", model), `: ${message}`, element("p", "muted", help ?? ""));
  byId("error-list").replaceChildren(...errors.map(describe));
}

function batchCell(placement) {
  if (!placement) return cell("");
  const { result, device } = placement;
  if (device.supported === false) return Object.assign(cell("number muted", "n/a"), { title: "lacks this precision" });
  const node = cell(`number ${device.verdict}`, `${device.safe_batch ?? ""} ${MARKS[device.verdict]}`);
  node.title = `needs ${size(device.required_bytes)} under ${result.scenario.runtime}`;
  if (device.max_batch != null) node.title += `; up to batch ${device.max_batch} may fit`;
  return pickable(node, () => select(result));
}

function drawSummary() {
  reveal("summary", true);
  const columns = [
    severalModels && ["model", (result) => clipped(modelOf(result))],
    varies(inputsOf) && ["input", (result) => clipped(inputsOf(result))],
    ["scenario", (result) => cell("", labelOf(result))],
    severalModels && ["parameters", (result) => cell("number", quantity(result.parameters)), "number"],
    ["activations", (result) => sizeCell(result.activation_peak_bytes), "number"],
    ["peak", (result) => sizeCell(result.peak_bytes, result.exact ? "" : "≤ "), "number"],
  ].filter(Boolean);
  const devices = [...groupBy(placements(results), ({ device }) => nameOf(device))];
  const head = row(
    ...columns.map(([title, , className]) => element("th", className, title)),
    ...devices.map(([name, [{ device }]]) =>
      element("th", "number", name, element("small", "", size(device.capacity_bytes))),
    ),
  );
  // One scenario has a result for each runtime. They share a row, since each device belongs to one of them.
  const scenarios = groupBy(results, (result) => JSON.stringify([result.model, result.inputs, labelOf(result)]));
  const rows = [...scenarios.values()].map((group) => {
    const picked = group.includes(view.result);
    const placed = placements(group);
    const node = row(
      ...columns.map(([, draw]) => draw(picked ? view.result : group[0])),
      ...devices.map(([name]) => batchCell(placed.find(({ device }) => nameOf(device) === name))),
    );
    node.classList.toggle("picked", picked);
    return pickable(node, () => select(group[0]));
  });
  byId("summary-table").replaceChildren(element("thead", "", head), element("tbody", "", ...rows));
}

const resolutionOf = (result) => (result.resolution ? spell(result.resolution) : "required");
const severalModels = varies(modelOf);
const seriesName = ({ result, device }) =>
  `${severalModels ? `${modelOf(result)}, ` : ""}${labelOf(result)} on ${nameOf(device)}`;
const sweeps = new Map([...groupBy(placements(results), seriesName)].filter(([, points]) => points.length > 1));

function sweepCell(point) {
  if (!point) return cell("muted", "–");
  const { result, device } = point;
  if (device.supported === false) return cell("muted", "n/a");
  const node = cell(device.verdict, `${MARKS[device.verdict]} ${size(device.required_bytes)}`);
  node.title = `${size(device.required_low_bytes)} to ${size(device.required_high_bytes)}`;
  node.classList.toggle("picked", result === view.result);
  return pickable(node, () => select(result));
}

function drawSweep() {
  if (!reveal("sweep", sweeps.size)) return;
  const points = [...sweeps.values()][byId("sweep-series").selectedIndex];
  const resolutions = distinct(points.map(({ result }) => resolutionOf(result)));
  const rows = [...groupBy(points, ({ result }) => result.batch)].map(([batch, group]) =>
    row(
      element("th", "", batch == null ? "" : `batch ${batch}`),
      ...resolutions.map((text) => sweepCell(group.find(({ result }) => resolutionOf(result) === text))),
    ),
  );
  const head = row(element("th"), ...resolutions.map((text) => element("th", "", text)));
  byId("sweep-map").replaceChildren(element("thead", "", head), element("tbody", "", ...rows));
}

// ---- The timeline

const totalAt = (timeline, step) => KINDS.reduce((sum, kind) => sum + timeline[kind][step], 0);

/** The highest step of each bucket, so that thinning a long timeline never cuts off a spike. */
function thinSteps(timeline, first, last) {
  const width = Math.ceil((last - first + 1) / TIMELINE_POINTS);
  const steps = [];
  for (let start = first; start <= last; start += width) {
    let highest = start;
    for (let step = start + 1; step <= Math.min(last, start + width - 1); step++) {
      if (totalAt(timeline, step) > totalAt(timeline, highest)) highest = step;
    }
    steps.push(highest);
  }
  return steps;
}

/** The pixels where a drag on the timeline began and has got to. */
let drag = null;

function drawLimits({ ctx, chartArea: area, scales }, devices) {
  let [right, previous] = [area.right, Infinity];
  for (const device of devices) {
    const y = scales.y.getPixelForValue(device.capacity_bytes);
    const text = `${nameOf(device)} ${size(device.capacity_bytes)}`;
    stroke(ctx, color("no"), [5, 4], [area.left, y], [area.right, y]);
    // Devices of nearly one size would print over each other, so their names go side by side.
    if (previous - y > 16) right = area.right;
    const width = ctx.measureText(text).width + 8;
    ctx.fillStyle = color("card");
    ctx.fillRect(right - width, y - 8, width, 16);
    ctx.fillStyle = color("no");
    ctx.fillText(text, right - width + 4, y);
    [right, previous] = [right - width - 8, y];
  }
}

function drawPeak({ ctx, chartArea: area, scales }, result) {
  const [x, y] = [scales.x.getPixelForValue(result.peak_step), scales.y.getPixelForValue(result.peak_bytes)];
  if (x < area.left - 1 || x > area.right + 1) return;
  const text = `peak ${size(result.peak_bytes)}`;
  const width = ctx.measureText(text).width;
  stroke(ctx, color("text"), [2, 3], [x, y], [x, area.bottom]);
  ctx.fillStyle = color("text");
  ctx.beginPath();
  ctx.arc(x, y, 3.5, 0, 2 * Math.PI);
  ctx.fill();
  ctx.fillText(text, Math.max(area.left + 4, Math.min(x - width / 2, area.right - width)), y - 13);
}

function timelineMarks(result, devices) {
  const afterDatasetsDraw = (chart) => {
    const { ctx, chartArea: area } = chart;
    ctx.save();
    Object.assign(ctx, { font: "600 12px system-ui, sans-serif", textAlign: "left", textBaseline: "middle" });
    drawLimits(chart, devices);
    drawPeak(chart, result);
    if (drag) {
      Object.assign(ctx, { fillStyle: color("text"), globalAlpha: 0.12 });
      ctx.fillRect(drag.from, area.top, drag.to - drag.from, area.height);
    }
    ctx.restore();
  };
  return { id: "marks", afterDatasetsDraw };
}

function drawTimelineChart() {
  const { result } = view;
  const { timeline } = result;
  if (!reveal("timeline-chart", timeline?.nodes.length)) return;
  const [first, last] = view.zoom ?? [0, timeline.nodes.length - 1];
  const steps = thinSteps(timeline, first, last);
  // A limit far above the peak would flatten the chart.
  const ceiling = byId("all-limits").checked ? Infinity : 2.5 * result.peak_bytes;
  const devices = result.devices.filter((device) => device.capacity_bytes <= ceiling);
  devices.sort((a, b) => a.capacity_bytes - b.capacity_bytes);
  const highest = 1.12 * Math.max(1, result.peak_bytes, ...devices.map((device) => device.capacity_bytes));
  const datasets = KINDS.filter((kind) => timeline[kind].some(Boolean)).map((kind, index) => ({
    label: kind,
    data: steps.map((step) => ({ x: step, y: timeline[kind][step] })),
    backgroundColor: color(kind),
    fill: index === 0 ? "origin" : "-1",
    stepped: "middle",
    borderWidth: 0,
    pointRadius: 0,
  }));
  const callbacks = {
    title: ([{ raw }]) => timeline.nodes[raw.x].slice(-100),
    label: ({ dataset, raw }) => ` ${dataset.label} ${size(raw.y)}`,
    footer: ([{ raw }]) => `step ${raw.x}: ${size(totalAt(timeline, raw.x))}`,
  };
  const x = { type: "linear", min: first, max: last, grid: { display: false }, title: { display: true, text: "step" } };
  drawChart("timeline-canvas", {
    type: "line",
    data: { datasets },
    plugins: [timelineMarks(result, devices)],
    options: {
      normalized: true,
      interaction: { mode: "index", intersect: false },
      scales: {
        x: { ...x, ticks: { precision: 0, includeBounds: false } },
        y: { ...byteAxis(0, highest), stacked: true },
      },
      plugins: {
        legend: { display: false },
        tooltip: { callbacks, itemSort: (a, b) => b.datasetIndex - a.datasetIndex },
      },
    },
  });
}

function drawTimeline() {
  const { result } = view;
  reveal("timeline", true);
  byId("scenario").textContent = `${labelOf(result)} (${result.scenario.runtime})`;
  const kinds = KINDS.filter((kind) => result.at_peak[kind]).reverse();
  const entry = (kind) => element("li", "", swatch(kind), `${kind} `, element("b", "", size(result.at_peak[kind])));
  byId("legend").replaceChildren(...kinds.map(entry));
  byId("peak-note").replaceChildren(
    `The peak is ${result.exact ? "" : "at most "}${size(result.peak_bytes)}, at step ${result.peak_step}`,
    result.peak_phase ? ` (${result.peak_phase}): ` : ": ",
    element("span", "code", result.peak_node),
  );
  drawTimelineChart();
}

function listenToTimeline() {
  const canvas = byId("timeline-canvas");
  const stepAt = (pixel) => {
    const { x } = Chart.getChart(canvas).scales;
    return Math.round(Math.max(x.min, Math.min(x.max, x.getValueForPixel(pixel))));
  };
  const zoomTo = (range) => {
    view.zoom = range;
    drawTimelineChart();
  };
  canvas.onpointerdown = (event) => (drag = { from: event.offsetX, to: event.offsetX });
  canvas.onpointermove = (event) => {
    if (!drag) return;
    drag.to = event.offsetX;
    Chart.getChart(canvas).draw();
  };
  canvas.onpointerup = canvas.onpointerleave = (event) => {
    if (!drag) return;
    const { from } = drag;
    const [first, last] = [stepAt(from), stepAt(event.offsetX)].sort((a, b) => a - b);
    drag = null;
    if (Math.abs(event.offsetX - from) > 5 && first < last) return zoomTo([first, last]);
    view.step = first;
    byId("alive").checked = true;
    filterTensors();
  };
  canvas.ondblclick = () => {
    view.step = view.result.peak_step;
    byId("alive").checked = false;
    filterTensors();
    zoomTo(null);
  };
}

// ---- The selected result

function drawBreakdown() {
  const key = byId("breakdown-key").value;
  const parts = [...(view.result[key] ?? [])].sort((a, b) => b.bytes - a.bytes);
  if (!reveal("breakdown", parts.length)) return;
  const tail = parts.length > BREAKDOWN_ROWS ? parts.splice(BREAKDOWN_ROWS - 1) : [];
  if (tail.length) parts.push({ name: `${tail.length} others`, bytes: totalBytes(tail) });
  const largest = Math.max(1, ...parts.map(({ bytes }) => bytes));
  const draw = ({ name, bytes }) =>
    row(
      clipped(name || "(none)", "code"),
      cell("wide", element("div", "track", bar("share", bytes / largest))),
      sizeCell(bytes),
      cell("number muted", percent(bytes / Math.max(1, view.result.peak_bytes))),
    );
  byId("breakdown-table").replaceChildren(...parts.map(draw));
}

function deviceRow(device) {
  if (device.supported === false) return row(clipped(nameOf(device)), cell("muted", "lacks this precision"));
  const full = Math.max(device.capacity_bytes, device.required_high_bytes);
  const track = element(
    "div",
    "track",
    bar("range", device.required_high_bytes / full),
    bar("", device.required_low_bytes / full),
    bar("mark", device.capacity_bytes / full, "left"),
  );
  track.title = `${size(device.required_low_bytes)} to ${size(device.required_high_bytes)}`;
  return row(
    clipped(nameOf(device)),
    cell(`wide ${device.verdict}`, track),
    cell("number", `${size(device.required_bytes)} of ${size(device.capacity_bytes)}`),
    cell(device.verdict, `${MARKS[device.verdict]} ${device.verdict}`),
  );
}

function drawDevices() {
  reveal("devices", view.result.devices.length);
  byId("device-table").replaceChildren(...view.result.devices.map(deviceRow));
}

function drawRematCurve(result, curve) {
  const peaks = [result.peak_bytes, curve[0].peak_bytes, curve.at(-1).peak_bytes];
  const line = (label, field, shade, style) => ({
    label,
    data: curve.map((point) => ({ x: point.peak_bytes, y: point[field] })),
    backgroundColor: color(shade),
    borderColor: color(shade),
    borderWidth: 2,
    pointRadius: 0,
    showLine: true,
    ...style,
  });
  const here = [{ x: result.peak_bytes, y: result.remat.recompute_fraction }];
  const datasets = [
    { label: "this result", data: here, backgroundColor: color("gradients"), pointRadius: 6, pointHoverRadius: 7 },
    // A plan serves every budget from its own peak up to the next plan's.
    line("cheapest plan", "recompute_fraction", "activations", { stepped: "before", pointRadius: 1.5 }),
    line("lower bound", "lower_bound_fraction", "weights", { borderDash: [4, 4] }),
  ];
  const label = ({ dataset, raw }) => ` ${dataset.label}: ${size(raw.x)}, ${percent(raw.y)} recomputed`;
  const title = { display: true, text: "forward FLOPs recomputed" };
  drawChart("remat-canvas", {
    type: "scatter",
    data: { datasets },
    options: {
      clip: false,
      interaction: { mode: "nearest", intersect: false },
      scales: {
        x: byteAxis(0.98 * Math.min(...peaks), 1.02 * Math.max(...peaks), "peak"),
        y: { min: 0, title, ticks: { callback: percent } },
      },
      plugins: {
        legend: { align: "end", labels: { usePointStyle: true, boxWidth: 8, boxHeight: 8 } },
        tooltip: { callbacks: { label } },
      },
    },
  });
}

function drawRemat() {
  const { remat } = view.result;
  const curve = [...(remat?.curve ?? [])].sort((a, b) => a.peak_bytes - b.peak_bytes);
  if (!reveal("remat", curve.length || remat?.segments?.length)) return;
  const facts = [];
  if (remat.segments.length) facts.push(`This plan recomputes ${percent(remat.recompute_fraction)} of a forward pass.`);
  if (remat.budget_bytes != null && !remat.budget_met) facts.push(`No plan meets ${size(remat.budget_bytes)}.`);
  if (curve.length) facts.push(`The lowest peak is ${size(remat.lowest_peak_bytes ?? curve[0].peak_bytes)}.`);
  byId("remat-note").textContent = facts.join(" ");
  byId("snippet").textContent = remat.snippet ?? "";
  reveal("snippet", remat.snippet);
  if (reveal("remat-chart", curve.length)) drawRematCurve(view.result, curve);
}

function drawAssumptions() {
  const { assumptions, alternatives, host, evidence } = view.result;
  const ofHost = host?.assumptions ?? ["host RAM is not counted; --shuffle-buffer and --dataset add it"];
  const lines = [...alternatives.map(({ description }) => description), ...assumptions, ...ofHost, ...notes];
  reveal("assumptions", true);
  byId("assumption-list").replaceChildren(...lines.map((text) => element("li", "", text)));
  byId("evidence").textContent = evidence;
}

function drawHost() {
  const { host } = view.result;
  if (!reveal("host", host)) return;
  const draw = (name, bytes, verdict) =>
    row(cell("", name), sizeCell(bytes), cell(verdict ?? "", verdict ? `${MARKS[verdict]} ${verdict}` : ""));
  byId("host-note").textContent = host.ram_bytes == null ? "An estimate" : `An estimate, of ${size(host.ram_bytes)}`;
  byId("host-table").replaceChildren(
    ...host.parts.map(({ name, bytes }) => draw(name, bytes)),
    ...host.choices.map(({ name, bytes, verdict }) => draw(`in all, ${name}`, bytes, verdict)),
  );
}

// ---- The tensor table

const TENSOR_COLUMNS = [
  { key: "name", title: "name", draw: ({ name }) => clipped(name, "code") },
  { key: "module", title: "module", draw: ({ module }) => clipped(module, "code") },
  { key: "role", title: "role", draw: ({ role }) => cell("", role) },
  { key: "dtype", title: "type", draw: ({ dtype }) => cell("", dtype) },
  { key: "elements", title: "shape", numeric: true, draw: ({ shape }) => cell("number", spell(shape)) },
  { key: "bytes", title: "size", numeric: true, draw: ({ bytes }) => sizeCell(bytes) },
  { key: "begin", title: "born", numeric: true, draw: ({ begin }) => cell("number", begin ?? "") },
  { key: "end", title: "freed", numeric: true, draw: ({ end }) => cell("number", end ?? "") },
];
const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;

/** The selected result's tensors, in the order shown. Sorting is kept apart from filtering, so that typing is quick. */
let tensors = [];

function loadTensors() {
  tensors = (view.result.buffers ?? view.result.peak_tensors ?? []).map((tensor) => ({
    ...tensor,
    module: tensor.module ?? "",
    elements: (tensor.shape ?? []).reduce((product, extent) => product * extent, 1),
    text: [tensor.name, tensor.module, tensor.role, tensor.dtype, tensor.shape?.join("x")].join(" ").toLowerCase(),
  }));
  reveal("tensors", tensors.length);
  reveal("alive-label", view.result.buffers);
  sortTensors();
}

function tensorHeading({ key, title, numeric = false }) {
  const button = element("button", "", title);
  const node = element("th", numeric ? "number" : "", button);
  const current = view.sort.key === key;
  if (current) node.setAttribute("aria-sort", view.sort.descending ? "descending" : "ascending");
  button.id = `sort-${key}`;
  button.onclick = () => {
    view.sort = { key, descending: current ? !view.sort.descending : numeric };
    sortTensors();
    byId(button.id).focus();
  };
  return node;
}

function sortTensors() {
  const { key, descending } = view.sort;
  const compare = TENSOR_COLUMNS.find((column) => column.key === key).numeric ? (a, b) => a - b : naturalOrder;
  tensors.sort((a, b) => (descending ? compare(b[key], a[key]) : compare(a[key], b[key])));
  byId("tensor-table").tHead.replaceChildren(row(...TENSOR_COLUMNS.map(tensorHeading)));
  filterTensors();
}

function filterTensors(rows = TENSOR_PAGE) {
  const { result, step } = view;
  const words = byId("search").value.toLowerCase().replaceAll("×", "x").split(/\s+/);
  const aliveOnly = result.buffers && byId("alive").checked;
  const matches = tensors
    .filter(({ begin, end }) => !aliveOnly || (begin <= step && step < end))
    .filter(({ text }) => words.every((word) => text.includes(word)));
  const total = size(totalBytes(matches));
  const draw = (tensor) => row(...TENSOR_COLUMNS.map((column) => column.draw(tensor)));
  view.tensorRows = rows;
  byId("alive-text").textContent = step === result.peak_step ? "alive at the peak" : `alive at step ${step}`;
  byId("tensor-count").textContent =
    `${count(matches.length)} of ${result.buffers ? "" : "the largest "}${count(tensors.length)}` +
    `${result.buffers ? "" : " at the peak"}, ${total}`;
  byId("tensor-table").tBodies[0].replaceChildren(...matches.slice(0, rows).map(draw));
  reveal("more", matches.length > rows);
}

// ---- The page

function select(result) {
  Object.assign(view, { result, zoom: null, step: result.peak_step });
  document.title = `${modelOf(result)} · onnx-mem`;
  byId("title").textContent = modelOf(result);
  byId("subtitle").textContent = [
    `${quantity(result.parameters)} parameters`,
    `${quantity(result.flops)}FLOPs`,
    ...Object.entries(result.inputs).map(([name, shape]) => `${name} ${spell(shape)}`),
  ].join("  ·  ");
  for (const draw of [drawSweep, drawSummary, drawTimeline, drawBreakdown, drawDevices, drawHost, drawRemat]) draw();
  loadTensors();
  drawAssumptions();
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  // A canvas does not follow the style sheet.
  if (view.result && !byId("timeline").hidden) for (const draw of [drawTimelineChart, drawRemat]) draw();
}

function start() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.onchange = () => setTheme(prefersDark.matches);
  byId("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
  setTheme(prefersDark.matches);
  drawErrors();
  if (!view.result) return;
  byId("sweep-series").replaceChildren(...[...sweeps.keys()].map((name) => element("option", "", name)));
  byId("sweep-series").onchange = drawSweep;
  byId("all-limits").onchange = drawTimelineChart;
  byId("breakdown-key").onchange = drawBreakdown;
  byId("search").oninput = byId("alive").onchange = () => filterTensors();
  byId("more").onclick = () => filterTensors(2 * view.tensorRows);
  listenToTimeline();
  select(view.result);
}

start();
