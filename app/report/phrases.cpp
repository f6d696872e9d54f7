#include "app/report/phrases.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "analyzer/ir/text.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

constexpr std::size_t kSparkWidth = 24;
constexpr std::size_t kModuleWidth = 34;
constexpr std::size_t kTensorWidth = 24;

std::string in_sentence(Verdict verdict) { return lowercase(verdict_words(verdict)); }

}  // namespace

std::string verdict_words(Verdict verdict) {
  return std::array{"Fits", "Tight", "Does not fit"}[static_cast<std::size_t>(verdict)];
}

std::string sparkline(const Timeline& timeline) {
  constexpr std::array kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const std::size_t steps = timeline.total.size();
  const std::size_t width = std::min(steps, kSparkWidth);
  std::string line;
  for (std::size_t column = 0; column < width; ++column) {
    const std::size_t begin = column * steps / width;
    const Bytes most =
        std::ranges::max(std::span(timeline.total).subspan(begin, ((column + 1) * steps / width) - begin));
    line += kBars[static_cast<std::size_t>(ratio(most, std::max<Bytes>(timeline.peak(), 1)) * (kBars.size() - 1))];
  }
  return line;
}

std::string format_count(double count) {
  for (const auto& [unit, name] : {std::pair{1e12, "T"}, {1e9, "G"}, {1e6, "M"}, {1e3, "k"}}) {
    if (count >= unit) return fmt::format("{:.1f} {}", count / unit, name);
  }
  return fmt::format("{:.0f}", count);
}

std::string peak_text(const Result& result) { return (result.exact ? "" : "≤ ") + format_bytes(result.peak()); }

// The batch that is safe to spend quota on, not the one at the central estimate.
std::string batch_cell(const DeviceResult& fit) {
  if (!fit.lacks.empty()) return "–";
  if (!fit.safe_batch) return std::string(name_of(fit.verdict));
  if (*fit.safe_batch >= 1'000'000) return "1M+";
  if (*fit.safe_batch > 0) return std::to_string(*fit.safe_batch);
  return fit.max_batch > 0 || fit.verdict == Verdict::Tight ? "1~" : "✗";
}

std::string inputs_text(const Result& result) {
  Strings parts;
  if (result.script) {
    if (result.batch) parts.push_back(fmt::format("batch {}", *result.batch));
    if (result.resolution) parts.push_back(fmt::format("{} px", result.resolution->height));
    if (result.tokens) parts.push_back(fmt::format("{} tokens", *result.tokens));
    return parts.empty() ? "as the script has it" : listing(parts);
  }
  for (const NamedShape& input : std::span(result.inputs).first(std::min<std::size_t>(result.inputs.size(), 2))) {
    parts.push_back(result.inputs.size() == 1 ? to_text(input.shape)
                                              : fmt::format("{}:{}", input.name, to_text(input.shape)));
  }
  if (result.inputs.size() > 2) parts.push_back(fmt::format("and {} more", result.inputs.size() - 2));
  return fmt::format("{}", fmt::join(parts, " "));
}

std::string heading(const Result& result, bool colour) {
  const std::string name = printable(result.model);
  return wrapped(fmt::format("{}   {} parameters   {}{}", colour ? "\x1b[1m" + name + "\x1b[0m" : name,
                             format_count(static_cast<double>(result.parameters)), result.script ? "" : "input ",
                             printable(inputs_text(result))),
                 2);
}

std::string painted(std::string_view text, Verdict verdict, bool colour) {
  constexpr std::array kCodes{32, 33, 31};  // green, yellow, red
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", kCodes[static_cast<std::size_t>(verdict)], text) : std::string(text);
}

std::string peak_section(const Result& result, std::size_t tensors) {
  const std::string phase = result.peak_phase == Phase::Forward || result.peak_phase == Phase::Optimizer
                                ? ""
                                : fmt::format(" ({})", name_of(result.peak_phase));
  Table table({}, "lrlll");
  for (const TensorRow& row : std::span(result.peak_tensors).first(std::min(tensors, result.peak_tensors.size()))) {
    table.add({"", format_bytes(row.bytes), shortened(row.module, kModuleWidth),
               fmt::format("{} {}", name_of(row.type.dtype), to_text(row.type.shape)),
               shortened(row.name, kTensorWidth)});
  }
  const bool has_module = !result.peak_module.empty();
  return fmt::format("{}  the peak is {} {}{}\n{}", sparkline(result.timeline), has_module ? "in" : "at",
                     shortened(printable(has_module ? result.peak_module : result.peak_node), 46), phase,
                     table.render(Format::Text));
}

std::string zero_grad_text(const Result& result) {
  const Bytes bytes = result.details.late_zero_grad.value_or(0);
  if (bytes == 0) return "";
  if (result.scenario.recipe.training.step.zero_grad == ZeroGrad::Late)
    return fmt::format("moving zero_grad() before the forward pass saves {}", format_bytes(bytes));
  return fmt::format("if your loop calls zero_grad() after the forward pass, moving it before saves {}",
                     format_bytes(bytes));
}

std::string setters_text(const Result& result) {
  if (result.scenario.judges.empty()) return "";
  std::map<std::string_view, Strings> devices;
  for (const DeviceResult& fit : result.devices) devices[fit.runtime].push_back(printable(fit.device.id));
  Strings parts;
  for (const auto& [runtime, ids] : devices)
    parts.push_back(devices.size() == 1 ? std::string(runtime)
                                        : fmt::format("{} on {}", runtime, listing(ids, ids.size())));
  return fmt::format("the safe batch is set by {}", fmt::join(parts, "; "));
}

