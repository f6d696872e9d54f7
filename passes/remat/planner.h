#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "passes/remat/candidates.h"

namespace onnx_mem {

// The seconds that a node takes.
using Clock = std::function<double(const Graph&, const Node&)>;

struct MeasuredPlan {
  Plan plan;
  Bytes peak = 0;
  double recompute_fraction = 0;  // recomputed FLOPs over one forward pass's
  double cost = 0;                // what the planner minimises
};

struct CurvePoint {
  Bytes peak = 0;
  double recompute_fraction = 0;
  double lower_bound = 0;  // no scheme of any kind reaches this peak with less
};

Plan blocks_plan(const Graph& forward);
double recompute_fraction(const Graph& step);

// The trade-off between peak and recomputation, for an eager forward graph. With a clock, a plan costs the time that it
// adds and a charge for each checkpoint. Without one, it costs its FLOPs.
class Planner {
 public:
  Planner(Graph forward, const StepOptions& options, Clock clock = {});

  // The plan that costs least within the budget or, where none is within it, the one with the lowest peak.
  // Every answer is measured on the rewritten graph.
  MeasuredPlan cheapest(Bytes budget);
  MeasuredPlan lowest();
  [[nodiscard]] const std::vector<CurvePoint>& curve() const { return curve_; }  // cheapest first

 private:
  struct Choice {
    std::vector<int> spans;
    double cost = 0;  // as the solver counts it
  };

  [[nodiscard]] MeasuredPlan measure(Plan plan) const;
  const MeasuredPlan& measured(std::size_t point);
  const MeasuredPlan& measured_blocks();
  MeasuredPlan cheaper_within(Bytes budget, const MeasuredPlan& plan);  // that plan, or the blocks

  Graph forward_;
  StepOptions options_;
  Clock clock_;
  double checkpoint_cost_ = 0;
  std::vector<Span> spans_;
  std::vector<CurvePoint> curve_;
  std::vector<Choice> choices_;  // of each point
  std::map<std::size_t, MeasuredPlan> measured_;
  std::vector<Span> blocks_;
  double blocks_cost_ = 0;  // as the solver would count it
  std::optional<MeasuredPlan> measured_blocks_;
};

}  // namespace onnx_mem
