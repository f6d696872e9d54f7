#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "passes/modules.h"
#include "passes/recover/recover.h"
#include "passes/training/derivatives.h"
#include "passes/training/training.h"

namespace onnx_mem {

std::vector<bool> carries_gradient(const Graph& graph) {
  std::vector<bool> learns(graph.tensors.size());
  for (std::size_t index = 0; index < learns.size(); ++index) learns[index] = graph.tensors[index].requires_grad;
  for (const Node& node : graph.nodes) {
    bool any = false;
    for (const TensorId id : node.inputs) any = any || (id != TensorId::None && learns[index_of(id)]);
    any = any && derivative_of(node).gradient != Gradient::None;
    node.for_each_output([&](TensorId id) { learns[index_of(id)] = any && is_differentiable(graph[id].dtype); });
  }
  return learns;
}

namespace {

bool quantizes_only_weights(const Graph& graph, const Node& node) {
  return one_of(node.op, {OpId::OrtMatMulNBits, OpId::OrtMatMulBnb4}) ||
         (node.op == OpId::DequantizeLinear && graph[node.inputs[0]].stored());
}

}  // namespace

std::string why_untrainable(const Graph& recovered, const Training& training) {
  const bool has_adapters = training.adapters.rank > 0;
  // Adapters may also be the file's own, which the user names.
  const bool leaves_base_alone = has_adapters || (!training.groups.empty() && training.groups.front().trains);
  for (const Node& node : recovered.nodes) {
    const OpId op = node.op == OpId::Stated ? node.underlying : node.op;
    if (is_in(op, family::kClassical)) {
      const std::string name = operator_name(node);
      return fmt::format("{} is not trained by gradients", name.substr(name.rfind('.') + 1));
    }
    if (leaves_base_alone && quantizes_only_weights(recovered, node)) continue;
    if (is_in(op, family::kQuantized)) return fmt::format("it is quantized ({})", operator_name(node));
    if (is_in(op, family::kOptimized)) return fmt::format("it was optimized for inference ({})", operator_name(node));
    const auto is_floating = [&](TensorId id) { return id != TensorId::None && is_float(recovered[id].dtype); };
    if (is_control_flow(op) && std::ranges::any_of(node.outputs, is_floating))
      return fmt::format("the gradient of {} is not modelled", describe(node));
  }
  if (has_adapters) return "";
  const std::vector<bool> learns = carries_gradient(recovered);
  if (std::ranges::any_of(recovered.outputs, [&](TensorId id) { return learns[index_of(id)]; })) return "";
  if (count_parameters(recovered) == 0) return "it has no parameters";
  if (std::ranges::any_of(recovered.tensors, &Tensor::frozen)) return "";  // the recipe may thaw them
  return "no output has a gradient; export it without its final ArgMax or threshold";
}

namespace {

struct Weight {
  TensorId id;
  bool is_parameter;  // or else a buffer, going by its name
  bool trains;
};

class Groups {
 public:
  Groups(const Graph& graph, const Training& training) : graph_(&graph), wiring_(graph) {
    const bool has_adapters = training.adapters.rank > 0;
    const bool rest_trains = !has_adapters && (training.groups.empty() || !training.groups.front().trains);
    for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
      const auto id = static_cast<TensorId>(index);
      const Tensor& tensor = graph[id];
      if ((!tensor.requires_grad && !tensor.frozen && !tensor.may_train) || wiring_.readers(id).empty()) continue;
      const bool is_parameter = !tensor.may_train || training.buffers == BufferChoice::Train;
      weights_.push_back({id, is_parameter, is_parameter && rest_trains && !tensor.frozen});
    }
    for (const ParameterGroup& group : training.groups) {
      // A group that is to train, and holds nothing but buffers, can only mean that they are none.
      if (!apply(group, true) && !(group.trains && apply(group, false))) refuse(group);
    }
    if (!has_adapters && std::ranges::none_of(weights_, &Weight::trains))
      throw Error("every parameter is frozen", fmt::format("name what still trains with {}", setting::kTrainable));
  }

  [[nodiscard]] const std::vector<Weight>& weights() const { return weights_; }

 private:
  // Most exported weights have lost their names, so a weight goes by the module that first reads it as well.
  [[nodiscard]] bool matches(const ParameterGroup& group, TensorId id) const {
    const Node& reader = graph_->nodes[wiring_.readers(id).front()];
    return path_matches(group.match, (*graph_)[id].name.text()) ||
           path_matches(group.match, graph_->module(reader.module).path);
  }

  bool apply(const ParameterGroup& group, bool to_parameters) {
    bool matched = false;
    for (Weight& weight : weights_) {
      if (weight.is_parameter != to_parameters || !matches(group, weight.id)) continue;
      weight = {weight.id, true, group.trains};
      matched = true;
    }
    return matched;
  }

  [[noreturn]] void refuse(const ParameterGroup& group) const {
    const Strings modules = outer_modules(*graph_);
    throw Error(fmt::format("{} {} matches no module that has parameters",
                            group.trains ? setting::kTrainable : setting::kFreeze, group.match),
                modules.empty()
                    ? "the model names no modules; match its weights' names"
                    : fmt::format("{}the outer modules are {}", suggestion(group.match, modules), listing(modules)));
  }

  const Graph* graph_;
  Wiring wiring_;
  std::vector<Weight> weights_;
};

Known<std::vector<Weight>> find_trained(const Graph& graph, const Training& training) {
  std::vector<Weight> weights = Groups(graph, training).weights();
  Strings buffers;
  Bytes bytes = 0;
  for (const Weight& weight : weights) {
    if (weight.is_parameter) continue;
    buffers.push_back(fmt::format("`{}`", graph[weight.id].name));
    bytes = checked_add(bytes, graph[weight.id].bytes());
  }
  const bool trains_buffers =
      std::ranges::any_of(weights, [&](const Weight& each) { return graph[each.id].may_train; });
  if (buffers.empty())
    return {std::move(weights),
            {Basis::User, trains_buffers ? "weights that are named or used like buffers train" : ""}};
  return {std::move(weights),
          {Basis::Guess,
           fmt::format("named or used like buffers, and so not trained: {} ({}); the range covers {}, and "
                       "onnx_mem.export would settle it",
                       listing(buffers, 3), format_bytes(bytes), how_to_choose(Reading::TrainingBuffers)),
           Reading::TrainingBuffers, true}};
}

}  // namespace

ParameterCounts count_parameters(const Graph& recovered, const Training& training) {
  const Groups groups(recovered, training);
  ParameterCounts counts;
  for (const Weight& weight : groups.weights()) {
    if (weight.is_parameter) counts.all = checked_add(counts.all, recovered[weight.id].count());
    if (weight.trains) counts.trained += recovered[weight.id].count();
  }
  return counts;
}

Pass choose_trained(Training training) {
  return {"groups", "a recovered graph", "requires_grad on just the parameters that train, and frozen on the others",
          [training = std::move(training)](Graph& graph) {
            if (const std::string reason = why_untrainable(graph, training); !reason.empty()) {
              throw Error(fmt::format("the model cannot be trained as it is: {}", reason),
                          fmt::format("analyze the export that it was made from, or use {} inference", setting::kMode));
            }
            const auto trained = find_trained(graph, training);
            for (const Weight& weight : trained.adopt(graph.facts)) {
              graph[weight.id].requires_grad = weight.trains;
              graph[weight.id].frozen = weight.is_parameter && !weight.trains;
            }
          }};
}

}  // namespace onnx_mem
