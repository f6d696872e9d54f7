#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/text.h"
#include "app/report/answer.h"
#include "app/report/phrases.h"
#include "app/report/report.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

constexpr std::size_t kShownTensors = 3;
constexpr std::size_t kLeastColumnWidth = 5;

// The results of one scenario on different devices share a row. The one with the most devices gives its sizes.
struct Row {
  const Result* first;
  const Result* sized;
  std::map<std::string, const DeviceResult*> fits;
};

std::vector<Row> rows_of(const Findings& findings) {
  std::vector<Row> rows;
  for (const Result& result : findings.results) {
    if (rows.empty() || rows.back().first->row != result.row) rows.push_back({&result, &result});
    if (result.devices.size() > rows.back().sized->devices.size()) rows.back().sized = &result;
    for (const DeviceResult& fit : result.devices) rows.back().fits[fit.device.id] = &fit;
  }
  return rows;
}

// A later row of the same mode that fits as it is, or else the safe batch.
std::string next_step_for(const Result& result, const std::vector<Row>& rows) {
  const DeviceResult& fit = result.devices.front();
  const auto fitting = std::ranges::find_if(rows, [&](const Row& row) {
    const DeviceResult& other = row.first->devices.front();
    return row.first->scenario.trains() == result.scenario.trains() && other.device.id == fit.device.id &&
           other.verdict == Verdict::Fits && other.lacks.empty();
  });
  const std::string more = fmt::format("`onnx-mem fit` with --device {} lists the ways", printable(fit.device.id));
  return fitting == rows.end() ? fmt::format(" {} to make it fit.", more)
                               : fmt::format(" It fits as {}; {}.", fitting->first->label, more);
}

std::string opening_of(const std::vector<Row>& rows, bool colour) {
  std::string text;
  for (const bool trains : {false, true}) {
    const auto row = std::ranges::find(rows, trains, [](const Row& each) { return each.first->scenario.trains(); });
    if (row == rows.end()) continue;
    const bool fits = row->first->devices.front().verdict == Verdict::Fits;
    text += wrapped(answer_text(*row->first, colour) + (fits ? "" : next_step_for(*row->first, rows)), 2);
  }
  return text;
}

std::string table_of(const Findings& findings, const std::vector<Row>& rows, bool colour) {
  std::vector<const Device*> devices;
  for (const Result& result : findings.results) {
    for (const DeviceResult& fit : result.devices) {
      if (std::ranges::none_of(devices, [&](const Device* known) { return known->id == fit.device.id; }))
        devices.push_back(&fit.device);
    }
  }
  const bool has_batches = findings.results.front().devices.front().safe_batch.has_value();
  const std::string title = has_batches ? "safe batch on" : "verdict on";
  std::size_t label_width = 0;
  for (const Row& row : rows) label_width = std::max(label_width, row.sized->label.size());
  using Cell = std::pair<std::string, std::optional<Verdict>>;
  const auto line = [&](const std::string& label, const std::string& peak, auto cell) {
    std::string text = fmt::format("{:<{}} {:>10} │", label, label_width, peak);
    for (const Device* device : devices) {
      const auto [content, verdict] = cell(*device);
      const std::string padded =
          fmt::format(" {:>{}}", content, std::max(display_width(printable(device->id)), kLeastColumnWidth));
      text += verdict ? painted(padded, *verdict, colour) : padded;
    }
    return text.erase(text.find_last_not_of(' ') + 1) + "\n";
  };
  std::string text = fmt::format("{:<{}} {:>10} │ {}\n", "", label_width, "peak", title);
  text += line("", "", [](const Device& device) { return Cell(printable(device.id), std::nullopt); });
  text += line("", "usable GiB", [](const Device& device) {
    return Cell(fmt::format("{:.1f}", ratio(device.capacity, kGiB)), std::nullopt);
  });
  for (const Row& row : rows) {
    text += line(row.sized->label, peak_text(*row.sized), [&](const Device& device) {
      const auto fit = row.fits.find(device.id);
      return fit == row.fits.end() ? Cell() : Cell(batch_cell(*fit->second), fit->second->verdict);
    });
  }
  const std::string legend = batch_legend(findings.results);
  return legend.empty() ? text : text + wrapped(legend, 2);
}

std::string remarks_of(const Findings& findings) {
  const Result& first = findings.results.front();
  std::string text;
  if (const std::string setters = setters_text(first); !setters.empty())
    text += wrapped(fmt::format("{}: {}", first.label, setters), 2);
  if (const auto& process = first.details.process)
    text += fmt::format("{}: the process grows by {} while loading, and by {} while running\n", first.label,
                        format_bytes(process->loading), format_bytes(process->running));
  const auto training =
      std::ranges::find_if(findings.results, [](const Result& result) { return result.scenario.trains(); });
  if (training != findings.results.end()) {
    text +=
        fmt::format("{}: weights {}, activations {}, gradients {}, optimizer {}\n", training->label,
                    format_bytes(training->at_peak(Role::Weight)), format_bytes(training->at_peak(Role::Activation)),
                    format_bytes(training->at_peak(Role::Gradient)), format_bytes(training->at_peak(Role::Optimizer)));
    if (const std::string loop = zero_grad_text(*training); !loop.empty()) text += fmt::format("  {}\n", loop);
  }
  const auto serving =
      std::ranges::find_if(findings.results, [](const Result& result) { return result.cache_per_token > 0; });
  if (serving != findings.results.end()) {
    text += fmt::format("{}: the cache takes {} a token; a batch is the sequences of {} tokens that fit\n",
                        serving->label, format_bytes(serving->cache_per_token), serving->tokens.value_or(0));
  }
  return text.empty() ? "" : "\n" + text;
}

}  // namespace

std::string overview_text(const Findings& findings, TextStyle style) {
  const std::vector<Row> rows = rows_of(findings);
  const Result& first = findings.results.front();
  std::string top = fmt::format("{}{}\n{}{}", opening_of(rows, style.colour), unused_section(first),
                                heading(first, style.colour), table_of(findings, rows, style.colour));
  for (const std::string& note : findings.notes) top += wrapped(printable(note), 2);
  return one_screen({{top},
                     {remarks_of(findings), true},
                     {fmt::format("\n{}\n{}", first.label, peak_section(first, kShownTensors)), true},
                     {first.host ? host_section(*first.host, style.colour) : ""},
                     {assumptions_section(findings.results, style.shows_details)}},
                    style.shows_details);
}

}  // namespace onnx_mem
