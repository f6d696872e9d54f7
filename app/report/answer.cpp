#include "app/report/answer.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/text.h"
#include "app/report/phrases.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

std::string shell_word(const std::string& word) {
  std::string text = printable(word);
  if (text.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-") == std::string::npos)
    return text;
  return fmt::format("'{}'", fmt::join(split(text, '\''), "'\\''"));
}

std::string batch_sentence(const Result& result, const DeviceResult& fit) {
  if (!fit.safe_batch) return "";
  if (*fit.safe_batch == 0) return " No batch is safe.";
  const bool is_shared = result.batch_in_all(1, fit.device) > 1;
  return fmt::format(" The safe batch is {}{}.", *fit.safe_batch, is_shared ? " on each device" : "");
}

}  // namespace

std::string answer_text(const Result& result, bool colour) {
  const DeviceResult& fit = result.devices.front();
  const std::string job = result.script ? printable(result.script->name) : result.label;
  std::string text =
      fmt::format("{} on {}: {}{} needs about {} of {}", painted(verdict_words(fit.verdict), fit.verdict, colour),
                  printable(fit.device.id), job, result.batch ? fmt::format(" at batch {}", *result.batch) : "",
                  format_bytes(fit.need.central), format_bytes(fit.device.capacity));
  if (!fit.need.can_index) {
    text += ", but a tensor has more elements than the kernels can index";
  } else if (fit.verdict == Verdict::Tight && fit.need.central > fit.device.capacity) {
    text += fmt::format(", and fits only at the low end of its range, {}", format_bytes(fit.need.low));
  } else if (fit.verdict == Verdict::Tight) {
    text += fmt::format(", and may need {}", format_bytes(fit.need.high));
  }
  text += "." + batch_sentence(result, fit);
  if (!fit.lacks.empty()) text += fmt::format(" But the device has no {} arithmetic.", fit.lacks);
  const auto may_overflow = [](const HostChoice& choice) { return choice.verdict && choice.verdict != Verdict::Fits; };
  if (result.host && std::ranges::all_of(result.host->choices, may_overflow))
    text += " The host's RAM may not be enough; see below.";
  return text;
}

std::string shell_flags(const Remedy& remedy) {
  Strings words;
  std::ranges::transform(flags_of(remedy), std::back_inserter(words), shell_word);
  return fmt::format("{}", fmt::join(words, " "));
}

std::string next_step_text(const Advice& advice) {
  if (!advice.can_fit())
    return "No change that was tried is sure to make it fit. Use more devices, or a smaller model.\n";
  const Remedy& best = advice.remedies.front();
  if (best.adjustments.empty())
    return wrapped(printable(fmt::format("To make it fit, use {} in the script: {}.", best.cost, best.description)), 2);
  const std::string opening = fmt::format("To make it fit, use {}:", printable(best.description));
  const std::string flags = shell_flags(best);
  if (opening.size() + flags.size() < kScreenWidth) return fmt::format("{} {}\n", opening, flags);
  return wrapped(opening, 2) + indented(flags);
}

}  // namespace onnx_mem
