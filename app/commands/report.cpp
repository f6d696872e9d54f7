#include "app/report/report.h"

#include "app/commands/commands.h"
#include "app/commands/output.h"

namespace onnx_mem {

Exit run_report(const Invocation& invocation) {
  const Settings settings = settings_from(invocation.options);
  if (is_sweep(settings)) return run_compare(invocation);
  require_format(settings, {Format::Text, Format::Json, Format::Markdown, Format::Csv, Format::Html});
  Session session(invocation.models, settings.size);
  Findings findings;
  add_overview(session, settings, findings);
  std::string text;
  if (settings.format == Format::Json) {
    text = findings_json(findings);
  } else if (settings.format == Format::Html) {
    text = findings_html(findings);
  } else if (settings.format != Format::Text) {
    text = comparison_table(findings, settings.format);
  } else if (!settings.mode) {
    text = overview_text(findings, wants_colour(settings));
  } else {
    for (const Result& result : findings.results)
      text += (text.empty() ? "" : "\n") + detail_text(result, wants_colour(settings));
  }
  deliver(settings, text);
  return Exit::Done;
}

}  // namespace onnx_mem
