#include "analyzer/shapes/retarget/units.h"

#include <algorithm>
#include <ranges>

namespace onnx_mem {
namespace {

// Judged. Only their order matters: what later nodes need counts for more than the usual order of axes.
constexpr int kImpossible = 200;
constexpr int kEvidence = 40;
constexpr int kOpenAxis = 10;
constexpr int kUnusual = 8;
constexpr int kSharing = 6;
constexpr int kLessUsual = 4;
constexpr int kSlight = 1;
// More than a reshape of any usual rank has.
constexpr std::size_t kMostWays = 256;

bool is_side(const Change& unit) { return unit.varies() && !unit.batch && !unit.counts_windows; }

class Placer {
 public:
  Placer(const UnitRun& run, const Shape& result, const ReshapeHints& hints)
      : run_(&run), result_(&result), hints_(&hints) {
    std::int64_t start = 1;
    for (std::size_t axis = 0; axis < result.size(); start *= result[axis++]) {
      if (start > run.position || start * result[axis] < run.position) continue;
      homes_.push_back({axis, {}, result[axis] == 1, start < run.position});
    }
  }

  // The placements that no evidence rules out, the most usual first.
  std::vector<std::vector<std::size_t>> place() {
    if (homes_.size() > 1) {
      for (Home& home : homes_) home.use = hints_->use_of(home.axis);
    }
    std::vector<Way> ways(1);
    for (std::size_t index = 0; index < run_->units.size(); ++index) {
      for (const Way& way : std::exchange(ways, {})) {
        for (std::size_t home = way.homes.empty() ? 0 : way.homes.back(); home < homes_.size(); ++home) {
          Way& next = ways.emplace_back(way);
          next.cost += cost_of(index, homes_[home]) + (index > 0 ? cost_of_pair(index, way.homes.back(), home) : 0);
          next.homes.push_back(home);
        }
      }
      std::ranges::sort(ways, [](const Way& one, const Way& other) {
        if (one.cost != other.cost) return one.cost < other.cost;
        return std::ranges::lexicographical_compare(one.homes | std::views::reverse, other.homes | std::views::reverse);
      });
      ways.resize(std::min(ways.size(), kMostWays));
    }
    std::vector<std::vector<std::size_t>> placements;
    for (const Way& way : ways) {
      if (way.cost >= ways.front().cost + kEvidence) break;
      std::vector<std::size_t> axes(way.homes.size());
      std::ranges::transform(way.homes, axes.begin(), [&](std::size_t home) { return homes_[home].axis; });
      const auto is_alike = [&](const std::vector<std::size_t>& other) { return grows_alike(axes, other); };
      if (std::ranges::none_of(placements, is_alike)) placements.push_back(std::move(axes));
    }
    return placements;
  }

 private:
  struct Home {
    std::size_t axis;
    AxisUse use;
    bool is_unit;
    bool is_before;  // it holds the factor before the run
  };
  struct Way {
    int cost = 0;
    std::vector<std::size_t> homes;
  };

  [[nodiscard]] bool grows_alike(const std::vector<std::size_t>& one, const std::vector<std::size_t>& other) const {
    for (std::size_t index = 0; index < one.size(); ++index) {
      const Change& unit = run_->units[index];
      if (unit.varies() && !unit.batch && one[index] != other[index]) return false;
    }
    return true;
  }

  [[nodiscard]] int cost_of(std::size_t index, const Home& home) const {
    const Change& unit = run_->units[index];
    // An unchanged 1 changes no size. It only makes its axis less likely for the others.
    if (!unit.varies()) return unit.batch && home.axis > 0 ? kLessUsual : (home.is_unit ? 0 : kSharing);
    const int by_target = cost_by_target(home);
    if (unit.batch) return by_use(unit, home) + by_target + batch_by_custom(home);
    return by_use(unit, home) + by_target +
           (unit.counts_windows ? windows_by_custom(index, home) : side_by_custom(index, home));
  }

  // A -1 may stand for any size, so it decides only between axes that are otherwise as likely.
  [[nodiscard]] int cost_by_target(const Home& home) const {
    const bool has_own_axis = std::ranges::any_of(homes_, &Home::is_unit);
    // A computed size that has changed says nothing where the factor that it already holds has changed too.
    const bool is_explained = has_own_axis && !home.is_unit && (home.is_before ? run_->before : run_->after).varies();
    if (hints_->computed[home.axis] && !is_explained) return -kEvidence;
    return hints_->open == home.axis && !has_own_axis && run_->units.size() == 1 && run_->units.front().batch
               ? -kOpenAxis
               : 0;
  }

