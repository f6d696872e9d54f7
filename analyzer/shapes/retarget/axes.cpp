#include "analyzer/shapes/retarget/axes.h"

#include <algorithm>

namespace onnx_mem {
namespace {

SharedAxis single(Change change) { return std::make_shared<const TrackedAxis>(TrackedAxis{{change}}); }

Change as_side(Change change, const Shape& map, std::size_t index) {
  if (map.size() != 4 || index < 2) return change;
  change.is_width = index == 3;
  change.other_side = map[change.is_width ? 2 : 3];
  return change;
}

std::int64_t source_axis(const Node& node, std::int64_t rank, std::size_t index) {
  const auto own = static_cast<std::int64_t>(index);
  if (node.op != OpId::Transpose) return own;
  const Ints order = node.attributes.integers("perm");
  return std::ssize(order) == rank ? (order[index] + rank) % rank : rank - 1 - own;
}

// Where the rank changes, axes of one size keep their order. Past the end, if some of them come or go.
std::size_t axis_of_same_size(const Shape& input, const Shape& result, std::size_t index) {
  const std::int64_t size = result[index];
  if (std::ranges::count(input, size) != std::ranges::count(result, size)) return input.size();
  auto earlier = std::ranges::count(std::span(result).first(index), size);
  return std::ranges::find_if(input, [&](std::int64_t each) { return each == size && earlier-- == 0; }) - input.begin();
}

bool is_cut(const Shape& input, const Shape& result, std::size_t index) {
  return input.size() == result.size() && input[index] != result[index];
}

bool makes_maps(OpId op) {
  return is_in(op, family::kConvolution | family::kPool) || one_of(op, {OpId::DepthToSpace, OpId::SpaceToDepth});
}

}  // namespace

const TrackedAxis* AxisTracker::axis(TensorId id, std::size_t index) const {
  const auto found = known_->axes.find(id);
  return found != known_->axes.end() && index < found->second.size() ? found->second[index].get() : nullptr;
}

std::vector<Change> AxisTracker::factors(int step, std::size_t slot, std::size_t index) const {
  const TensorId id = graph_->nodes[step].inputs[slot];
  const TrackedAxis* known = axis(id, index);
  if (known == nullptr) return {{old_input(step, slot)[index], (*graph_)[id].shape[index]}};
  std::vector<Change> factors = known->factors;
  for (Change& factor : factors) factor.is_merged = &factor != factors.data();
  return factors;
}

std::optional<std::int64_t> AxisTracker::became(std::int64_t from) const {
  const auto found = known_->by_old_size.find(from);
  return found != known_->by_old_size.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<Shape> AxisTracker::became(std::int64_t height, std::int64_t width) const {
  const auto found = known_->planes.find({height, width});
  return found != known_->planes.end() ? std::optional(found->second) : std::nullopt;
}

void AxisTracker::start(TensorId input, std::optional<std::size_t> batch_axis) {
  const Shape& old = (*exported_)[input].shape;
  std::vector<SharedAxis> axes(old.size());
  for (std::size_t index = 0; index < old.size(); ++index) {
    const Change change{old[index], (*graph_)[input].shape[index], batch_axis == index};
    if (change.varies()) axes[index] = single(as_side(change, old, index));
    if (change.varies() && change.batch) known_->batch = axes[index];
  }
  record(input, std::move(axes));
}

void AxisTracker::pass_on(const TensorIds& sources, TensorId id) {
  const Shape& old = (*exported_)[id].shape;
  const Shape& now = (*graph_)[id].shape;
  if (old.size() != now.size()) return;
  std::vector<SharedAxis> axes(old.size());
  for (std::size_t index = 0; index < old.size(); ++index) {
    if (old[index] != now[index]) axes[index] = inherited(sources, old.size() - index, {old[index], now[index]});
  }
  record(id, std::move(axes));
}

// An axis with the same two sizes: the input's in the same place, another of an input's, or any seen before.
SharedAxis AxisTracker::inherited(const TensorIds& sources, std::size_t from_end, Change change) const {
  SharedAxis elsewhere;
  for (const TensorId id : sources) {
    const auto found = known_->axes.find(id);
    if (found == known_->axes.end()) continue;
    const auto& axes = found->second;
    for (std::size_t index = 0; index < axes.size(); ++index) {
      if (!axes[index] || (*exported_)[id].shape[index] != change.from || (*graph_)[id].shape[index] != change.to)
        continue;
      if (axes.size() - index == from_end) return axes[index];
      if (!elsewhere) elsewhere = axes[index];
    }
  }
  if (elsewhere) return elsewhere;
  const auto seen = known_->by_sizes.find(change.sizes());
  return seen != known_->by_sizes.end() ? seen->second : single(change);
}

// Where axes are only added or dropped, the others keep their order. That tells apart two with the same sizes.
std::vector<SharedAxis> AxisTracker::in_order(TensorId source, TensorId result) const {
  const Shape& old = (*exported_)[result].shape;
  const Shape& now = (*graph_)[result].shape;
  std::vector<SharedAxis> axes(old.size());
  const auto found = known_->axes.find(source);
  if (found == known_->axes.end() || found->second.size() == old.size()) return axes;
  std::size_t next = 0;
  for (std::size_t index = 0; index < old.size(); ++index) {
    for (std::size_t own = next; old[index] != now[index] && !axes[index] && own < found->second.size(); ++own) {
      if ((*exported_)[source].shape[own] != old[index] || (*graph_)[source].shape[own] != now[index]) continue;
      axes[index] = found->second[own];
      next = own + 1;
    }
  }
  return axes;
}

SharedAxis AxisTracker::concatenated(int step, std::size_t index, const SharedAxis& whole) const {
  TrackedAxis joined{whole->factors};
  Change cut{0, 0};
  const TensorIds& parts = graph_->nodes[step].inputs;
  if (parts.size() != exported_->nodes[step].inputs.size()) return whole;  // the windows of an unfold
  for (std::size_t slot = 0; slot < parts.size(); ++slot) {
    if (index >= old_input(step, slot).size()) continue;  // an empty operand may have any rank
    cut.from += old_input(step, slot)[index];
    cut.to += (*graph_)[parts[slot]].shape[index];
    joined.cuts.push_back(cut);
  }
  return std::make_shared<const TrackedAxis>(std::move(joined));
}

// An axis can keep its size while its factors change, as when 4x1 becomes 2x2.
SharedAxis AxisTracker::rearranged(const Node& node, const Shape& result, std::size_t index) const {
  if (one_of(node.op, {OpId::Reshape, OpId::Flatten})) return nullptr;
  // It is cut out of something that it was joined to.
  if (one_of(node.op, {OpId::Slice, OpId::Split}) && is_cut((*graph_)[node.inputs[0]].shape, result, index)) {
    const auto seen = known_->by_sizes.find({result[index], result[index]});
    return seen != known_->by_sizes.end() ? seen->second : nullptr;
  }
  for (const TensorId id : node.inputs) {
    if (!known_->axes.contains(id)) continue;
    const Shape& input = (*exported_)[id].shape;
    const std::size_t source = input.size() == result.size()
                                   ? static_cast<std::size_t>(source_axis(node, std::ssize(result), index))
                                   : axis_of_same_size(input, result, index);
    if (axis(id, source) == nullptr) continue;
    if ((*graph_)[id].shape[source] != (*exported_)[id].shape[source]) continue;
    if ((*graph_)[id].shape[source] == result[index]) return known_->axes.at(id)[source];
  }
  return nullptr;
}

SharedAxis AxisTracker::derived(int step, TensorId result, std::size_t index) const {
  const Node& node = graph_->nodes[step];
  const Shape& old = (*exported_)[result].shape;
  const Change change{old[index], (*graph_)[result].shape[index]};
  const std::int64_t rank = std::ssize(old);
  if (makes_maps(node.op) && index > 1) {
    // Tokens that pass through a convolution, as across the heads of attention, are still the pixels of their map.
    const TrackedAxis* given = this->axis(node.input(0), index);
    const bool keeps_tokens = given != nullptr && given->factors.size() > 1 &&
                              old_input(step, 0)[index] == change.from &&
                              (*graph_)[node.inputs[0]].shape[index] == change.to;
    return keeps_tokens ? known_->axes.at(node.inputs[0])[index] : single(as_side(change, old, index));
  }
  // Channels that change are the kernels' own, as where each sample has its kernels.
  if (node.op == OpId::Conv && index == 1 && this->axis(node.input(1), 0) != nullptr)
    return known_->axes.at(node.inputs[1])[0];
  // A side of a map may have the batch's two sizes, but a token is repeated for each sample.
  const bool repeats_first =
      index == 0 && one_of(node.op, {OpId::Expand, OpId::Tile}) && this->axis(node.input(0), 0) == nullptr;
  if (repeats_first && known_->batch && known_->batch->factors.front().sizes() == change.sizes()) return known_->batch;
  const std::int64_t source = source_axis(node, rank, index);
  SharedAxis axis = inherited(node.inputs, static_cast<std::size_t>(rank - source), change);
  // A part of a sequence is no batch, even if it has the same two sizes.
  const TrackedAxis* whole = this->axis(node.input(0), index);
  const bool takes_part = one_of(node.op, {OpId::Slice, OpId::Split, OpId::Pad});
  if (takes_part && whole != nullptr && !whole->factors.front().batch && axis->is_batch()) return single(change);
  const bool is_joined = node.op == OpId::Concat && (node.attributes.integer("axis", 1) + rank) % rank == source;
  return is_joined ? concatenated(step, index, axis) : axis;
}

void AxisTracker::follow(int step, const std::vector<std::vector<Change>>& reshaped) {
  const Node& node = graph_->nodes[step];
  node.for_each_output([&](TensorId id) {
    const Shape& old = (*exported_)[id].shape;
    const Shape& now = (*graph_)[id].shape;
    known_->axes.erase(id);
    if (old.size() != now.size() || (old == now && !known_->has_rearranged && reshaped.empty())) return;
    const bool keeps_order = is_reshaping(node.op) || is_reduction(node.op) || node.op == OpId::Gather;
    std::vector<SharedAxis> axes = keeps_order ? in_order(node.input(0), id) : std::vector<SharedAxis>(old.size());
    for (std::size_t index = 0; index < old.size(); ++index) {
      if (old[index] != now[index] && !axes[index]) axes[index] = derived(step, id, index);
      if (old[index] == now[index] && known_->has_rearranged) axes[index] = rearranged(node, old, index);
      if (reshaped.empty() || std::ranges::none_of(reshaped[index], &Change::varies)) continue;
      known_->has_rearranged = known_->has_rearranged || old[index] == now[index];
      // An axis that went through whole keeps its cuts.
      const bool is_whole =
          axes[index] && reshaped[index].size() == 1 && reshaped[index][0].batch == axes[index]->is_batch();
      axes[index] = std::make_shared<const TrackedAxis>(
          TrackedAxis{reshaped[index], is_whole ? axes[index]->cuts : std::vector<Change>()});
    }
    record(id, std::move(axes));
  });
}

void AxisTracker::record(TensorId id, std::vector<SharedAxis> axes) {
  const Shape& old = (*exported_)[id].shape;
  const Shape& now = (*graph_)[id].shape;
  for (std::size_t index = 0; index < axes.size(); ++index) {
    if (!axes[index]) continue;
    known_->by_sizes[{old[index], now[index]}] = axes[index];
    if (std::ranges::any_of(axes[index]->factors, &Change::batch) || old[index] == 1 || old[index] == now[index])
      continue;
    known_->by_old_size[old[index]] = now[index];
    if (old.size() < 4) continue;
    // A plane is the last two axes, or the middle two of a channels-last image.
    const std::size_t first =
        index + 2 >= old.size() && (index + 1 == old.size() || !axes[index - 1]) ? old.size() - 2 : 1;
    known_->planes[{old[first], old[first + 1]}] = {now[first], now[first + 1]};
  }
  known_->axes[id] = std::move(axes);
}

}  // namespace onnx_mem
