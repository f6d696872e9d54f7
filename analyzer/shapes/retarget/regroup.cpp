#include "analyzer/shapes/retarget/regroup.h"

#include <algorithm>
#include <map>

#include "analyzer/shapes/retarget/units.h"

namespace onnx_mem {
namespace {

// Each input factor and each result axis covers an interval of the running product of the exported sizes:
//
//   input    batch 1 | height 56    | width 56     | 96
//   result   1       | 8    | 7     | 8    | 7     | 96
//
// A factor belongs to the axes whose intervals overlap its own. A factor of 1 has none, so other evidence places it.
class Dealer {
 public:
  Dealer(const Shape& old, const ReshapeHints& hints) : old_(&old), hints_(&hints) {
    for (const std::int64_t extent : old) starts_.push_back(starts_.back() * extent);
    result_.shape = old;
    result_.factors.resize(old.size());
  }

  std::optional<Regrouped> deal(std::vector<Change> factors) {
    if (old_->size() == kWindowedRank && hints_->next_order.size() == kWindowedRank && !split_single_windows(factors))
      return result_;
    std::int64_t position = 1;
    for (auto next = factors.begin(); next != factors.end();) {
      const auto first = next;
      const auto is_unit = [](const Change& factor) { return factor.from == 1; };
      if (is_unit(*first)) {
        next = std::find_if_not(first, factors.end(), is_unit);
        give_units({{first, next},
                    position,
                    first != factors.begin() ? first[-1] : Change(),
                    next != factors.end() ? *next : Change()});
        continue;
      }
      // Unchanged neighbours count as one, so that 6x4 may become 4x6.
      Change factor = *next++;
      while (!factor.varies() && joins_unchanged({next, factors.end()})) factor.to = factor.from *= next++->from;
      if (!spread(factor, position)) return std::nullopt;
      position *= factor.from;
    }
    return result_;
  }

 private:
  static bool joins_unchanged(std::span<const Change> rest) {
    const auto next =
        std::ranges::find_if(rest, [](const Change& factor) { return factor.varies() || factor.from > 1; });
    return next != rest.end() && !next->varies();
  }

  void give(std::size_t axis, Change piece) {
    result_.factors[axis].push_back(piece);
    if (piece.varies()) result_.shape[axis] = checked_mul(result_.shape[axis] / piece.from, piece.to);
  }

  void give_units(const UnitRun& run) {
    if (std::ranges::none_of(run.units, &Change::varies)) return;
    const std::vector<std::size_t> axes = place_units(run, *old_, *hints_);
    for (std::size_t index = 0; index < axes.size(); ++index) {
      // Of the unchanged ones, the batch and a map's other side are remembered, as a later reshape parts them again.
      const auto is_other_side_of = [&](std::size_t other) {
        return other < axes.size() && axes[other] == axes[index] && run.units[other].other_side == 1 &&
               run.units[other].is_width == (other > index);
      };
      const Change& unit = run.units[index];
      if (unit.varies() || unit.batch || is_other_side_of(index - 1) || is_other_side_of(index + 1))
        give(axes[index], unit);
    }
  }

  // A map of exactly one window is exported as 1x7x1x7. A 1 that the input does not have is then a count of windows.
  bool split_single_windows(std::vector<Change>& factors) {
    std::map<std::int64_t, std::int64_t> spare;  // axes of 1 besides the batch's, by position
    for (std::size_t axis = 1; axis < old_->size(); ++axis) spare[starts_[axis]] += (*old_)[axis] == 1 ? 1 : 0;
    std::int64_t position = 1;
    for (const Change& factor : factors) {
      spare[position] -= factor.from == 1 && !factor.batch ? 1 : 0;
      position *= factor.from;
    }
    position = 1;
    for (auto factor = factors.begin(); factor != factors.end(); position *= factor++->from) {
      const std::size_t axis = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
      if (axis >= old_->size() || starts_[axis] != position || hints_->computed[axis]) continue;
      if (factor->from == 1 || factor->batch) continue;
      // An earlier partition may have left the side in pieces.
      Change side = *factor;
      auto end = factor + 1;
      for (; side.from < (*old_)[axis] && end != factors.end() && end->is_merged && !end->batch; ++end)
        side = {side.from * end->from, checked_mul(side.to, end->to)};
      if (side.from != (*old_)[axis] || !side.varies()) continue;
      const bool is_beside_batch = std::all_of(factors.begin() + 1, factor + 1, std::mem_fn(&Change::is_merged));
      if (side.counts_windows && is_beside_batch) continue;  // this reverses a partition
      const bool is_grid = is_grid_partition();
      if (spare[is_grid ? position * side.from : position]-- <= 0) continue;
      *factor = side;
      factor = factors.erase(factor + 1, end) - 1;
      if (factor->to % factor->from != 0) {
        result_.indivisible = *factor;
        result_.divisor = factor->from;
        return false;
      }
      const Change window{factor->from, factor->from};
      *factor = {
          .from = 1, .to = factor->to / window.from, .counts_windows = true, .is_width = axis > kWindowedRank / 2};
      factor = factors.insert(is_grid ? factor : factor + 1, window);
    }
    return true;
  }

