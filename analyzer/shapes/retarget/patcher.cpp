#include "analyzer/shapes/retarget/patcher.h"

#include <algorithm>
#include <numeric>

#include "analyzer/ir/einsum.h"
#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {
namespace {

// Constants are built in few steps. A longer chain of nodes computes the model's own data.
constexpr int kDeepestTrail = 200;

}  // namespace

bool is_outer_product_of_constants(const Graph& graph, const Node& node) {
  if (node.op != OpId::MatMul || node.input(0) == TensorId::None || node.input(1) == TensorId::None) return false;
  const Tensor& column = graph[node.inputs[0]];
  return column.role == Role::Weight && column.rank() > 1 && column.shape.back() == 1 && graph[node.inputs[1]].stored();
}

void Patcher::touch(int step) { rewind_ = std::min(rewind_, step); }

int Patcher::take_rewind(int step) {
  stretched_.clear();
  return std::min(step, std::exchange(rewind_, INT32_MAX));
}

void Patcher::set_attribute(int step, const std::string& attribute, const Ints& values) {
  graph_->nodes[step].attributes.set(attribute, values);
  patched_.insert(step);
  touch(step);
}

void Patcher::set_operand(int step, std::size_t slot, const std::string& attribute, const Ints& values) {
  const TensorId old = graph_->nodes[step].input(slot);
  if (old == TensorId::None) {
    set_attribute(step, attribute, values);
    return;
  }
  Tensor constant = integer_constant((*graph_)[old].name, values);
  constant.dtype = (*graph_)[old].dtype;
  if ((*graph_)[old].shape.empty() && values.size() == 1) constant.shape.clear();
  graph_->nodes[step].inputs[slot] = graph_->add(std::move(constant));
  patched_.insert(step);
  touch(step);
}

bool Patcher::stretch(int step, std::size_t slot, std::size_t axis, std::int64_t size) {
  const TensorId id = graph_->nodes[step].input(slot);
  if (id == TensorId::None || axis >= (*graph_)[id].shape.size() || depth_ > kDeepestTrail) return false;
  if ((*graph_)[id].shape[axis] == size) return true;
  if ((*graph_)[id].stored()) return stretch_stored(step, slot, axis, size);
  if (wiring_.producer(id) < 0) return false;
  if (stretched_.contains({id, axis, size})) return true;
  ++depth_;
  const bool done = stretch_result(wiring_.producer(id), id, axis, size);
  --depth_;
  if (done) stretched_.insert({id, axis, size});
  return done;
}

bool Patcher::stretch_stored(int step, std::size_t slot, std::size_t axis, std::int64_t size) {
  TensorId& id = graph_->nodes[step].inputs[slot];
  const TensorId original = originals_.contains(id) ? originals_[id] : id;
  Tensor copy = (*graph_)[id];
  copy.shape[axis] = size;
  copy.values.reset();
  copy.listed = false;
  static_cast<void>(copy.bytes());
  const auto [entry, added] = copies_.try_emplace({original, copy.shape});
  if (added) entry->second = graph_->add(std::move(copy));
  id = entry->second;
  originals_[id] = original;
  touch(step);
  return true;
}

// Stretches the operands that are as long as the result on that axis, counting axes from the end as broadcasting does.
bool Patcher::stretch_aligned(int step, std::size_t operands, const Shape& shape, std::size_t axis, std::int64_t size) {
  bool any = false;
  // Of operands that all have 1 there, the smallest is the one that runs along the axis, as arange(batch) does.
  std::vector<std::size_t> slots(operands);
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::stable_sort(slots, {}, [&](std::size_t slot) {
    const TensorId id = graph_->nodes[step].input(slot);
    return id == TensorId::None ? 0 : (*graph_)[id].count();
  });
  for (const std::size_t slot : slots) {
    const TensorId id = graph_->nodes[step].input(slot);
    if (id == TensorId::None || (*graph_)[id].shape.size() < shape.size() - axis) continue;
    const std::size_t own = (*graph_)[id].shape.size() - (shape.size() - axis);
    if ((*graph_)[id].shape[own] != shape[axis]) continue;
    const bool done = stretch(step, slot, own, size);
    if (shape[axis] == 1 && done) return true;  // the others broadcast
    if (shape[axis] != 1 && !done) return false;
    any = any || done;
  }
  return any;
}

