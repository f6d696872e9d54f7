// The sections that show one model.
import { drawAdvice } from "./advice.js";
import { drawFrontier, sizeOf } from "./frontier.js";

const DETAILS = ["timeline", "advice", "frontier", "breakdown", "devices", "assumed"];

function verdictLine(result, device) {
  const word = element("b", device.verdict, `${MARKS[device.verdict]} ${VERDICTS[device.verdict]}`);
  const bound = result.exact ? "" : "at most ";
  const need = `needs ${bound}${size(device.required_bytes)} of ${size(device.capacity_bytes)} on ${nameOf(device)}`;
  const caveat = device.supported ? "" : element("span", "no", ", which lacks this precision");
  return [word, " ", need, caveat];
}

function estimateFacts(result, device) {
  return [
    `${labelOf(result)} (${device.set_by})`,
    `range ${size(device.required_low_bytes)} to ${size(device.required_high_bytes)}`,
    device.safe_batch != null && `safe batch ${count(device.safe_batch)}`,
    device.samples_per_second != null && `${speedOf(device)} (an estimate)`,
    ...runtimeFacts(result),
  ].filter(Boolean);
}

export class Panel {
  node = byId("panel").content.firstElementChild.cloneNode(true);
  result = null;
  otherDevices = [];
  wasAnswered = false;
  sample = ""; // its name, if the model is one
  #frontier = null; // what the chart of what fits was last drawn from

  constructor(model, onRemove) {
    this.model = model;
    this.node.ariaLabel = model.name;
    this.#find(".name").textContent = model.name;
    this.#find(".verdict").textContent = "Reading the model…";
    this.#find(".remove").onclick = onRemove;
    this.#find(".breakdown select").onchange = () => this.#drawBreakdown();
    for (const section of this.node.children) section.dataset.model = model.name;
  }

  /** Chart.js holds on to a canvas until it is told otherwise. */
  destroy() {
    for (const canvas of this.node.querySelectorAll("canvas")) Chart.getChart(canvas)?.destroy();
    this.node.remove();
  }

  /** The old figures stay, dimmed, so that the page does not jump. */
  markStale() {
    for (const section of this.node.children) section.ariaBusy = true;
  }

  /** Draws the one scenario, or its error. */
  showAnswer({ data, message }) {
    this.result = data?.results[0] ?? null;
    this.otherDevices = [];
    this.wasAnswered = true;
    this.#find(".answer .error").textContent = message;
    this.#find(".answer .error").hidden = !message;
    for (const part of [".facts", ".verdict", ".need", ".estimate"]) this.#find(part).hidden = !this.result;
    this.#settle("answer");
    if (!this.result) {
      for (const name of DETAILS) this.#settle(name, false);
      return;
    }
    this.#drawVerdict();
    this.#drawBreakdown();
    this.#drawAssumptions(data.notes);
    // The slower sections take their room now, so that nothing moves sideways when they come.
    this.#find(".advice").hidden = this.#find(".devices").hidden = false;
    if (sizeOf(this.result)) this.#find(".frontier").hidden = false;
    else this.#settle("frontier", false);
    this.#drawTimeline();
  }

  showAdvice(answer) {
    this.#redrawButtons("advice", (section) => drawAdvice(section, answer));
  }

  /** `others` are the sizes that the model took besides its own. */
  showFrontier(others) {
    this.#frontier = others.length ? [this.result, others] : null;
    if (this.#frontier) this.#redrawButtons("frontier", (section) => drawFrontier(section, ...this.#frontier));
    else this.#settle("frontier", false);
  }

  showDevices(devices) {
    this.otherDevices = devices;
    devices.sort((a, b) => a.capacity_bytes - b.capacity_bytes);
    this.#settle("devices", devices.length);
    this.#find(".devices table").replaceChildren(...devices.map(deviceRow));
  }

  redrawCharts() {
    if (this.result?.timeline) plotTimeline(this.#find(".timeline canvas"), this.result);
    if (this.#frontier) drawFrontier(this.#find(".frontier"), ...this.#frontier);
  }

  #find(selector) {
    return this.node.querySelector(selector);
  }

  /** Marks a section as up to date, and shows or hides it. */
  #settle(name, shown = true) {
    const section = this.#find(`:scope > .${name}`);
    section.ariaBusy = false;
    section.hidden = !shown;
    return section;
  }

  /** The button that was just pressed is replaced, so its section takes the focus and Tab goes on from there. */
  #redrawButtons(name, draw) {
    const section = this.#settle(name);
    const hadFocus = section.contains(document.activeElement);
    draw(section);
    if (!hadFocus) return;
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
  }

  #drawVerdict() {
    const { result } = this;
    const [device] = result.devices;
    this.#find(".facts").textContent = modelFacts(result);
    this.#find(".verdict").replaceChildren(...verdictLine(result, device));
    this.#find(".need").replaceChildren(element("div", device.verdict, needBar(device)));
    this.#find(".estimate").textContent = estimateFacts(result, device).join("  ·  ");
  }

  #drawTimeline() {
    const { result } = this;
    if (this.#settle("timeline", result.timeline?.nodes.length).hidden) return;
    const { snippet, recompute_fraction: fraction } = result.remat;
    this.#find(".timeline .legend").replaceChildren(...legendEntries(result));
    this.#find(".peak").replaceChildren("Live tensors only. ", ...peakNote(result));
    this.#find(".timeline h2").textContent = result.script ? "Memory over the program" : "Memory over one step";
    this.#find(".plan").hidden = !snippet;
    this.#find(".plan summary").textContent = `The remat plan recomputes ${percent(fraction)} of a forward pass`;
    this.#find(".plan pre").textContent = snippet;
    plotTimeline(this.#find(".timeline canvas"), result);
  }

  #drawBreakdown() {
    const rows = breakdownRows(this.result, this.#find(".breakdown select").value);
    this.#settle("breakdown", rows.length).querySelector("table").replaceChildren(...rows);
  }

  #drawAssumptions(notes) {
    const { alternatives, assumptions, evidence } = this.result;
    const lines = [...alternatives.map(({ description }) => description), ...assumptions, ...notes];
    const section = this.#settle("assumed");
    section.querySelector("ul").replaceChildren(...lines.map((text) => element("li", "", text)));
    section.querySelector(".note").textContent = `Evidence: ${evidence}`;
  }
}
