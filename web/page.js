// Opens models, and redraws them after each change. The helpers of shared/ are globals, as in the HTML report.
import { applyFlags, listDevices, listenToControls, readSettings, showSizeFields } from "./controls.js";
import { SAMPLES, commandLine, fetchSample, isScript, modelsIn } from "./models.js";
import { Panel } from "./panel.js";
import { askCatalogue, askScenario, askTheRest } from "./questions.js";

const pickers = [...document.querySelectorAll(".picker")];
const panels = []; // at most one for each picker
let update = new AbortController();

function showTrouble(error) {
  if (error.name === "AbortError") return;
  byId("trouble").textContent = `error: ${error.message}\n  help: check the connection, and reload the page`;
  reveal("trouble", true);
}

function drawFrame() {
  const models = panels.map(({ model }) => model);
  document.title = [...models.map(({ name }) => name), "onnx-mem"].join(" · ");
  reveal("welcome", models.length === 0);
  reveal("terminal", models.length);
  byId("panels").classList.toggle("pair", models.length === 2);
  pickers[1].hidden = models.length === 0;
  showSizeFields(models);
  byId("command").textContent = commandLine(models, readSettings());
  byId("copied").textContent = "";
}

/** Two models on the chosen device, or one model on several devices. */
function drawSpeed() {
  const answered = panels.filter(({ result }) => result);
  const pointsOf = ({ model, result, otherDevices }) =>
    answered.length > 1
      ? [{ label: model.name, device: result.devices[0] }]
      : [result.devices[0], ...otherDevices].map((device) => ({ label: nameOf(device), device }));
  const points = timed(answered.flatMap(pointsOf));
  if (reveal("speed", points.length > 1)) plotSpeed(byId("speed-canvas"), points);
}

async function drawAnswers(signal) {
  const settings = readSettings();
  for (const panel of panels) panel.markStale();
  if (panels.length === 0) drawSpeed();
  for (const panel of panels) {
    const answer = await askScenario(panel, settings, signal);
    signal.throwIfAborted();
    const isFirstAnswer = !panel.wasAnswered;
    panel.showAnswer(answer);
    // A recording may hold only for the device that it was made for.
    if (isFirstAnswer && !answer.data && isScript(panel.model)) applyFlags(["--device", panel.model.probe.devices[0].id]);
    // Only now is it known which sizes a new model takes.
    drawFrame();
  }
  await askTheRest(panels, settings, signal);
  drawSpeed();
}

function refresh() {
  update.abort();
  update = new AbortController();
  drawAnswers(update.signal).catch(showTrouble);
}

function arrangePanels() {
  byId("panels").replaceChildren(...panels.map(({ node }) => node));
  pickers.forEach((picker, place) => (picker.querySelector("select").value = panels[place]?.sample ?? ""));
  drawFrame();
  refresh();
}

function remove(panel) {
  panels.splice(panels.indexOf(panel), 1);
  panel.destroy();
  arrangePanels();
  pickers[0].querySelector("button").focus();
}

/** Counts the openings at each place, so that a sample that arrives late does not replace a later choice. */
const openings = pickers.map(() => 0);

function openModel(model, place, sample = "") {
  const panel = Object.assign(new Panel(model, () => remove(panel)), { sample });
  openings[place]++;
  panels[place]?.destroy();
  panels[Math.min(place, panels.length)] = panel;
  reveal("trouble", false);
  arrangePanels();
}

function openFiles(files, place) {
  const models = modelsIn([...files]).slice(0, pickers.length);
  models.forEach((model, index) => openModel(model, models.length > 1 ? index : place));
}

async function openSample(name, place) {
  const opening = ++openings[place];
  const model = await fetchSample(name);
  if (opening === openings[place]) openModel(model, place, name);
}

function listenToPicker(picker, place) {
  const [button, select, input] = ["button", "select", "input"].map((tag) => picker.querySelector(tag));
  select.append(...[...SAMPLES].map(([name, title]) => new Option(title, name)));
  select.onchange = () => select.value && openSample(select.value, place).catch(showTrouble);
  button.onclick = () => input.click();
  input.onchange = () => {
    openFiles(input.files, place);
    // The same file, exported again, must count as a change.
    input.value = "";
  };
}

function sampleButton([name, title]) {
  const button = element("button", "", title);
  button.onclick = () => {
    // This button is about to be hidden.
    pickers[0].querySelector("select").focus();
    openSample(name, 0).catch(showTrouble);
  };
  return button;
}

/** A file replaces the model that it is dropped on. On "Compare with", it becomes the second. */
function listenToDrops() {
  const placeOf = ({ target }) => (pickers[1].contains(target) || panels[1]?.node.contains(target) ? 1 : 0);
  const highlight = (node) => {
    document.querySelector(".drop-target")?.classList.remove("drop-target");
    node?.classList.add("drop-target");
  };
  const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragover = (event) => {
    if (!carriesFiles(event)) return;
    event.preventDefault();
    const place = placeOf(event);
    highlight(panels[place]?.node ?? (place === 0 ? byId("welcome") : pickers[place]));
  };
  document.ondragleave = () => highlight(null);
  document.ondrop = (event) => {
    if (!carriesFiles(event)) return;
    event.preventDefault();
    highlight(null);
    openFiles(event.dataTransfer.files, placeOf(event));
  };
}

async function copyCommand() {
  try {
    await navigator.clipboard.writeText(byId("command").textContent);
    byId("copied").textContent = "Copied";
  } catch {
    // The clipboard is closed to a page that is served without HTTPS.
    getSelection().selectAllChildren(byId("command"));
    byId("copied").textContent = "Selected: copy it with the keyboard";
  }
}

async function loadCatalogue() {
  const { data, message } = await askCatalogue();
  if (!data) throw new Error(message.replace(/^error: /, ""));
  listDevices(data.devices);
}

followTheme(() => {
  for (const panel of panels) panel.redrawCharts();
  drawSpeed();
});
pickers.forEach(listenToPicker);
byId("sample-buttons").append(...[...SAMPLES].map(sampleButton));
byId("copy").onclick = copyCommand;
listenToDrops();
listenToControls(refresh);
loadCatalogue().catch(showTrouble);
