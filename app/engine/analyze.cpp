#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "analyzer/ir/text.h"
#include "analyzer/memory/cost.h"
#include "app/engine/breakdown.h"
#include "app/engine/calibration.h"
#include "app/engine/loading.h"
#include "app/engine/remat_choice.h"
#include "app/engine/result.h"
#include "app/engine/verdicts.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

void record_scenario(const Scenario& scenario, const Graph& graph, Facts& facts) {
  const Recipe& recipe = scenario.recipe;
  const bool is_recording = graph.is_recording();
  const bool says_dropout =
      scenario.runtime->capabilities().runs_large_models || is_recording || !recipe.recovery.dropout.empty();
  if (recipe.trains() && !says_dropout)
    facts.record(Basis::Guess, fmt::format("no Dropout but the file's ({} adds it)", setting::kDropout));
  if (recipe.trains() && !graph.file->script)
    facts.record(Basis::Guess, "validation is not counted; `onnx-mem run` counts all that a PyTorch script does");
  if (scenario.devices.front().replicas > 1 && !graph.file->script && recipe.training.parallel.shard == Shard::None)
    facts.record(Basis::Evidence, "memory is not pooled: each replica holds the whole model and its own batch");
  if (const auto& measured = scenario.request.measurement) {
    facts.record(Basis::User, fmt::format("calibrated{}; {} {} carries that over to another batch or setting",
                                          measured->peak > 0 ? " to a measured " + format_bytes(measured->peak) : "",
                                          setting::kCalibrate, to_text(*measured)));
  }
  record_loading(scenario, facts);
  facts.record(scenario.request.facts);
}

void weigh_alternatives(Session& session, Bytes may_grow, Result& result) {
  if (!result.scenario.judges.empty()) return;
  const bool is_any_tight = std::ranges::count(result.devices, Verdict::Tight, &DeviceResult::verdict) > 0;
  std::set<Reading> readings{Reading::WholeBatch};  // which is another size, and no other graph
  for (const Fact& fact : result.facts.all()) {
    // A reading that the range covers can settle a tight verdict, and change no other.
    if (!fact.otherwise || (fact.widens_range && !is_any_tight) || !readings.insert(*fact.otherwise).second) continue;
    Alternative alternative{*fact.otherwise};
    const Scenario other = result.scenario.with(result.remat.plan).with(*fact.otherwise);
    for (Family& family : families_of(session, other, Estimator::Doubt::Ignored)) {
      const Bytes peak = family.estimator.demand().live();
      if (family.members.front() == 0) alternative.peak = peak;
      for (const std::size_t index : family.members) {
        const DeviceResult& fit = result.devices[index];
        Requirement need = family.estimator.requirement(fit.device);
        // The other readings are taken to add what they add to the answer itself.
        need.high +=
            with_margin(std::max<Bytes>(may_grow - (fact.widens_range ? std::max<Bytes>(peak - fit.peak, 0) : 0), 0));
        const Verdict verdict = need.verdict(fit.device.capacity);
        if (verdict != fit.verdict) alternative.verdicts.emplace_back(fit.device.id, verdict);
      }
    }
    if (!alternative.verdicts.empty()) result.alternatives.push_back(std::move(alternative));
  }
}

std::int64_t count_adapters(const Graph& step) {
  std::int64_t count = 0;
  for (const Tensor& tensor : step.tensors) count += tensor.stored() && tensor.requires_grad ? tensor.count() : 0;
  return count;
}

