#include "analyzer/shapes/flatten.h"

#include <algorithm>
#include <unordered_map>

#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

bool is_alias(const Node& node) { return node.op == "Alias" && !node.unchecked; }

class Flattener {
 public:
  explicit Flattener(Graph& graph) : graph_(&graph) {}

  void run() {
    const auto is_replaced = [](const Node& node) { return is_alias(node) || node.live_body >= 0; };
    if (std::ranges::any_of(graph_->nodes, is_replaced)) {
      std::vector<Node> nodes = std::exchange(graph_->nodes, {});
      append(nodes);
      rename(graph_->outputs);
    }
    int position = 0;
    for (Node& node : graph_->nodes) {
      if (!node.bodies.empty())
        node.outputs.push_back(
            graph_->add(byte_block(node.name.suffixed(" (body)"), node.body_peak, Role::Activation)));
      if (node.op.starts_with("ai.onnx.ml.")) hold_attributes(node);
      // Passes rely on the operands and ranks of the operators that they know by a plain name.
      if (node.unchecked && !contains(node.op, ".")) node.op += " (stated)";
      node.bodies.clear();
      node.position = std::exchange(position, position + 2);
    }
  }

 private:
  void rename(TensorIds& ids) const {
    for (TensorId& id : ids) {
      if (const auto found = renamed_.find(id); found != renamed_.end()) id = found->second;
    }
  }

  void alias(const TensorIds& names, TensorIds values) {
    rename(values);
    for (std::size_t slot = 0; slot < names.size(); ++slot) {
      if (names[slot] != TensorId::None) renamed_[names[slot]] = values[slot];
    }
  }

  void append(std::vector<Node>& nodes) {
    for (Node& node : nodes) {
      if (is_alias(node)) {
        alias(node.outputs, node.inputs);
      } else if (node.live_body >= 0) {
        append(node.bodies[node.live_body].nodes);
        alias(node.outputs, node.bodies[node.live_body].outputs);
      } else {
        rename(node.inputs);
        rename(node.held);
        graph_->nodes.push_back(std::move(node));
      }
    }
  }

  // Tree ensembles and their kin keep their weights in attributes.
  void hold_attributes(Node& node) {
    Bytes bytes = 0;
    for (const auto& [name, value] : node.attributes.entries()) {
      if (const auto* list = std::get_if<Ints>(&value)) bytes += size_of(DType::Int64, Shape{std::ssize(*list)});
      if (const auto* list = std::get_if<Floats>(&value)) bytes += size_of(DType::Float32, Shape{std::ssize(*list)});
      if (const auto* tensor = std::get_if<TensorType>(&value)) bytes += tensor->bytes();
    }
    node.held.push_back(graph_->add(byte_block(node.name.suffixed(" (attributes)"), bytes, Role::Weight)));
  }

  Graph* graph_;
  std::unordered_map<TensorId, TensorId> renamed_;
};

}  // namespace

void flatten(Graph& graph) { Flattener(graph).run(); }

}  // namespace onnx_mem
