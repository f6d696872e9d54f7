#pragma once

#include "analyzer/shapes/op.h"

namespace onnx_mem {

// Sizes a graph's nodes one at a time, in place.
class Evaluator {
 public:
  Evaluator(Graph& graph, const SizeRequest& request) : graph_(&graph), request_(&request) {}

  [[nodiscard]] Op op(Node& node) const { return {*graph_, node, *request_}; }
  // An Error from here names the node.
  void evaluate(Node& node);
  // Evaluates a subgraph whose inputs are set, and returns the most bytes that it holds besides its outputs.
  Bytes evaluate(Body& body);

 private:
  void apply_rule(const Op& op);
  [[nodiscard]] std::string remedy_for_unknown(TensorId id) const;

  Graph* graph_;
  const SizeRequest* request_;
  std::int64_t body_work_ = 0;
};

// If, Loop, Scan and SequenceMap.
void size_control_flow(const Op& op, Evaluator& evaluator);

}  // namespace onnx_mem
