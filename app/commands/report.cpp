#include "app/report/report.h"

#include "app/commands/commands.h"
#include "app/commands/output.h"
#include "app/options/unused.h"
#include "app/report/answer.h"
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

std::string next_step(Session& session, const Result& result, const Settings& settings) {
  if (result.devices.front().verdict == Verdict::Fits) return "";
  // A script's safe batch has been confirmed by a run, so it replaces the one that advice found.
  if (result.script && result.devices.front().safe_batch > 0 && result.script->changes.empty()) return "";
  return next_step_text(first_changes(session, result, latitude_of(settings), 1));
}

}  // namespace

Detail detail_for(const Settings& settings) {
  if (settings.format == Format::Html) return Detail::Everything;
  return settings.format == Format::Text && !settings.mode ? Detail::SafeBatches : Detail::Batches;
}

TextStyle style_of(const Settings& settings) { return {wants_colour(settings), settings.shows_details}; }

std::string render(Session& session, const Findings& findings, const Settings& settings) {
  if (settings.format == Format::Json) return findings_json(findings);
  if (settings.format == Format::Html) return findings_html(findings);
  if (settings.format != Format::Text) return comparison_table(findings, settings.format);
  const Result& first = findings.results.front();
  if (!settings.mode && !first.script) return overview_text(findings, style_of(settings));
  return scenario_text(findings.results, next_step(session, first, settings), style_of(settings));
}

Exit run_report(const Invocation& invocation) {
  const Settings settings = settings_from(invocation.options);
  if (!settings.dump_after.empty()) return run_dump(invocation);
  if (is_sweep(settings)) return run_compare(invocation);
  require_format(settings, {Format::Text, Format::Json, Format::Markdown, Format::Csv, Format::Html});
  Session session = open_models(invocation.models, settings);
  const Detail detail =
      session.script() != nullptr ? std::max(detail_for(settings), Detail::Batches) : detail_for(settings);
  Findings findings = survey(session, session.adapted(request_of(settings)), detail);
  note_unused_options(invocation.options, findings.results);
  deliver(settings, render(session, findings, settings));
  return Exit::Done;
}

}  // namespace onnx_mem
