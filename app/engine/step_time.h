#pragma once

#include "app/engine/scenario.h"
#include "passes/remat/planner.h"

namespace onnx_mem {

// Whether there is evidence for the time of this scenario on a device.
bool is_timed(const Scenario& scenario, const Device& device);
// The kernels of a finished graph. Where gradients are accumulated, the update counts with its share.
std::vector<Launch> launches_of(const Graph& graph, const Scenario& scenario);
// For the planner, on the first device. Empty where the time is not known.
Clock clock_of(const Scenario& scenario);

}  // namespace onnx_mem
