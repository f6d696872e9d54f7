#include "app/commands/commands.h"
#include "app/commands/output.h"
#include "app/report/report.h"

namespace onnx_mem {

Exit run_fit(const Invocation& invocation) {
  const Settings settings = single_size_settings(invocation.options);
  require_format(settings, {Format::Text, Format::Json});
  Session session = open_models(invocation.models, settings);
  const Advice advice = advise(session, session.adapted(request_of(settings)), latitude_of(settings));
  deliver(settings,
          settings.format == Format::Json ? advice_json(advice) : advice_text(advice, wants_colour(settings)));
  return advice.can_fit() ? Exit::Done : Exit::OverBudget;
}

}  // namespace onnx_mem
