#include "app/engine/scenario.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "app/engine/loading.h"
#include "passes/recording.h"
#include "runtimes/registry.h"

namespace onnx_mem {
namespace {

// "pytorch or xla"
std::string runtimes_with(bool Capabilities::* capability) {
  std::vector<std::string_view> names;
  for (const Runtime* runtime : all_runtimes()) {
    if (runtime->capabilities().*capability) names.push_back(runtime->capabilities().name);
  }
  return fmt::format("{}", fmt::join(names, " or "));
}

// No runtime reaches the lower bound, so it gives a verdict only to users who plan or measure memory themselves.
std::vector<const Runtime*> judges_of(const Scenario& scenario) {
  const Recipe& recipe = scenario.recipe;
  const bool schedules = !recipe.reuse || recipe.reorder || recipe.remat != Remat::None;
  if (!scenario.runtime->capabilities().is_lower_bound || schedules || scenario.request.measurement) return {};
  std::vector<const Runtime*> judges;
  for (const Runtime* runtime : all_runtimes()) {
    const Capabilities& can = runtime->capabilities();
    const Device& device = scenario.devices.front();
    // Options of a session say that the model is deployed without PyTorch, and so does an export from Keras.
    const bool may_be_pytorch = recipe.deployment == Deployment() && !scenario.request.from_keras;
    // A pretrained model has no file that ONNX Runtime could load.
    const bool is_only_pytorch = may_be_pytorch && scenario.request.pretrained && !device.cpu;
    if (can.judges_inference && can.runs_on(device) && (can.runs_framework ? may_be_pytorch : !is_only_pytorch))
      judges.push_back(&runtime->on(device));
  }
  return judges;
}

void check_host(const Scenario& scenario) {
  using namespace setting;
  const Recipe& recipe = scenario.recipe;
  const Capabilities& can = scenario.runtime->capabilities();
  if (scenario.devices.front().cpu && !can.on_cpus) {
    throw Error(fmt::format("{} is for inference in ONNX Runtime, without autocast or a stored base",
                            scenario.devices.front().id),
                fmt::format("use {} inference, or give a GPU to {}", kMode, kDevice));
  }
  const bool has_session = can.judges_inference ? !can.runs_framework : !scenario.judges.empty();
  if (recipe.deployment != Deployment() && !has_session)
    throw Error(fmt::format("{} is for inference in ONNX Runtime", kSession),
                fmt::format("use {} inference {} onnxruntime", kMode, kRuntime));
}

void check_runtime(const Scenario& scenario) {
  using namespace setting;
  const Recipe& recipe = scenario.recipe;
  const Capabilities& can = scenario.runtime->capabilities();
  if (recipe.trains() && !can.runs_framework) {
    throw Error(fmt::format("{} {} does not train", kRuntime, can.name),
                fmt::format("use {} {}", kRuntime, runtimes_with(&Capabilities::runs_framework)));
  }
  if (recipe.trains() && is_quantized(recipe.precision))
    throw Error(fmt::format("{} {} is for inference", kPrecision, word_of(recipe.precision)),
                "train in fp32, amp, fp16 or bf16");
  if (recipe.precision == Precision::Amp && !can.runs_framework) {
    throw Error(
        fmt::format("{} {} has no autocast", kRuntime, can.name),
        fmt::format("use {} fp16, or {} {}", kPrecision, kRuntime, runtimes_with(&Capabilities::runs_framework)));
  }
  if (!can.runs_on(scenario.devices.front()))
    throw Error(fmt::format("{} {} does not run on that kind of device", kRuntime, can.name),
                fmt::format("give another with {}", kDevice));
}

void check_large_models(const Scenario& scenario) {
  using namespace setting;
  Recipe recipe = scenario.recipe;
  const Capabilities& can = scenario.runtime->capabilities();
  if (can.serves) recipe.serves = false;
  if (recipe.is_for_large_models() && !can.runs_large_models) {
    throw Error(
        fmt::format("adapters, stored bases, sharding, offloading and serving are not modelled under {}", can.name),
        fmt::format("use a GPU, and {} {}", kRuntime, runtimes_with(&Capabilities::runs_large_models)));
  }
  const Training& training = recipe.training;
  if (training.parallel.shard != Shard::None && training.parallel.replicas < 2)
    throw Error(fmt::format("{} needs several devices to shard over", kShard), fmt::format("add {} N", kReplicas));
  if (training.adapters.rank == 0 && !training.adapters.targets.empty())
    throw Error(fmt::format("{} needs a rank", kLoraTargets), fmt::format("add {} 16", kLora));
  const Training& asked = scenario.request.recipe.training;
  const bool is_for_training = asked.adapters != Adapters() || asked.parallel != Parallel();
  if (is_for_training && !scenario.trains() && !scenario.request.mode)
    throw Error(fmt::format("{} and {} are for training", kLora, kShard), fmt::format("add {} train", kMode));
}

void check_remat(const Scenario& scenario) {
  using namespace setting;
  const Recipe& recipe = scenario.recipe;
  if (recipe.remat == Remat::Auto && !recipe.budget && !scenario.request.devices_chosen)
    throw Error(fmt::format("{} auto needs a goal", kRemat), fmt::format("add {} SIZE or {} ID", kBudget, kDevice));
  if (recipe.budget && recipe.remat != Remat::Auto)
    throw Error(fmt::format("{} is for {} auto", kBudget, kRemat), "leave out one of the two");
  if (!recipe.trains() && recipe.remat == Remat::Blocks)
    throw Error(fmt::format("{} blocks is for training", kRemat),
                fmt::format("add {} train, or use {} auto or min", kMode, kRemat));
}

void check_schedule(const Scenario& scenario) {
  using namespace setting;
  const Recipe& recipe = scenario.recipe;
  const bool schedules = !recipe.reuse || recipe.reorder || (!recipe.trains() && recipe.remat != Remat::None);
  // A TPU brings its own runtime, also to a request that was meant for the other devices.
  const Runtime* asked = scenario.request.runtime;
  const bool is_imposed = scenario.devices.front().tpu && (asked == nullptr || !asked->capabilities().on_tpus);
  if (!schedules || is_imposed || scenario.runtime->capabilities().schedules) return;
  const std::string able = runtimes_with(&Capabilities::schedules);
  throw Error(fmt::format("{}, {} and {} in inference need the {} runtime", kNoReuse, kReorder, kRemat, able),
              fmt::format("use {} inference {} {}", kMode, kRuntime, able));
}

}  // namespace

Passes Scenario::pipeline() const {
  Passes passes = runtime->pipeline(recipe, devices.front(), request.environment);
  if (!trains()) passes.insert(passes.begin(), drop_training_parts());
  return passes;
}

Scenario Scenario::with(Reading reading) const {
  Scenario other = *this;
  other.runtime = &runtime->under(reading);
  other.recipe = recipe.with(reading);
  return other;
}

Scenario Scenario::with(Plan plan) const {
  Scenario planned = *this;
  planned.recipe.plan = std::move(plan);
  return planned;
}

std::string Scenario::label(std::string_view native_precision) const {
  Precision precision = request.precision.value_or(Precision::Native);
  if (request.pretrained && precision == Precision::Native)
    precision = recipe.precision == Precision::Native && recipe.as_float16 ? Precision::Fp16 : recipe.precision;
  std::string text = fmt::format("{} {}", trains() ? "training" : "inference",
                                 precision == Precision::Native ? native_precision : word_of(precision));
  if (recipe.serves)
    text = fmt::format("{} {}", request.size.decodes ? "decode" : "prefill", text.substr(text.find(' ') + 1));
  if (recipe.training.adapters.rank > 0) text += recipe.base == Base::Nf4 ? " + QLoRA" : " + LoRA";
  if (recipe.base != Base::Native && (recipe.base != Base::Nf4 || recipe.training.adapters.rank == 0))
    text += fmt::format(" on {}", word_of(recipe.base));
  if (recipe.packs_as_config) text += ", quantized";
  if (recipe.training.parallel.shard != Shard::None)
    text += fmt::format(" + {}", word_of(recipe.training.parallel.shard));
  if (recipe.remat != Remat::None) text += " + remat";
  return names_runtime ? fmt::format("{} {}", text, runtime->capabilities().name) : text;
}

Scenario Scenario::as_asked() const {
  Request plain = request;
  plain.pretrained.reset();
  Scenario scenario = request.pretrained ? scenario_on(plain, devices.front()) : *this;
  scenario.names_runtime = names_runtime;
  return scenario;
}

Scenario scenario_on(const Request& request, const Device& device) {
  Recipe recipe = request.recipe;
  recipe.mode = request.mode.value_or(Mode::Inference);
  recipe.precision = request.precision.value_or(Precision::Native);
  recipe.training.step.accumulates = request.accumulate > 1;
  const bool shards = recipe.training.parallel.shard != Shard::None;
  recipe.training.step.data_parallel = device.replicas > 1 && !shards;
  if (device.notebook && recipe.training.step.data_parallel) recipe.training.step.notebook_cards = device.replicas;
  recipe.training.parallel.replicas = shards ? device.replicas : 1;
  recipe.serves = recipe.serves && !recipe.trains();
  if (!recipe.trains()) {
    recipe.training = {};
    recipe.recovery.dropout.clear();
  }
  recipe = as_loaded(std::move(recipe), request, device);
  const bool as_asked = request.runtime != nullptr && (!device.tpu || request.runtime->capabilities().on_tpus);
  const Runtime* runtime =
      &(as_asked ? *request.runtime : default_runtime(recipe, device, request.from_keras)).on(device);
  Scenario scenario{request, runtime->adapted(std::move(recipe)), runtime, {device}};
  if (!as_asked) scenario.judges = judges_of(scenario);
  return scenario;
}

std::vector<Scenario> scenarios_of(const Request& request) {
  std::vector<Scenario> scenarios;
  for (const Device& device : request.devices) {
    Scenario scenario = scenario_on(request, device);
    check_host(scenario);
    check_runtime(scenario);
    check_large_models(scenario);
    check_remat(scenario);
    check_schedule(scenario);
    const auto same = std::ranges::find_if(scenarios, [&](const Scenario& other) {
      return other.runtime == scenario.runtime && other.judges == scenario.judges && other.recipe == scenario.recipe;
    });
    if (same == scenarios.end()) {
      scenarios.push_back(std::move(scenario));
    } else {
      same->devices.push_back(device);
    }
  }
  return scenarios;
}

}  // namespace onnx_mem
