// Draws the report from the JSON in #data, with the scripts of shared/.
"use strict";

const { results, errors, notes } = JSON.parse(document.getElementById("data").textContent);

const TENSOR_PAGE = 200;

const view = {
  result: results.find((result) => result.timeline && result.scenario.mode === "train") ?? results[0],
  zoom: null, // [first step, last step]
  step: 0, // the step that "alive at" filters by
  sort: { key: "bytes", descending: true },
  tensorRows: TENSOR_PAGE,
};

const varies = (read) => distinct(results.map(read)).length > 1;
const fileOf = (result) => result.model.split("/").pop();
const filesAreDistinct = distinct(results.map(fileOf)).length === distinct(results.map(({ model }) => model)).length;
const modelOf = (result) => (filesAreDistinct ? fileOf(result) : result.model);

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

const resolutionOf = (result) => (result.resolution ? spell(result.resolution) : "needs");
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

/** The results of the selected mode, on the selected result's first device. */
function drawSpeed() {
  const { scenario, devices: [chosen] } = view.result;
  const nameParts = [severalModels && modelOf, varies(inputsOf) && inputsOf, varies(labelOf) && labelOf].filter(Boolean);
  const points = timed(placements(results))
    .filter(({ result, device }) => result.scenario.mode === scenario.mode && device.id === chosen?.id)
    .map((point) => ({ ...point, label: nameParts.map((part) => part(point.result)).join(", ") }));
  if (!reveal("speed", points.length > 1)) return;
  byId("speed-device").textContent = `on ${nameOf(chosen)}`;
  plotSpeed(byId("speed-canvas"), points);
}

// ---- The timeline

/** The pixels where a drag on the timeline began and has got to. */
let drag = null;

function drawDrag({ ctx, chartArea: area }) {
  if (!drag) return;
  Object.assign(ctx, { fillStyle: color("text"), globalAlpha: 0.12 });
  ctx.fillRect(drag.from, area.top, drag.to - drag.from, area.height);
}

function drawTimelineChart() {
  if (!reveal("timeline-chart", view.result.timeline?.nodes.length)) return;
  const options = { zoom: view.zoom, allLimits: byId("all-limits").checked, overlay: drawDrag };
  plotTimeline(byId("timeline-canvas"), view.result, options);
}

function drawTimeline() {
  const { result } = view;
  reveal("timeline", true);
  byId("scenario").textContent = `${labelOf(result)} (${result.scenario.runtime})`;
  byId("legend").replaceChildren(...legendEntries(result));
  const facts = runtimeFacts(result).map((fact) => element("div", "", fact));
  byId("peak-note").replaceChildren(...peakNote(result), ...facts);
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
  const rows = breakdownRows(view.result, byId("breakdown-key").value);
  reveal("breakdown", rows.length);
  byId("breakdown-table").replaceChildren(...rows);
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
  drawChart(byId("remat-canvas"), {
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
    row(cell("", name), sizeCell(bytes), cell(verdict ?? "", verdict ? verdictOf(verdict) : ""));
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
  byId("subtitle").textContent = modelFacts(result);
  for (const draw of [drawSweep, drawSummary, drawTimeline, drawBreakdown, drawDevices, drawHost, drawRemat]) draw();
  drawSpeed();
  loadTensors();
  drawAssumptions();
}

function start() {
  followTheme(() => {
    if (!byId("timeline").hidden) for (const draw of [drawTimelineChart, drawRemat, drawSpeed]) draw();
  });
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
