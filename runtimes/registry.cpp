#include "runtimes/registry.h"

#include <algorithm>
#include <array>

namespace onnx_mem {

// Each is defined in the runtime.cpp of its folder.
const Runtime& graph_runtime();
const Runtime& onnxruntime_runtime();
const Runtime& pytorch_runtime();
const Runtime& tensorflow_runtime();
const Runtime& xla_runtime();
const Runtime& presumed_xla_runtime();

std::span<const Runtime* const> all_runtimes() {
  static const std::array kRuntimes{&graph_runtime(), &onnxruntime_runtime(), &pytorch_runtime(), &xla_runtime(),
                                    &tensorflow_runtime()};
  return kRuntimes;
}

const Runtime& default_runtime(const Recipe& recipe, const Device& device, bool from_keras) {
  const bool needs_framework = recipe.trains() || recipe.precision == Precision::Amp;
  const auto suits = [&](const Runtime* runtime) {
    const Capabilities& can = runtime->capabilities();
    // A host is refused later, and by name, if the runtime that the recipe needs does not run on it.
    if (!can.runs_on(device) && !device.cpu) return false;
    // Keras has none of those libraries for training, so the recipe is refused later and not moved to PyTorch.
    if (recipe.is_for_large_models() && !device.tpu && !(from_keras && recipe.trains()))
      return device.cpu && recipe.serves && recipe.base == Base::Native ? can.serves : can.runs_large_models;
    return !needs_framework || (from_keras ? can.runs_keras : can.runs_framework);
  };
  const Runtime& first = **std::ranges::find_if(all_runtimes(), suits);
  return &first == &xla_runtime() ? presumed_xla_runtime() : first;
}

}  // namespace onnx_mem
