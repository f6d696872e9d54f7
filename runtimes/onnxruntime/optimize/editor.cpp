#include "runtimes/onnxruntime/optimize/editor.h"

#include <algorithm>

#include "analyzer/ir/rewriter.h"

namespace onnx_mem::ort {
namespace {

// The weights that the graph reads and no node computes, in the file's order.
TensorIds stored_weights(const Graph& graph) {
  std::vector<bool> wanted(graph.tensors.size());
  for (const Node& node : graph.nodes) node.for_each_read([&](TensorId id) { wanted[index_of(id)] = true; });
  for (const Node& node : graph.nodes) node.for_each_output([&](TensorId id) { wanted[index_of(id)] = false; });
  TensorIds stored;
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    if (wanted[index] && graph.tensors[index].role == Role::Weight) stored.push_back(static_cast<TensorId>(index));
  }
  return stored;
}

}  // namespace

Editor::Editor(Graph& graph, Provider provider, bool external_data)
    : graph_(&graph), provider_(provider), weights_(graph, stored_weights(graph), external_data) {
  links_.reserve(graph.tensors.capacity());
  links_.resize(graph.tensors.size());
  for (std::size_t index = 0; index < links_.size(); ++index)
    links_[index].axes.assign(graph.tensors[index].shape.size(), kFixed);
  for (const TensorId id : graph.outputs) {
    Links& output = links_[index_of(id)];
    if (!std::exchange(output.is_output, true)) ++output.uses;  // a graph may list a tensor twice
  }
  for (Node& node : std::exchange(graph.nodes, {})) add(std::move(node));
}

bool Editor::is_fixed(TensorId id) const {
  return std::ranges::all_of(axes(id), [](std::int64_t axis) { return axis == kFixed; });
}

bool Editor::is_known(TensorId id) const { return std::ranges::count(axes(id), kUnknown) == 0; }

bool Editor::same_shape(TensorId one, TensorId other) const {
  return (*this)[one].shape == (*this)[other].shape && axes(one) == axes(other) && is_known(one);
}

bool Editor::is_constant(TensorId id) const { return (*this)[id].role == Role::Weight && producer(id) == nullptr; }

const Values* Editor::values(TensorId id) const { return is_constant(id) ? (*this)[id].values.get() : nullptr; }

std::optional<double> Editor::scalar(TensorId id) const {
  const Values* found = values(id);
  return found != nullptr && found->size() == 1 ? std::optional(found->front()) : std::nullopt;
}

Vertices Editor::readers(TensorId id) {
  if (id == TensorId::None) return {};
  Vertices& list = links_[index_of(id)].readers;
  std::ranges::sort(list, {}, &Vertex::index);
  list.erase(std::unique(list.begin(), list.end()), list.end());
  erase_where(list, [&](const Vertex* node) {
    bool reads = false;
    node->for_each_read([&](TensorId read) { reads = reads || read == id; });
    return !reads;
  });
  return list;
}

Vertex* Editor::reader(const Node* node) {
  const TensorId id = result(node);
  return uses(id) == 1 && !is_output(id) ? readers(id).front() : nullptr;
}

TensorId Editor::derive(TensorId like, const char* suffix) {
  links_.push_back({.axes = axes(like)});
  return graph_->add(derived_from((*this)[like], suffix));
}

TensorId Editor::derive(TensorId like, const char* suffix, Shape shape, Axes axes) {
  const TensorId id = derive(like, suffix);
  (*graph_)[id].shape = std::move(shape);
  (*graph_)[id].values = nullptr;
  set_axes(id, std::move(axes));
  return id;
}

TensorId Editor::derive(TensorId like, const char* suffix, DType dtype) {
  const TensorId id = derive(like, suffix);
  (*graph_)[id].dtype = dtype;
  return id;
}

void Editor::link(Vertex& node, TensorId id) {
  if (id == TensorId::None) return;
  links_[index_of(id)].readers.push_back(&node);
  ++links_[index_of(id)].uses;
  is_ordered_ = false;
}

void Editor::unlink(TensorId id) {
  if (id != TensorId::None && --links_[index_of(id)].uses == 0) unused_.push_back(id);
  is_ordered_ = false;
}

Vertex& Editor::add(Node node) {
  Vertex& added = nodes_.emplace_back(Vertex{std::move(node), static_cast<int>(nodes_.size())});
  added.for_each_read([&](TensorId id) { link(added, id); });
  added.for_each_output([&](TensorId id) { links_[index_of(id)].producer = &added; });
  is_ordered_ = false;
  return added;
}

