#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/text.h"
#include "app/report/answer.h"
#include "app/report/phrases.h"
#include "app/report/report.h"
#include "app/report/script_text.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

constexpr std::size_t kShownShares = 5;
constexpr std::size_t kShownCurvePoints = 6;
constexpr std::size_t kShownTensors = 3;
constexpr double kLeastShownShare = 0.001;

std::string percent(Bytes part, Bytes whole) {
  return fmt::format("{:.0f}%", 100 * ratio(part, std::max<Bytes>(whole, 1)));
}

std::string padding_section(const Result& result, const Padding& padding) {
  const std::int64_t batch = result.batch.value_or(1);
  std::string text =
      fmt::format("  tile padding is {} ({}); a batch of {} needs none itself, and {} helps the channels too\n",
                  format_bytes(padding.wasted), percent(padding.wasted, result.peak()),
                  round_up(batch, padding.batch_multiple), round_up(batch, padding.channel_multiple));
  for (const Padding::Padded& tensor : padding.worst) {
    text += fmt::format("  {:>10}  {}, whose tiles hold {} channels: {}\n", format_bytes(tensor.wasted),
                        to_text(tensor.shape), tensor.whole_width, shortened(tensor.name.text(), 32));
  }
  return text;
}

std::string summary(const Result& result, const std::string& title = "") {
  Strings parts;
  for (const Role role : {Role::Weight, Role::Activation, Role::Gradient, Role::Optimizer}) {
    if (result.at_peak(role) >= scaled(result.peak(), kLeastShownShare) && result.at_peak(role) > 0)
      parts.push_back(fmt::format("{} {}", name_of(role), format_bytes(result.at_peak(role))));
  }
  std::string text = wrapped(fmt::format("{}peak {}{}: {}", title, peak_text(result),
                                         result.exact ? "" : " (an upper bound)", fmt::join(parts, ", ")),
                             2);
  if (result.scenario.trains() && result.trainable_parameters != result.parameters)
    text += fmt::format("  {} of {} parameters train\n", format_count(static_cast<double>(result.trainable_parameters)),
                        format_count(static_cast<double>(result.parameters)));
  if (result.cache_per_token > 0)
    text += fmt::format("  the cache takes {} for each token of each sequence\n", format_bytes(result.cache_per_token));
  if (result.details.packing)
    text += fmt::format("  activations pack into {}; the lower bound is {}\n",
                        format_bytes(result.details.packing->size), format_bytes(result.details.packing->lower_bound));
  if (result.details.arena)
    text += fmt::format("  the arena grows to {}, of which {} is in use\n",
                        format_bytes(result.details.arena->reserved), format_bytes(result.details.arena->in_use));
  if (const auto& process = result.details.process) {
    text += fmt::format("  in ONNX Runtime the process grows by {} while loading, and by {} while running\n",
                        format_bytes(process->loading), format_bytes(process->running));
  }
  if (const std::string loop = zero_grad_text(result); !loop.empty()) text += fmt::format("  {}\n", loop);
  if (result.details.padding) text += padding_section(result, *result.details.padding);
  return text;
}

// Users compare with nvidia-smi, which also counts the context and the blocks that an allocator keeps for later.
std::string meter_text(const Result& result) {
  const DeviceResult& fit = result.devices.front();
  const Capabilities& can = result.scenario.runtime->capabilities();
  const bool is_modelled = can.fragments || !result.scenario.judges.empty();
  if (fit.device.tpu || fit.device.cpu || fit.verdict == Verdict::No) return "";
  if (can.runs_keras && !is_modelled)
    return "nvidia-smi will show most of the card, which JAX and TensorFlow reserve at the start";
  if (!is_modelled) return "";
  return fmt::format("{} will show about {} on {}, with the context and freed memory that is kept for reuse",
                     fit.device.vendor == "nvidia" && !fit.device.shared ? "nvidia-smi" : "the system's monitor",
                     format_bytes(std::min(fit.need.reserved, fit.device.capacity)), printable(fit.device.id));
}

Strings device_row(const Result& result, const DeviceResult& fit, bool shows_largest, bool shows_time) {
  const auto batch = [&](std::optional<std::int64_t> each) -> std::string {
    if (!each) return "fixed";
    const std::int64_t in_all = result.batch_in_all(*each, fit.device);
    return in_all != *each ? fmt::format("{} ({} in all)", *each, in_all) : std::to_string(*each);
  };
  Strings row{fit.device.id,
              lowercase(verdict_words(fit.verdict)) + (fit.lacks.empty() ? "" : ", but no " + fit.lacks),
              format_bytes(fit.need.central),
              fmt::format("{} to {}", format_bytes(fit.need.low), format_bytes(fit.need.high)),
              format_bytes(fit.device.capacity),
              batch(fit.safe_batch)};
  if (shows_largest) row.push_back(batch(fit.max_batch));
  if (shows_time) row.push_back(fit.step_seconds ? duration_text(*fit.step_seconds) : "");
  return row;
}

