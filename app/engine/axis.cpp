#include "app/engine/axis.h"

#include <algorithm>
#include <cmath>

namespace onnx_mem {
namespace {

// After these, every other try bisects, so a poor linear guess costs little.
constexpr int kTriesOnTheLine = 4;
// While nothing has failed, a try is at most this many times the largest that fitted.
constexpr double kLongestLeap = 4;

}  // namespace

std::int64_t largest_within(const Axis& axis, Bytes capacity, const NeedAt& need_at, std::optional<Slope> slope) {
  const std::int64_t beyond = (axis.ceiling / axis.step) + 1;
  std::int64_t fits = 0;
  std::int64_t fails = beyond;
  double guess = slope ? slope->first_guess / static_cast<double>(axis.step) : ratio(fails, 2);
  for (int tries = 1; fails - fits > 1; ++tries) {
    auto first =
        static_cast<std::int64_t>(std::clamp(guess, static_cast<double>(fits + 1), static_cast<double>(fails - 1)));
    if (axis.checked_from != nullptr) first = std::max(axis.checked_below(first + 1), axis.checked_from(fits + 1));
    std::int64_t steps = first;
    std::optional<Bytes> need = need_at(steps * axis.step);
    while (!need && steps + 1 < std::min(fails, first + axis.tries_when_refused)) need = need_at(++steps * axis.step);
    if (need && *need <= capacity) {
      fits = steps;
    } else {
      fails = axis.checked_below != nullptr ? axis.checked_below(first) + 1 : first;
    }
    guess = ratio(fits + fails, 2);
    if (!slope) continue;
    const Bytes per_steps = need.value_or(INT64_MAX / 2) - slope->at_zero;
    if (per_steps > 0 && (tries <= kTriesOnTheLine || tries % 2 == 0)) {
      guess = static_cast<double>(steps) *
              std::pow(std::max(ratio(capacity - slope->at_zero, per_steps), 0.0), 1 / slope->power);
    } else if (fails == beyond) {
      guess = std::min(guess, kLongestLeap * static_cast<double>(fits));
    }
  }
  return fits * axis.step;
}

}  // namespace onnx_mem
