#include "app/engine/batch_search.h"

#include <algorithm>
#include <map>

#include "analyzer/ir/error.h"

namespace onnx_mem {
namespace {

// The line of live tensors is drawn through this batch and twice it. Where tensors are padded, both are doubled, so
// that they are not padded to one size.
constexpr std::int64_t kTypicalBatch = 64;
// Of a device, what live tensors usually fill. It only decides where a search starts.
constexpr double kUsualShare = 0.95;
constexpr double kSafeShare = 0.84;
// Judged from scans of every batch: how many times smaller than a batch that fits one may be, and not fit. Inference
// has a few large tensors, so their placement changes the total more.
constexpr double kReachInTraining = 1.25;
constexpr double kReachInInference = 2;
constexpr std::int64_t kLargestBatch = std::int64_t{1} << 24;

}  // namespace

BatchSearch::BatchSearch(Estimator& estimator) : estimator_(&estimator) {
  const std::int64_t batch = kTypicalBatch * (estimator.scenario().runtime->capabilities().pads_tensors ? 2 : 1);
  const Bytes typical = estimator.demand_at(batch).live();
  live_per_sample_ = std::max<Bytes>((estimator.demand_at(2 * batch).live() - typical) / batch, 1);
  live_without_samples_ = typical - (batch * live_per_sample_);
}

std::optional<Requirement> BatchSearch::requirement_at(std::int64_t batch, const Device& device) {
  try {
    return estimator_->demand_at(batch).on(device, estimator_->environment());
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::int64_t BatchSearch::search(Axis batch, const Device& device, double usual_share, Bytes Requirement::* end,
                                 const NeedAt& need_at) {
  const Environment& environment = estimator_->environment();
  const Bytes origin = live_without_samples_ + estimator_->demand().at_least(device, environment).context;
  Slope slope{origin, usual_share * ratio(device.capacity - origin, live_per_sample_)};
  if (estimator_->demand().is_nearly_ideal()) {
    const auto least_at = [&](std::int64_t size) -> std::optional<Bytes> {
      try {
        return estimator_->demand_at(size).at_least(device, environment).*end;
      } catch (const Error&) {
        return std::nullopt;
      }
    };
    batch.ceiling = largest_within(batch, device.capacity, least_at, slope);
    slope.first_guess = static_cast<double>(batch.ceiling);
  }
  return largest_within(batch, device.capacity, need_at, slope);
}

std::int64_t BatchSearch::largest(const Device& device) {
  return search({.ceiling = kLargestBatch}, device, kUsualShare, &Requirement::central, [&](std::int64_t batch) {
    const std::optional<Requirement> need = requirement_at(batch, device);
    return need ? std::optional(need->central) : std::nullopt;
  });
}

std::optional<double> BatchSearch::samples_per_second(std::int64_t batch, const Device& device) {
  const std::optional<double> seconds = estimator_->step_seconds(batch, device);
  return seconds > 0 ? std::optional(static_cast<double>(batch) / seconds.value_or(1)) : std::nullopt;
}

std::optional<Bytes> BatchSearch::high_end_at(std::int64_t batch, const Device& device) {
  Environment hasty = estimator_->environment();
  hasty.takes_upper_bound = true;
  try {
    Demand& demand = estimator_->demand_at(batch);
    const Bytes least = demand.at_least(device, estimator_->environment()).sure_on(device.capacity);
    if (least > device.capacity) return least;
    const Bytes bound = demand.on(device, hasty).sure_on(device.capacity);
    return bound <= device.capacity ? bound : demand.on(device, estimator_->environment()).sure_on(device.capacity);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::int64_t BatchSearch::safe(const Device& device, std::int64_t most_asked) {
  std::map<std::int64_t, std::optional<Bytes>> known;
  const auto high_at = [&](std::int64_t batch) {
    const auto [entry, is_new] = known.try_emplace(batch);
    if (is_new) entry->second = high_end_at(batch, device);
    return entry->second;
  };
  Axis axis{.ceiling = kLargestBatch};
  if (!estimator_->scenario().runtime->capabilities().fragments)
    return search(axis, device, kSafeShare, &Requirement::high, high_at);
  const double reach = estimator_->scenario().trains() ? kReachInTraining : kReachInInference;
  axis.checked_from = checked_batch_from;
  axis.checked_below = checked_batch_below;
  // If a batch fits that is out of reach of the most that was asked, so do all that matter.
  if (most_asked < kLargestBatch / 2) axis.ceiling = checked_batch_from(scaled(most_asked, reach) + 1);
  std::int64_t safe = search(axis, device, kSafeShare, &Requirement::high, high_at);
  for (std::int64_t batch = checked_batch_below(safe); batch > 0 && ratio(safe, batch) <= reach;
       batch = checked_batch_below(batch)) {
    if (checked_batch_below(batch) < most_asked && high_at(batch) > device.capacity) safe = checked_batch_below(batch);
  }
  return safe;
}

}  // namespace onnx_mem
