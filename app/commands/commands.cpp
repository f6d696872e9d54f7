#include "app/commands/commands.h"

#include "app/commands/models.h"

namespace onnx_mem {

Session open_models(const Strings& names, const Settings& settings) {
  return open_models(names, settings.size, settings.trusts_remote_code);
}

Scenario first_scenario(Request request) {
  request.devices.resize(1);
  return scenarios_of(request).front();
}

}  // namespace onnx_mem
