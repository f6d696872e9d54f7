#include "analyzer/ir/text.h"
#include "passes/recover/habits.h"

namespace onnx_mem {
namespace {

// Its optimizer rebuilds the layer without metadata or, in newer versions, with that of the norm. It also rebuilds a
// layer to drop a bias of zeros, which is what an untrained norm folds to. Then the result's name tells: a BatchNorm
// returns a tuple, from which `getitem` takes it.
bool shows_folded_norm(const Graph& graph, const Node& layer) {
  if (contains(layer.source_op.view(), "batch_norm")) return true;
  if (!layer.source_op.empty()) return false;
  const bool is_biased_convolution = is_convolution(layer.op) && layer.input(2) != TensorId::None;
  return is_biased_convolution || graph[layer.outputs[0]].name.text().starts_with("getitem");
}

}  // namespace

Habits dynamo_habits() { return {.from_pytorch = true, .shows_folded_norm = shows_folded_norm}; }

}  // namespace onnx_mem
