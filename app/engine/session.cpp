#include "app/engine/session.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/load/load.h"
#include "analyzer/shapes/script.h"
#include "app/engine/script_request.h"
#include "passes/merge.h"
#include "passes/recover/habits.h"
#include "passes/recover/recover.h"
#include "passes/training/training.h"

namespace onnx_mem {
namespace {

// The requested batch, the two that the others are solved from, and one more.
constexpr std::size_t kCachedBatches = 4;

// Where the passes after a stage begin.
Passes::const_iterator end_of(const Passes& passes, Stage stage) {
  return std::ranges::upper_bound(passes, stage, {}, &Pass::stage);
}

}  // namespace

Session::Session(const Sources& sources, SizeRequest size, Reopen reopen) : reopen_(std::move(reopen)) {
  load(sources);
  resize(std::move(size));
}

void Session::load(const Sources& sources) {
  name_.clear();
  members_.clear();
  for (const auto& source : sources) {
    name_ += (name_.empty() ? "" : " + ") + source->name();
    try {
      members_.push_back({std::make_shared<const Graph>(load_model(*source))});
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", source->name(), error.what()), error.help());
    }
    if (sources.size() > 1 && members_.back().model->file->script)
      throw Error(fmt::format("{} is a whole program, and cannot be part of an ensemble", source->name()),
                  "use `onnx-mem compare`");
  }
}

Session::Session(std::string name, Graph model, SizeRequest size) : name_(std::move(name)) {
  members_.push_back({std::make_shared<const Graph>(std::move(model))});
  resize(std::move(size));
}

void Session::resize(SizeRequest size) {
  inputs_ = script() != nullptr ? bind_script(*script(), size) : bind_inputs(*members_.front().model, size);
  if (const auto tokens = inputs_.tokens();
      tokens && reopen_ && pretrained() && !pretrained()->recorded_for.hold(*tokens)) {
    load(reopen_(size));
    inputs_ = bind_inputs(*members_.front().model, size);
  }
  native_precision_ = commonest_precision();
  size_ = std::move(size);
  store_ = std::make_shared<Store>();
  cache_.clear();
  forward_.reset();
}

std::shared_ptr<const Pretrained> Session::pretrained() const {
  return members_.size() == 1 ? members_.front().model->file->pretrained : nullptr;
}

Request Session::adapted(Request request) const {
  request.pretrained = pretrained();
  for (const auto& [precision, word] : kWords<Precision>) {
    if (word == native_precision_) request.native = precision;
  }
  // Its code is PyTorch's, so a TPU is shown only when it is asked for.
  if (request.pretrained && !request.devices_chosen && request.runtime == nullptr)
    std::erase_if(request.devices, [](const Device& device) { return device.tpu; });
  request.from_keras = habits_of(*members_.front().model).from_keras;
  if (!request.environment.compiled) request.environment.compiled = members_.front().model->file->compiled;
  return script() != nullptr ? adapted_to_script(std::move(request), *script()) : request;
}

bool Session::is_language_model() {
  if (!inputs_.sequence) return false;
  const Graph& graph = shaped(batch());
  return std::ranges::any_of(graph.outputs, [&](TensorId id) {
    return graph[id].rank() == 3 && graph[id].shape.back() >= kSmallestVocabulary;
  });
}

std::string Session::commonest_precision() const {
  std::map<DType, double> weights;
  for (const Member& member : members_) {
    for (const Tensor& tensor : member.model->tensors) {
      if (tensor.stored() && tensor.rank() > 1) weights[tensor.dtype] += static_cast<double>(tensor.bytes());
    }
  }
  if (weights.empty() && !inputs_.types.empty()) weights[inputs_.types.front().dtype] = 0;
  const auto most = std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; });
  const std::map<DType, std::string> names{
      {DType::Float32, "fp32"}, {DType::Float16, "fp16"}, {DType::BFloat16, "bf16"}};
  return most != weights.end() && names.contains(most->first) ? names.at(most->first) : "native";
}

