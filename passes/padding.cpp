// The rules are those of masking_utils.py and integrations/sdpa_attention.py in transformers.
#include "passes/padding.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "analyzer/ir/pretrained.h"
#include "analyzer/ir/rewriter.h"

namespace onnx_mem {
namespace {

// Attention over the text that has no mask yet.
bool needs_mask(const Graph& graph, const Node& node, std::int64_t tokens) {
  if (node.op != OpId::Attention || node.input(3) != TensorId::None) return false;
  const Shape& keys = graph[node.inputs[1]].shape;
  return graph[node.inputs[0]].rank() == 4 && keys.size() == 4 && keys[2] == tokens;
}

void pad(Graph& graph, std::int64_t tokens) {
  std::map<Shape, TensorId> masks;  // all layers share one
  std::vector<Node> first_nodes;
  const Node first = graph.nodes.front();
  Rewriter rewriter(graph);
  rewriter.rebuild([&](Node& node, int) {
    if (needs_mask(graph, node, tokens)) {
      const Shape query = graph[node.inputs[0]].shape;
      const auto [mask, is_new] = masks.try_emplace({query[0], 1, query[2], tokens});
      if (is_new) {
        Tensor tensor;
        tensor.name = "the mask of the padding";
        tensor.dtype = DType::Bool;
        tensor.shape = mask->first;
        mask->second = graph.add(std::move(tensor));
        first_nodes.push_back(node_beside(first, OpId::ConstantOfShape, {}, {mask->second}));
      }
      // With a mask, grouped heads are repeated before the call.
      for (std::size_t slot = 1; slot <= 2; ++slot) {
        if (graph[node.inputs[slot]].shape[1] == query[1]) continue;
        Tensor repeated = derived_from(graph[node.inputs[slot]], " (repeated)");
        repeated.shape[1] = query[1];
        node.inputs[slot] = rewriter.emit(node, OpId::Copy, {node.inputs[slot]}, std::move(repeated));
      }
      node.inputs.resize(4, TensorId::None);
      node.inputs[3] = mask->second;
      node.attributes.set("is_causal", 0);
    }
    rewriter.emit(std::move(node));
  });
  graph.nodes.insert(graph.nodes.begin(), first_nodes.begin(), first_nodes.end());
}

void cover(Graph& graph, Batches batches) {
  if (!graph.file->pretrained || !graph.file->pretrained->takes_padding) return;
  const auto ids = std::ranges::find(graph.inputs, "input_ids", [&](TensorId id) { return graph[id].name.text(); });
  if (ids == graph.inputs.end() || graph[*ids].shape.empty()) return;
  const std::int64_t tokens = graph[*ids].shape.back();
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return needs_mask(graph, node, tokens); })) return;
  if (batches == Batches::Auto) {
    graph.facts.record(
        {Basis::Guess,
         fmt::format("no sequence is padded. The range covers padding; {} full if there is none", setting::kBatches),
         Reading::PaddedBatches, true});
    return;
  }
  graph.facts.record(Basis::User, batches == Batches::Padded ? "batches are padded, so attention has a mask"
                                                             : "no sequence is padded");
  if (batches == Batches::Padded) pad(graph, tokens);
}

}  // namespace

Pass cover_padding(Batches batches) {
  return {"padding", "recovered attention", "a mask for padded batches, or a fact that the range covers it",
          [batches](Graph& graph) { cover(graph, batches); }};
}

}  // namespace onnx_mem
