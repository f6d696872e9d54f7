#pragma once

#include <list>

#include "app/analysis/scenario.h"
#include "app/analysis/trace.h"

namespace onnx_mem {

// What a scenario needs at any batch size. It builds the graph at two sizes and solves for the others.
class Estimator {
 public:
  Estimator(Session& session, const Scenario& scenario, Plan plan);

  // These three are at the requested batch.
  [[nodiscard]] const Graph& graph() const { return graph_; }
  Demand& demand() { return demand_; }
  Requirement requirement(const Device& device) { return demand_.on(device, environment_); }

  [[nodiscard]] const Environment& environment() const { return environment_; }

  bool batch_can_change();
  Demand& demand_at(std::int64_t batch);  // valid until the next call

 private:
  [[nodiscard]] Trace trace(std::int64_t batch, const Plan& plan) const;
  [[nodiscard]] Workload requested_workload() const;
  void anchor();
  void calibrate(Bytes measured);

  Session* session_;
  const Scenario* scenario_;
  Plan plan_;
  Graph graph_;
  Demand demand_;
  Environment environment_;
  std::optional<Trace> anchor_;  // what other batches are solved from, if it is `straight_`
  bool straight_ = false;
  std::optional<bool> batch_can_change_;
  std::list<std::pair<std::int64_t, Demand>> recent_;
};

}  // namespace onnx_mem
