#include "runtimes/demand.h"

#include <algorithm>

namespace onnx_mem {

Requirement Demand::on(const Device& device, const Environment& environment) {
  const Range overhead = overhead_of(device, environment, workload_.allocations().trains());
  const Bytes limit =
      std::min(device.capacity - overhead.central, scaled(device.capacity, environment.memory_share.value_or(1)));
  return on_device(held(device, limit, environment), overhead, environment);
}

Requirement Demand::at_least(const Device& device, const Environment& environment) const {
  return on_device(least_held(environment), overhead_of(device, environment, workload_.allocations().trains()),
                   environment);
}

Requirement Demand::on_device(Requirement held, Range overhead, const Environment& environment) const {
  held.low = std::max<Bytes>(held.low - workload_.may_shrink, 0);
  Requirement need = in_all(held, overhead, environment);
  const Bytes settled = environment.calibration ? environment.calibration->settled : 0;
  need.high += with_margin(std::max<Bytes>(workload_.may_grow - settled, 0));
  need.can_index = can_index();
  // A runtime that may use only a share of a device needs one that is so much larger. The context lies outside it.
  const auto confine = [](Bytes& size, Bytes context, double share) {
    size = std::max(size, scaled(size - context, 1 / share));
  };
  const double share = environment.memory_share.value_or(1);
  const Range context =
      environment.calibration ? Range{overhead.central, overhead.central, overhead.central} : overhead;
  confine(need.low, context.low, share);
  confine(need.central, context.central, share);
  confine(need.high, context.high, environment.memory_share.value_or(least_share()));
  return need;
}

Requirement Demand::in_one_block(Bytes size) const {
  return {live(), size, with_margin(size) + workspace_over_peak(), size};
}

Bytes Demand::workspace_over_peak() const { return workload_.peaks.with_workspaces - live(); }

}  // namespace onnx_mem