Vertex& Editor::add(const Node& beside, OpId op, TensorIds inputs, TensorIds outputs) {
  Node node = node_beside(beside, op, std::move(inputs), std::move(outputs));
  node.opset = beside.opset;
  return add(std::move(node));
}

Vertex& Editor::fuse(Vertex& last, const Node& like, OpId op, TensorIds inputs) {
  Node node = like;
  node.op = op;
  node.inputs = std::move(inputs);
  node.outputs = last.outputs;
  Vertex& fused = add(std::move(node));
  remove(last);
  return fused;
}

bool Editor::is_needed(const Node& node) const {
  return std::ranges::any_of(node.outputs, [&](TensorId id) { return uses(id) > 0; });
}

void Editor::remove(Vertex& node) {
  for (Vertices pending{&node}; !pending.empty();) {
    Vertex& next = *pending.back();
    pending.pop_back();
    next.for_each_output([&](TensorId id) {
      if (producer(id) == &next) links_[index_of(id)].producer = nullptr;
    });
    next.for_each_read([&](TensorId id) {
      unlink(id);
      if (uses(id) == 0 && producer(id) != nullptr && !is_needed(*producer(id))) pending.push_back(producer(id));
    });
    next.op = OpId::Removed;
    next.inputs = next.outputs = next.held = {};
  }
  is_ordered_ = false;
}

void Editor::prune(TensorId id) {
  if (Vertex* node = producer(id); node != nullptr && !is_needed(*node)) remove(*node);
}

void Editor::set_input(Vertex& node, std::size_t slot, TensorId id) {
  if (slot >= node.inputs.size()) node.inputs.resize(slot + 1, TensorId::None);
  link(node, id);
  const TensorId old = std::exchange(node.inputs[slot], id);
  unlink(old);
  prune(old);
}

void Editor::set_output(Vertex& node, std::size_t slot, TensorId id) {
  const TensorId old = std::exchange(node.outputs[slot], id);
  if (producer(old) == &node) links_[index_of(old)].producer = nullptr;
  links_[index_of(id)].producer = &node;
  is_ordered_ = false;
}

void Editor::hold(Vertex& node, TensorId id) {
  node.held.push_back(id);
  link(node, id);
}

void Editor::redirect(TensorId from, TensorId to) {
  for (Vertex* node : readers(from)) {
    for (TensorIds* list : {&node->inputs, &node->held}) {
      for (TensorId& id : *list) {
        if (id != from) continue;
        link(*node, to);
        unlink(std::exchange(id, to));
      }
    }
  }
}

bool Editor::bypass(Vertex& node, TensorId to) {
  if (to == TensorId::None || is_output(result(&node))) return false;
  redirect(result(&node), to);
  if (!is_needed(node)) remove(node);
  return true;
}

void Editor::release_unused() {
  for (const TensorId id : std::exchange(unused_, {})) {
    if (uses(id) == 0) weights_.release(id);
  }
}

// Graph::ReverseDFSFrom, as GraphViewer calls it.
const std::vector<Vertex*>& Editor::order() {
  if (is_ordered_) return order_;
  order_.clear();
  std::vector<std::pair<Vertex*, bool>> stack;  // true once its inputs are done
  for (Vertex& node : nodes_) {
    const auto is_read = [&](TensorId id) { return uses(id) > (is_output(id) ? 1 : 0); };
    if (node.op != OpId::Removed && std::ranges::none_of(node.outputs, is_read)) stack.emplace_back(&node, false);
  }
  std::vector<bool> seen(nodes_.size());
  while (!stack.empty()) {
    const auto [node, is_ready] = stack.back();
    stack.pop_back();
    if (is_ready) order_.push_back(node);
    if (seen[node->index]) continue;
    seen[node->index] = true;
    stack.emplace_back(node, true);
    const auto first = std::ssize(stack);
    node->for_each_read([&](TensorId id) {
      if (Vertex* before = producer(id); before != nullptr && !seen[before->index]) stack.emplace_back(before, false);
    });
    std::sort(stack.begin() + first, stack.end(),
              [](const auto& one, const auto& other) { return one.first->index < other.first->index; });
  }
  is_ordered_ = true;
  return order_;
}

}  // namespace onnx_mem::ort
