#include "app/engine/step_time.h"

namespace onnx_mem {

bool is_timed(const Scenario& scenario, const Device& device) {
  const Recipe& recipe = scenario.recipe;
  const bool is_plain = !recipe.has_packed_base() && !is_quantized(recipe.precision) &&
                        recipe.training.parallel == Parallel() && recipe.training.loss_chunks == 1 &&
                        scenario.request.environment.compiled.value_or(Compiled::No) == Compiled::No;
  return is_plain && scenario.runtime->capabilities().is_timed && device.rates && device.replicas == 1;
}

std::vector<Launch> launches_of(const Graph& graph, const Scenario& scenario) {
  std::vector<Launch> launches;
  launches.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    std::optional<Launch> launch = scenario.runtime->launch_of(graph, node);
    if (!launch) continue;
    if (node.phase == Phase::Optimizer) launch->bytes /= static_cast<double>(scenario.request.accumulate);
    launches.push_back(*launch);
  }
  return launches;
}

Clock clock_of(const Scenario& scenario) {
  if (!is_timed(scenario, scenario.devices.front())) return {};
  return [runtime = scenario.runtime, device = scenario.devices.front()](const Graph& graph, const Node& node) {
    const std::optional<Launch> launch = runtime->launch_of(graph, node);
    return launch ? seconds_of(*launch, device) : 0;
  };
}

}  // namespace onnx_mem
