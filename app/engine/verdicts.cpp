#include "app/engine/verdicts.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "app/engine/batch_search.h"
#include "app/engine/remat_choice.h"

namespace onnx_mem {
namespace {

using DeviceResults = std::vector<DeviceResult>;

// What one runtime says.
struct Judgement {
  DeviceResults fits;
  Facts facts;
  std::optional<Process> process;
};

std::string missing_precision(Precision precision, const Device& device, const std::string& native) {
  std::string needed(precision == Precision::Native && !device.tpu ? native : word_of(precision));
  if (precision == Precision::Amp || precision == Precision::Int4) needed = device.tpu ? "bf16" : "fp16";
  return std::ranges::find(device.lacks, needed) != device.lacks.end() ? needed : "";
}

void record_device(const DeviceResult& fit, const Environment& environment, Facts& facts) {
  const Device& device = fit.device;
  if (!fit.lacks.empty())
    facts.record(Basis::Evidence,
                 fmt::format("{} has no {} arithmetic: its verdict is on memory alone", device.id, fit.lacks));
  if (!fit.need.can_index) {
    facts.record(
        Basis::Evidence,
        fmt::format(
            "a tensor reaches 2^31 elements at about this batch, and the kernels of {} cannot index so many on {}",
            fit.runtime, device.id));
  }
  if (const std::string statement = describe_overhead(device); !statement.empty() && !environment.context)
    facts.record(Basis::Guess, fmt::format("{}; {} replaces that", statement, setting::kContext));
}

// `fit` may come with the safe batch of another runtime, which this one's need not pass.
void find_batches(BatchSearch& search, Detail detail, DeviceResult& fit) {
  const std::int64_t most = fit.safe_batch.value_or(INT64_MAX);
  const std::int64_t safe = search.safe(fit.device, most);
  fit.safe_batch = safe;
  if (detail != Detail::SafeBatches || safe == 0)
    fit.max_batch = std::max(search.largest(fit.device), std::min(safe, most));
  if (detail != Detail::SafeBatches && std::min(safe, most) > 0)
    fit.samples_per_second = search.samples_per_second(std::min(safe, most), fit.device);
}

// Each batch gets a plan of its own, so the largest batches are not those of the requested batch's plan.
void find_replanned_batches(Session& session, Scenario scenario, Detail detail, DeviceResult& fit) {
  scenario.devices = {fit.device};
  if (const auto budget = scenario.recipe.budget) {
    // A budget above what the device holds makes no plan before the device is full.
    Estimator plain(session, scenario.with(Plan()));
    BatchSearch search(plain);
    find_batches(search, detail, fit);
    if (plain.demand_at(fit.safe_batch.value_or(0) + 1).live() <= *budget) return;
    fit.safe_batch.reset();
  }
  Estimator lowest(session, scenario.with(plan_at_limit(session, scenario)));
  BatchSearch search(lowest);
  find_batches(search, detail, fit);
}

// The cuts of a graph without blocks can differ only at a batch of 1, which makes views of some copies.
bool is_searched_with_other_plan(Session& session, Estimator& estimator) {
  const Scenario& scenario = estimator.scenario();
  if (!is_replanned(scenario.recipe, scenario.recipe.plan)) return false;
  if (scenario.recipe.remat != Remat::Blocks) return true;
  try {
    return session.inputs().batch() == 1 && plan_at_limit(session, scenario) != scenario.recipe.plan;
  } catch (const Error&) {
    return false;  // the model refuses other batches
  }
}

// `earlier` are the results of another runtime that has to hold too, if any.
Judgement judge(Session& session, const Scenario& scenario, Families& families, Detail detail,
                const DeviceResults& earlier = {}) {
  Judgement judged{.fits = DeviceResults(scenario.devices.size())};
  for (auto& [members, estimator] : families) {
    for (const std::size_t index : members) {
      DeviceResult& fit = judged.fits[index] = {.device = scenario.devices[index], .peak = estimator.demand().live()};
      fit.runtime = scenario.runtime->capabilities().name;
      if (detail != Detail::SafeBatches) fit.step_seconds = estimator.step_seconds(session.batch(), fit.device);
    }
    judged.facts.record(estimator.graph().facts);
    estimator.drop_graph();
  }
  for (auto& [members, estimator] : families) {
    // This comes first, since the estimator's next graph can start from the forward pass that it builds.
    const bool has_other_plan = detail > Detail::Verdicts && is_searched_with_other_plan(session, estimator);
    const bool searches = detail > Detail::Verdicts && estimator.batch_can_change();
    const bool replans = searches && has_other_plan;
    std::optional<BatchSearch> search;
    if (searches && !replans) search.emplace(estimator);
    for (const std::size_t index : members) {
      DeviceResult& fit = judged.fits[index];
      fit.need = estimator.requirement(fit.device);
      if (!earlier.empty() && searches) fit.safe_batch = earlier[index].safe_batch;
      if (search) find_batches(*search, detail, fit);
      if (replans) find_replanned_batches(session, scenario, detail, fit);
    }
  }
  judged.facts.record(scenario.runtime->caveat(scenario.recipe, scenario.request.environment));
  return judged;
}

// "Fits" must hold in both runtimes, and so must "no".
void take_worse(DeviceResult& fit, const DeviceResult& other) {
  const auto severity = [](const DeviceResult& each) { return std::pair(!each.need.can_index, each.need.high); };
  const bool is_worse = fit.safe_batch != other.safe_batch && fit.safe_batch && other.safe_batch
                            ? other.safe_batch < fit.safe_batch
                            : severity(other) > severity(fit);
  if (is_worse) fit.runtime = other.runtime;
  const Requirement one = fit.need;
  fit.need = {std::min(one.low, other.need.low),
              std::max(one.central, other.need.central),
              std::max(one.high, other.need.high),
              std::max(one.reserved, other.need.reserved),
              one.context,
              one.can_index && other.need.can_index};
  // A search that leaves out the largest batch does so only where the safe batch is not 0.
  const auto least = [](std::optional<std::int64_t> a, std::optional<std::int64_t> b) {
    return a && b ? std::min(a, b) : std::max(a, b);
  };
  if (!fit.step_seconds) fit.step_seconds = other.step_seconds;
  if (!fit.samples_per_second) fit.samples_per_second = other.samples_per_second;
  fit.safe_batch = least(fit.safe_batch, other.safe_batch);
  fit.max_batch = least(fit.max_batch, other.max_batch);
}

// A quantized or optimized file is no longer a PyTorch model.
bool is_for_deployment_only(const Graph& graph, Precision precision) {
  return is_quantized(precision) || std::ranges::any_of(graph.nodes, [](const Node& node) {
           return is_in(node.op, family::kQuantized | family::kOptimized | family::kClassical);
         });
}

Judgement judge_in(Session& session, const Scenario& scenario, Detail detail, const DeviceResults& earlier) {
  Families families = families_of(session, scenario);
  Estimator& first = families.front().estimator;
  const bool is_host = scenario.devices.front().cpu;
  const std::optional<Process> process = is_host ? first.demand().details(first.graph(), 0).process : std::nullopt;
  Judgement judged = judge(session, scenario, families, detail, earlier);
  judged.process = process;
  return judged;
}

// The verdicts of the runtimes that really run the model. The peak stays that of the file's own graph.
DeviceResults judge_deployed(Session& session, Detail detail, const Result* of_judge, Result& result) {
  DeviceResults fits;
  Strings names;
  for (const Runtime* runtime : result.scenario.judges) {
    const Capabilities& can = runtime->capabilities();
    if (can.runs_framework && is_for_deployment_only(session.shaped(session.batch()), result.scenario.recipe.precision))
      continue;
    Scenario scenario = result.scenario;
    scenario.runtime = runtime;
    const bool is_known = of_judge != nullptr && of_judge->scenario.runtime == runtime;
    const Judgement judged = is_known ? Judgement{of_judge->devices, of_judge->runtime_facts, of_judge->details.process}
                                      : judge_in(session, scenario, detail, fits);
    result.facts.record(judged.facts);
    if (fits.empty()) {
      fits = judged.fits;
      result.details.process = judged.process;
    } else {
      for (std::size_t index = 0; index < fits.size(); ++index) take_worse(fits[index], judged.fits[index]);
    }
    names.emplace_back(can.name);
    result.evidence += fmt::format("{}{}: {}", result.evidence.empty() ? "" : ". ", can.name, can.evidence);
  }
  for (DeviceResult& fit : fits) fit.peak = result.peak();
  result.facts.record(Basis::Guess, fmt::format("inference: the peak is a lower bound; verdicts hold in {} ({})",
                                                fmt::join(names, " and "), setting::kRuntime));
  return fits;
}

}  // namespace

Families families_of(Session& session, Scenario scenario, Estimator::Doubt doubt, std::optional<Estimator> first) {
  const std::vector<Device> devices = scenario.devices;
  Families families;
  if (first) families.push_back({{0}, std::move(*first)});
  for (std::size_t index = families.size(); index < devices.size(); ++index) {
    const auto alike = std::ranges::find_if(families, [&](const Family& family) {
      const Graph& graph = scenario.runtime->capabilities().runs_framework
                               ? session.recovered(session.batch(), scenario.recipe.recovery)
                               : session.shaped(session.batch());
      return scenario.runtime->treats_alike(graph, scenario.recipe, devices[family.members.front()], devices[index]);
    });
    if (alike != families.end()) {
      alike->members.push_back(index);
      continue;
    }
    scenario.devices = {devices[index]};
    families.push_back({{index}, Estimator(session, scenario, doubt)});
  }
  return families;
}

void judge_devices(Session& session, Families& families, Detail detail, const Result* of_judge, Result& result) {
  const Scenario& scenario = result.scenario;
  if (scenario.judges.empty()) {
    Judgement judged = judge(session, scenario, families, detail);
    result.devices = std::move(judged.fits);
    result.facts.record(judged.facts);
    result.runtime_facts = std::move(judged.facts);
    result.evidence = scenario.runtime->capabilities().evidence;
  } else {
    for (Family& family : families) family.estimator.drop_graph();
    result.devices = judge_deployed(session, detail, of_judge, result);
  }
  for (DeviceResult& fit : result.devices) {
    fit.verdict = fit.need.verdict(fit.device.capacity);
    fit.lacks = missing_precision(scenario.recipe.precision, fit.device,
                                  scenario.recipe.as_float16 ? "fp16" : session.native_precision());
    if (!fit.lacks.empty()) fit.step_seconds = fit.samples_per_second = std::nullopt;
    if (fit.safe_batch == 0) fit.samples_per_second.reset();
    record_device(fit, scenario.request.environment, result.facts);
  }
}

}  // namespace onnx_mem