  // A grid partition moves its minor pieces right behind the batch, where a window partition has its major ones.
  [[nodiscard]] bool is_grid_partition() const {
    const Ints& order = hints_->next_order;
    if (order.size() != kWindowedRank) return false;
    const bool has_channels_last = order.back() + 1 == std::ssize(order);
    return order[1] == (has_channels_last ? 2 : 3) && order[2] == order[1] + 2;
  }

  // Of a factor split into pieces, the one that grows. The others are a window, a patch or a block.
  [[nodiscard]] std::size_t growing(const std::vector<std::size_t>& axes) const {
    for (const std::size_t axis : axes) {
      if (hints_->computed[axis]) return axis;
    }
    // The windows of a partition keep their size, wherever the -1 is.
    if (hints_->open && hints_->next_order.size() != kWindowedRank && std::ranges::count(axes, *hints_->open) > 0)
      return *hints_->open;
    return axes.size() == 2 && is_grid_partition() ? axes[1] : axes[0];
  }

  bool spread(const Change& factor, std::int64_t low) {
    const std::int64_t high = low * factor.from;
    std::vector<std::size_t> axes;
    for (std::size_t axis = 0; axis < old_->size(); ++axis) {
      if (starts_[axis] < high && starts_[axis + 1] > low) axes.push_back(axis);
    }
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
    Change grown = factor;
    grown.from = piece(chosen);
    grown.to = factor.to / others;
    grown.counts_windows = factor.counts_windows || (axes.size() > 1 && old_->size() == kWindowedRank);
    for (const std::size_t axis : axes) give(axis, axis == chosen ? grown : Change{piece(axis), piece(axis)});
    return true;
  }

  const Shape* old_;
  const ReshapeHints* hints_;
  Ints starts_{1};
  Regrouped result_;
};

// Each axis as one factor, apart from its batch: 3x2 can then be split as 2x3.
std::vector<Change> with_axes_whole(const std::vector<Change>& factors) {
  std::vector<Change> whole;
  for (const Change& factor : factors) {
    if (whole.empty() || !factor.is_merged || factor.batch || whole.back().batch) {
      whole.push_back(factor);
    } else {
      whole.back() = {whole.back().from * factor.from, checked_mul(whole.back().to, factor.to)};
    }
  }
  return whole;
}

// A reversed partition makes a side of a single window whole again, so that its count can go nowhere else.
void rejoin_single_windows(Regrouped& map) {
  for (std::vector<Change>& side : std::span(map.factors).subspan(1)) {
    if (side.size() == 2 && side[0].counts_windows && side[0].from == 1 && !side[1].varies())
      side = {{side[1].from, checked_mul(side[0].to, side[1].to)}};
  }
}

}  // namespace

std::optional<Regrouped> regroup(const std::vector<Change>& factors, const Shape& old_result,
                                 const ReshapeHints& hints) {
  if (old_result.empty() || element_count(old_result) == 0) return std::nullopt;
  std::int64_t old_count = 1;
  std::int64_t count = 1;
  for (const Change& factor : factors) {
    old_count = checked_mul(old_count, factor.from);
    count = checked_mul(count, factor.to);
  }
  if (old_count != element_count(old_result)) return std::nullopt;
  auto result = Dealer(old_result, hints).deal(factors);
  // Only a map's axes are known to be one side each.
  if (!result && old_result.size() == kWindowedRank && hints.reads_map)
    result = Dealer(old_result, hints).deal(with_axes_whole(factors));
  if (!result || result->indivisible) return result;
  for (std::size_t axis = 0; axis < old_result.size(); ++axis) {
    std::int64_t product = 1;
    for (const Change& factor : result->factors[axis]) product *= factor.from;
    if (product != old_result[axis]) return std::nullopt;
  }
  if (hints.reads_windows && old_result.size() == 4) rejoin_single_windows(*result);
  return element_count(result->shape) == count ? result : std::nullopt;
}

}  // namespace onnx_mem
