#include "app/engine/estimator.h"

#include <algorithm>
#include <bit>

#include "analyzer/ir/error.h"
#include "app/engine/step_time.h"
#include "passes/remat/planner.h"

namespace onnx_mem {
namespace {

// A batch of 1 makes views of what would be copies, and 2 is a usual export size, so neither is typical.
constexpr std::int64_t kSmallestAnchor = 3;
constexpr std::int64_t kAnchorDistance = 64;
// The searches for devices of about one size try the same batches.
constexpr std::size_t kRecentBatches = 3;
constexpr std::int64_t kEveryBatchUpTo = 64;
constexpr std::int64_t kChecksInDoubling = 16;

// The distance from a batch down to the next one that is checked.
std::int64_t spacing_at(std::int64_t batch) {
  if (batch <= kEveryBatchUpTo) return 1;
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(batch - 1))) / kChecksInDoubling;
}

}  // namespace

std::array<std::int64_t, 2> anchor_batches(const Session& session) {
  const std::int64_t near = std::max(session.batch(), kSmallestAnchor);
  return {near, near + kAnchorDistance};
}

std::int64_t checked_batch_from(std::int64_t batch) { return round_up(batch, spacing_at(batch)); }
std::int64_t checked_batch_below(std::int64_t batch) { return checked_batch_from(batch) - spacing_at(batch); }

Estimator::Estimator(Session& session, Scenario scenario, Doubt doubt)
    : session_(&session), scenario_(std::move(scenario)), graph_(session.build(session.batch(), scenario_)) {
  for (const Fact& fact : graph_.facts.all()) {
    if (doubt == Doubt::Ignored || !fact.widens_range || !fact.otherwise) continue;
    const std::int64_t batch_factor = fact.otherwise == Reading::WholeBatch ? scenario_.devices.front().replicas : 1;
    rivals_.push_back({std::make_unique<Estimator>(session, scenario_.with(*fact.otherwise), Doubt::Ignored),
                       fact.basis == Basis::Guess, batch_factor});
  }
  demand_ = demand_for(requested_workload(), session.batch());
}

Requirement Estimator::requirement(const Device& device) {
  Requirement need = demand_->on(device, environment());
  const std::int64_t checked = checked_batch_from(session_->batch());
  if (checked == session_->batch() || !scenario_.runtime->capabilities().fragments || !batch_can_change()) return need;
  try {
    const Requirement larger = demand_at(checked).on(device, environment());
    need.high = std::max(larger.high, need.central);
    need.can_index = larger.can_index;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the model refuses that batch, so its own figure stands
  }
  return need;
}

std::unique_ptr<Demand> Estimator::demand_for(Workload workload, std::int64_t batch) {
  const Bytes peak = rivals_.empty() && workload.possible.empty() ? 0 : peak_of(workload.buffers);
  if (!workload.possible.empty()) workload.may_grow = workload.peak_with(workload.possible) - peak;
  const auto whole = std::ranges::find_if(
      rivals_, [](const Rival& rival) { return rival.batch_factor > 1 && rival.estimator->batch_can_change(); });
  for (const Rival& rival : rivals_) {
    const bool scales = rival.batch_factor == 1 || rival.estimator->batch_can_change();
    const Bytes excess = scales ? rival.estimator->demand_at(checked_mul(batch, rival.batch_factor)).live() - peak
                                : checked_mul(peak - workload.resident_bytes(), rival.batch_factor - 1);
    // Costlier readings may all be true together. Where one card may get the whole batch, the others apply to that.
    Bytes together = std::max<Bytes>(excess, 0);
    if (whole != rivals_.end() && excess > 0 && rival.batch_factor == 1 && rival.estimator->batch_can_change()) {
      const std::int64_t all = checked_mul(batch, whole->batch_factor);
      together = std::max(together, rival.estimator->demand_at(all).live() - whole->estimator->demand_at(all).live());
    }
    workload.may_grow += together;
    if (rival.may_be_less) workload.may_shrink = std::max(workload.may_shrink, -excess);
  }
  return scenario_.runtime->demand(std::move(workload));
}

Trace Estimator::trace(std::int64_t batch) const {
  return {session_->build(batch, scenario_), *scenario_.runtime, batch};
}

Workload Estimator::requested_workload() const {
  const std::int64_t batch = session_->batch();
  Workload workload = Trace(graph_, *scenario_.runtime, batch).workload();
  // What a compiler can fall back on sets only the low end, which no search for a batch needs.
  if (scenario_.runtime->capabilities().recomputes_unasked && scenario_.trains() && scenario_.recipe.plan.empty()) {
    const Plan blocks = blocks_plan(session_->forward(batch, scenario_));
    workload.rematerialized_peak = peak_of(session_->build(batch, scenario_.with(blocks)));
  }
  return workload;
}

void Estimator::anchor() {
  if (anchor_) return;
  const auto [near, far] = anchor_batches(*session_);
  Trace first = near == session_->batch() ? Trace(graph_, *scenario_.runtime, near) : trace(near);
  straight_ = first.learn_growth(trace(far));
  anchor_ = std::move(first);
}

Demand& Estimator::demand_at(std::int64_t batch) {
  if (batch == session_->batch()) return *demand_;
  const auto known = std::ranges::find(recent_, batch, [](const auto& entry) { return entry.first; });
  if (known != recent_.end()) return *known->second;
  anchor();
  Workload workload = straight_ && anchor_ && batch > 1 ? anchor_->at(batch) : trace(batch).workload();
  recent_.emplace_front(batch, demand_for(std::move(workload), batch));
  if (recent_.size() > kRecentBatches) recent_.pop_back();
  return *recent_.front().second;
}

const std::vector<Launch>& Estimator::launches_at(std::int64_t batch) {
  if (!launches_.contains(batch)) {
    launches_[batch] = batch == session_->batch() ? launches_of(graph_, scenario_)
                                                  : launches_of(session_->build(batch, scenario_), scenario_);
  }
  return launches_[batch];
}

std::optional<double> Estimator::step_seconds(std::int64_t batch, const Device& device) {
  if (!is_timed(scenario_, device)) return std::nullopt;
  if (batch == session_->batch()) return seconds_of(launches_at(batch), device);
  const auto [near, far] = anchor_batches(*session_);
  std::vector<Launch> launches = launches_at(near);
  const std::vector<Launch>& larger = launches_at(far);
  if (!straight_ || batch == 1 || launches.size() != larger.size()) return seconds_of(launches_at(batch), device);
  const double along = ratio(batch - near, far - near);
  for (std::size_t index = 0; index < launches.size(); ++index) {
    launches[index].flops += along * (larger[index].flops - launches[index].flops);
    launches[index].bytes += along * (larger[index].bytes - launches[index].bytes);
  }
  return seconds_of(launches, device);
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
