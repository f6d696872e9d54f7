// Loops that the exporter ran, so that the file has one set of nodes for each trip.
#include <algorithm>
#include <set>

#include "analyzer/ir/limits.h"
#include "analyzer/ir/rewriter.h"
#include "analyzer/shapes/retarget/retargeter.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {
namespace {

// Two slices may be a split into halves, so they are not taken for windows.
constexpr std::size_t kFewestWindows = 3;

std::optional<std::int64_t> literal(const Graph& graph, const Node& node, std::size_t slot,
                                    std::string_view attribute) {
  if (node.input(slot) == TensorId::None) {
    const Ints values = node.attributes.integers(attribute);
    return values.size() == 1 ? std::optional(values.front()) : std::nullopt;
  }
  const Tensor& operand = graph[node.inputs[slot]];
  const bool is_literal = operand.role == Role::Weight && operand.values && operand.values->size() == 1;
  return is_literal ? std::optional(checked_integer(operand.values->front())) : std::nullopt;
}

struct Window {
  std::size_t axis;
  std::int64_t start;
  std::int64_t length;
};

// What a Slice or a Gather takes, if that is one literal stretch of one axis.
std::optional<Window> window_of(const Graph& graph, const Node& node) {
  const bool is_slice = node.op == OpId::Slice;
  if ((!is_slice && node.op != OpId::Gather) || node.unchecked || node.output(0) == TensorId::None) return std::nullopt;
  const auto start = literal(graph, node, 1, "starts");
  const std::int64_t rank = graph[node.inputs[0]].rank();
  const std::int64_t axis = is_slice ? literal(graph, node, 3, "axes").value_or(0) : node.attributes.integer("axis");
  if (!start || start < 0 || rank == 0 || literal(graph, node, 4, "steps").value_or(1) != 1) return std::nullopt;
  const auto index = static_cast<std::size_t>((axis + rank) % rank);
  return Window{index, *start, is_slice ? graph[node.outputs[0]].shape[index] : 1};
}

// The distance between windows of one length that cover an axis from its start, as far as they fit.
std::optional<std::int64_t> stride_of(const std::set<std::int64_t>& starts, std::int64_t length, std::int64_t extent) {
  if (starts.size() < (length == 1 ? 2 : kFewestWindows)) return std::nullopt;
  const std::int64_t stride = *std::next(starts.begin());
  std::int64_t expected = 0;
  for (const std::int64_t start : starts) {
    if (start != std::exchange(expected, start + stride)) return std::nullopt;
  }
  return stride <= length && expected + length > extent ? std::optional(stride) : std::nullopt;
}

// From a window's Slice to the last node before the Concat, where nothing happens on the way but a new axis.
std::vector<int> chain_of(const Graph& graph, const Wiring& wiring, TensorId part) {
  std::vector<int> chain;
  for (int step = wiring.producer(part); step >= 0 && wiring.sole_reader(graph.nodes[step].outputs[0]) >= 0;
       step = wiring.producer(graph.nodes[step].inputs[0])) {
    chain.insert(chain.begin(), step);
    if (graph.nodes[step].op == OpId::Slice) return chain.size() > 1 ? chain : std::vector<int>();
    if (!one_of(graph.nodes[step].op, {OpId::Unsqueeze, OpId::Transpose})) break;
  }
  return {};
}

}  // namespace

void Retargeter::require_no_unrolled_loop() const {
  const auto own = window_of(*exported_, exported_->nodes[step_]);
  if (!own || !change_of(0, own->axis).varies() || old(0).size() == 1) return;
  const TrackedAxis* known = axes_.axis(node().inputs[0], own->axis);
  if (own->start != 0 || (known != nullptr && !known->cuts.empty())) return;
  std::set<std::int64_t> starts;
  for (const int step : patcher_.wiring().readers(node().inputs[0])) {
    const auto window = window_of(*exported_, exported_->nodes[step]);
    if (window && window->axis == own->axis && window->length == own->length) starts.insert(window->start);
  }
  op().require(!stride_of(starts, own->length, old(0)[own->axis]), "{}", kUnrolledLoop);
}

