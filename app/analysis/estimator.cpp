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
// The searches for devices of about one size try the same batches.
constexpr std::size_t kRecentBatches = 6;
// A measurement further from the prediction than this is of something else.
constexpr double kLargestCorrection = 3;

}  // namespace

Estimator::Estimator(Session& session, const Scenario& scenario, Plan plan)
    : session_(&session),
      scenario_(&scenario),
      plan_(std::move(plan)),
      graph_(final_graph(session, session.batch(), scenario, plan_)),
      demand_(requested_workload()),
      environment_(scenario.settings.environment) {
  if (scenario.settings.measured_peak) calibrate(*scenario.settings.measured_peak);
}

Trace Estimator::trace(std::int64_t batch, const Plan& plan) const {
  return {final_graph(*session_, batch, *scenario_, plan), scenario_->runtime, batch};
}

Workload Estimator::requested_workload() const {
  const std::int64_t batch = session_->batch();
  Workload workload = Trace(graph_, scenario_->runtime, batch).workload();
  // What XLA's compiler can fall back on sets only the low end, which no search for a batch needs.
  if (scenario_->runtime == Runtime::Xla && scenario_->trains() && plan_.empty()) {
    const Plan blocks = blocks_plan(eager_forward(*session_, batch, *scenario_));
    workload.rematerialized_peak = peak_of(trace(batch, blocks).workload().buffers);
  }
  return workload;
}

void Estimator::calibrate(Bytes measured) {
  const Requirement predicted = demand_at(scenario_->settings.measured_batch.value_or(session_->batch()))
                                    .on(scenario_->devices.front(), environment_);
  const double correction =
      ratio(measured - predicted.context, std::max<Bytes>(predicted.reserved - predicted.context, 1));
  if (correction > kLargestCorrection || correction < 1 / kLargestCorrection) {
    throw Error(fmt::format("--calibrate {} is far from the predicted {}", format_bytes(measured),
                            format_bytes(predicted.reserved)),
                "give the whole device's reading for this scenario and batch, with preallocation turned off");
  }
  environment_.calibration = correction;
}

void Estimator::anchor() {
  if (anchor_) return;
  const std::int64_t near = std::max(session_->batch(), kSmallestAnchor);
  Trace first = near == session_->batch() ? Trace(graph_, scenario_->runtime, near) : trace(near, plan_);
  straight_ = first.learn_growth(trace(near + kAnchorDistance, plan_));
  anchor_ = std::move(first);
}

Demand& Estimator::demand_at(std::int64_t batch) {
  if (batch == session_->batch()) return demand_;
  const auto known = std::ranges::find(recent_, batch, [](const auto& entry) { return entry.first; });
  if (known != recent_.end()) return known->second;
  anchor();
  recent_.emplace_front(batch, straight_ && anchor_ && batch > 1 ? anchor_->at(batch) : trace(batch, plan_).workload());
  if (recent_.size() > kRecentBatches) recent_.pop_back();
  return recent_.front().second;
}

bool Estimator::batch_can_change() {
  if (!batch_can_change_) {
    try {
      if (session_->inputs().batch()) anchor();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the model refuses other batches
    }
    batch_can_change_ = anchor_.has_value();
  }
  return *batch_can_change_;
}

}  // namespace onnx_mem
