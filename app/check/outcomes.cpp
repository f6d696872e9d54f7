#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "analyzer/ir/text.h"
#include "app/check/check.h"
#include "app/report/phrases.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

std::string name_of(Status status) { return std::array{"pass", "fail", "error"}[static_cast<std::size_t>(status)]; }

// GitHub's workflow commands give a meaning to these characters.
std::string annotation_text(const std::string& text, std::string_view special) {
  std::string escaped;
  for (const char letter : printable(text))
    escaped += contains(special, {&letter, 1}) ? fmt::format("%{:02X}", letter) : std::string(1, letter);
  return escaped;
}

std::string annotation(const Outcome& outcome) {
  Strings lines;
  for (const std::string& line : outcome.lines) lines.push_back(annotation_text(line, "%"));
  return fmt::format("::error file={},title={}::{}\n", annotation_text(outcome.model, "%:,"),
                     annotation_text(std::string(trimmed("onnx-mem " + outcome.scenario)), "%:,"),
                     fmt::join(lines, "%0A"));
}

std::string as_json(const std::vector<Outcome>& outcomes) {
  using Json = nlohmann::ordered_json;
  Json checks = Json::array();
  for (const Outcome& outcome : outcomes) {
    checks.push_back({{"model", outcome.model},
                      {"scenario", outcome.scenario},
                      {"status", name_of(outcome.status)},
                      {"peak_bytes", outcome.peak ? Json(*outcome.peak) : Json()},
                      {"messages", outcome.lines}});
  }
  return Json{{"schema", 1}, {"checks", checks}}.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string outcomes_text(const std::vector<Outcome>& outcomes, Format format, bool colour) {
  if (format == Format::Json) return as_json(outcomes);
  Table table({"status", "model", "scenario", "peak", "why"}, "lllrl");
  std::string text;
  for (const Outcome& outcome : outcomes) {
    const std::string peak = outcome.peak ? format_bytes(*outcome.peak) : "";
    table.add({name_of(outcome.status), outcome.model, outcome.scenario, peak,
               fmt::format("{}", fmt::join(outcome.lines, "; "))});
    if (format == Format::Github) {
      if (outcome.status != Status::Pass) text += annotation(outcome);
      continue;
    }
    text +=
        fmt::format("{} {}{}\n",
                    painted(fmt::format("{:<5}", name_of(outcome.status)),
                            outcome.status == Status::Pass ? Verdict::Fits : Verdict::No, colour),
                    printable(outcome.model), outcome.peak ? fmt::format(": {}, peak {}", outcome.scenario, peak) : "");
    for (const std::string& line : outcome.lines) text += fmt::format("      {}\n", printable(line));
  }
  if (format == Format::Markdown) return table.render(format);
  const auto passed = std::ranges::count(outcomes, Status::Pass, &Outcome::status);
  const std::string summary = fmt::format("{} of {} passed\n", passed, counted(std::ssize(outcomes), "check"));
  return format == Format::Github ? text + summary : summary + text;
}

}  // namespace onnx_mem