// unfold() is exported as a Slice for each window and a Concat of them all. Only their number changes.
bool Retargeter::adapt_unfolding() {
  const Wiring& wiring = patcher_.wiring();
  const auto own = window_of(*exported_, exported_->nodes[step_]);
  if (!own || !change_of(0, own->axis).varies()) return false;
  int stack = wiring.sole_reader(node().outputs[0]);
  while (stack >= 0 && one_of(exported_->nodes[stack].op, {OpId::Unsqueeze, OpId::Transpose}))
    stack = wiring.sole_reader(exported_->nodes[stack].outputs[0]);
  if (stack < 0 || exported_->nodes[stack].op != OpId::Concat) return false;
  if (!unfoldings_.contains(stack)) {
    Unfolding found;
    std::set<std::int64_t> starts;
    for (const TensorId part : exported_->nodes[stack].inputs) {
      const std::vector<int>& chain = found.chains.emplace_back(chain_of(*exported_, wiring, part));
      if (chain.empty() || exported_->nodes[chain.front()].inputs[0] != exported_->nodes[step_].inputs[0]) return false;
      const auto window = window_of(*exported_, exported_->nodes[chain.front()]);
      if (!window || window->axis != own->axis || window->length != own->length || !starts.insert(window->start).second)
        return false;
    }
    const auto stride = stride_of(starts, own->length, old(0)[own->axis]);
    if (!stride) return false;
    const std::int64_t room = op().shape(0)[own->axis] - own->length;
    op().require(room >= 0 && room / *stride < limits::kSequenceLength,
                 "an axis of {} cannot be unfolded into windows of {}", op().shape(0)[own->axis], own->length);
    found.count = static_cast<std::size_t>((room / *stride) + 1);
    TensorIds& parts = graph_->nodes[stack].inputs;
    parts.resize(found.count, TensorId(parts.back()));
    graph_->facts.record_of_node(Basis::Guess,
                                 fmt::format("{} is taken for an unfold: its windows keep their length, and are now {}",
                                             describe(graph_->nodes[stack]), found.count));
    unfoldings_.emplace(stack, std::move(found));
  }
  // All windows are alike, so each is sized as the first.
  replace(1, "starts", {0});
  replace(2, "ends", {own->length});
  return true;
}

// Gives each window its own nodes, once the graph no longer has to match the export step for step.
void Retargeter::restack_windows() {
  if (unfoldings_.empty()) return;
  std::set<int> dropped;
  std::map<int, std::vector<Node>> models;
  for (const auto& [stack, unfolding] : unfoldings_) {
    for (const int step : unfolding.chains.back()) models[stack].push_back(graph_->nodes[step]);
    for (std::size_t window = unfolding.count; window < unfolding.chains.size(); ++window)
      dropped.insert(unfolding.chains[window].begin(), unfolding.chains[window].end());
  }
  Rewriter rewriter(*graph_);
  rewriter.rebuild([&](Node& next, int step) {
    if (dropped.contains(step)) {
      (*graph_)[next.outputs[0]].listed = false;
      return;
    }
    const auto unfolding = unfoldings_.find(step);
    for (std::size_t slot = unfolding != unfoldings_.end() ? unfolding->second.chains.size() : next.inputs.size();
         slot < next.inputs.size(); ++slot) {
      next.inputs[slot] = models[step].front().inputs[0];
      for (Node copy : models[step]) {
        copy.inputs[0] = next.inputs[slot];
        next.inputs[slot] = copy.outputs[0] =
            graph_->add(derived_from((*graph_)[copy.outputs[0]], " (a further window)"));
        rewriter.emit(std::move(copy));
      }
    }
    rewriter.emit(std::move(next));
  });
}

}  // namespace onnx_mem
