// Tensors that Python variables keep alive after their last reader.
#include <set>

#include <algorithm>
#include "passes/modules.h"
#include "runtimes/pytorch/eager.h"

namespace onnx_mem {
namespace {

// Judged: a pair to concatenate is usually written inside the call and dies at once; a longer list has a variable.
constexpr std::size_t kLongestInlineList = 2;

// The caller of a module holds its arguments until it returns, and so does the module a list that it has gathered.
void hold_arguments(Graph& graph) {
  const std::vector<Call> calls = find_calls(graph);
  if (calls.empty()) return;
  const Wiring wiring(graph);
  for (const Call& call : calls) {
    std::set<TensorId> arguments;
    for (int step = call.first; step <= call.last; ++step) {
      const Node& node = graph.nodes[step];
      const bool is_list =
          node.op == OpId::Concat && node.inputs.size() > kLongestInlineList && node.module == call.module;
      for (const TensorId id : node.inputs) {
        if (id == TensorId::None || wiring.producer(id) < 0 || wiring.readers(id).back() >= call.last) continue;
        if (wiring.producer(id) < call.first || is_list) arguments.insert(id);
      }
    }
    TensorIds& held = graph.nodes[call.last].held;
    held.insert(held.end(), arguments.begin(), arguments.end());
  }
}

void hold_as_recorded(Graph& graph) {
  const Wiring wiring(graph);
  for (Node& node : graph.nodes) {
    if (!node.hints) continue;
    // A variable's operator is gone where the user has asked for attention to be fused.
    std::ranges::copy_if(node.hints->variables, std::back_inserter(node.held),
                         [&](TensorId id) { return wiring.producer(id) >= 0; });
  }
}

}  // namespace

Pass hold_variables() {
  return {"variables", "the final forward nodes",
          "arguments that live until their call returns, and inputs that outlive the step", [](Graph& graph) {
            if (graph.is_recording()) {
              hold_as_recorded(graph);
            } else {
              hold_arguments(graph);
            }
            graph.outputs.insert(graph.outputs.end(), graph.inputs.begin(), graph.inputs.end());
          }};
}

}  // namespace onnx_mem
