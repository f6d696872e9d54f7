#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "analyzer/ir/text.h"
#include "app/report/answer.h"
#include "app/report/phrases.h"
#include "app/report/report.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

constexpr std::size_t kShownDifferences = 10;
constexpr std::size_t kCsvColumns = 19;
constexpr std::size_t kErrorColumn = 16;

// One row for each result and device, in bytes, for other programs.
std::string as_csv(const Findings& findings) {
  Table table({"model", "input", "mode", "runtime", "precision", "remat", "exact", "parameters", "flops", "peak_bytes",
               "activation_peak_bytes", "device", "required_bytes", "verdict", "max_batch", "safe_batch", "error",
               "step_seconds", "samples_per_second"},
              std::string(kCsvColumns, 'l'));
  const auto count = [](std::optional<std::int64_t> value) { return value ? std::to_string(*value) : ""; };
  const auto number = [](std::optional<double> value) { return value ? fmt::format("{:.4g}", *value) : ""; };
  for (const Result& result : findings.results) {
    const Scenario& scenario = result.scenario;
    for (const DeviceResult& fit : result.devices) {
      table.add({result.model, inputs_text(result), std::string(word_of(scenario.recipe.mode)),
                 std::string(scenario.runtime->capabilities().name), std::string(word_of(scenario.recipe.precision)),
                 std::string(word_of(scenario.recipe.remat)), result.exact ? "true" : "false", count(result.parameters),
                 fmt::format("{:.0f}", result.flops), count(result.peak()), count(result.timeline.activation_peak),
                 fit.device.id, count(fit.need.central), std::string(name_of(fit.verdict)), count(fit.max_batch),
                 count(fit.safe_batch), "", number(fit.step_seconds), number(fit.samples_per_second)});
    }
  }
  for (const Failure& failure : findings.failures) {
    Strings row(kCsvColumns);
    row.front() = failure.model;
    row[kErrorColumn] = failure.message;
    table.add(row);
  }
  return table.render(Format::Csv);
}

std::optional<double> speed_of(const Result* result) { return result->devices.front().samples_per_second; }

std::string speed_text(double samples_per_second) {
  return samples_per_second < 100 ? fmt::format("{:.2g}", samples_per_second)
                                  : fmt::format("{:.0f}", samples_per_second);
}

// The results of one scenario, on the first device.
std::string answer_for(std::vector<const Result*> results) {
  const Device device = results.front()->devices.front().device;
  std::erase_if(results, [&](const Result* result) { return result->devices.front().device.id != device.id; });
  if (results.size() == 1) return answer_text(*results.front(), false);
  const auto named = [&](const Result* result) {
    const bool has_twin = std::ranges::count(results, result->model, &Result::model) > 1;
    return has_twin ? fmt::format("{} at {}", result->model, inputs_text(*result)) : result->model;
  };
  const auto need_of = [](const Result* result) { return result->devices.front().need.central; };
  const auto fitting =
      std::ranges::count(results, Verdict::Fits, [](const Result* result) { return result->devices.front().verdict; });
  const Result* least = std::ranges::min(results, {}, need_of);
  std::string text =
      fmt::format("On {}, {} of {} fit for {}. {} needs least, about {} of {}.", device.id, fitting, results.size(),
                  results.front()->label, named(least), format_bytes(need_of(least)), format_bytes(device.capacity));
  if (const Result* quickest = std::ranges::max(results, {}, speed_of); speed_of(quickest)) {
    text += fmt::format(" {} is quickest, with about {} samples a second at its safe batch of {}.", named(quickest),
                        speed_text(speed_of(quickest).value_or(0)), quickest->devices.front().safe_batch.value_or(0));
  }
  return text;
}

// The results of one scenario. Those of one model and size, under different runtimes, share a row.
std::string scenario_table(const std::vector<const Result*>& results, Format format) {
  Strings ids;
  for (const Result* result : results) {
    for (const DeviceResult& fit : result->devices) {
      if (std::ranges::find(ids, fit.device.id) == ids.end()) ids.push_back(fit.device.id);
    }
  }
  Strings header{"model", "input", "parameters", "FLOPs", "peak", "ratio"};
  const bool has_speeds =
      std::ranges::any_of(results, [](const Result* result) { return speed_of(result).has_value(); });
  if (has_speeds) header.emplace_back("samples/s*");
  const std::size_t fixed = header.size();
  header.insert(header.end(), ids.begin(), ids.end());
  std::vector<Strings> rows;
  for (const Result* result : results) {
    const bool continues = !rows.empty() && result->devices.front().device.id != ids.front();
    if (!continues) {
      rows.push_back({result->model, inputs_text(*result), format_count(static_cast<double>(result->parameters)),
                      format_count(result->flops), peak_text(*result),
                      fmt::format("{:.2f}", ratio(result->peak(), std::max<Bytes>(results.front()->peak(), 1)))});
      if (speed_of(result)) rows.back().push_back(speed_text(speed_of(result).value_or(0)));
      rows.back().resize(header.size());
    }
    for (const DeviceResult& fit : result->devices) {
      rows.back()[fixed + static_cast<std::size_t>(std::ranges::find(ids, fit.device.id) - ids.begin())] =
          batch_cell(fit) + (result->batch_in_all(1, fit.device) > 1 && fit.safe_batch > 0
                                 ? fmt::format(" ({})", checked_mul(fit.safe_batch.value_or(0), fit.device.replicas))
                                 : "");
    }
  }
  Table table(header, "ll" + std::string(header.size() - 2, 'r'));
  for (Strings& row : rows) table.add(std::move(row));
  return table.render(format);
}

