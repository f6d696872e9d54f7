#pragma once

#include <utility>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// The ways in which a pass changes a graph's nodes.
class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(&graph) {}

  // Builds the list of nodes anew. `visit(node, step)` gets each old node, and emits whatever takes its place.
  template <typename Visit>
  void rebuild(Visit visit) {
    std::vector<Node> old = std::exchange(graph_->nodes, {});
    graph_->nodes.reserve(old.size() + (old.size() / 4));
    for (int step = 0; step < std::ssize(old); ++step) visit(old[step], step);
  }
  void emit(Node&& node) { graph_->nodes.push_back(std::move(node)); }
  // Emits a node that writes a new tensor, and returns that. It has the name, module and place of `owner`.
  TensorId emit(const Node& owner, OpId op, TensorIds inputs, Tensor result);
  // Emits `node`, then `follower` on its first result. The follower takes over that tensor, so its readers stay as
  // they are; `node` writes a new one, named with `suffix`.
  void emit_pair(Node node, Node follower, const char* suffix);

  // These two leave every step where it is, so that a Wiring stays valid until the sweep.
  static void replace(Node& node, OpId op, TensorIds inputs);  // the last node of a pattern becomes the whole of it
  static void remove(Node& node) { node.op = OpId::Removed; }
  void sweep();       // drops the removed nodes
  void sweep_dead();  // and those that no output needs

 private:
  Graph* graph_;
};

// A node for `op` that a pass puts beside `owner`.
Node node_beside(const Node& owner, OpId op, TensorIds inputs, TensorIds outputs);
// A result of the same type and role as `source`, which the file does not have.
Tensor derived_from(const Tensor& source, const char* suffix);

}  // namespace onnx_mem