void describe_model(Session& session, const Graph& graph, Result& result) {
  const Scenario& scenario = result.scenario;
  const Graph& shaped = session.shaped(session.batch());
  Bytes input_bytes = 0;
  std::int64_t input_elements = 0;
  for (const TensorId id : shaped.inputs) {
    result.inputs.push_back({shaped[id].name.text(), shaped[id].shape});
    input_bytes = checked_add(input_bytes, shaped[id].bytes());
    input_elements = checked_add(input_elements, shaped[id].count());
  }
  const auto is_attention = [](const Node& node) { return is_in(node.op, family::kAttention); };
  if (!scenario.runtime->capabilities().runs_framework && scenario.judges.empty() &&
      std::ranges::any_of(shaped.nodes, is_attention))
    result.facts.record(
        Basis::Guess, "Attention operators run as fused kernels; one that falls back also needs its matrix of scores");
  const std::int64_t tokens = graph.cached_tokens > 0 && !session.inputs().past
                                  ? graph.cached_tokens
                                  : session.batch() * result.tokens.value_or(1);
  result.cache_per_token = graph.cached / std::max<std::int64_t>(tokens, 1);
  result.flops = flops_of(shaped);
  const Graph& recovered = session.recovered(session.batch(), scenario.recipe.recovery);
  const ParameterCounts counts = scenario.trains() ? count_parameters(recovered, scenario.recipe.training)
                                                   : ParameterCounts{count_parameters(recovered)};
  result.parameters = counts.all;
  result.trainable_parameters = counts.trained;
  if (scenario.recipe.training.adapters.rank > 0) {
    result.trainable_parameters = count_adapters(session.forward(session.batch(), scenario));
    result.parameters += result.trainable_parameters - counts.trained;
  }
  if ((scenario.request.host || graph.offloaded > 0) && session.batch() > 0) {
    InputPipeline pipeline = scenario.request.host.value_or(InputPipeline());
    pipeline.offloaded = checked_mul(graph.offloaded, scenario.devices.front().replicas);
    result.host = host_memory(pipeline, input_bytes / session.batch(), input_elements / session.batch(),
                              checked_mul(session.batch(), scenario.devices.front().replicas));
  }
}

void count_recomputation(const Graph& step, Result& result) {
  RematResult& remat = result.remat;
  remat.recompute_fraction = recompute_fraction(step);
  for (const Node& node : step.nodes)
    remat.recomputed_bytes += node.phase == Phase::Recompute ? bytes_moved(step, node) : 0;
  if (!result.scenario.trains() && remat.budget) remat.budget_met = result.peak() <= *remat.budget;
  if (!remat.budget_met || result.scenario.recipe.remat == Remat::Min) remat.lowest_peak = result.peak();
}

}  // namespace

Result analyze(Session& session, const Scenario& asked, Detail detail, const Result* of_judge) {
  const Scenario scenario = calibrated(session, asked);
  Result result{.model = session.name(), .scenario = scenario, .label = scenario.label(session.native_precision())};
  result.row = scenario.as_asked().label(session.native_precision());
  RematChoice choice = choose_remat(session, scenario, detail);
  result.remat = std::move(choice.remat);
  const Scenario planned = scenario.with(result.remat.plan);
  Families families = families_of(session, planned, Estimator::Doubt::Covered, std::move(choice.estimator));
  Estimator& estimator = families.front().estimator;
  const Graph& graph = estimator.graph();
  result.facts = graph.facts;
  result.batch = session.inputs().batch();
  result.resolution = session.inputs().resolution();
  result.tokens = session.inputs().tokens();
  break_down(graph, estimator.demand().workload().buffers(), detail, result);
  if (session.script() != nullptr) {
    const ScriptReport& script = result.script.emplace(report_script(session, estimator, result.timeline));
    result.label = result.row = "whole program";
    result.parameters = script.parameters;
    result.trainable_parameters = script.trainable_parameters;
  } else if (detail != Detail::Needs) {
    describe_model(session, graph, result);
  }
  result.details = estimator.demand().details(graph, result.timeline.peak_step);
  const bool shows_plan = scenario.recipe.remat != Remat::None && detail != Detail::SafeBatches;
  if (shows_plan && scenario.is_compiled()) {
    count_recomputation(session.build(session.batch(), planned, Stage::Step), result);
  } else if (shows_plan) {
    count_recomputation(graph, result);
  }
  judge_devices(session, families, detail, of_judge, result);
  record_scenario(scenario, graph, result.facts);
  if (detail != Detail::Needs) weigh_alternatives(session, estimator.demand().workload().may_grow, result);
  return result;
}

}  // namespace onnx_mem
