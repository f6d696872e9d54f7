#include "app/analysis/estimator.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "passes/remat/planner.h"

namespace onnx_mem {
namespace {

// A batch of 1 makes views of what would be copies, and 2 is a usual export size, so neither is typical.
constexpr std::int64_t kSmallestAnchor = 3;
constexpr std::int64_t kAnchorDistance = 64;
// Of a device, what live tensors usually fill. It only decides where a search starts.
constexpr double kUsualShare = 0.95;
constexpr double kSafeShare = 0.84;
constexpr std::int64_t kLargestBatch = std::int64_t{1} << 24;
// A measurement further from the prediction than this is of something else.
constexpr double kLargestCorrection = 3;

}  // namespace

Estimator::Estimator(Session& session, const Scenario& scenario, Plan plan)
    : session_(&session),
      scenario_(&scenario),
      graph_(final_graph(session, session.batch(), scenario, plan)),
      line_{std::move(plan)},
      environment_(scenario.settings.environment) {
  line_.requested.emplace(graph_, scenario.runtime, session.batch());
  if (scenario.runtime == Runtime::Xla && scenario.trains() && line_.plan.empty())
    rematerialized_ = {blocks_plan(eager_forward(session, session.batch(), scenario))};
  workload_ = workload_at(session.batch());
  if (const auto measured = scenario.settings.measured_peak) {
    const Requirement predicted =
        requirement(scenario.settings.measured_batch.value_or(session.batch()), scenario.devices.front());
    const double correction =
        ratio(*measured - predicted.context, std::max<Bytes>(predicted.reserved - predicted.context, 1));
    if (correction > kLargestCorrection || correction < 1 / kLargestCorrection) {
      throw Error(fmt::format("--calibrate {} is far from the predicted {}", format_bytes(*measured),
                              format_bytes(predicted.reserved)),
                  "give the whole device's reading for this scenario and batch, with preallocation turned off");
    }
    environment_.calibration = correction;
    known_.clear();
  }
}

Trace Estimator::trace(const Line& line, std::int64_t batch) const {
  return {final_graph(*session_, batch, *scenario_, line.plan), scenario_->runtime, batch};
}

void Estimator::anchor(Line& line) const {
  if (line.near) return;
  const std::int64_t near = std::max(session_->batch(), kSmallestAnchor);
  Trace first = near == session_->batch() && line.requested ? *line.requested : trace(line, near);
  line.straight = first.learn_growth(trace(line, near + kAnchorDistance));
  line.near = std::move(first);
}

Workload Estimator::along(Line& line, std::int64_t batch) const {
  if (batch == session_->batch())
    return (line.requested ? *line.requested : line.requested.emplace(trace(line, batch))).workload();
  anchor(line);
  if (line.straight && line.near && batch > 1) return line.near->at(batch);
  return trace(line, batch).workload();
}

Workload Estimator::workload_at(std::int64_t batch) {
  Workload workload = along(line_, batch);
  // Searches need only the central and the high end, so the low one is left out of them.
  if (rematerialized_ && batch == session_->batch())
    workload.rematerialized_peak = timeline_of(along(*rematerialized_, batch).buffers).peak();
  return workload;
}

Requirement Estimator::requirement(std::int64_t batch, const Device& device) {
  const std::pair key{batch, device.id};
  if (!known_.contains(key))
    known_[key] = requirement_of(batch == session_->batch() ? workload_ : workload_at(batch), device, environment_);
  return known_[key];
}

bool Estimator::batch_can_change() {
  if (!batch_can_change_) {
    try {
      if (session_->inputs().batch()) anchor(line_);
    } catch (const Error&) {
      line_.near.reset();
    }
    batch_can_change_ = line_.near.has_value();
  }
  return *batch_can_change_;
}

std::int64_t Estimator::largest_batch(const Device& device, Bytes Requirement::* end) {
  struct Probe {
    std::int64_t batch;
    Bytes need;
  };
  Probe fits{0, 0};
  Probe fails{kLargestBatch + 1, 0};
  // The need is nearly a straight line, so each try is where the line through the last one meets the capacity.
  // Live tensors are cheap to sum, and nearly the whole of the need.
  const auto live = [&](std::int64_t size) { return timeline_of(workload_at(size).buffers).peak(); };
  const Bytes near = live(kAnchorDistance);
  const Bytes per_sample = std::max<Bytes>((live(2 * kAnchorDistance) - near) / kAnchorDistance, 1);
  const Bytes origin = near - (kAnchorDistance * per_sample) + requirement(session_->batch(), device).context;
  const double share = end == &Requirement::high ? kSafeShare : kUsualShare;
  std::int64_t batch = std::clamp<std::int64_t>(scaled(device.capacity - origin, share) / per_sample, 1, kLargestBatch);
  for (int tries = 1; fails.batch - fits.batch > 1; ++tries) {
    Probe probe{batch, INT64_MAX / 2};
    try {
      probe.need = requirement(batch, device).*end;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a batch that overflows or is refused does not fit
    }
    (probe.need <= device.capacity ? fits : fails) = probe;
    const double slope = ratio(probe.need - origin, probe.batch);
    const double guess = static_cast<double>(probe.batch) + (static_cast<double>(device.capacity - probe.need) / slope);
    const bool bisects = !(slope > 0) || (tries > 4 && tries % 2 == 1);
    const std::int64_t halfway =
        fails.need == 0 ? std::min(4 * fits.batch, kLargestBatch) : (fits.batch + fails.batch) / 2;
    batch = bisects ? halfway : static_cast<std::int64_t>(std::clamp(guess, 0.0, static_cast<double>(kLargestBatch)));
    batch = std::max(std::min(batch, fails.batch - 1), fits.batch + 1);
  }
  return fits.batch;
}

}  // namespace onnx_mem
