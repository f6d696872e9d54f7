#include "app/engine/remat_choice.h"

#include <algorithm>

#include "app/engine/batch_search.h"
#include "app/engine/step_time.h"

namespace onnx_mem {
namespace {

constexpr int kBudgetTries = 12;
constexpr double kLeastTightening = 0.995;

// The planner's budgets are on live tensors. A device, or a compiled step, is met by tightening one until it holds.
void plan_to_fit(Session& session, const Scenario& scenario, Planner& planner, RematChoice& choice) {
  RematResult& remat = choice.remat;
  const Device& device = scenario.devices.front();
  // A calibration may leave more room than the usual margins do.
  const Environment& environment = scenario.request.environment;
  const Bytes most = environment.calibration ? device.capacity : room_on(device, environment);
  MeasuredPlan chosen = planner.cheapest(scenario.is_compiled() ? INT64_MAX : scenario.recipe.budget.value_or(most));
  for (int tries = 0;; ++tries) {
    Estimator& estimator = choice.estimator.emplace(session, scenario.with(chosen.plan));
    const Requirement need = estimator.requirement(device);
    const double room = scenario.recipe.budget ? ratio(*scenario.recipe.budget, estimator.demand().live())
                                               : ratio(device.capacity - need.context, need.high - need.context);
    remat.budget_met = room >= 1;
    if (remat.budget_met || tries == kBudgetTries) break;
    MeasuredPlan tighter = tries + 1 == kBudgetTries
                               ? planner.lowest()
                               : planner.cheapest(scaled(chosen.peak, std::min(room, kLeastTightening)));
    if (tighter.peak >= chosen.peak) break;
    chosen = std::move(tighter);
  }
  remat.plan = std::move(chosen.plan);
}

Plan lowest_plan(Session& session, const Scenario& scenario, std::int64_t batch) {
  return Planner(session.forward(batch, scenario), scenario.recipe.training.step, clock_of(scenario)).lowest().plan;
}

// The safe batch is found with one plan. If a batch's own plan needs more than that one, that one is used.
void keep_safe_batches(Session& session, const Scenario& scenario, RematChoice& choice) {
  const Device& device = scenario.devices.front();
  Estimator& own =
      choice.estimator ? *choice.estimator : choice.estimator.emplace(session, scenario.with(choice.remat.plan));
  if (own.requirement(device).verdict(device.capacity) != Verdict::Tight || !own.batch_can_change()) return;
  Plan plan = plan_at_limit(session, scenario);
  Estimator other(session, scenario.with(plan));
  if (other.requirement(device).verdict(device.capacity) != Verdict::Fits) return;
  choice.remat.plan = std::move(plan);
  choice.remat.budget_met = true;
  choice.estimator = std::move(other);
}

}  // namespace

bool is_replanned(const Recipe& recipe, const Plan& plan) {
  // Without repeated blocks, the cuts are where the fewest tensors are alive.
  if (recipe.remat == Remat::Blocks) return !plan.empty() && plan.front().modules.empty();
  return recipe.trains() && recipe.remat != Remat::None;
}

Plan plan_at_limit(Session& session, const Scenario& scenario) {
  if (scenario.recipe.remat == Remat::Blocks) return blocks_plan(session.forward(far_batch(session), scenario));
  const Device& device = scenario.devices.front();
  Estimator plain(session, scenario.with(Plan()));
  std::int64_t batch = BatchSearch(plain).safe(device);
  Plan plan = lowest_plan(session, scenario, std::max<std::int64_t>(batch, 1));
  // At a small batch the weights hold the peak, and no plan lowers it. So the plan is made again near the answer.
  Estimator planned(session, scenario.with(plan));
  batch = BatchSearch(planned).safe(device);
  return lowest_plan(session, scenario, batch + 1);
}

RematChoice choose_remat(Session& session, const Scenario& scenario, Detail detail) {
  const Remat asked = scenario.recipe.remat;
  RematChoice choice{{.budget = scenario.recipe.budget}};
  RematResult& remat = choice.remat;
  const bool draws_curve = detail == Detail::Everything && !scenario.is_compiled() && session.script() == nullptr;
  if (!scenario.trains() || (asked == Remat::None && !draws_curve)) return choice;
  const Graph& forward = session.forward(session.batch(), scenario);
  if (asked == Remat::Blocks) remat.plan = blocks_plan(forward);
  if (asked != Remat::Blocks || draws_curve) {
    Planner planner(forward, scenario.recipe.training.step, clock_of(scenario));
    remat.curve = planner.curve();
    if (asked == Remat::Min) remat.plan = planner.lowest().plan;
    if (asked == Remat::Auto) plan_to_fit(session, scenario, planner, choice);
  }
  const bool may_miss = asked == Remat::Auto
                            ? !remat.budget_met && !remat.budget
                            : is_replanned(scenario.recipe, remat.plan) && scenario.request.devices_chosen;
  if (may_miss) keep_safe_batches(session, scenario, choice);
  return choice;
}

}  // namespace onnx_mem
