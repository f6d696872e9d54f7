// Draws the answer of `onnx-mem fit`.
import { applyFlags } from "./controls.js";
import { joinWords } from "./shell.js";

function headroom({ safe_batch: batch, max_resolution: resolution, max_depth: depth, max_tokens: tokens }) {
  const sentences = [];
  if (batch) sentences.push(`At this size, the safe batch is ${count(batch)}.`);
  if (resolution) {
    const sides = depth ? [depth, ...resolution] : resolution;
    sentences.push(`At this batch, ${spell(sides)} is the largest resolution.`);
  }
  if (tokens) sentences.push(`At this batch, ${count(tokens)} tokens is the longest sequence.`);
  return sentences;
}

function conclusion({ fits, changes }) {
  if (changes.length) return "What to change, the best first:";
  return fits ? "Nothing needs to change." : "No change that was tried makes it fit.";
}

function changeEntry({ flags, description, cost, code, verdict, required_bytes: required, time_ratio: ratio, effect }) {
  const button = element("button", "", "Apply");
  button.ariaLabel = `Apply ${description}`;
  button.onclick = () => applyFlags(flags);
  const remarks = [ratio != null && `about ${ratio.toFixed(2)}× the time`, effect === "other result" && "alters the result"].filter(Boolean);
  const text = element(
    "div",
    "",
    element("p", "code", joinWords(flags) || "in the script"),
    element("p", "note", [`${description}${cost ? `: ${cost}` : ""}`, ...remarks].join("  ·  ")),
  );
  if (code.length) text.append(element("pre", "", code.join("\n")));
  return element("li", "", text, element("span", verdict, `${MARKS[verdict]} ${size(required)}`), flags.length ? button : "");
}

export function drawAdvice(section, { data, message }) {
  const summary = section.querySelector(".summary");
  summary.classList.toggle("error", !data);
  summary.textContent = data ? [...headroom(data), conclusion(data)].join(" ") : message;
  section.querySelector(".changes").replaceChildren(...(data?.changes ?? []).map(changeEntry));
}
