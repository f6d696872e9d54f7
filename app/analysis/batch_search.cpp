#include "app/analysis/batch_search.h"

#include <algorithm>
#include <cmath>

#include "analyzer/ir/error.h"

namespace onnx_mem {
namespace {

// The line of live tensors is drawn through this batch and twice it.
constexpr std::int64_t kTypicalBatch = 64;
// Of a device, what live tensors usually fill. It only decides where a search starts.
constexpr double kUsualShare = 0.95;
constexpr double kSafeShare = 0.84;
constexpr std::int64_t kLargestBatch = std::int64_t{1} << 24;
constexpr int kTriesBeforeBisection = 4;

struct Goal {
  Bytes capacity;
  Bytes origin;  // the need without any sample
  std::int64_t ceiling;
};

// Each try is where the line from the origin through the last one meets the capacity.
template <typename Need>
std::int64_t last_within(const Goal& goal, double guess, Need need_at) {
  std::int64_t fits = 0;
  std::int64_t fails = goal.ceiling + 1;
  for (int tries = 1; fails - fits > 1; ++tries) {
    const auto batch =
        static_cast<std::int64_t>(std::clamp(guess, static_cast<double>(fits + 1), static_cast<double>(fails - 1)));
    Bytes need = INT64_MAX / 2;
    try {
      need = need_at(batch);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a batch that overflows or is refused does not fit
    }
    (need <= goal.capacity ? fits : fails) = batch;
    if (need > goal.origin && (tries <= kTriesBeforeBisection || tries % 2 == 0)) {
      guess = static_cast<double>(batch) * ratio(goal.capacity - goal.origin, need - goal.origin);
    } else {
      guess = std::min(ratio(fits + fails, 2), fails > goal.ceiling ? 4 * static_cast<double>(fits) : HUGE_VAL);
    }
  }
  return fits;
}

}  // namespace

BatchSearch::BatchSearch(Estimator& estimator) : estimator_(&estimator) {
  const Bytes typical = estimator.demand_at(kTypicalBatch).live();
  live_per_sample_ = std::max<Bytes>((estimator.demand_at(2 * kTypicalBatch).live() - typical) / kTypicalBatch, 1);
  live_without_samples_ = typical - (kTypicalBatch * live_per_sample_);
}

std::int64_t BatchSearch::largest(const Device& device, Bytes Requirement::* end) {
  const Environment& environment = estimator_->environment();
  const Bytes origin = live_without_samples_ + estimator_->demand().at_least(device, environment).context;
  const double share = end == &Requirement::high ? kSafeShare : kUsualShare;
  Goal goal{device.capacity, origin, kLargestBatch};
  double guess = share * ratio(device.capacity - origin, live_per_sample_);
  // A packing is slow and nearly always perfect, so only the batch that the live tensors allow is packed.
  if (estimator_->demand().workload().runtime == Runtime::Graph) {
    goal.ceiling = last_within(goal, guess, [&](std::int64_t batch) {
      return estimator_->demand_at(batch).at_least(device, environment).*end;
    });
    guess = static_cast<double>(goal.ceiling);
  }
  return last_within(goal, guess,
                     [&](std::int64_t batch) { return estimator_->demand_at(batch).on(device, environment).*end; });
}

}  // namespace onnx_mem
