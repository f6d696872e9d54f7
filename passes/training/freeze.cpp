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
    node.for_each_read([&](TensorId id) { any = any || learns[index_of(id)]; });
    any = any && derivative_of(node).gradient != Gradient::None;
    node.for_each_output([&](TensorId id) { learns[index_of(id)] = any && is_float(graph[id].dtype); });
  }
  return learns;
}

std::string why_untrainable(const Graph& recovered) {
  for (const Node& node : recovered.nodes) {
    if (node.op.starts_with("ai.onnx.ml.")) return fmt::format("{} is not trained by gradients", node.op.substr(11));
    if (contains_any(node.op, {"Quantize", "QLinear", "Integer", "NBits", "Bnb4", ".Q"}))
      return fmt::format("it is quantized ({})", node.op);
    if (node.op.starts_with("com.microsoft.")) return fmt::format("it was optimized for inference ({})", node.op);
    if (is_control_flow(node.op) && std::ranges::any_of(node.outputs, [&](TensorId id) {
          return id != TensorId::None && is_float(recovered[id].dtype);
        })) {
      return fmt::format("the gradient of {} is not modelled", describe(node));
    }
  }
  if (count_parameters(recovered) == 0) return "it has no parameters";
  const std::vector<bool> learns = carries_gradient(recovered);
  const bool reached = std::ranges::any_of(recovered.outputs, [&](TensorId id) { return learns[index_of(id)]; });
  return reached ? "" : "no output has a gradient; export it without its final ArgMax or threshold";
}

Graph freeze(Graph graph, const Strings& frozen, const Strings& trainable) {
  if (frozen.empty() && trainable.empty()) return graph;
  // Most exported weights have lost their names, so a weight goes by the module that first reads it as well.
  const Wiring wiring(graph);
  std::vector<std::pair<TensorId, Strings>> parameters;
  for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
    const auto id = static_cast<TensorId>(index);
    if (!graph[id].requires_grad || wiring.readers(id).empty()) continue;
    parameters.push_back(
        {id, {graph[id].name.text(), graph.module(graph.nodes[wiring.readers(id).front()].module).path}});
    if (frozen.empty()) graph[id].requires_grad = false;
  }
  for (const bool trains : {false, true}) {
    for (const std::string& pattern : trains ? trainable : frozen) {
      bool matched = false;
      for (const auto& [id, paths] : parameters) {
        if (std::ranges::none_of(paths, [&](const std::string& path) { return path_matches(pattern, path); })) continue;
        graph[id].requires_grad = trains;
        matched = true;
      }
      if (matched) continue;
      const Strings modules = outer_modules(graph);
      throw Error(
          fmt::format("--{} {} matches no module that has parameters", trains ? "trainable" : "freeze", pattern),
          modules.empty() ? "the model names no modules; match its weights' names"
                          : fmt::format("{}the outer modules are {}", suggestion(pattern, modules), listing(modules)));
    }
  }
  if (count_parameters(graph) == 0) throw Error("every parameter is frozen", "name what still trains with --trainable");
  return graph;
}

}  // namespace onnx_mem
