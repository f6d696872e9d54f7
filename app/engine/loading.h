#pragma once

#include "app/engine/scenario.h"

// How people load a pretrained model, where the request does not say.
namespace onnx_mem {

// The recipe with the types and the quantization that the config and the device lead to.
Recipe as_loaded(Recipe recipe, const Request& request, const Device& device);
// What that has changed, or has had to leave out.
void record_loading(const Scenario& scenario, Facts& facts);

}  // namespace onnx_mem
