#pragma once

#include "app/engine/request.h"

namespace onnx_mem {

// One way of running a model, on devices that share a runtime.
struct Scenario {
  Request request;  // as it was asked
  Recipe recipe;    // as it is run
  const Runtime* runtime = nullptr;
  std::vector<Device> devices;
  std::vector<const Runtime*> judges;  // that give the verdicts in its place, if any
  bool names_runtime = false;          // in its label

  [[nodiscard]] bool trains() const { return recipe.trains(); }
  [[nodiscard]] Passes pipeline() const;
  // The planner sees the step before any compiler, so only without one are its peaks the answer's.
  [[nodiscard]] bool is_compiled() const { return std::ranges::count(pipeline(), Stage::Compiled, &Pass::stage) > 0; }
  [[nodiscard]] Scenario with(Plan plan) const;
  [[nodiscard]] Scenario with(Reading reading) const;
  [[nodiscard]] Scenario as_asked() const;  // without what a pretrained model's config and the device have added
  [[nodiscard]] std::string label(std::string_view native_precision) const;  // "training amp + remat"
};

// The request on one device, whether or not it makes sense there. The mode defaults to inference.
Scenario scenario_on(const Request& request, const Device& device);
// One scenario for each way in which the request's devices differ. An Error if the request contradicts itself.
std::vector<Scenario> scenarios_of(const Request& request);

}  // namespace onnx_mem
