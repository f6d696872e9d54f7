#include "app/analysis/scenario.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "analyzer/memory/reuse.h"
#include "passes/fuse.h"
#include "passes/inference/inference.h"

namespace onnx_mem {
namespace {

void reject_contradictions(const Scenario& scenario) {
  const Settings& settings = scenario.settings;
  const auto require = [](bool holds, const std::string& cause, const std::string& help) {
    if (!holds) throw Error(cause, help);
  };
  const bool framework = scenario.runtime == Runtime::PyTorch || scenario.runtime == Runtime::Xla;
  require(!scenario.trains() || framework, fmt::format("--runtime {} does not train", name_of(scenario.runtime)),
          "use --runtime pytorch or xla");
  require(!scenario.trains() || scenario.precision <= Precision::Amp,
          fmt::format("--precision {} is for inference", word_of("precision", scenario.precision)),
          "train in fp32, amp, fp16 or bf16");
  require(framework || scenario.precision != Precision::Amp,
          fmt::format("--runtime {} has no autocast", name_of(scenario.runtime)),
          "use --precision fp16, or --runtime pytorch");
  require(scenario.runtime != Runtime::Xla || scenario.devices.front().tpu, "--runtime xla models TPUs only",
          "give a TPU with --device");
  require(settings.remat != Remat::Auto || settings.budget || !settings.devices.empty(), "--remat auto needs a goal",
          "add --budget SIZE or --device ID");
  require(!settings.budget || settings.remat == Remat::Auto, "--budget is for --remat auto",
          "leave out one of the two");
  require(scenario.trains() || settings.remat != Remat::Blocks, "--remat blocks is for training",
          "add --mode train, or use --remat auto or min");
  if (scenario.runtime == Runtime::Graph || (scenario.runtime == Runtime::Xla && settings.runtime != Runtime::Xla))
    return;
  require(settings.reuse && !settings.reorder && (scenario.trains() || settings.remat == Remat::None),
          "--no-reuse, --reorder and --remat in inference need the graph runtime",
          "use --mode inference --runtime graph");
}

Graph as_plain_graph(Graph graph, const Scenario& scenario) {
  const Settings& settings = scenario.settings;
  if (settings.reorder) graph = reorder(std::move(graph), settings.reuse);
  if (settings.remat != Remat::None) {
    const Bytes room = scaled(scenario.devices.front().capacity - kGiB, 0.88);  // what the high end of the range leaves
    graph = recompute_cheap_tensors(std::move(graph), settings.remat == Remat::Min ? 0 : settings.budget.value_or(room),
                                    settings.reuse);
  }
  return with_reuse(std::move(graph), settings.reuse);
}

}  // namespace

StepOptions Scenario::step_options() const {
  // XLA sums gradients across replicas in place.
  return {settings.optimizer, settings.accumulate > 1, settings.ema,
          devices.front().replicas > 1 && runtime == Runtime::PyTorch};
}

RecoverOptions Scenario::recovery() const {
  RecoverOptions options = settings.recovery;
  if (runtime == Runtime::Xla && options.attention == AttentionKind::Auto) options.attention = AttentionKind::Math;
  if (!trains()) options.dropout.clear();
  return options;
}

std::vector<Scenario> scenarios_of(const Settings& settings, const std::vector<Device>& devices) {
  std::vector<Scenario> scenarios;
  for (const Device& device : devices) {
    Scenario scenario{.settings = settings,
                      .mode = settings.mode.value_or(Mode::Inference),
                      .precision = settings.precision.value_or(Precision::Native)};
    const bool eager = scenario.trains() || scenario.precision == Precision::Amp;
    scenario.runtime = device.tpu ? Runtime::Xla : settings.runtime.value_or(eager ? Runtime::PyTorch : Runtime::Graph);
    const auto same = std::ranges::find_if(scenarios, [&](const Scenario& other) {
      return other.runtime == scenario.runtime &&
             (!scenario.trains() || (other.devices.front().replicas > 1) == (device.replicas > 1));
    });
    if (same != scenarios.end() && (device.tpu || scenario.runtime != Runtime::Xla)) {
      same->devices.push_back(device);
      continue;
    }
    scenario.devices = {device};
    scenario.label =
        fmt::format("{} {}{}", scenario.trains() ? "training" : "inference", word_of("precision", scenario.precision),
                    settings.remat != Remat::None ? " + remat" : "");
    reject_contradictions(scenario);
    scenarios.push_back(std::move(scenario));
  }
  return scenarios;
}

Graph eager_forward(Session& session, std::int64_t batch, const Scenario& scenario) {
  const Settings& settings = scenario.settings;
  Graph graph = session.recovered(batch, scenario.recovery());
  if (scenario.trains()) {
    if (const std::string reason = why_untrainable(graph); !reason.empty()) {
      throw Error(fmt::format("the model cannot be trained as it is: {}", reason),
                  "analyze the export that it was made from, or use --mode inference");
    }
    graph = freeze(std::move(graph), settings.frozen, settings.trainable);
  }
  graph = scenario.precision == Precision::Amp
              ? autocast(std::move(graph), scenario.runtime == Runtime::Xla ? DType::BFloat16 : DType::Float16)
              : convert_precision(std::move(graph), scenario.precision);
  if (scenario.trains()) graph = add_loss(std::move(graph), settings.loss);
  return run_eagerly(std::move(graph), scenario.trains());
}

Graph final_graph(Session& session, std::int64_t batch, const Scenario& scenario, const Plan& plan) {
  if (scenario.runtime == Runtime::PyTorch || scenario.runtime == Runtime::Xla) {
    Graph graph = eager_forward(session, batch, scenario);
    if (scenario.trains()) graph = add_backward(std::move(graph), plan, scenario.step_options());
    if (scenario.runtime == Runtime::Xla) return fuse_as_xla(std::move(graph));
    return graph;
  }
  if (scenario.runtime == Runtime::OnnxRuntime)
    return optimize_as_onnxruntime(convert_precision(session.shaped(batch), scenario.precision));
  return as_plain_graph(convert_precision(fold_constants(session.shaped(batch)), scenario.precision), scenario);
}

}  // namespace onnx_mem