bool Patcher::stretch_reshape(int step, Shape shape, std::size_t axis, std::int64_t size) {
  const Shape input = (*graph_)[graph_->nodes[step].inputs[0]].shape;
  const std::int64_t low = element_count(std::span(shape).first(axis));
  std::vector<std::size_t> merged;
  std::int64_t position = 1;
  std::int64_t product = 1;
  for (std::size_t index = 0; index < input.size(); position *= input[index++]) {
    const bool inside = shape[axis] == 1 ? position == low && input[index] == 1 && merged.empty()
                                         : position >= low && position < low * shape[axis] && input[index] > 1;
    if (inside) merged.push_back(index);
    if (inside) product *= input[index];
  }
  if (merged.empty() || product != shape[axis]) return false;
  Shape sizes{size};
  if (merged.size() == 2 && axes_->became(input[merged[0]], input[merged[1]])) {
    sizes = axes_->became(input[merged[0]], input[merged[1]]).value_or(sizes);
  } else if (merged.size() > 1) {  // a grid, flattened
    sizes.clear();
    for (const std::size_t index : merged) sizes.push_back(axes_->became(input[index]).value_or(input[index]));
  }
  if (element_count(sizes) != size) return false;
  for (std::size_t i = 0; i < merged.size(); ++i) {
    if (!stretch(step, 0, merged[i], sizes[i])) return false;
  }
  if (graph_->nodes[step].op != OpId::Reshape) return true;
  // An earlier stretch of another axis has not reached the result yet, but is in the target.
  if (rewind_ <= step && patched_.contains(step)) shape = evaluator_->op(graph_->nodes[step]).operand(1, "shape");
  shape[axis] = size;
  set_operand(step, 1, "shape", shape);
  return true;
}

// Along the joined axis, as with anchors of several levels, each part becomes what axes of its size became.
bool Patcher::stretch_concat(int step, std::size_t axis, std::int64_t size) {
  Ints sizes;
  std::int64_t total = 0;
  for (const TensorId id : graph_->nodes[step].inputs) {
    sizes.push_back(axes_->became((*graph_)[id].shape[axis]).value_or((*graph_)[id].shape[axis]));
    total += sizes.back();
  }
  for (std::size_t slot = 0; total == size && slot < sizes.size(); ++slot) {
    if (!stretch(step, slot, axis, sizes[slot])) return false;
  }
  return total == size;
}

bool Patcher::stretch_slice(int step, std::size_t axis, std::int64_t size) {
  const Op op = evaluator_->op(graph_->nodes[step]);
  const Ints axes = slice_axes(op);
  const auto cut =
      std::ranges::find_if(axes, [&](std::int64_t index) { return op.axis(index, op.in(0).rank()) == axis; });
  if (cut == axes.end()) return stretch(step, 0, axis, size);
  const SliceRange range = slice_ranges(op)[axis];
  const std::int64_t extent = op.shape(0)[axis];
  if (range.step != 1) return false;
  // A slice that ran to the end grows with its source. One that stopped short reads further into the same table.
  const bool to_end = range.start + range.count == extent;
  if ((to_end || range.start + size > extent) && !stretch(step, 0, axis, range.start + size)) return false;
  Ints ends = op.operand(2, "ends");
  ends[cut - axes.begin()] = range.start + size;
  set_operand(step, 2, "ends", ends);
  return true;
}

