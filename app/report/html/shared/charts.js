// Axes and the timeline, for the report and the web page. Needs Chart.js and elements.js.
"use strict";

const TIMELINE_POINTS = 1200;
const NAMED_POINTS = 12;

function drawChart(canvas, config) {
  Chart.getChart(canvas)?.destroy();
  Object.assign(Chart.defaults, { color: color("muted"), borderColor: color("line"), animation: false });
  Chart.defaults.font.family = "system-ui, sans-serif";
  Object.assign(config.options, { maintainAspectRatio: false, parsing: false });
  new Chart(canvas, config);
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

/** Those with a known speed, out of `points`, which are each a `label`, a `result` and one of its `device`s. */
const timed = (points) => points.filter(({ device }) => device.samples_per_second != null);

function plotSpeed(canvas, points) {
  const data = points.map(({ label, device }) => ({ x: device.required_bytes, y: device.samples_per_second, label, device }));
  const afterDatasetsDraw = ({ ctx, chartArea: area, scales }) => {
    ctx.save();
    Object.assign(ctx, { font: "12px system-ui, sans-serif", fillStyle: color("text"), textBaseline: "middle" });
    // More names than this would cover each other; the tooltip has them all.
    for (const { x, y, label } of data.slice(0, NAMED_POINTS)) {
      const left = scales.x.getPixelForValue(x);
      const isLeft = left < (area.left + area.right) / 2;
      ctx.textAlign = isLeft ? "left" : "right";
      ctx.fillText(label, left + (isLeft ? 9 : -9), scales.y.getPixelForValue(y));
    }
    ctx.restore();
  };
  const label = ({ raw }) => ` ${raw.label}: needs ${size(raw.x)}; ${speedOf(raw.device)}`;
  drawChart(canvas, {
    type: "scatter",
    data: { datasets: [{ data, backgroundColor: data.map(({ device }) => color(device.verdict)), pointRadius: 5 }] },
    plugins: [{ id: "names", afterDatasetsDraw }],
    options: {
      clip: false,
      scales: {
        x: byteAxis(0, 1.1 * Math.max(...data.map(({ x }) => x)), "needs, at the size analyzed"),
        y: { min: 0, grace: "10%", title: { display: true, text: "samples/s at the safe batch" } },
      },
      plugins: { legend: { display: false }, tooltip: { callbacks: { label } } },
    },
  });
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
  const left = Math.max(area.left + 4, Math.min(x - width / 2, area.right - width));
  // A device's limit may pass just here.
  ctx.fillStyle = color("card");
  ctx.fillRect(left - 3, y - 21, width + 6, 15);
  ctx.fillStyle = color("text");
  ctx.fillText(text, left, y - 13);
}

function timelineMarks(result, devices, overlay) {
  const afterDatasetsDraw = (chart) => {
    const { ctx } = chart;
    ctx.save();
    Object.assign(ctx, { font: "600 12px system-ui, sans-serif", textAlign: "left", textBaseline: "middle" });
    drawLimits(chart, devices);
    drawPeak(chart, result);
    overlay?.(chart);
    ctx.restore();
  };
  return { id: "marks", afterDatasetsDraw };
}

/** `zoom` is [first step, last step]. `overlay` draws on the finished chart. */
function plotTimeline(canvas, result, { zoom, allLimits, overlay } = {}) {
  const { timeline } = result;
  const [first, last] = zoom ?? [0, timeline.nodes.length - 1];
  const steps = thinSteps(timeline, first, last);
  // A limit far above the peak would flatten the chart.
  const ceiling = allLimits ? Infinity : 2.5 * result.peak_bytes;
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
  drawChart(canvas, {
    type: "line",
    data: { datasets },
    plugins: [timelineMarks(result, devices, overlay)],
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