std::string device_section(std::span<const Result> results, TextStyle style) {
  const bool shows_time = std::ranges::any_of(results, [](const Result& result) {
    return std::ranges::any_of(result.devices, [](const DeviceResult& fit) { return fit.step_seconds.has_value(); });
  });
  Strings header{"device", "verdict", "needs", "range", "usable", "safe batch"};
  if (style.shows_details) header.emplace_back("max batch");
  if (shows_time) header.emplace_back("step*");
  Table table(header, "ll" + std::string(header.size() - 2, 'r'));
  std::vector<Verdict> verdicts;
  for (const Result& result : results) {
    for (const DeviceResult& fit : result.devices) {
      table.add(device_row(result, fit, style.shows_details, shows_time));
      verdicts.push_back(fit.verdict);
    }
  }
  const Strings lines = split(table.render(Format::Text), '\n');
  std::string text = lines.front() + "\n";
  for (std::size_t index = 0; index < verdicts.size(); ++index)
    text += painted(lines[index + 1], verdicts[index], style.colour) + "\n";
  return shows_time ? text + "* an estimate of one step's time, without data loading\n" : text;
}

std::string meter_section(const Result& result, bool shows_details) {
  const std::string evidence =
      fmt::format("runtime {}; evidence: {}", result.scenario.runtime->capabilities().name, result.evidence);
  std::string text;
  for (const std::string& line : {meter_text(result), setters_text(result), shows_details ? evidence : ""}) {
    if (!line.empty()) text += wrapped(line, 2);
  }
  return text;
}

// Where the first device is only an example, or one of several.
std::string other_devices_sentence(std::span<const Result> results) {
  Strings ids;
  for (const Result& result : results) {
    for (const DeviceResult& fit : result.devices) {
      if (fit.verdict == Verdict::Fits) ids.push_back(printable(fit.device.id));
    }
  }
  const bool first_fits = results.front().devices.front().verdict == Verdict::Fits;
  return first_fits || ids.empty() ? "" : fmt::format(" It fits on {}.", listing(ids));
}

std::string shares_section(const Result& result) {
  Table table({"at the peak, by module", "", "", "by operator", "", ""}, "lrrlrr");
  for (std::size_t rank = 0; rank <= kShownShares; ++rank) {
    Strings row;
    for (const std::vector<Share>* shares : {&result.by_module, &result.by_operator}) {
      Share share = rank < shares->size() ? (*shares)[rank] : Share();
      if (rank == kShownShares && shares->size() > rank + 1) {
        share = {fmt::format("{} others", shares->size() - rank)};
        for (const Share& other : std::span(*shares).subspan(rank)) share.bytes += other.bytes;
      }
      const bool shown = rank < shares->size();
      row.insert(row.end(), {"  " + shortened(share.name, 32), shown ? format_bytes(share.bytes) : "",
                             shown ? percent(share.bytes, result.peak()) : ""});
    }
    table.add(row);
  }
  return table.render(Format::Text);
}

std::string remat_section(const Result& result, bool shows_details) {
  const RematResult& remat = result.remat;
  std::string text = fmt::format("\nremat: {}; {:.1f}% of the forward FLOPs run again, moving {}\n",
                                 counted(std::ssize(remat.plan), "checkpoint"), 100 * remat.recompute_fraction,
                                 format_bytes(remat.recomputed_bytes));
  if (!remat.budget_met) {
    text +=
        wrapped(fmt::format("no plan meets {}. The lowest peak is {}, set by {} in the {} pass; {} of it is weights "
                            "and optimizer state.",
                            remat.budget ? format_bytes(*remat.budget) : printable(result.devices.front().device.id),
                            format_bytes(result.peak()), printable(result.peak_node), name_of(result.peak_phase),
                            format_bytes(result.at_peak(Role::Weight) + result.at_peak(Role::Optimizer))),
                2);
  }
  if (remat.curve.size() > 1 && shows_details) {
    Table table({"", "peak", "recomputed", "lower bound"}, "lrrr");
    const std::size_t shown = std::min(remat.curve.size(), kShownCurvePoints);
    for (std::size_t row = 0; row < shown; ++row) {
      const CurvePoint& point = remat.curve[row * (remat.curve.size() - 1) / (shown - 1)];
      table.add({"", format_bytes(point.peak), fmt::format("{:.1f}%", 100 * point.recompute_fraction),
                 fmt::format("{:.1f}%", 100 * point.lower_bound)});
    }
    text += table.render(Format::Text);
  }
  const auto& model = result.scenario.request.pretrained;
  if (model && model->takes_checkpoints && result.scenario.recipe.remat == Remat::Blocks)
    return text + "  in transformers that is gradient_checkpointing=True\n";
  if (const std::string snippet = plan_snippet(remat.plan); !snippet.empty()) return text + "\n" + snippet;
  for (const Segment& segment : remat.plan)
    text +=
        fmt::format("  checkpoint from {} to {}\n", printable(segment.first_tensor), printable(segment.last_tensor));
  return text;
}

