#include "analyzer/shapes/shaper.h"

#include <algorithm>
#include <set>

#include "analyzer/ir/text.h"
#include "analyzer/shapes/evaluator.h"
#include "analyzer/shapes/flatten.h"
#include "analyzer/shapes/recorded.h"
#include "analyzer/shapes/retarget/retarget.h"
#include "analyzer/shapes/script.h"

namespace onnx_mem {
namespace {

// Nodes that the search for a size that works may evaluate in each direction.
constexpr std::size_t kSearchWork = 60'000;

bool same_shapes(const BoundInputs& a, const BoundInputs& b) {
  return std::ranges::equal(a.types, b.types, {}, &TensorType::shape, &TensorType::shape);
}

bool batch_is_free(const Graph& model, const BoundInputs& inputs) {
  const InputAxis at = inputs.batch_axes.front();
  const auto& dims = model.file->declared.at(model.inputs[at.input]).dims;
  return !dims || !(*dims)[at.axis].extent;
}

// A name that matches nothing is a typing error, and would otherwise be ignored in silence.
void check_names(const Graph& model, const SizeRequest& request) {
  if (request.bounds.empty() && request.output_shapes.empty()) return;
  std::set<std::string> tensors;
  for (const Tensor& tensor : model.tensors) {
    if (tensor.origin == Origin::Computed) tensors.insert(tensor.name.text());
  }
  std::set<std::string> names = tensors;
  for (std::vector<const Body*> pending{&model}; !pending.empty();) {
    const Body* body = pending.back();
    pending.pop_back();
    for (const Node& node : body->nodes) {
      names.insert({node.name.text(), operator_name(node)});
      for (const Body& inner : node.bodies) pending.push_back(&inner);
    }
  }
  const auto require = [](const std::string& name, const std::set<std::string>& known, Setting option,
                          std::string_view wanted) {
    if (known.contains(name)) return;
    throw Error(fmt::format("{} names `{}`, which the model does not have", option, name),
                fmt::format("{}name {}", suggestion(name, {known.begin(), known.end()}), wanted));
  };
  for (const auto& [name, bound] : request.bounds)
    require(name, names, setting::kBound, "a node, its output or an operator");
  for (const NamedShape& given : request.output_shapes)
    require(given.name, tensors, setting::kShape, "a node's output");
}

// A constant Reshape target can move pixels into the batch axis and still run.
void note_changed_batch(Graph& graph, const BoundInputs& inputs) {
  const Tensor& output = graph[graph.outputs.front()];
  if (!inputs.batch() || output.shape.empty() || output.shape.front() == inputs.batch()) return;
  graph.facts.record(Basis::Evidence,
                     fmt::format("the batch is {}, but output `{}` is {}: a constant may hold the export's size",
                                 inputs.batch().value_or(0), output.name, output.shape));
}

}  // namespace

Graph Shaper::with_inputs(const BoundInputs& inputs) const {
  Graph graph = copy_with_room(*model_);
  for (std::size_t input = 0; input < graph.inputs.size(); ++input) {
    static_cast<TensorType&>(graph[graph.inputs[input]]) = inputs.types[input];
    graph[graph.inputs[input]].role = Role::Activation;
  }
  for (const std::size_t input : inputs.weights) {
    graph[graph.inputs[input]].origin = Origin::Initializer;
    graph[graph.inputs[input]].role = Role::Weight;
  }
  for (const TensorType& type : inputs.types) static_cast<void>(type.bytes());  // a declared size may overflow
  for (const std::string& note : inputs.notes) graph.facts.record(Basis::Guess, note);
  return graph;
}

Graph Shaper::as_written(const BoundInputs& inputs, const SizeRequest& request) const {
  Graph graph = with_inputs(inputs);
  Evaluator evaluator(graph, request);
  for (Node& node : graph.nodes) evaluator.evaluate(node);
  return graph;
}

// The model at the size that it was exported at, or nothing if it does not run there.
const Graph* Shaper::exported_at(const BoundInputs& inputs, const SizeRequest& request) {
  const auto shape_of = [&](TensorId id) { return (*exported_)[id].shape; };
  if (!exported_ || !std::ranges::equal(model_->inputs, inputs.types, {}, shape_of, &TensorType::shape)) {
    try {
      exported_ = std::make_shared<const Graph>(as_written(inputs, request));
    } catch (const Error&) {
      if (request.output_shapes.empty()) return nullptr;
      // The shapes were given for another size. The file may store its own.
      SizeRequest plain = request;
      plain.output_shapes.clear();
      return exported_at(inputs, plain);
    }
  }
  return exported_.get();
}

// Nothing is retargeted where the export's own size fails. If a constant is then in the way, that failure is the cause.
Graph Shaper::without_export(const BoundInputs& original, const BoundInputs& inputs, const SizeRequest& request) const {
  try {
    return as_written(inputs, request);
  } catch (const SizeError&) {
    static_cast<void>(as_written(original, request));
    throw;
  }
}

Graph Shaper::sized(const BoundInputs& inputs, const SizeRequest& request) {
  BoundInputs original = at_exported_size(*model_, inputs);
  const bool resized = !same_shapes(original, inputs);
  // A recording computes every size from the free dimensions of its inputs.
  const bool is_recording = model_->is_recording();
  if (request.strict || (is_recording && !resized)) {
    Graph graph = as_written(inputs, request);
    if (resized) note_changed_batch(graph, inputs);
    return graph;
  }
  // A file may call its batch free and still hold a 1 in its constants. So a free batch is compared with 1, too.
  const Graph* exported = nullptr;
  if (!is_recording && inputs.batch() > 1 && batch_is_free(*model_, inputs)) {
    BoundInputs single = original;
    for (const InputAxis at : single.batch_axes) single.types[at.input].shape[at.axis] = 1;
    if (std::ranges::none_of(single.batch_axes, [&](InputAxis at) { return single.types[at.input].values != nullptr; }))
      exported = exported_at(single, request);
  }
  if (exported == nullptr && resized) exported = exported_at(original, request);
  if (exported == nullptr) {
    // At the export's own size the result is kept, as every other size is compared with it.
    if (resized) return without_export(original, inputs, request);
    exported_ = std::make_shared<const Graph>(as_written(inputs, request));
    return *exported_;
  }
  if (!resized) {
    // If the file runs as it is and its outputs follow the batch, its batch really is free.
    try {
      Graph graph = as_written(inputs, request);
      if (batch_reaches_outputs(*exported, graph)) return graph;
    } catch (const SizeError&) {  // NOLINT(bugprone-empty-catch): retargeting answers instead
    }
  }
  return retarget(*exported, [&] { return with_inputs(inputs); }, inputs, request);
}

Graph Shaper::sized_recording(BoundInputs inputs, const SizeRequest& request) {
  const std::int64_t batch = inputs.batch().value_or(1);
  const std::int64_t recorded = request.strict ? batch : at_exported_size(*model_, inputs).batch().value_or(1);
  for (const InputAxis at : inputs.batch_axes) inputs.types[at.input].shape[at.axis] = recorded;
  for (std::size_t input = 0; input < inputs.types.size(); ++input) {
    // A vector with one number for each sample has no batch axis, but may have been given at the new batch.
    const auto& declared = model_->file->declared.at(model_->inputs[input]).dims;
    const bool is_by_sample = declared && declared->size() == 1 && declared->front().extent == recorded;
    if (is_by_sample && inputs.types[input].shape == Shape{batch}) inputs.types[input].shape = {recorded};
  }
  Graph graph = sized(inputs, request);
  lower_recording(graph);
  if (recorded != batch) stretch_to_batch(graph, recorded, batch);
  return graph;
}

Graph Shaper::at(const SizeRequest& request) {
  if (model_->file->script) return graph_of_script(*model_, request);
  check_names(*model_, request);
  const BoundInputs inputs = bind_inputs(*model_, request);
  Graph graph = model_->is_recording() ? sized_recording(inputs, request) : sized(inputs, request);
  erase_where(graph.inputs, [&](TensorId id) { return graph[id].origin == Origin::Initializer; });
  flatten(graph);
  return graph;
}

bool Shaper::works(const SizeRequest& request) {
  try {
    sized(bind_inputs(*model_, request), request);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string Shaper::sizes_that_work(const SizeRequest& request) {
  const BoundInputs inputs = bind_inputs(*model_, request);
  const BoundInputs original = at_exported_size(*model_, inputs);
  if (request.strict) {
    SizeRequest lenient = request;
    lenient.strict = false;
    if (works(lenient))
      return fmt::format("leave out {}, and the constants are retargeted to this size", setting::kStrict);
  }
  SizeRequest other = request;
  if (inputs.batch() > 1) {
    other.batch = original.batch() == inputs.batch() ? 1 : original.batch();
    if (works(other)) {
      return fmt::format("the file's batch is fixed at {0}; use {1} {0}, or export it again with a free batch",
                         other.batch.value_or(1), setting::kBatch);
    }
    other.batch = request.batch;
  }
  Strings found;
  const auto asked = inputs.resolution();
  for (const std::int64_t direction : {-1, 1}) {
    // Architectures want multiples of something, so each stride is tried from the finest up.
    std::size_t work = 0;
    for (const std::int64_t stride : {2, 4, 7, 8, 14, 16, 32, 64, 128, 224, 256}) {
      work += model_->nodes.size();
      if (!asked || work > kSearchWork) break;
      const auto moved = [&](std::int64_t side) {
        return direction > 0 ? round_up(side, stride) : side / stride * stride;
      };
      other.resolution = {moved(asked->height), moved(asked->width), moved(asked->depth)};
      if (other.resolution->height == 0 || other.resolution->width == 0 || !works(other)) continue;
      found.push_back(fmt::format("{} {}", setting::kResolution, other.resolution->sides()));
      break;
    }
  }
  if (!found.empty()) return fmt::format("the nearest sizes found to work: {}", listing(found));
  if (same_shapes(original, inputs)) return "check the input's size against the model's";
  return fmt::format("the model was exported at {}; analyze that size, or export it again at this one",
                     original.types.front().shape);
}

Graph Shaper::at_or_explain(const SizeRequest& request) {
  try {
    return at(request);
  } catch (const SizeError& error) {
    throw SizeError(error.what(), sizes_that_work(request));
  }
}

}  // namespace onnx_mem
