#pragma once

#include "app/analysis/session.h"

namespace onnx_mem {

// One way of running a model, on devices that share a runtime.
struct Scenario {
  Settings settings;
  std::string label;
  Mode mode = Mode::Inference;
  Runtime runtime = Runtime::Graph;
  Precision precision = Precision::Native;
  std::vector<Device> devices;

  [[nodiscard]] bool trains() const { return mode == Mode::Train; }
  [[nodiscard]] StepOptions step_options() const;
  [[nodiscard]] RecoverOptions recovery() const;
};

// One scenario for each runtime, and for replicas or none, that the devices need. The mode defaults to inference.
std::vector<Scenario> scenarios_of(const Settings& settings, const std::vector<Device>& devices);

// The recovered graph as PyTorch runs it, up to the loss in training.
Graph eager_forward(Session& session, std::int64_t batch, const Scenario& scenario);
// The graph whose liveness is the answer.
Graph final_graph(Session& session, std::int64_t batch, const Scenario& scenario, const Plan& plan);

}  // namespace onnx_mem
