#include "app/report/script_text.h"

#include <fmt/ranges.h>

#include <map>

#include "analyzer/ir/text.h"
#include "app/report/phrases.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

constexpr std::size_t kShownLines = 5;
constexpr std::size_t kSourceWidth = 56;
constexpr std::size_t kPlaceWidth = 26;

std::string place_of(const Site& site) { return fmt::format("{}:{}", site.file, site.line); }

std::string start_of(const std::string& source) {
  std::string text(trimmed(source));
  if (text.size() <= kSourceWidth) return text;
  std::size_t end = kSourceWidth - 1;
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xC0U) == 0x80U) --end;  // not inside a character
  return text.substr(0, end) + "…";
}

std::string phases_of(const Result& result, const ScriptReport& script) {
  std::map<ScriptPhase, Bytes> peaks;
  for (const ScriptReport::Turn& turn : script.turns) peaks[turn.phase] = std::max(peaks[turn.phase], turn.peak);
  Strings parts;
  for (const auto& [phase, peak] : peaks) parts.push_back(fmt::format("{} {}", word_of(phase), format_bytes(peak)));
  return fmt::format("{}  {}\n", sparkline(result.timeline), fmt::join(parts, ", "));
}

std::string changes_of(const Result& result, const ScriptReport& script) {
  const DeviceResult& fit = result.devices.front();
  std::string text;
  if (const auto& growth = script.growth) {
    const std::string outcome = growth->full_at_step ? fmt::format("{} is full at about step {} of {}", fit.device.id,
                                                                   *growth->full_at_step, growth->steps)
                                                     : fmt::format("the peak counts all {} steps", growth->steps);
    text += wrapped(printable(fmt::format("- line {} of {} keeps {} each step: {}", growth->site.line,
                                          growth->site.file, format_bytes(growth->bytes_per_step), outcome)),
                    2);
  }
  for (const ScriptReport::Change& change : script.changes) {
    const Verdict verdict = change.need.verdict(fit.device.capacity);
    const std::string outcome =
        verdict < fit.verdict ? fmt::format(", and it then {}", verdict == Verdict::Fits ? "fits" : "is tight") : "";
    text += wrapped(printable(fmt::format("- {}: {} saves {}{}", finding_of(change), change.remedy,
                                          format_bytes(change.saves), outcome)),
                    2);
  }
  return text.empty() ? "" : "\nwhat to change:\n" + text;
}

}  // namespace

std::string script_sentences(const ScriptReport& script) {
  std::string text = fmt::format("The peak is in {}, at {}.", word_of(script.phase), printable(place_of(script.site)));
  if (script.max_resolution) text += fmt::format(" At this batch, images of up to {} px fit.", *script.max_resolution);
  if (script.max_tokens) text += fmt::format(" At this batch, up to {} tokens fit.", *script.max_tokens);
  return text;
}

std::string script_section(const Result& result, const ScriptReport& script) {
  Table table({}, "lrll");
  for (const auto& [site, bytes] : std::span(script.holders).first(std::min(script.holders.size(), kShownLines)))
    table.add({"", format_bytes(bytes), shortened(place_of(site), kPlaceWidth), start_of(site.source)});
  return fmt::format("{}at the peak, by the line that made it:\n{}{}", phases_of(result, script),
                     table.render(Format::Text), changes_of(result, script));
}

}  // namespace onnx_mem
