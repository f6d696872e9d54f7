#include "passes/recover/recover.h"

#include "analyzer/ir/rewriter.h"

namespace onnx_mem {
namespace {

// Python computes with sizes as plain integers, which are no tensors.
void drop_shape_arithmetic(Graph& graph) {
  std::vector<bool> learned(graph.tensors.size());
  for (Node& node : graph.nodes) {
    bool from_parameter = false;
    node.for_each_read(
        [&](TensorId id) { from_parameter = from_parameter || learned[index_of(id)] || graph[id].requires_grad; });
    from_parameter = from_parameter && node.op != OpId::ShapeOf && node.op != OpId::Size;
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
    Rewriter::remove(node);
  }
  Rewriter(graph).sweep_dead();
}

// TorchScript spells out the statistics of a BatchNorm that has no running ones. The real kernel computes its own.
void drop_batch_statistics(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.op == OpId::BatchNormalization && node.input(3) != TensorId::None && !graph[node.inputs[3]].stored())
      node.inputs.resize(3);
  }
}

}  // namespace

Pass drop_python_arithmetic() {
  return {"arithmetic", "marked parameters", "no node that computes a size or a BatchNorm's statistics",
          [](Graph& graph) {
            drop_batch_statistics(graph);
            drop_shape_arithmetic(graph);
          }};
}

Passes recovery_passes(const Graph& shaped, const RecoverOptions& options) {
  // A recording needs no recovery, so only the user's own changes apply.
  if (shaped.is_recording())
    return {hold_unread_weights(), recover_attention(options.attention), add_dropout(options.dropout)};
  return {recover_splits(),
          mark_parameters(),
          drop_python_arithmetic(),
          recover_keras_layers(options.batchnorm),
          recover_attention(options.attention),
          fuse_layers(true),
          restore_batch_norm(options.batchnorm),
          restore_unit_scales(),
          mark_in_place_activations(options.activations),
          add_dropout(options.dropout)};
}

}  // namespace onnx_mem