std::string host_table(const std::vector<const Result*>& results, Format format) {
  std::vector<Strings> rows;
  std::set<std::string> assumptions;
  for (const Result* result : results) {
    if (!result->host) continue;
    assumptions.insert(result->host->assumptions.begin(), result->host->assumptions.end());
    for (const HostChoice& choice : result->host->choices) {
      const Strings row{inputs_text(*result), choice.name, format_bytes(choice.bytes),
                        choice.verdict ? std::string(name_of(*choice.verdict)) : ""};
      if (std::ranges::find(rows, row) == rows.end()) rows.push_back(row);
    }
  }
  if (rows.empty()) return "";
  Table table({"input", "pipeline", "host RAM (an estimate)", "verdict"}, "llrl");
  for (Strings& row : rows) table.add(std::move(row));
  std::string text = "\n" + table.render(format) + "\n";
  for (const std::string& assumption : assumptions) text += wrapped("- " + assumption, 2);
  return text + "\n";
}

std::string difference_table(const Result& first, const Result& second, Format format) {
  std::map<std::string, std::pair<Bytes, Bytes>> by_module;
  for (const Share& share : first.by_module) by_module[share.name].first = share.bytes;
  for (const Share& share : second.by_module) by_module[share.name].second = share.bytes;
  std::vector<std::pair<std::string, std::pair<Bytes, Bytes>>> rows(by_module.begin(), by_module.end());
  std::ranges::stable_sort(rows, std::greater(),
                           [](const auto& row) { return std::abs(row.second.second - row.second.first); });
  rows.resize(std::min(rows.size(), kShownDifferences));
  Table table({"module", "first", "second", "change"}, "lrrr");
  for (const auto& [name, bytes] : rows) {
    table.add({name, format_bytes(bytes.first), format_bytes(bytes.second),
               (bytes.second > bytes.first ? "+" : "") + format_bytes(bytes.second - bytes.first)});
  }
  return table.render(format);
}

}  // namespace

std::string comparison_table(const Findings& findings, Format format) {
  if (format == Format::Csv) return as_csv(findings);
  const auto line = [&](const std::string& text) {
    return format == Format::Markdown ? markdown_text(text) + "\n\n" : wrapped(printable(text), 2);
  };
  std::vector<std::vector<const Result*>> groups;
  for (const Result& result : findings.results) {
    auto group = std::ranges::find(groups, result.row, [](const auto& members) { return members.front()->row; });
    (group != groups.end() ? *group : groups.emplace_back()).push_back(&result);
  }
  std::string text;
  if (!groups.empty()) text = line(answer_for(groups.back())) + (format == Format::Markdown ? "" : "\n");
  for (const std::string& note : groups.empty() ? Strings() : findings.results.front().unused)
    text += line("note: " + note);
  for (const auto& group : groups)
    text += line(group.front()->label + ": the peak, and the safe batch on each device") +
            scenario_table(group, format) + "\n";
  if (!groups.empty()) {
    std::vector<const Result*> pair = groups.back();
    std::erase_if(pair, [&](const Result* result) {
      return result->devices.front().device.id != groups.back().front()->devices.front().device.id;
    });
    if (pair.size() == 2 && pair[0]->model != pair[1]->model) {
      text += line(pair[0]->label + ": the largest differences at the peak") +
              difference_table(*pair[0], *pair[1], format) + "\n";
    }
    if (const std::string legend = batch_legend(findings.results); !legend.empty()) text += line(legend);
    if (std::ranges::any_of(findings.results, [](const Result& result) { return speed_of(&result).has_value(); })) {
      text += line(fmt::format("* an estimate for PyTorch on {} at the safe batch, without data loading",
                               findings.results.front().devices.front().device.id));
    }
    const auto replicated = [](const Result& result) { return result.devices.front().device.replicas > 1; };
    if (std::ranges::any_of(findings.results, replicated)) text += line("batches are for each device (and in all)");
  }
  for (const std::string& note : findings.notes) text += line(note);
  for (const Failure& failure : findings.failures)
    text += line(fmt::format("not analyzed: {}: {}", failure.model, failure.message));
  if (groups.empty()) return text;
  text += host_table(groups.back(), format);
  for (const std::string& said : split(trimmed(assumptions_section(findings.results, true)), '\n'))
    text += (format == Format::Markdown ? markdown_text(said) : said) + "\n";
  return text;
}

}  // namespace onnx_mem
