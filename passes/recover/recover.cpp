#include "passes/recover/recover.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "passes/modules.h"
#include "passes/recover/matcher.h"

namespace onnx_mem {
namespace {

// Python computes with sizes as plain integers, which are no tensors.
void drop_shape_arithmetic(Graph& graph) {
  std::vector<bool> learned(graph.tensors.size());
  for (Node& node : graph.nodes) {
    bool from_parameter = false;
    node.for_each_read(
        [&](TensorId id) { from_parameter = from_parameter || learned[index_of(id)] || graph[id].requires_grad; });
    from_parameter = from_parameter && node.op != "Shape" && node.op != "Size";
    bool plain = !from_parameter;
    node.for_each_output([&](TensorId id) {
      learned[index_of(id)] = from_parameter;
      plain = plain && graph[id].values && graph[id].rank() <= 1;
    });
    if (!plain) continue;
    node.for_each_output([&](TensorId id) {
      graph[id].origin = Origin::ConstantNode;
      graph[id].role = Role::Weight;
    });
    node.op.clear();
  }
  remove_dead_nodes(graph);
}

// TorchScript spells out the statistics of a BatchNorm that has no running ones. The real kernel computes its own.
void drop_batch_statistics(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.op == "BatchNormalization" && node.input(3) != TensorId::None && !graph[node.inputs[3]].stored())
      node.inputs.resize(3);
  }
}

// In place, these keep their result for the gradient, which the next layer keeps anyway. Otherwise they keep both.
void mark_in_place_activations(Graph& graph, ActivationChoice choice) {
  const Matcher match(graph);
  std::int64_t assumed = 0;
  for (Node& node : graph.nodes) {
    if (!one_of(node.op, {"LeakyRelu", "Elu", "Selu", "Celu"}) || choice == ActivationChoice::Copy) continue;
    const Node* before = match.producer(node.inputs[0]);
    if (match.reader(before) != &node || (choice == ActivationChoice::Auto &&
                                          !one_of(before->op, {"BatchNormalization", "InstanceNormalization", "Add"})))
      continue;
    node.attributes.set("inplace", 1);
    ++assumed;
  }
  if (assumed > 0 && choice == ActivationChoice::Auto) graph.alternatives["activations"] = "copy";
  if (assumed > 0)
    graph.assume(
        fmt::format("{} (LeakyReLU, ELU) work in place; --activations copy if not", counted(assumed, "activation")));
}

}  // namespace

void add_dropout(Graph& graph, const Strings& patterns) {
  std::vector<bool> follows(graph.nodes.size());
  for (const std::string& pattern : patterns) {
    bool matched = false;
    for (const Call& call : find_calls(graph)) {
      if (glob_matches(pattern, graph.module(call.module).path)) matched = follows[call.last] = true;
    }
    for (std::size_t step = 0; step < graph.nodes.size(); ++step) {
      if (graph.nodes[step].op == pattern) matched = follows[step] = true;
    }
    if (!matched)
      throw Error(fmt::format("--dropout {} matches no module or operator", pattern),
                  fmt::format("the outer modules are {}", listing(outer_modules(graph))));
  }
  std::int64_t added = 0;
  std::size_t step = 0;
  for (Node& node : std::exchange(graph.nodes, {})) {
    graph.nodes.push_back(node);
    const TensorId result = Matcher::result(&node);
    if (!follows[step++] || result == TensorId::None || !is_float(graph[result].dtype)) continue;
    Tensor undropped = graph[result];
    undropped.name = undropped.name.suffixed(" (before dropout)");
    const TensorId input = graph.nodes.back().outputs[0] = graph.add(std::move(undropped));
    graph.nodes.push_back({.op = "Dropout",
                           .name = node.name.suffixed(" (dropout)"),
                           .module = node.module,
                           .position = node.position,
                           .inputs = {input},
                           .outputs = {result}});
    ++added;
  }
  if (added > 0) graph.assume(fmt::format("added {}", counted(added, "Dropout layer")));
}

Graph recover(Graph graph, const RecoverOptions& options) {
  mark_parameters(graph);
  drop_batch_statistics(graph);
  drop_shape_arithmetic(graph);
  recover_attention(graph, options.attention);
  const Exporter exporter = graph.file->exporter;
  const bool from_pytorch = exporter == Exporter::TorchScript || exporter == Exporter::Dynamo;
  fuse_layers(graph, from_pytorch);
  restore_batch_norm(graph, options.batchnorm);
  mark_in_place_activations(graph, options.activations);
  if (!options.dropout.empty()) add_dropout(graph, options.dropout);
  if (!from_pytorch)
    graph.assume("not a PyTorch export: counted as the same layers in PyTorch, with norms and activations fused");
  return graph;
}

}  // namespace onnx_mem
