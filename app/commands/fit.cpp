#include "app/commands/commands.h"
#include "app/commands/output.h"
#include "app/options/unused.h"
#include "app/report/report.h"

namespace onnx_mem {

Exit run_fit(const Invocation& invocation) {
  const Settings settings = single_size_settings(invocation.options);
  require_format(settings, {Format::Text, Format::Json});
  Session session = open_models(invocation.models, settings);
  Advice advice = advise(session, session.adapted(request_of(settings)), latitude_of(settings));
  note_unused_options(invocation.options, {&advice.result, 1});
  deliver(settings, settings.format == Format::Json ? advice_json(advice) : advice_text(advice, style_of(settings)));
  return advice.can_fit() ? Exit::Done : Exit::OverBudget;
}

}  // namespace onnx_mem
