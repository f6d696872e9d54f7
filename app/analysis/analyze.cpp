#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/text.h"
#include "analyzer/memory/cost.h"
#include "app/analysis/batch_search.h"
#include "app/analysis/breakdown.h"
#include "app/analysis/estimator.h"
#include "app/analysis/remat_choice.h"
#include "app/analysis/result.h"

namespace onnx_mem {
namespace {

constexpr std::int64_t kPackingWork = 300'000;

std::string missing_precision(const Scenario& scenario, const Device& device, const std::string& native) {
  std::string needed =
      scenario.precision == Precision::Native && !device.tpu ? native : word_of("precision", scenario.precision);
  if (scenario.precision == Precision::Amp || scenario.precision == Precision::Int4)
    needed = device.tpu ? "bf16" : "fp16";
  return std::ranges::find(device.lacks, needed) != device.lacks.end() ? needed : "";
}

void judge(Session& session, Estimator& estimator, Detail detail, Result& result) {
  std::optional<BatchSearch> search;
  if (detail != Detail::Verdicts && estimator.batch_can_change()) search.emplace(estimator);
  for (const Device& device : result.scenario.devices) {
    DeviceResult& fit = result.devices.emplace_back(device, estimator.requirement(device));
    fit.verdict = fit.need.verdict(device.capacity);
    fit.lacks = missing_precision(result.scenario, device, session.native_precision());
    if (!fit.lacks.empty())
      result.assumptions.push_back(
          fmt::format("{} has no {} arithmetic: its verdict is on memory alone", device.id, fit.lacks));
    if (device.shared && !result.scenario.settings.environment.context) {
      result.assumptions.push_back(
          fmt::format("{} also holds the operating system, which is not counted; add it with --context", device.id));
    }
    if (!search) continue;
    const std::int64_t safe = search->largest(device, &Requirement::high);
    fit.safe_batch = safe;
    if (detail != Detail::SafeBatches || safe == 0)
      fit.max_batch = std::max(search->largest(device, &Requirement::central), safe);
  }
}

void state_assumptions(Result& result) {
  const Scenario& scenario = result.scenario;
  const Settings& settings = scenario.settings;
  Strings& said = result.assumptions;
  if (scenario.trains()) {
    said.push_back(
        fmt::format("optimizer {}, loss {}{}", word_of("optimizer", settings.optimizer), word_of("loss", settings.loss),
                    settings.recovery.dropout.empty() ? ", no Dropout but the file's (--dropout adds it)" : ""));
  }
  if (scenario.runtime == Runtime::Graph)
    said.emplace_back("the graph runtime packs tensors ideally; ONNX Runtime and PyTorch (--runtime) need more");
  if (scenario.devices.front().replicas > 1)
    said.emplace_back("memory is not pooled: each replica holds the whole model and its own batch");
  if (scenario.runtime == Runtime::Xla && scenario.trains())
    said.emplace_back("TPU figures are estimates: XLA may recompute by itself, and then fits more");
  if (settings.measured_peak)
    said.push_back(fmt::format("calibrated to a measured {}", format_bytes(*settings.measured_peak)));
  if (settings.has_decimal_sizes) said.emplace_back("GB and MB are decimal (1 GB is 0.93 GiB); this report uses GiB");
}

void weigh_alternatives(Session& session, const Graph& graph, Result& result) {
  for (const auto& [option, value] : graph.alternatives) {
    Scenario other = result.scenario;
    apply_option(other.settings, option, value);
    Estimator estimator(session, other, result.remat.plan);
    Alternative alternative{fmt::format("--{} {}", option, value), estimator.demand().live()};
    for (const DeviceResult& fit : result.devices) {
      const Verdict verdict = estimator.requirement(fit.device).verdict(fit.device.capacity);
      if (verdict != fit.verdict) alternative.verdicts.emplace_back(fit.device.id, verdict);
    }
    if (!alternative.verdicts.empty()) result.alternatives.push_back(std::move(alternative));
  }
}

void describe_model(Session& session, Result& result) {
  const Settings& settings = result.scenario.settings;
  const Graph& shaped = session.shaped(session.batch());
  Bytes input_bytes = 0;
  std::int64_t input_elements = 0;
  for (const TensorId id : shaped.inputs) {
    result.inputs.push_back({shaped[id].name.text(), shaped[id].shape});
    input_bytes = checked_add(input_bytes, shaped[id].bytes());
    input_elements = checked_add(input_elements, shaped[id].count());
  }
  std::string& label = result.scenario.label;
  if (const std::size_t at = label.find("native"); at != std::string::npos)
    label.replace(at, std::size("native") - 1, session.native_precision());
  if (!result.scenario.trains() &&
      std::ranges::any_of(shaped.nodes, [](const Node& node) { return node.op.ends_with("Attention"); })) {
    result.assumptions.emplace_back(
        "Attention operators run as fused kernels; one that falls back also needs its matrix of scores");
  }
  result.batch = session.inputs().batch();
  result.resolution = session.inputs().resolution();
  result.flops = flops_of(shaped);
  const Graph& recovered = session.recovered(session.batch(), result.scenario.recovery());
  result.parameters = count_parameters(recovered);
  if (result.scenario.trains()) {
    const bool freezes = !settings.frozen.empty() || !settings.trainable.empty();
    result.trainable_parameters =
        freezes ? count_parameters(freeze(recovered, settings.frozen, settings.trainable)) : result.parameters;
  }
  if (settings.pipeline && session.batch() > 0) {
    result.host = host_memory(*settings.pipeline, input_bytes / session.batch(), input_elements / session.batch(),
                              checked_mul(session.batch(), result.scenario.devices.front().replicas));
  }
}

}  // namespace

Result analyze(Session& session, const Scenario& scenario, Detail detail) {
  Result result{.model = session.name(), .scenario = scenario};
  describe_model(session, result);
  result.remat = choose_remat(session, scenario, detail);
  Estimator estimator(session, scenario, result.remat.plan);
  const Graph& graph = estimator.graph();
  const Workload& workload = estimator.demand().workload();
  result.assumptions.insert(result.assumptions.begin(), graph.assumptions.begin(), graph.assumptions.end());
  break_down(graph, workload.buffers, detail, result);

  if (scenario.runtime == Runtime::Graph) result.arena = pack(workload.buffers, kPackingWork);
  if (scenario.runtime == Runtime::OnnxRuntime) result.runtime_arena = estimator.demand().onnxruntime_arena();
  if (scenario.runtime == Runtime::Xla) {
    Bytes padding = 0;
    for (const Buffer& buffer : workload.buffers)
      padding += buffer.alive_at(result.timeline.peak_step) ? buffer.bytes - graph[buffer.owner].bytes() : 0;
    result.padding = padding;
  }
  RematResult& remat = result.remat;
  if (scenario.settings.remat != Remat::None) {
    // Fusion hides a node's operands, so XLA's recomputation is counted before it.
    const bool fused = scenario.runtime == Runtime::Xla && scenario.trains();
    const Graph unfused =
        fused ? add_backward(eager_forward(session, session.batch(), scenario), remat.plan, {}) : Graph();
    const Graph& step = fused ? unfused : graph;
    remat.recompute_fraction = recompute_fraction(step);
    for (const Node& node : step.nodes)
      remat.recomputed_bytes += node.phase == Phase::Recompute ? bytes_moved(step, node) : 0;
    if (!scenario.trains() && remat.budget) remat.budget_met = result.peak() <= *remat.budget;
    if (!remat.budget_met || scenario.settings.remat == Remat::Min) remat.lowest_peak = result.peak();
  }
  judge(session, estimator, detail, result);
  state_assumptions(result);
  // Whatever is tried from here on is another run than the measured one, but has its correction.
  result.scenario.settings.environment = estimator.environment();
  result.scenario.settings.measured_peak.reset();
  weigh_alternatives(session, graph, result);
  return result;
}

}  // namespace onnx_mem
