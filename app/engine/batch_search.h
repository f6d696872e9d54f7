#pragma once

#include "app/engine/axis.h"
#include "app/engine/estimator.h"

namespace onnx_mem {

// Finds the largest batches of one scenario on any device. They depend on nothing but the scenario and the device.
// The estimator's batch must be able to change.
class BatchSearch {
 public:
  explicit BatchSearch(Estimator& estimator);

  // The batch before the first whose verdict is not "fits"; or 0. Above `most_asked` it may be too high.
  std::int64_t safe(const Device& device, std::int64_t most_asked = INT64_MAX);
  // A batch whose central figure is within the capacity, while that of the next is not; or 0. Fragmentation does not
  // grow evenly, so there may be several.
  std::int64_t largest(const Device& device);
  std::optional<double> samples_per_second(std::int64_t batch, const Device& device);

 private:
  std::int64_t search(Axis batch, const Device& device, double usual_share, Bytes Requirement::* end,
                      const NeedAt& need_at);
  // The high end, or a bound on it that lies on the same side of the capacity.
  std::optional<Bytes> high_end_at(std::int64_t batch, const Device& device);
  std::optional<Requirement> requirement_at(std::int64_t batch, const Device& device);

  Estimator* estimator_;
  // Live tensors are nearly the whole of the need, and nearly a straight line in the batch.
  Bytes live_without_samples_ = 0;
  Bytes live_per_sample_ = 1;
};

}  // namespace onnx_mem