std::string largest_sizes(const Advice& advice) {
  const Result& result = advice.result;
  std::string text;
  if (result.resolution) {
    text += fmt::format("largest resolution that fits at batch {}: {}\n", result.batch.value_or(1),
                        advice.max_resolution ? to_text(advice.max_resolution->sides()) : "none");
  }
  if (result.tokens) {
    text += fmt::format("most tokens that fit at batch {}: {}\n", result.batch.value_or(1),
                        advice.max_tokens ? std::to_string(*advice.max_tokens) : "none");
  }
  return text;
}

std::string remedies_section(const Advice& advice, bool colour, bool shows_all_code) {
  constexpr std::array kTitles{
      "Changes that keep the result, quickest first:", "Changes that alter the result:", "Other hardware:"};
  const std::string indent(4, ' ');
  std::string text;
  for (const auto& [effect, word] : kWords<Consequence>) {
    std::string group;
    for (const Remedy& remedy : advice.remedies) {
      if (remedy.effect != effect) continue;
      const std::string time = remedy.time_ratio ? fmt::format(", {:.2f}x the time*", *remedy.time_ratio) : "";
      group += wrapped(
          fmt::format("- {} ({}): {} at {}{}", printable(remedy.description), printable(remedy.cost),
                      painted(name_of(remedy.verdict), remedy.verdict, colour), format_bytes(remedy.required), time),
          2);
      if (!remedy.adjustments.empty()) group += indented(shell_flags(remedy));
      if (!shows_all_code && &remedy != &advice.remedies.front()) continue;
      for (const std::string& line : remedy.code) group += indent + line + "\n";
    }
    if (!group.empty()) text += fmt::format("\n{}\n{}", kTitles[static_cast<std::size_t>(effect)], group);
  }
  const bool has_times =
      std::ranges::any_of(advice.remedies, [](const Remedy& remedy) { return remedy.time_ratio.has_value(); });
  return has_times ? text + "* an estimate for the same samples, beside the job as it was asked; without data loading\n"
                   : text;
}

}  // namespace

std::string scenario_text(std::span<const Result> results, const std::string& next_step, TextStyle style) {
  const Result& first = results.front();
  std::string opening = answer_text(first, style.colour) + other_devices_sentence(results);
  if (first.script) opening += " " + script_sentences(*first.script);
  opening = wrapped(opening, 2) + next_step + unused_section(first);
  std::vector<Section> sections{
      {fmt::format("{}\n{}{}", opening, heading(first, style.colour), device_section(results, style))}};
  for (const Result& result : style.shows_details ? results : results.first(1)) {
    const std::string title =
        results.size() > 1 ? fmt::format("on {}, ", printable(result.devices.front().device.id)) : "";
    sections.push_back({"\n" + summary(result, title)});
    sections.push_back({meter_section(result, style.shows_details), true});
    if (result.script) {
      sections.push_back({"\n" + script_section(result, *result.script)});
      continue;
    }
    sections.push_back({"\n" + peak_section(result, style.shows_details ? kShownShares : kShownTensors), true});
    sections.push_back({"\n" + shares_section(result), true});
    if (result.scenario.recipe.remat != Remat::None) sections.push_back({remat_section(result, style.shows_details)});
  }
  if (first.host) sections.push_back({host_section(*first.host, style.colour)});
  sections.push_back({assumptions_section(results, style.shows_details)});
  return one_screen(sections, style.shows_details);
}

std::string advice_text(const Advice& advice, TextStyle style) {
  const Result& result = advice.result;
  const std::span results(&result, 1);
  const std::string opening = wrapped(answer_text(result, style.colour), 2) +
                              (advice.fits() ? "" : next_step_text(advice)) + unused_section(result);
  const auto report = [&](bool shows_all_code) {
    return one_screen({{fmt::format("{}\n{}{}", opening, heading(result, style.colour), largest_sizes(advice))},
                       {remedies_section(advice, style.colour, shows_all_code)},
                       {fmt::format("\n{}\n{}{}", device_section(results, style), summary(result),
                                    meter_section(result, style.shows_details)),
                        true},
                       {result.host ? host_section(*result.host, style.colour) : ""},
                       {assumptions_section(results, style.shows_details)}},
                      style.shows_details);
  };
  const std::string whole = report(true);
  return style.shows_details || std::ranges::count(whole, '\n') <= kScreenLines ? whole : report(false);
}

}  // namespace onnx_mem