// Nodes that take the shape of their result as an operand.
bool Patcher::stretch_generated(int step, Shape shape, std::size_t axis, std::int64_t size) {
  const Op op = evaluator_->op(graph_->nodes[step]);
  if (op.is(OpId::Range)) {
    set_operand(step, 1, "", {checked_integer(op.scalar(0) + (static_cast<double>(size) * op.scalar(2)))});
    return true;
  }
  if (op.is(OpId::Tile)) {
    Ints repeats = op.integers(1);
    const std::int64_t unit = op.shape(0)[axis];
    if (repeats.size() != shape.size() || repeats[axis] == 0 || unit == 0) return false;
    // repeat(batch, 1, 1) on merged heads is exported as a repeat of 1.
    const Change batch = axes_->batch();
    const bool is_for_each_sample = axis == 0 && repeats[axis] == batch.from && size == checked_mul(unit, batch.to);
    if (unit > 1 && !is_for_each_sample && (repeats[axis] == 1 || size % unit != 0))
      return size % repeats[axis] == 0 && stretch(step, 0, axis, size / repeats[axis]);
    repeats[axis] = size / unit;
    set_operand(step, 1, "", repeats);
    return true;
  }
  const std::size_t slot = op.is(OpId::Resize) ? 3 : op.input_count() - 1;
  if (!op.has(slot) || (op.is(OpId::Resize) && op.in(slot).count() != std::ssize(shape))) return false;
  const std::size_t own = op.shape(0).size() + axis - shape.size();
  const bool copied = op.is(OpId::Expand) && own < op.shape(0).size() && op.shape(0)[own] > 1;
  if (rewind_ <= step && patched_.contains(step) && op.in(slot).count() == std::ssize(shape)) shape = op.integers(slot);
  if (copied && !stretch(step, 0, own, size)) return false;
  shape[axis] = size;
  set_operand(step, slot, "", shape);
  return true;
}

// A table that is filled slice by slice: what is written, and where, grows with it.
bool Patcher::stretch_scatter(int step, const Shape& shape, std::size_t axis, std::int64_t size) {
  const Op op = evaluator_->op(graph_->nodes[step]);
  const bool writes_whole_axis = op.shape(2).size() == shape.size() && op.shape(2)[axis] == shape[axis];
  const bool is_indexed = axis + (op.is(OpId::ScatterND) ? 1 : 0) < op.shape(1).size();
  if (!stretch(step, 0, axis, size)) return false;
  if (!writes_whole_axis) return true;
  return stretch(step, 2, axis, size) && (!is_indexed || stretch(step, 1, axis, size));
}

// Every operand that has the axis's letter. An ellipsis stands for the first axes.
bool Patcher::stretch_einsum(int step, const Shape& shape, std::size_t axis, std::int64_t size) {
  const Op op = evaluator_->op(graph_->nodes[step]);
  const auto [equation, terms, result] = Equation(op.node());
  const std::size_t from_end = shape.size() - axis;
  if (!result || result->size() < from_end) return false;
  const char letter = (*result)[result->size() - from_end];
  bool any = false;
  for (std::size_t slot = 0; letter != '.' && slot < terms.size() && op.has(slot); ++slot) {
    const std::size_t at = terms[slot].find(letter);
    if (at == std::string::npos || terms[slot].size() - at > op.shape(slot).size()) continue;
    if (!stretch(step, slot, op.shape(slot).size() - (terms[slot].size() - at), size)) return false;
    any = true;
  }
  return any;
}

