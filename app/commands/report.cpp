#include "app/report/report.h"

#include "app/commands/commands.h"
#include "app/commands/output.h"
#include "app/report/table.h"

namespace onnx_mem {

namespace {

Exit run_dump(const Invocation& invocation) {
  const Settings settings = single_size_settings(invocation.options);
  require_format(settings, {Format::Text});
  Session session = open_models(invocation.models, settings);
  std::string text;
  for (const std::string& line : dump_after(session, session.adapted(request_of(settings)), settings.dump_after))
    text += printable(line) + "\n";
  deliver(settings, text);
  return Exit::Done;
}

}  // namespace

Detail detail_for(const Settings& settings) {
  if (settings.format == Format::Html) return Detail::Everything;
  return settings.format == Format::Text && !settings.mode ? Detail::SafeBatches : Detail::Batches;
}

std::string render(const Findings& findings, const Settings& settings) {
  if (settings.format == Format::Json) return findings_json(findings);
  if (settings.format == Format::Html) return findings_html(findings);
  if (settings.format != Format::Text) return comparison_table(findings, settings.format);
  if (!settings.mode && !findings.results.front().script) return overview_text(findings, wants_colour(settings));
  std::string text;
  for (const Result& result : findings.results)
    text += (text.empty() ? "" : "\n") + detail_text(result, wants_colour(settings));
  return text;
}

Exit run_report(const Invocation& invocation) {
  const Settings settings = settings_from(invocation.options);
  if (!settings.dump_after.empty()) return run_dump(invocation);
  if (is_sweep(settings)) return run_compare(invocation);
  require_format(settings, {Format::Text, Format::Json, Format::Markdown, Format::Csv, Format::Html});
  Session session = open_models(invocation.models, settings);
  const Detail detail =
      session.script() != nullptr ? std::max(detail_for(settings), Detail::Batches) : detail_for(settings);
  deliver(settings, render(survey(session, session.adapted(request_of(settings)), detail), settings));
  return Exit::Done;
}

}  // namespace onnx_mem
