// Works a run out at sizes that were not recorded. Each storage is fitted by itself: a line through two peaks misses
// that another moment holds the peak at another size.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "analyzer/ir/error.h"
#include "analyzer/ir/setting.h"
#include "analyzer/ir/text.h"
#include "analyzer/shapes/script.h"

namespace onnx_mem {
namespace {

using Storage = Sample::Storage;
using Samples = std::vector<const Sample*>;

struct Point {
  std::int64_t size;
  std::int64_t value;
};

double power_of(std::int64_t size, std::int64_t base, int power) { return std::pow(ratio(size, base), power); }

// The parabola through three points, or the line through two, in Newton's form.
struct Parabola {
  explicit Parabola(std::span<const Point> through)
      : first(through[0]), second(through[1]), slope(slope_of(first, second)) {
    if (through.size() > 2)
      curvature = (slope_of(second, through[2]) - slope) / static_cast<double>(through[2].size - first.size);
  }
  static double slope_of(Point from, Point to) { return ratio(to.value - from.value, to.size - from.size); }
  [[nodiscard]] double at(std::int64_t size) const {
    return static_cast<double>(first.value) +
           (static_cast<double>(size - first.size) * (slope + (curvature * static_cast<double>(size - second.size))));
  }

  Point first;
  Point second;
  double slope;
  double curvature = 0;
};

// `points` are two or three, by rising size.
std::int64_t fitted(std::span<const Point> points, ScriptAxis axis, std::int64_t size) {
  const Point last = points.back();
  if (std::ranges::is_sorted(points, std::greater(), &Point::value)) {
    // What a loop keeps may shrink with the batch, since the loop gets shorter.
    const bool is_constant = points.front().value == last.value;
    return is_constant || size >= points.front().size
               ? points.front().value
               : checked_integer(static_cast<double>(points.front().value) * ratio(points.front().size, size));
  }
  const Parabola curve(points);
  const double square = static_cast<double>(last.value) / std::pow(static_cast<double>(last.size), 2);
  const bool rises = std::ranges::adjacent_find(points, std::greater_equal(), &Point::value) == points.end();
  if (rises && axis == ScriptAxis::Resolution) {
    // Attention over an image's patches grows with the square of its area.
    const Point first = points.front();
    const double power =
        first.value > 0 ? std::log(ratio(last.value, first.value)) / std::log(ratio(last.size, first.size)) : 2;
    if (power > 3) return checked_integer(std::ceil(static_cast<double>(last.value) * power_of(size, last.size, 4)));
  }
  // A parabola that opens downward, or faster than a square does, comes from rounding or from a short last batch.
  if (rises && curve.curvature >= 0 && curve.curvature <= 2 * square)
    return std::max<std::int64_t>(checked_integer(std::round(curve.at(size))), 0);
  if (axis == ScriptAxis::Resolution) {
    double most = 0;
    for (const Point& point : points)
      most = std::max(most, static_cast<double>(point.value) * power_of(size, point.size, size > point.size ? 2 : 0));
    return checked_integer(std::ceil(most));
  }
  std::int64_t per_unit = 0;
  for (const Point& point : points) per_unit = std::max(per_unit, ceil_div(point.value, point.size));
  return checked_mul(per_unit, size);
}

bool has_same_course(const Sample& one, const Sample& other) {
  const auto life = [](const Storage& storage) { return std::tuple(storage.birth, storage.death, storage.kind); };
  return one.steps.size() == other.steps.size() && std::ranges::equal(one.storages, other.storages, {}, life, life);
}

// The runs that differ from the first in this size alone, by rising size.
Samples samples_along(const Script& script, ScriptAxis axis) {
  std::map<std::int64_t, const Sample*> along;
  for (const Sample& sample : script.samples) {
    ScriptSizes others = sample.sizes;
    if (!others.contains(axis)) continue;
    others[axis] = script.samples.front().sizes.at(axis);
    if (others == script.samples.front().sizes) along.try_emplace(sample.sizes.at(axis), &sample);
  }
  Samples samples;
  for (const auto& [size, sample] : along) samples.push_back(sample);
  return samples;
}

Strings sizes_of(const Samples& samples, ScriptAxis axis) {
  Strings sizes;
  for (const Sample* sample : samples) sizes.push_back(std::to_string(sample->sizes.at(axis)));
  return sizes;
}

// `result` has the same steps as `first`, and may have been resized along other axes already.
void fit_along(const Samples& samples, const Sample& first, ScriptAxis axis, std::int64_t size, Sample& result) {
  std::vector<Point> points(samples.size());
  const auto resize = [&](std::int64_t& value, const auto& read) {
    std::ranges::transform(samples, points.begin(),
                           [&](const Sample* sample) { return Point{sample->sizes.at(axis), read(*sample)}; });
    const std::int64_t alone = fitted(points, axis, size);
    const std::int64_t recorded = read(first);
    value = value == recorded || recorded == 0
                ? alone
                : checked_integer(std::round(static_cast<double>(value) * ratio(alone, recorded)));
  };
  for (std::size_t index = 0; index < result.storages.size(); ++index) {
    Storage& storage = result.storages[index];
    const auto is_unchanged = [&](const Sample* sample) {
      return sample->storages[index].bytes == first.storages[index].bytes;
    };
    if (std::ranges::all_of(samples, is_unchanged)) continue;
    resize(storage.bytes, [&](const Sample& sample) { return sample.storages[index].bytes; });
    const auto has_rank = [&](const Sample* sample) {
      return sample->storages[index].shape.size() == storage.shape.size();
    };
    for (std::size_t dim = 0; dim < storage.shape.size() && std::ranges::all_of(samples, has_rank); ++dim)
      resize(storage.shape[dim], [&](const Sample& sample) { return sample.storages[index].shape[dim]; });
  }
  if (result.growth && std::ranges::all_of(samples, [](const Sample* sample) { return sample->growth.has_value(); })) {
    resize(result.growth->bytes_per_step,
           [](const Sample& sample) { return sample.growth.value_or(Sample::Growth()).bytes_per_step; });
    const Sample::Growth recorded = first.growth.value_or(Sample::Growth());
    // A loop over a data set gets shorter as the batch grows.
    if (samples.front()->growth.value_or(recorded).steps != samples.back()->growth.value_or(recorded).steps)
      result.growth->steps = ceil_div(checked_mul(recorded.steps, first.sizes.at(axis)), size);
  }
  result.notes.push_back(fmt::format("{} {} is worked out from runs at {}", word_of(axis), size,
                                     fmt::join(sizes_of(samples, axis), ", ")));
}

// Without runs to compare, all but the model's own state is taken to grow as fast as it commonly can.
void bound_along(ScriptAxis axis, std::int64_t size, Sample& result) {
  const std::int64_t recorded = result.sizes.at(axis);
  std::set<Bytes> state;
  for (const Storage& storage : result.storages) {
    if (storage.role == Role::Weight) state.insert(storage.bytes);
  }
  for (Storage& storage : result.storages) {
    const bool is_state = storage.role == Role::Weight || storage.role == Role::Optimizer ||
                          (storage.role == Role::Gradient && state.contains(storage.bytes));
    if (is_state || size < recorded) continue;
    storage.bytes = axis == ScriptAxis::Batch
                        ? checked_mul(ceil_div(storage.bytes, recorded), size)
                        : checked_integer(static_cast<double>(storage.bytes) * power_of(size, recorded, 2));
  }
  if (result.growth && size > recorded)
    result.growth->bytes_per_step =
        scaled(result.growth->bytes_per_step, power_of(size, recorded, axis == ScriptAxis::Batch ? 1 : 2));
  result.exact = false;
  result.notes.push_back(
      fmt::format("the program's course changes with its {0}, so {0} {1} is a bound from the run at {2}; `onnx-mem "
                  "run` at that size is exact",
                  word_of(axis), size, recorded));
}

// The run to start from. With one size to change, that is the nearest at or above it, unless the first can be fitted.
const Sample& starting_point(const Script& script, const ScriptSizes& sizes) {
  const Sample& first = script.samples.front();
  std::vector<ScriptAxis> changed;
  for (const auto& [axis, size] : sizes) {
    if (size != first.sizes.at(axis)) changed.push_back(axis);
  }
  if (changed.size() != 1) return first;
  const ScriptAxis axis = changed.front();
  const Samples along = samples_along(script, axis);
  const auto company = [&](const Sample* one) {
    return std::ranges::count_if(along, [&](const Sample* other) { return has_same_course(*one, *other); });
  };
  if (company(&first) > 1) return first;
  if (const auto fits = std::ranges::find_if(along, [&](const Sample* one) { return company(one) > 1; });
      fits != along.end())
    return **fits;
  const auto above =
      std::ranges::find_if(along, [&](const Sample* one) { return one->sizes.at(axis) >= sizes.at(axis); });
  return above != along.end() ? **above : *along.back();
}

}  // namespace

ScriptSizes sizes_for(const Script& script, const SizeRequest& request) {
  SizeRequest others = request;
  others.batch = others.tokens = std::nullopt;
  others.resolution.reset();
  others.strict = false;
  const auto& sides = request.resolution;
  if (others != SizeRequest() || (sides && (sides->height != sides->width || sides->depth > 0))) {
    throw Error(
        "the recording of a script has no inputs to size",
        fmt::format("give {}, {} or {} as one number", setting::kBatch, setting::kResolution, setting::kTokens));
  }
  ScriptSizes sizes = script.samples.front().sizes;
  for (const auto& [axis, size] :
       {std::pair(ScriptAxis::Batch, request.batch),
        std::pair(ScriptAxis::Resolution, sides ? std::optional(sides->height) : std::nullopt),
        std::pair(ScriptAxis::Tokens, request.tokens)}) {
    if (size && !sizes.contains(axis)) {
      throw Error(fmt::format("the script was recorded without a {} that can change",
                              axis == ScriptAxis::Tokens ? "length" : word_of(axis)),
                  fmt::format("record it again with --{0} N, and {{{0}}} among its arguments", word_of(axis)));
    }
    if (size) sizes[axis] = *size;
  }
  return sizes;
}

Sample sample_at(const Script& script, const ScriptSizes& sizes) {
  if (const auto exact = std::ranges::find(script.samples, sizes, &Sample::sizes); exact != script.samples.end())
    return *exact;
  const Sample& start = starting_point(script, sizes);
  Sample result = start;
  for (const auto& [axis, size] : sizes) {
    if (size == start.sizes.at(axis)) continue;
    Samples alike = samples_along(script, axis);
    std::erase_if(alike, [&](const Sample* other) { return !has_same_course(start, *other); });
    if (alike.size() > 3) alike.erase(alike.begin(), alike.end() - 3);
    // Two points cannot show whether growth is linear or quadratic. Only growth with the batch is nearly always linear.
    if (alike.size() < (axis == ScriptAxis::Batch ? 2 : 3)) {
      bound_along(axis, size, result);
    } else {
      fit_along(alike, start, axis, size, result);
    }
  }
  result.sizes = sizes;
  return result;
}

}  // namespace onnx_mem
