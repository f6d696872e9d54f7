// Dynamo writes chunk, split and unbind as a sequence and one SequenceAt for each part. In PyTorch the parts are views.
#include <algorithm>

#include "analyzer/ir/rewriter.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

bool takes_known_part(const Graph& graph, const Node& node) {
  return node.op == OpId::SequenceAt && node.input(1) != TensorId::None && graph[node.inputs[1]].values;
}

void recover(Graph& graph) {
  if (std::ranges::count(graph.nodes, OpId::SplitToSequence, &Node::op) == 0) return;
  const Wiring wiring(graph);
  for (Node& split : graph.nodes) {
    if (split.op != OpId::SplitToSequence || split.output(0) == TensorId::None) continue;
    const auto readers = wiring.readers(split.outputs[0]);
    const auto is_part = [&](int step) { return takes_known_part(graph, graph.nodes[step]); };
    if (readers.empty() || wiring.is_output(split.outputs[0]) || !std::ranges::all_of(readers, is_part)) continue;
    const TensorId whole = split.inputs[0];
    graph[split.outputs[0]].listed = false;
    if (graph[graph.nodes[readers.front()].outputs[0]].rank() < graph[whole].rank()) {
      for (const int step : readers) {
        Node& part = graph.nodes[step];
        Rewriter::replace(part, OpId::Gather, {whole, part.inputs[1]});
        part.attributes.set("axis", split.attributes.integer("axis"));
      }
      Rewriter::remove(split);
      continue;
    }
    split.op = OpId::Split;
    split.inputs = {whole};
    split.outputs.clear();
    for (const int step : readers) {
      split.outputs.push_back(graph.nodes[step].outputs[0]);
      Rewriter::remove(graph.nodes[step]);
    }
  }
  Rewriter(graph).sweep();
}

}  // namespace

Pass recover_splits() {
  return {"splits", "a sized graph", "a Split wherever a sequence is only taken apart again", recover};
}

}  // namespace onnx_mem
