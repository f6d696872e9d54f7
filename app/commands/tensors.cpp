#include "app/commands/commands.h"
#include "app/commands/output.h"
#include "app/options/unused.h"
#include "app/report/report.h"

namespace onnx_mem {

Exit run_tensors(const Invocation& invocation) {
  const Settings settings = single_size_settings(invocation.options);
  require_format(settings, {Format::Text, Format::Json, Format::Markdown, Format::Csv});
  Session session = open_models(invocation.models, settings);
  const Scenario scenario = first_scenario(session.adapted(request_of(settings)));
  const auto rows = list_tensors(session, scenario);
  Result listed{.scenario = scenario, .facts = session.build(session.batch(), scenario).facts};
  listed.scenario.judges.clear();
  for (const std::string& note : unused_options(invocation.options, {&listed, 1})) print_note(note);
  deliver(settings, settings.format == Format::Json
                        ? tensors_json(rows, session.shaped(session.batch()).facts.statements())
                        : tensor_table(rows, settings.format));
  return Exit::Done;
}

}  // namespace onnx_mem
