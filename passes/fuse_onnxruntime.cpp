#include <algorithm>
#include <map>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "analyzer/memory/liveness.h"
#include "analyzer/memory/reuse.h"
#include "passes/fuse.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

bool is_fusable_activation(std::string_view op) {
  return one_of(op, {"Relu", "Clip", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid"});
}

// Kernels that declare that they may write over their input.
bool may_overwrite(std::string_view op) {
  return is_fusable_activation(op) || one_of(op, {"Elu", "Selu", "Softplus", "HardSwish", "Dropout"});
}

// A convolution takes in a norm, a constant scale or bias, a residual sum, and then one activation.
void fuse_into_convolutions(Graph& graph) {
  const Matcher match(graph);
  for (Node& node : graph.nodes) {
    const bool constant_operand = one_of(node.op, {"Add", "Mul"}) && std::ranges::any_of(node.inputs, [&](TensorId id) {
                                    return graph[id].role == Role::Weight;
                                  });
    const bool folds = node.op == "BatchNormalization" || constant_operand;
    if ((!folds && node.op != "Add" && !is_fusable_activation(node.op)) || node.outputs.size() != 1) continue;
    for (std::size_t slot = 0; slot < (is_broadcasting(node.op) ? 2 : 1); ++slot) {
      Node* layer = match.producer(node.input(slot));
      const bool open =
          layer != nullptr && (layer->op == "Conv" || (is_unary(node.op) && one_of(layer->op, {"Conv+Add", "Gemm"})));
      if (!open || match.reader(layer) != &node || graph[layer->outputs[0]].shape != graph[node.outputs[0]].shape)
        continue;
      Node fused = *layer;
      if (!folds) fused.op = node.op == "Add" ? "Conv+Add" : "com.microsoft.Fused" + layer->op.substr(0, 4);
      if (!folds && node.op == "Add") fused.held.push_back(node.inputs[1 - slot]);
      fused.outputs = node.outputs;
      node = std::move(fused);
      break;
    }
  }
  remove_dead_nodes(graph);
}

// The planner hands a dead tensor's buffer to the next result of the same shape, and so holds it in between.
void reuse_same_shapes(Graph& graph) {
  const Buffers buffers = find_buffers(graph);
  const Wiring wiring(graph);
  std::vector<TensorId> owners;
  for (const Buffer& buffer : buffers) owners.push_back(buffer.owner);
  std::map<std::pair<int, Shape>, TensorIds> dead;
  for (const Event event : events_of(buffers)) {
    const TensorId id = buffers[event.buffer].owner;
    if (graph[id].origin == Origin::Input || wiring.is_output(id) || !graph[id].exact) continue;
    TensorIds& same = dead[{bits_of(graph[id].dtype), graph[id].shape}];
    if (!event.allocates) {
      same.push_back(owners[event.buffer]);
    } else if (!same.empty()) {
      graph[id].view_of = owners[event.buffer] = same.back();
      same.pop_back();
    }
  }
}

}  // namespace

Graph optimize_as_onnxruntime(Graph graph) {
  fuse_layers(graph, false);
  fuse_into_convolutions(graph);
  graph = share_buffers(fold_constants(std::move(graph)), may_overwrite);
  reuse_same_shapes(graph);
  return graph;
}

}  // namespace onnx_mem
