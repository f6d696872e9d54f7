// The lines and table rows that describe one result, for the report and the web page. Needs elements.js.
"use strict";

const BREAKDOWN_ROWS = 10;

function modelFacts(result) {
  return [
    `${quantity(result.parameters)} parameters`,
    result.script ? result.script.name : `${quantity(result.flops)}FLOPs`,
    ...Object.entries(result.inputs).map(([name, shape]) => `${name} ${spell(shape)}`),
  ].join("  ·  ");
}

/** What only some runtimes can say. */
function runtimeFacts({ process, script }) {
  const place = ({ file, line }) => `line ${line} of ${file}`;
  const facts = [];
  if (process) facts.push(`loading ${size(process.loading_bytes)}`, `running ${size(process.running_bytes)}`);
  if (script?.growth) facts.push(`${place(script.growth)} keeps ${size(script.growth_bytes_per_step)} each step`);
  for (const change of script?.changes ?? []) {
    facts.push(`${place(change)} ${change.finding}: ${change.remedy} saves ${size(change.saves_bytes)}`);
  }
  return facts;
}

function legendEntries(result) {
  const kinds = KINDS.filter((kind) => result.at_peak[kind]).reverse();
  return kinds.map((kind) => element("li", "", swatch(kind), `${kind} `, element("b", "", size(result.at_peak[kind]))));
}

function peakNote(result) {
  return [
    `The peak is ${result.exact ? "" : "at most "}${size(result.peak_bytes)}, at step ${result.peak_step}`,
    result.peak_phase ? ` (${result.script?.phase ?? result.peak_phase}): ` : ": ",
    element("span", "code", result.peak_node),
  ];
}

/** `key` is "by_module" or "by_operator". */
function breakdownRows(result, key) {
  const parts = [...(result[key] ?? [])].sort((a, b) => b.bytes - a.bytes);
  const tail = parts.length > BREAKDOWN_ROWS ? parts.splice(BREAKDOWN_ROWS - 1) : [];
  if (tail.length) parts.push({ name: `${tail.length} others`, bytes: totalBytes(tail) });
  const largest = Math.max(1, ...parts.map(({ bytes }) => bytes));
  return parts.map(({ name, bytes }) =>
    row(
      clipped(name || "(none)", "code"),
      cell("wide", element("div", "track", bar("share", bytes / largest))),
      sizeCell(bytes),
      cell("number muted", percent(bytes / Math.max(1, result.peak_bytes))),
    ),
  );
}

function deviceRow(device) {
  if (device.supported === false) return row(clipped(nameOf(device)), cell("muted", "lacks this precision"));
  return row(
    clipped(nameOf(device)),
    cell(`wide ${device.verdict}`, needBar(device)),
    cell("number", `${size(device.required_bytes)} of ${size(device.capacity_bytes)}`),
    cell(device.verdict, verdictOf(device.verdict)),
  );
}

/** The range of the estimate, with a mark at the usable capacity. */
function needBar(device) {
  const full = Math.max(device.capacity_bytes, device.required_high_bytes);
  const track = element(
    "div",
    "track",
    bar("range", device.required_high_bytes / full),
    bar("", device.required_low_bytes / full),
    bar("mark", device.capacity_bytes / full, "left"),
  );
  track.title = `${size(device.required_low_bytes)} to ${size(device.required_high_bytes)}`;
  return track;
}