bool Patcher::stretch_result(int step, TensorId result, std::size_t axis, std::int64_t size) {
  const Op op = evaluator_->op(graph_->nodes[step]);
  const OpId name = op.node().op;
  const Shape shape = (*graph_)[result].shape;
  if (!op.has(0) || !op.exact() || op.node().unchecked || !op.node().bodies.empty()) return false;
  const auto chosen_axis = [&](std::int64_t otherwise) {
    return op.axis(op.attributes().integer("axis", otherwise), op.in(0).rank());
  };
  if (one_of(name, {OpId::Expand, OpId::ConstantOfShape, OpId::Resize, OpId::Range, OpId::Tile}))
    return stretch_generated(step, shape, axis, size);
  if (is_reshaping(name)) return stretch_reshape(step, shape, axis, size);
  if (name == OpId::Slice) return stretch_slice(step, axis, size);
  if (name == OpId::Concat && chosen_axis(1) == axis) return stretch_concat(step, axis, size);
  if (name == OpId::Concat) {
    bool all = true;
    for (std::size_t slot = 0; slot < op.input_count(); ++slot) all = all && stretch(step, slot, axis, size);
    return all;
  }
  if (is_broadcasting(name)) return stretch_aligned(step, op.input_count(), shape, axis, size);
  if (name == OpId::Transpose) {
    const Ints order = op.attributes().integers("perm");
    return stretch(step, 0, order.empty() ? shape.size() - 1 - axis : op.axis(order[axis], op.in(0).rank()), size);
  }
  if (name == OpId::Gather) {
    const std::size_t first = chosen_axis(0);
    const std::size_t count = op.shape(1).size();
    if (axis >= first && axis < first + count) return stretch(step, 1, axis - first, size);
    return stretch(step, 0, axis < first ? axis : axis + 1 - count, size);
  }
  if (one_of(name, {OpId::ScatterND, OpId::ScatterElements})) return stretch_scatter(step, shape, axis, size);
  if (name == OpId::Einsum) return stretch_einsum(step, shape, axis, size);
  if (name == OpId::GatherND) return axis + 1 < op.shape(1).size() && stretch(step, 1, axis, size);
  if (name == OpId::GatherElements) return stretch(step, 1, axis, size);
  // The last axis of a product belongs to the second operand; where that is a weight, the size is the architecture's.
  if (is_matrix_product(name) && axis + 1 == shape.size()) {
    return name == OpId::MatMul && (!op.in(1).stored() || is_outer_product_of_constants(*graph_, op.node())) &&
           stretch(step, 1, op.shape(1).size() - 1, size);
  }
  if (name == OpId::MatMul && axis + 2 < shape.size()) return stretch_aligned(step, 2, shape, axis, size);
  if (is_convolution(name) && axis == 1) return false;
  return stretch_aligned(step, 1, shape, axis, size);
}

bool Patcher::rebase_plane(int step, std::size_t slot, Change height, Change width) {
  std::set<int> cone;
  for (TensorIds pending{graph_->nodes[step].input(slot)}; !pending.empty() && std::ssize(cone) < kDeepestTrail;) {
    const int producer = wiring_.producer(pending.back());
    pending.pop_back();
    if (producer < 0 || graph_->nodes[producer].op == OpId::ShapeOf || !cone.insert(producer).second) continue;
    graph_->nodes[producer].for_each_read([&](TensorId id) { pending.push_back(id); });
  }
  const auto holds = [&](int at, std::size_t operand, const Ints& values) {
    const TensorId id = graph_->nodes[at].input(operand);
    return id != TensorId::None && (*graph_)[id].stored() && (*graph_)[id].values &&
           std::ranges::equal(*(*graph_)[id].values, values);
  };
  std::vector<int> products;
  for (const int at : cone) {
    int before = graph_->nodes[at].op == OpId::Floor ? wiring_.producer(graph_->nodes[at].inputs[0]) : -1;
    while (before >= 0 && graph_->nodes[before].op == OpId::Cast)
      before = wiring_.producer(graph_->nodes[before].inputs[0]);
    if (before >= 0 && graph_->nodes[before].op == OpId::Mul) products.push_back(before);
  }
  if (products.size() != 2) return false;
  if (patched_.contains(products[0])) return true;
  if (!holds(products[0], 0, {height.from}) || !holds(products[1], 0, {width.from})) return false;
  set_operand(products[0], 0, "", {height.to});
  set_operand(products[1], 0, "", {width.to});
  for (const int at : cone) {
    if (holds(at, 0, {height.from, width.from})) set_operand(at, 0, "", {height.to, width.to});
  }
  return true;
}

void Patcher::report() {
  std::map<std::string, std::int64_t> counts;
  for (const int step : patched_) ++counts[operator_name(graph_->nodes[step])];
  Strings changes;
  for (const auto& [op, count] : counts) changes.push_back(counted(count, op + " constant"));
  std::set<TensorId> used;
  for (const Node& node : graph_->nodes)
    node.for_each_read([&](TensorId id) {
      if (originals_.contains(id)) used.insert(id);
    });
  for (const TensorId id : used) {
    Tensor& original = (*graph_)[originals_[id]];
    changes.push_back(fmt::format("`{}` {} to {}", original.name, original.shape, (*graph_)[id].shape));
    // The copy takes the original's place in listings.
    (*graph_)[id].listed = std::exchange(original.listed, false);
  }
  if (!changes.empty())
    graph_->facts.record(Basis::Evidence,
                         fmt::format("retargeted as if exported again at this size: {}", listing(changes)));
}

}  // namespace onnx_mem
