#include "passes/serving.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

// Inputs 3 and 4 are the past keys and values, and outputs 1 and 2 those with the new ones. The caller makes one buffer
// for both, at the full length.
void share_past_and_present(Graph& graph) {
  for (const Node& node : graph.nodes) {
    for (std::size_t slot = 1; slot <= 2 && node.op == OpId::OrtGroupQueryAttention; ++slot) {
      const TensorId past = node.input(slot + 2);
      if (past == TensorId::None || node.output(slot) == TensorId::None || graph[past].origin != Origin::Input)
        continue;
      graph[past].shape = graph[node.outputs[slot]].shape;
      graph[node.outputs[slot]].view_of = past;
    }
  }
}

// Grouped heads are cached before they are repeated.
TensorId before_repeating(const Graph& graph, const Wiring& wiring, TensorId id) {
  for (TensorId earlier = id; wiring.producer(earlier) >= 0;) {
    const Node& node = graph.nodes[wiring.producer(earlier)];
    if (!is_reshaping(node.op) && !one_of(node.op, {OpId::Expand, OpId::Copy, OpId::Cast})) break;
    earlier = node.inputs[0];
    if (graph[earlier].count() < graph[id].count()) return earlier;
  }
  return id;
}

// The ids that generation adds to, where the model has an encoder too. A recording makes them from its labels.
TensorId decoder_ids(const Graph& graph) {
  TensorId first = TensorId::None;
  for (const TensorId id : graph.inputs) {
    if (!is_integer(graph[id].dtype) || graph[id].rank() != 2) continue;
    if (one_of(graph[id].name.text(), {"decoder_input_ids", "labels"})) return id;
    if (first == TensorId::None) first = id;
  }
  return first;
}

// Whether each tensor is computed from `source`. Without one, all are.
std::vector<bool> computed_from(const Graph& graph, TensorId source) {
  std::vector<bool> follows(graph.tensors.size(), source == TensorId::None);
  if (source == TensorId::None) return follows;
  follows[index_of(source)] = true;
  for (const Node& node : graph.nodes) {
    const bool reads =
        std::ranges::any_of(node.inputs, [&](TensorId id) { return id != TensorId::None && follows[index_of(id)]; });
    node.for_each_output([&](TensorId id) { follows[index_of(id)] = reads; });
  }
  return follows;
}

struct Cached {
  TensorIds growing;  // with each token
  TensorIds fixed;    // cross-attention's, which is made once from the encoder's result
  std::int64_t tokens = 0;
};

Cached find_cache(const Graph& graph) {
  Cached cache;
  for (const TensorId id : graph.outputs) {
    if (graph[id].rank() == 4) (contains(graph[id].name.text(), "encoder") ? cache.fixed : cache.growing).push_back(id);
  }
  if (!cache.growing.empty()) return cache;
  const TensorId ids = decoder_ids(graph);
  const std::vector<bool> is_decoded = computed_from(graph, ids);
  const Wiring wiring(graph);
  for (const Node& node : graph.nodes) {
    if (node.op != OpId::Attention || !is_decoded[index_of(node.inputs[0])]) continue;
    for (const TensorId id : {node.inputs[1], node.inputs[2]})
      (is_decoded[index_of(id)] ? cache.growing : cache.fixed).push_back(before_repeating(graph, wiring, id));
  }
  if (ids != TensorId::None) cache.tokens = graph[ids].count();
  return cache;
}

}  // namespace

Pass keep_cache(bool in_place) {
  return {"cache", "final types", "every key and value among the outputs", [in_place](Graph& graph) {
            const Cached cache = find_cache(graph);
            if (cache.growing.empty()) {
              throw Error(
                  "the model neither returns a cache nor has fused attention, so there is nothing to serve from",
                  fmt::format("export it with its cache, or add {}", how_to_choose(Reading::FusedAttention)));
            }
            if (in_place) share_past_and_present(graph);
            for (const TensorId id : cache.growing) graph.cached += graph[id].bytes();
            graph.cached_tokens = cache.tokens;
            for (const TensorIds& part : {cache.growing, cache.fixed})
              graph.outputs.insert(graph.outputs.end(), part.begin(), part.end());
            graph.facts.record(Basis::Guess, "serving counts the logits of every token, as the file computes them");
          }};
}

}  // namespace onnx_mem
