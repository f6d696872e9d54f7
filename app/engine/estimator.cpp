#include "app/engine/estimator.h"

#include <algorithm>
#include <bit>

#include "analyzer/ir/error.h"
#include "app/engine/step_time.h"
#include "passes/remat/planner.h"

namespace onnx_mem {
namespace {

// A batch of 1 may make views of what would be copies, and 2 is a usual export size, so neither need be typical.
constexpr std::int64_t kSmallestAnchor = 3;
constexpr std::int64_t kAnchorDistance = 64;
// Batches that had to be built are large, so few of them are kept.
constexpr std::size_t kMostBuiltBatches = 4;
constexpr std::int64_t kEveryBatchUpTo = 64;
constexpr std::int64_t kChecksInDoubling = 16;

// The distance from a batch down to the next one that is checked.
std::int64_t spacing_at(std::int64_t batch) {
  if (batch <= kEveryBatchUpTo) return 1;
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(batch - 1))) / kChecksInDoubling;
}

}  // namespace

std::int64_t near_batch(const Session& session) { return std::max(session.batch(), kSmallestAnchor); }
std::int64_t far_batch(const Session& session) { return near_batch(session) + kAnchorDistance; }

std::int64_t checked_batch_from(std::int64_t batch) { return round_up(batch, spacing_at(batch)); }
std::int64_t checked_batch_below(std::int64_t batch) { return checked_batch_from(batch) - spacing_at(batch); }

Estimator::Estimator(Session& session, Scenario scenario, Doubt doubt)
    : session_(&session),
      scenario_(std::move(scenario)),
      graph_(session.build(session.batch(), scenario_)),
      trace_(graph_, *scenario_.runtime, session.batch()) {
  for (const Fact& fact : graph_.facts.all()) {
    if (doubt == Doubt::Ignored || !fact.widens_range || !fact.otherwise) continue;
    const std::int64_t batch_factor = fact.otherwise == Reading::WholeBatch ? scenario_.devices.front().replicas : 1;
    rivals_.push_back({std::make_unique<Estimator>(session, scenario_.with(*fact.otherwise), Doubt::Ignored),
                       fact.basis == Basis::Guess, batch_factor});
    rivals_.back().estimator->drop_graph();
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

void Estimator::drop_graph() {
  graph_.nodes = std::vector<Node>();
  graph_.tensors = std::vector<Tensor>();
}

std::unique_ptr<Demand> Estimator::demand_for(Workload workload, std::int64_t batch) {
  const Bytes peak = workload.peaks.live;
  workload.may_grow = workload.peaks.with_possible - peak;
  const auto whole = std::ranges::find_if(
      rivals_, [](const Rival& rival) { return rival.batch_factor > 1 && rival.estimator->batch_can_change(); });
  for (const Rival& rival : rivals_) {
    const bool scales = rival.batch_factor == 1 || rival.estimator->batch_can_change();
    const Bytes excess = scales ? rival.estimator->demand_at(checked_mul(batch, rival.batch_factor)).live() - peak
                                : checked_mul(peak - workload.peaks.resident, rival.batch_factor - 1);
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

Workload Estimator::requested_workload() const {
  Workload workload = trace_.at(session_->batch());
  // What a compiler can fall back on sets only the low end, which no search for a batch needs.
  if (scenario_.runtime->capabilities().recomputes_unasked && scenario_.trains() && scenario_.recipe.plan.empty()) {
    workload.rematerialized_peak = [session = session_, scenario = scenario_] {
      const Plan blocks = blocks_plan(session->forward(session->batch(), scenario));
      return peak_of(session->build(session->batch(), scenario.with(blocks)));
    };
  }
  return workload;
}

Trace Estimator::anchor_at(std::int64_t batch) {
  const Graph graph = session_->build(batch, scenario_);
  // If the requested batch was timed, the safe one will be too.
  if (!launches_.empty()) launches_[batch] = launches_of(graph, scenario_);
  return {graph, *scenario_.runtime, batch};
}

void Estimator::anchor() {
  if (is_anchored_) return;
  const Trace far = anchor_at(far_batch(*session_));
  line_ = trace_.growing_to(far);
  if (const std::int64_t near = near_batch(*session_); !line_ && near != session_->batch())
    line_ = anchor_at(near).growing_to(far);
  is_anchored_ = true;
}

Demand& Estimator::demand_at(std::int64_t batch) {
  if (batch == session_->batch()) return *demand_;
  if (const auto known = demands_.find(batch); known != demands_.end()) return *known->second;
  anchor();
  if (!line_ && demands_.size() == kMostBuiltBatches) demands_.clear();
  Workload workload = line_ && batch > 1
                          ? line_->at(batch)
                          : Trace(session_->build(batch, scenario_), *scenario_.runtime, batch).at(batch);
  std::unique_ptr<Demand> demand = demand_for(std::move(workload), batch);
  return *(demands_[batch] = std::move(demand));
}

const std::vector<Launch>& Estimator::launches_at(std::int64_t batch) {
  if (!launches_.contains(batch)) {
    const bool has_graph = batch == session_->batch() && !graph_.tensors.empty();
    launches_[batch] =
        has_graph ? launches_of(graph_, scenario_) : launches_of(session_->build(batch, scenario_), scenario_);
  }
  return launches_[batch];
}

std::optional<double> Estimator::step_seconds(std::int64_t batch, const Device& device) {
  if (!is_timed(scenario_, device)) return std::nullopt;
  if (batch == session_->batch() || batch == 1 || !line_) return seconds_of(launches_at(batch), device);
  const std::int64_t near = line_->batch();
  const std::int64_t far = far_batch(*session_);
  std::vector<Launch> launches = launches_at(far);
  const std::vector<Launch>& smaller = launches_at(near);
  if (launches.size() != smaller.size()) return seconds_of(launches_at(batch), device);
  const double back = ratio(far - batch, far - near);
  for (std::size_t index = 0; index < launches.size(); ++index) {
    launches[index].flops += back * (smaller[index].flops - launches[index].flops);
    launches[index].bytes += back * (smaller[index].bytes - launches[index].bytes);
  }
  return seconds_of(launches, device);
}

bool Estimator::batch_can_change() {
  if (!batch_can_change_) {
    try {
      if (session_->inputs().batch()) anchor();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the model refuses other batches
    }
    batch_can_change_ = is_anchored_;
  }
  return *batch_can_change_;
}

}  // namespace onnx_mem
