#include "analyzer/shapes/retarget/regroup.h"

#include <algorithm>

namespace onnx_mem {
namespace {

// Factors and result axes are both laid out on one line of running products, taken at the exported size:
//
//   input    batch 1 | height 56    | width 56     | 96
//   result   1       | 8    | 7     | 8    | 7     | 96
//
// A factor belongs to the axes that it overlaps. One of size 1 has no width, so its place is a convention.
class Dealer {
 public:
  Dealer(const Shape& old, const ReshapeHints& hints, bool keeps_leading_one)
      : old_(&old), hints_(&hints), first_free_(keeps_leading_one ? 1 : 0), claimed_(old.size()) {
    for (const std::int64_t extent : old) starts_.push_back(starts_.back() * extent);
    result_.shape = old;
    result_.factors.resize(old.size());
  }

  std::optional<Regrouped> deal(const std::vector<Change>& factors) {
    std::int64_t position = 1;
    for (const Change& factor : factors) {
      if (factor.from == 1 && factor.varies()) give(home_of_unit(position), factor);
      if (factor.from > 1 && !spread(factor, position)) return std::nullopt;
      position *= factor.from;
    }
    return result_;
  }

 private:
  void give(std::size_t axis, Change piece) {
    result_.factors[axis].push_back(piece);
    if (piece.varies()) result_.shape[axis] = checked_mul(result_.shape[axis] / piece.from, piece.to);
    claimed_[axis] = true;
  }

  [[nodiscard]] std::size_t home_of_unit(std::int64_t position) const {
    std::optional<std::size_t> shared;
    std::size_t axis = first_free_;
    for (; axis < old_->size() && starts_[axis + 1] <= position; ++axis) {
      if (starts_[axis] != position) continue;
      if (!claimed_[axis]) return axis;
      shared = axis;
    }
    if (shared) return *shared;
    if (axis == old_->size()) return axis - 1;
    if (axis == first_free_ || starts_[axis] < position || hints_->open[axis]) return axis;
    // Between two axes, a batch joins the heads that follow it, but never the features at the end.
    return hints_->open[axis - 1] || axis + 1 == old_->size() ? axis - 1 : axis;
  }

  // Of a factor split into pieces, the one that grows. The others are a window, a patch or a block.
  [[nodiscard]] std::size_t growing(const std::vector<std::size_t>& axes) const {
    for (const std::size_t axis : axes) {
      if (hints_->open[axis]) return axis;
    }
    // A grid partition moves its minor pieces right behind the batch, where a window partition has its major ones.
    const Ints& order = hints_->next_order;
    const bool grid = order.size() == 6 && axes.size() == 2 && order[2] == order[1] + 2 &&
                      (std::cmp_equal(axes[1], order[1]) || std::cmp_equal(axes[1], order[2]));
    return grid ? axes[1] : axes[0];
  }

  bool spread(const Change& factor, std::int64_t low) {
    const std::int64_t high = low * factor.from;
    std::vector<std::size_t> axes;
    for (std::size_t axis = 0; axis < old_->size(); ++axis) {
      if (starts_[axis] < high && starts_[axis + 1] > low) axes.push_back(axis);
    }
    if (factor.varies() && axes.size() == 1) add_single_window(axes);
    const auto piece = [&](std::size_t axis) {
      return std::min(high, starts_[axis + 1]) / std::max(low, starts_[axis]);
    };
    std::int64_t product = 1;
    for (const std::size_t axis : axes) product *= piece(axis);
    if (!factor.varies()) {
      for (const std::size_t axis : axes) give(axis, {piece(axis), piece(axis)});
      return true;
    }
    if (product != factor.from ||
        std::ranges::any_of(axes, [&](std::size_t axis) { return (*old_)[axis] % piece(axis) != 0; }))
      return false;
    const std::size_t chosen = growing(axes);
    const std::int64_t others = factor.from / piece(chosen);
    if (factor.to % others != 0) {
      result_.indivisible = factor;
      result_.divisor = others;
    }
    for (const std::size_t axis : axes)
      give(axis,
           axis == chosen ? Change{piece(axis), factor.to / others, factor.batch} : Change{piece(axis), piece(axis)});
    return true;
  }

  // A map of exactly one window is exported as 1x7x1x7. The 1 beside each side is then the count of windows.
  void add_single_window(std::vector<std::size_t>& axes) const {
    if (hints_->next_order.size() != 6 || old_->size() != 6 || hints_->open[axes[0]]) return;
    for (const std::size_t neighbour : {axes[0] - 1, axes[0] + 1}) {
      if (neighbour == 0 || neighbour >= old_->size() || (*old_)[neighbour] != 1 || claimed_[neighbour]) continue;
      axes.insert(neighbour < axes[0] ? axes.begin() : axes.end(), neighbour);
      return;
    }
  }

  const Shape* old_;
  const ReshapeHints* hints_;
  std::size_t first_free_;
  Ints starts_{1};
  std::vector<bool> claimed_;
  Regrouped result_;
};

}  // namespace

std::optional<Regrouped> regroup(const std::vector<Change>& factors, const Shape& old_result,
                                 const ReshapeHints& hints) {
  if (old_result.empty() || element_count(old_result) == 0) return std::nullopt;
  // Unchanged neighbours count as one, so that 6x4 may become 4x6.
  std::vector<Change> merged;
  std::int64_t old_count = 1;
  std::int64_t count = 1;
  for (const Change& factor : factors) {
    old_count = checked_mul(old_count, factor.from);
    count = checked_mul(count, factor.to);
    if (!factor.varies() && !merged.empty() && !merged.back().varies()) {
      merged.back().to = merged.back().from *= factor.from;
    } else {
      merged.push_back(factor);
    }
  }
  if (old_count != element_count(old_result)) return std::nullopt;
  // A batch that is 1 and stays 1 keeps its axis, so that a side which grew from 1 does not move there.
  const bool keeps_leading_one = !factors.empty() && factors[0].sizes() == Change().sizes() && old_result.size() > 1 &&
                                 old_result[0] == 1 && !hints.open[0];
  auto result = Dealer(old_result, hints, keeps_leading_one).deal(merged);
  if (!result || result->indivisible) return result;
  for (std::size_t axis = 0; axis < old_result.size(); ++axis) {
    std::int64_t product = 1;
    for (const Change& factor : result->factors[axis]) product *= factor.from;
    if (product != old_result[axis]) return std::nullopt;
  }
  return element_count(result->shape) == count ? result : std::nullopt;
}

}  // namespace onnx_mem