Session::Recent& Session::recent(std::int64_t batch) {
  const auto found = std::ranges::find(cache_, batch, &Recent::batch);
  if (found != cache_.end()) {
    cache_.splice(cache_.begin(), cache_, found);
    return *found;
  }
  const std::scoped_lock lock(store_->mutex);
  std::shared_ptr<Sized> graphs = store_->sized[batch].lock();
  if (!graphs) store_->sized[batch] = graphs = std::make_shared<Sized>();
  if (cache_.size() == kCachedBatches) cache_.pop_back();
  cache_.push_front({batch, std::move(graphs)});
  return cache_.front();
}

Session::Sized& Session::sized(std::int64_t batch) {
  Sized& graphs = *recent(batch).sized;
  const std::scoped_lock lock(graphs.shaping);
  if (!graphs.members.empty()) return graphs;
  SizeRequest size = size_;
  if (batch != this->batch() || (members_.size() > 1 && inputs_.batch())) size.batch = batch;
  std::vector<Graph> members;
  members.reserve(members_.size());
  for (Member& member : members_)
    members.push_back(batch == this->batch() ? member.shaper.at_or_explain(size) : member.shaper.at(size));
  graphs.members = std::move(members);
  return graphs;
}

const Graph& Session::shaped(std::int64_t batch) {
  Sized& graphs = sized(batch);
  if (graphs.members.size() == 1) return graphs.members.front();
  const std::scoped_lock lock(graphs.shaping);
  if (!graphs.merged) graphs.merged = merge(graphs.members);
  return *graphs.merged;
}

const Graph& Session::recovered(std::int64_t batch, const RecoverOptions& options) {
  if (script() != nullptr) return shaped(batch);
  Sized& graphs = sized(batch);
  const std::scoped_lock lock(graphs.recovering);
  for (const auto& [known, graph] : graphs.recovered) {
    if (known == options) return graph;
  }
  std::vector<Graph> members;
  members.reserve(graphs.members.size());
  for (const Graph& member : graphs.members)
    members.push_back(run_passes(member, recovery_passes(member, options), verifies_));
  return graphs.recovered.emplace_back(options, merge(std::move(members))).second;
}

Graph Session::build_forward(std::int64_t batch, const Scenario& scenario, std::span<const Pass> passes) {
  const bool from_framework = scenario.runtime->capabilities().runs_framework;
  Graph graph = copy_with_room(from_framework ? recovered(batch, scenario.recipe.recovery) : shaped(batch));
  graph.sizer = scenario.runtime;
  return run_passes(std::move(graph), passes, verifies_);
}

Session::ForwardKey Session::key_of(std::int64_t batch, const Scenario& scenario) {
  ForwardKey key{batch, scenario.runtime, scenario.recipe, scenario.devices.front().id};
  key.recipe.plan.clear();
  return key;
}

const Graph& Session::forward(std::int64_t batch, const Scenario& scenario) {
  ForwardKey key = key_of(batch, scenario);
  if (forward_ && forward_->first == key) return *forward_->second;
  forward_.reset();
  const Passes passes = scenario.pipeline();
  Graph graph = build_forward(batch, scenario, {passes.begin(), end_of(passes, Stage::Forward)});
  return *forward_.emplace(std::move(key), std::make_shared<const Graph>(std::move(graph))).second;
}

Graph Session::build(std::int64_t batch, const Scenario& scenario, Stage last) {
  const Passes passes = scenario.pipeline();
  if (forward_ && forward_->first == key_of(batch, scenario))
    return run_passes(copy_for_step(*forward_->second, scenario.recipe.plan),
                      {end_of(passes, Stage::Forward), end_of(passes, last)}, verifies_);
  forward_.reset();
  return build_forward(batch, scenario, {passes.begin(), end_of(passes, last)});
}

}  // namespace onnx_mem
