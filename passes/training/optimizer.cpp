#include "passes/training/optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace onnx_mem {
namespace {

// bitsandbytes keeps smaller tensors in float32, and one float32 scale for each block.
constexpr std::int64_t kSmallestQuantized = 4096;
constexpr std::int64_t kQuantizedBlock = 256;

struct State {
  const char* suffix;
  DType dtype;
  Shape shape;
};

ShortList<State> state_of(const Tensor& parameter, Optimizer optimizer, bool is_embedding) {
  const auto full = [&](const char* suffix) { return State{suffix, parameter.dtype, parameter.shape}; };
  switch (optimizer) {
    case Optimizer::AdamW:
    case Optimizer::FusedAdamW:
    case Optimizer::Adam:
      return {full(" (exp_avg)"), full(" (exp_avg_sq)")};
    case Optimizer::Momentum:
      return {full(" (momentum)")};
    case Optimizer::RmsProp:
      return {full(" (square_avg)")};
    case Optimizer::Adafactor: {
      if (parameter.rank() < 2) return {full(" (variance)")};
      ShortList<State> factors{full(" (row_var)"), full(" (col_var)")};
      factors[0].shape.back() = 1;
      factors[1].shape[parameter.shape.size() - 2] = 1;
      return factors;
    }
    case Optimizer::Adam8Bit:
    case Optimizer::Adam8BitAll:
      if (parameter.count() < kSmallestQuantized || (is_embedding && optimizer == Optimizer::Adam8Bit))
        return {{" (state)", DType::Float32, {2, parameter.count()}}};
      return {{" (state)", DType::UInt8, {2, parameter.count()}},
              {" (scales)", DType::Float32, {2, ceil_div(parameter.count(), kQuantizedBlock)}}};
    case Optimizer::Sgd:
      break;
  }
  return {};
}

std::set<TensorId> embedding_tables(const Graph& graph) {
  std::set<TensorId> tables;
  for (const Node& node : graph.nodes) {
    if (node.op == OpId::Gather && graph[node.inputs[0]].stored()) tables.insert(node.inputs[0]);
  }
  return tables;
}

// On CUDA these optimizers work on all parameters at once, so a temporary of each exists at the same time.
const char* temporary_of(const StepOptions& options) {
  if (is_adam(options.optimizer) || options.optimizer == Optimizer::RmsProp) return " (square root)";
  const bool is_sgd = options.optimizer == Optimizer::Sgd || options.optimizer == Optimizer::Momentum;
  return is_sgd && options.weight_decay ? " (decayed gradient)" : nullptr;
}

void record_choices(Facts& facts, const StepOptions& options, bool has_embeddings) {
  std::string statement = fmt::format("optimizer {}", word_of(options.optimizer));
  if (options.optimizer == Optimizer::Adam8Bit && has_embeddings) {
    statement += fmt::format(", with embeddings' state in 32 bits as in transformers; {} {} if not",
                             setting::kOptimizer, word_of(Optimizer::Adam8BitAll));
  }
  if ((options.optimizer == Optimizer::Sgd || options.optimizer == Optimizer::Momentum) && options.weight_decay)
    statement += fmt::format(", with weight decay, which copies the gradients; {} if not", setting::kNoWeightDecay);
  facts.record(Basis::Guess, std::move(statement));
}

}  // namespace

void add_optimizer(Graph& graph, const TensorIds& parameters, const TensorIds& gradients, const StepOptions& options) {
  const auto make = [&](TensorId parameter, const State& state, Role role) {
    Tensor tensor;
    tensor.name = graph[parameter].name.suffixed(state.suffix);
    tensor.dtype = state.dtype;
    tensor.shape = state.shape;
    tensor.role = role;
    tensor.layout = graph[parameter].layout;
    return graph.add(std::move(tensor));
  };
  const auto copy = [&](TensorId id, const char* suffix, Role role) {
    return make(id, {suffix, graph[id].dtype, graph[id].shape}, role);
  };
  const std::set<TensorId> embeddings = embedding_tables(graph);
  record_choices(graph.facts, options, !embeddings.empty());
  Node step{.op = OpId::Step, .name = "optimizer.step", .phase = Phase::Optimizer, .inputs = gradients};
  for (const TensorId id : parameters) {
    for (const State& state : state_of(graph[id], options.optimizer, embeddings.contains(id)))
      step.held.push_back(make(id, state, Role::Optimizer));
    if (options.data_parallel && options.notebook_cards == 0)
      step.held.push_back(copy(id, " (all-reduce bucket)", Role::Gradient));
    if (const char* suffix = temporary_of(options)) step.outputs.push_back(copy(id, suffix, Role::Optimizer));
  }
  if (options.optimizer == Optimizer::Adafactor) {
    // One parameter at a time, with the last one's update still bound to its variable.
    TensorIds previous;
    for (const TensorId id : parameters) {
      graph.nodes.push_back({.op = OpId::Step,
                             .name = step.name,
                             .phase = Phase::Optimizer,
                             .outputs = {copy(id, " (update)", Role::Optimizer)},
                             .held = previous});
      previous = graph.nodes.back().outputs;
    }
  }
  if (options.ema) {
    const Wiring wiring(graph);
    for (std::size_t index = 0, count = graph.tensors.size(); index < count; ++index) {
      const auto id = static_cast<TensorId>(index);
      if (graph[id].origin == Origin::Initializer && !wiring.readers(id).empty())
        step.held.push_back(copy(id, " (EMA)", Role::Optimizer));
    }
  }
  graph.nodes.push_back(std::move(step));
}

}  // namespace onnx_mem
