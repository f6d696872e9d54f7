#include "app/commands/commands.h"
#include "app/commands/output.h"
#include "app/report/report.h"

namespace onnx_mem {

Exit run_devices(const Invocation& invocation) {
  const Settings settings = settings_from(invocation.options);
  require_format(settings, {Format::Text, Format::Json, Format::Markdown, Format::Csv});
  const Catalogue catalogue = catalogue_of(settings);
  deliver(settings, settings.format == Format::Json ? devices_json(catalogue.devices())
                                                    : device_table(catalogue.devices(), settings.format));
  return Exit::Done;
}

}  // namespace onnx_mem
