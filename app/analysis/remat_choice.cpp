#include "app/analysis/remat_choice.h"

#include <algorithm>

#include "app/analysis/estimator.h"

namespace onnx_mem {
namespace {

constexpr int kBudgetTries = 12;

// Budgets are on eager PyTorch's live tensors. A device, or another runtime, is met by tightening one until it holds.
void plan_to_fit(Session& session, const Scenario& scenario, Planner& planner, RematResult& remat) {
  const Device& device = scenario.devices.front();
  MeasuredPlan chosen = planner.cheapest(
      scenario.runtime == Runtime::PyTorch ? scenario.settings.budget.value_or(device.capacity) : INT64_MAX);
  for (int tries = 0;; ++tries) {
    Estimator estimator(session, scenario, chosen.plan);
    const Requirement need = estimator.requirement(device);
    const double room = scenario.settings.budget ? ratio(*scenario.settings.budget, estimator.demand().live())
                                                 : ratio(device.capacity - need.context, need.high - need.context);
    remat.budget_met = room >= 1;
    if (remat.budget_met || tries == kBudgetTries) break;
    MeasuredPlan tighter =
        tries + 1 == kBudgetTries ? planner.lowest() : planner.cheapest(scaled(chosen.peak, std::min(room, 0.995)));
    if (tighter.peak >= chosen.peak) break;
    chosen = std::move(tighter);
  }
  remat.plan = std::move(chosen.plan);
}

}  // namespace

RematResult choose_remat(Session& session, const Scenario& scenario, Detail detail) {
  const Remat choice = scenario.settings.remat;
  RematResult remat{.budget = scenario.settings.budget};
  const bool draws_curve = detail == Detail::Everything && scenario.runtime == Runtime::PyTorch;
  if (!scenario.trains() || (choice == Remat::None && !draws_curve)) return remat;
  const Graph forward = eager_forward(session, session.batch(), scenario);
  if (choice == Remat::Blocks) remat.plan = blocks_plan(forward);
  if (choice == Remat::Blocks && !draws_curve) return remat;
  Planner planner(forward, scenario.step_options());
  remat.curve = planner.curve();
  if (choice == Remat::Min) remat.plan = planner.lowest().plan;
  if (choice == Remat::Auto) plan_to_fit(session, scenario, planner, remat);
  return remat;
}

}  // namespace onnx_mem
