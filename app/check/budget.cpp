#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/check/check.h"
#include "app/engine/advice.h"
#include "app/report/phrases.h"

namespace onnx_mem {
namespace {

constexpr std::int64_t kShownChanges = 2;

constexpr std::size_t kNamedModules = 3;

// In bytes too where rounding would make the two look equal.
std::string excess(Bytes size, Bytes limit) {
  const std::string exact =
      format_bytes(size) == format_bytes(limit) ? fmt::format(" ({} against {} bytes)", size, limit) : "";
  return fmt::format("{} by {}{}", format_bytes(limit), format_bytes(size - limit), exact);
}

// The modules that grew most or, with nothing to compare with, that hold most.
std::string culprits(const Result& result, const Recorded* recorded) {
  std::vector<Share> shares;
  for (const auto& [name, bytes] : modules_of(result)) {
    const Bytes before = recorded != nullptr && recorded->by_module.contains(name) ? recorded->by_module.at(name) : 0;
    if (bytes > before) shares.push_back({name, bytes - before});
  }
  if (shares.empty() && recorded != nullptr) return culprits(result, nullptr);
  std::ranges::stable_sort(shares, std::greater(), &Share::bytes);
  shares.resize(std::min(shares.size(), kNamedModules));
  Strings parts;
  for (const Share& share : shares)
    parts.push_back(fmt::format("{} {}{}", share.name, recorded != nullptr ? "+" : "", format_bytes(share.bytes)));
  return fmt::format("{}: {}", recorded != nullptr ? "grew most" : "largest at the peak", listing(parts));
}

void suggest_changes(Session& session, const Settings& settings, const Result& result, const Device& device,
                     Strings& lines) {
  Request request = result.scenario.request;
  request.mode = result.scenario.recipe.mode;
  request.devices = {device};
  const Advice advice = first_changes(session, analyze(session, scenarios_of(request).front(), Detail::Batches),
                                      latitude_of(settings), kShownChanges);
  for (const Remedy& remedy :
       std::span(advice.remedies).first(std::min<std::size_t>(advice.remedies.size(), kShownChanges))) {
    if (remedy.verdict == Verdict::Fits)
      lines.push_back(fmt::format("would fit: {} ({})", fmt::join(flags_of(remedy), " "), remedy.cost));
  }
}

}  // namespace

Outcome judge_budget(Session& session, const Settings& settings, const Result& result, const Recorded* recorded) {
  Outcome outcome{result.model, result.label, Status::Pass, result.peak()};
  Strings& lines = outcome.lines;
  bool too_large = false;
  if (settings.limit && result.highest_peak() > *settings.limit) {
    too_large = true;
    lines.push_back(fmt::format("the peak is over the limit of {}", excess(result.highest_peak(), *settings.limit)));
    if (const std::int64_t batch = batch_within(session, result, *settings.limit); batch > 0)
      lines.push_back(fmt::format("would pass: {} {}", setting::kBatch, batch));
  }
  for (const DeviceResult& fit :
       std::span(result.devices).first(settings.device_names.empty() ? 0 : result.devices.size())) {
    if (!fit.lacks.empty()) lines.push_back(fmt::format("{} has no {} arithmetic", fit.device.id, fit.lacks));
    if (fit.verdict == Verdict::Fits || (fit.verdict == Verdict::Tight && settings.allow_tight)) continue;
    too_large = true;
    if (!fit.need.can_index) lines.push_back(fmt::format("a tensor has more elements than {} can index", fit.runtime));
    if (fit.need.high > fit.device.capacity)
      lines.push_back(fit.verdict == Verdict::No
                          ? fmt::format("does not fit {}: it needs {}, over the {}", fit.device.id,
                                        format_bytes(fit.need.central), excess(fit.need.central, fit.device.capacity))
                          : fmt::format("tight on {}: it may need {}, over the {} (allow-tight accepts that)",
                                        fit.device.id, format_bytes(fit.need.high),
                                        excess(fit.need.high, fit.device.capacity)));
    suggest_changes(session, settings, result, fit.device, lines);
  }
  if (settings.recipe.budget && !result.remat.budget_met) {
    too_large = true;
    lines.push_back(fmt::format("the lowest peak of any remat plan is over the budget of {}",
                                excess(result.peak(), *settings.recipe.budget)));
  }
  if (recorded != nullptr && result.peak() > scaled(recorded->peak, 1 + settings.tolerance)) {
    too_large = true;
    lines.push_back(
        fmt::format("the peak is over the baseline of {}, or {:.1f}%; {:g}% is tolerated, and `onnx-mem check "
                    "--update-baseline` accepts more",
                    excess(result.peak(), recorded->peak),
                    100 * (ratio(result.peak(), std::max<Bytes>(recorded->peak, 1)) - 1), 100 * settings.tolerance));
  }
  if (too_large) lines.push_back(culprits(result, recorded));
  if (!result.exact && !settings.allow_inexact)
    lines.emplace_back("some sizes depend on the data, so the peak is a bound (allow-inexact accepts that)");
  if (!lines.empty()) outcome.status = Status::Fail;
  if (settings.has_decimal_sizes) lines.emplace_back("note: GB and MB are decimal (1 GB is 0.93 GiB)");
  return outcome;
}

}  // namespace onnx_mem