std::string host_section(const HostReport& host, bool colour) {
  std::string text = host.ram ? fmt::format("\nhost RAM, of {} (an estimate)\n", format_bytes(*host.ram))
                              : "\nhost RAM (an estimate)\n";
  for (const HostPart& part : host.parts) text += fmt::format("  {:>10}  {}\n", format_bytes(part.bytes), part.name);
  for (const HostChoice& choice : host.choices) {
    text += fmt::format("  {:>10}  in all, {}{}\n", format_bytes(choice.bytes), choice.name,
                        choice.verdict ? ": " + painted(in_sentence(*choice.verdict), *choice.verdict, colour) : "");
  }
  for (const std::string& assumption : host.assumptions) text += wrapped("- " + assumption, 2);
  return text;
}

std::string alternative_text(const Result& result, const Alternative& other) {
  Strings verdicts;
  verdicts.reserve(other.verdicts.size());
  for (const auto& [device, verdict] : other.verdicts)
    verdicts.push_back(fmt::format("{} {}", device, in_sentence(verdict)));
  return fmt::format("with {}, {} would peak at {}: {}", how_to_choose(other.reading), result.label,
                     format_bytes(other.peak), listing(verdicts));
}

std::string unused_section(const Result& result) {
  std::string text;
  for (const std::string& note : result.unused) text += wrapped("note: " + note, 2);
  return text;
}

std::string duration_text(double seconds) {
  if (seconds < 1) return fmt::format("{:.0f} ms", std::max(1000 * seconds, 1.0));
  return fmt::format("{:.1f} s", seconds);
}

std::string batch_legend(std::span<const Result> results) {
  std::set<std::string> cells;
  for (const Result& result : results) {
    for (const DeviceResult& fit : result.devices) cells.insert(batch_cell(fit));
  }
  Strings parts;
  if (cells.contains("✗")) parts.emplace_back("✗ does not fit at batch 1");
  if (cells.contains("1~")) parts.emplace_back("1~ tight at batch 1");
  if (cells.contains("–")) parts.emplace_back("– lacks the precision");
  if (!std::ranges::all_of(results, &Result::exact))
    parts.emplace_back("≤ an upper bound: some sizes depend on the data");
  return fmt::format("{}", fmt::join(parts, "   "));
}

std::string one_screen(const std::vector<Section>& sections, bool all) {
  const auto lines_of = [](const Section& section) { return std::ranges::count(section.text, '\n'); };
  std::int64_t room = kScreenLines - 1;
  for (const Section& section : sections) room -= section.is_optional ? 0 : lines_of(section);
  std::string text;
  for (const Section& section : sections) {
    if (section.is_optional && !all && lines_of(section) > room) continue;
    room -= section.is_optional ? lines_of(section) : 0;
    text += section.text;
  }
  return all ? text : text + "--details shows more.\n";
}

std::string assumptions_section(std::span<const Result> results, bool all) {
  Strings lines;
  const auto say = [&](const std::string& line) {
    if (std::ranges::find(lines, line) == lines.end()) lines.push_back(line);
  };
  for (const Result& result : results) {
    for (const Fact& fact : result.facts.all()) {
      // A calibration's fact has the flag that carries it over.
      if (all || fact.basis <= Basis::Evidence || contains(fact.statement, "--calibrate")) say(fact.statement);
    }
    for (const Alternative& other : result.alternatives) say(alternative_text(result, other));
  }
  const auto counts_ram = [](const Result& result) { return result.host || result.devices.front().device.cpu; };
  if (all && !results.empty() && std::ranges::none_of(results, counts_ram))
    say(results.front().script ? "host RAM is not counted"
                               : "host RAM is not counted; --shuffle-buffer and --dataset add it");
  if (lines.empty()) return "";
  std::string text = "\nassumed:\n";
  for (const std::string& line : lines) text += wrapped("- " + printable(line), 2);
  return text;
}

Strings flags_of(const Remedy& remedy) {
  Strings flags;
  for (const Adjustment& adjustment : remedy.adjustments) {
    flags.push_back(format_as(adjustment.setting));
    if (!adjustment.value.empty()) flags.push_back(adjustment.value);
  }
  return flags;
}

std::string plan_snippet(const Plan& plan) {
  if (plan.empty() || plan.front().modules.empty()) return "";
  std::string text =
      "import onnx_mem\n\n# Checkpointing updates BatchNorm's running statistics twice a "
      "step.\nonnx_mem.apply_plan(model, [\n   ";
  std::size_t column = 3;
  for (const Segment& segment : plan) {
    if (column > 3 && column + fmt::formatted_size("{}", segment.modules) + 2 > kScreenWidth)
      text += "\n" + std::string(column = 3, ' ');
    for (std::size_t index = 0; index < segment.modules.size(); ++index) {
      // fmt's escapes are valid in Python's string literals too.
      const std::string item = fmt::format(" {}{:?}{},", index == 0 ? "[" : "", segment.modules[index],
                                           index + 1 == segment.modules.size() ? "]" : "");
      if (index > 0 && column + item.size() > kScreenWidth) text += "\n" + std::string(column = 4, ' ');
      text += item;
      column += item.size();
    }
  }
  return text + "\n])\n";
}

}  // namespace onnx_mem