  static int by_use(const Change& unit, const Home& home) {
    const AxisUse& use = home.use;
    if (use.partner != nullptr) {
      const auto is_same = [&](const Change& factor) {
        return factor.sizes() == unit.sizes() && factor.batch == unit.batch;
      };
      // A side that was padded to whole windows grows by another factor than its partner.
      return std::ranges::any_of(use.partner->factors, is_same) ? -kEvidence : (unit.counts_windows ? -2 * kSlight : 0);
    }
    if (use.kind == AxisUse::Kind::Fixed) return kImpossible;
    if (use.kind == AxisUse::Kind::Batch && !unit.counts_windows) return unit.batch ? -kEvidence : kLessUsual;
    if (use.kind == AxisUse::Kind::Side && unit.batch) return kImpossible;
    if (unit.other_side > 0 && use.is_width == !unit.is_width && home.is_unit) return -kEvidence + kUnusual;
    if (use.kind == AxisUse::Kind::Side) return home.is_unit ? -kEvidence : -2 * kSlight;
    return 0;
  }

  // Between two axes, a batch joins the heads that follow it, but not the features at the end.
  [[nodiscard]] int batch_by_custom(const Home& home) const {
    if (home.is_unit) return 0;
    if (home.is_before) return kLessUsual + kUnusual;
    return home.axis + 1 == result_->size() ? 2 * kUnusual : kUnusual;
  }

  // A partition puts both counts beside the batch. Its reverse puts each in front of its window.
  [[nodiscard]] int windows_by_custom(std::size_t index, const Home& home) const {
    const Change& unit = run_->units[index];
    const bool is_in_sequence = index + 1 == run_->units.size() && run_->after.is_merged;
    if (is_in_sequence && home.axis == hints_->sequence_axis) return 0;
    const bool is_partition = unit.is_width || unit.is_merged || index + 1 < run_->units.size();
    if (home.axis == 0) return is_partition && result_->size() != kWindowedRank ? 0 : 2 * kUnusual;
    if (home.is_unit && result_->size() != kWindowedRank) return kLessUsual;
    if (home.is_unit) return unit.is_width && units_after(home) > 0 ? kSlight : 0;
    return home.is_before ? kUnusual + kSlight : kUnusual;
  }

  [[nodiscard]] int side_by_custom(std::size_t index, const Home& home) const {
    const Change& unit = run_->units[index];
    // A pixel shuffle puts each side in front of its factor.
    if (hints_->merges_blocks) return home.is_unit || home.is_before ? kUnusual : 0;
    if (hints_->sequence_axis) return home.axis == hints_->sequence_axis ? 0 : kEvidence;
    // A single frame joins the batch where its axis is dropped, but not where it is a factor of a sequence.
    const bool is_dropped = units_after(home) == 0 && !run_->after.is_merged;
    if (home.axis == 0 && run_->units.front().batch)
      return hints_->has_single_step && is_dropped ? -kSharing : 2 * kUnusual;
    const Change& neighbour = home.is_before ? run_->before : run_->after;
    // The sides of a map come after any new axes of 1.
    const std::size_t later_units = run_->units.size() - index - 1;
    if (home.is_unit) return unit.other_side == 0 || units_after(home) <= later_units ? 0 : kSlight;
    const bool is_other_side = neighbour.from == unit.other_side && (neighbour.other_side == 1 || !neighbour.varies());
    if (is_other_side)
      return (is_map() ? kSharing + kSlight : kLessUsual) + (home.is_before == unit.is_width ? 0 : kSlight);
    const bool is_features = unit.other_side == 0 && home.axis + 1 == result_->size();
    return kUnusual + kSlight + (is_features ? kLessUsual : 0) + (home.is_before ? kSlight : 0);
  }

  [[nodiscard]] std::size_t units_after(const Home& home) const {
    return std::ranges::count_if(homes_, [&](const Home& other) { return other.is_unit && other.axis > home.axis; });
  }

  // The result has room for both sides.
  [[nodiscard]] bool is_map() const { return result_->size() > 3 && !hints_->sequence_axis; }

  [[nodiscard]] int cost_of_pair(std::size_t index, std::size_t last, std::size_t home) const {
    const Change& first = run_->units[index - 1];
    const Change& second = run_->units[index];
    const bool are_sides = is_side(first) && is_side(second);
    if (last != home) return 0;
    const bool is_height_first = is_side(first) && first.other_side == 1 && !first.is_width;
    const bool is_width_second = is_side(second) && second.other_side == 1 && second.is_width && !first.batch;
    if (is_map() && (is_height_first || is_width_second)) return kUnusual;
    if (first.varies() && second.varies() && first.batch != second.batch && !second.is_merged)
      return kSharing + kSlight;
    if (are_sides || (second.is_merged && (is_side(first) || is_side(second))))
      return is_map() ? kUnusual : 2 * kSlight;
    if (!homes_[home].is_unit || second.is_merged) return 2 * kSlight;
    return first.varies() && !second.varies() ? kSharing - kSlight : kSharing;
  }

  const UnitRun* run_;
  const Shape* result_;
  const ReshapeHints* hints_;
  std::vector<Home> homes_;
};

}  // namespace

std::vector<std::size_t> place_units(const UnitRun& run, const Shape& result, const ReshapeHints& hints) {
  const std::vector<std::vector<std::size_t>> placements = Placer(run, result, hints).place();
  return placements[placements.size() > 1 ? hints.choose(placements.size()) : 0];
}

}  // namespace onnx_mem
