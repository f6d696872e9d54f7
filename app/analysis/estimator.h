#pragma once

#include <map>

#include "app/analysis/scenario.h"
#include "app/analysis/trace.h"

namespace onnx_mem {

// What a scenario needs at any batch size. It builds the graph at two sizes and solves for the others.
class Estimator {
 public:
  Estimator(Session& session, const Scenario& scenario, Plan plan);

  [[nodiscard]] const Graph& graph() const { return graph_; }  // at the requested batch
  [[nodiscard]] const Workload& workload() const { return workload_; }
  Requirement requirement(std::int64_t batch, const Device& device);
  [[nodiscard]] const Environment& environment() const { return environment_; }
  bool batch_can_change();
  // The largest batch at which one end of the range is within the capacity; 0 if there is none.
  std::int64_t largest_batch(const Device& device, Bytes Requirement::* end);

 private:
  // The traces of one plan.
  struct Line {
    Plan plan;
    std::optional<Trace> requested;
    std::optional<Trace> near;

    bool straight = false;
  };
  [[nodiscard]] Trace trace(const Line& line, std::int64_t batch) const;
  void anchor(Line& line) const;
  Workload along(Line& line, std::int64_t batch) const;
  Workload workload_at(std::int64_t batch);

  Session* session_;
  const Scenario* scenario_;
  Graph graph_;
  Line line_;
  std::optional<Line> rematerialized_;  // what XLA's compiler can fall back on
  Workload workload_;
  Environment environment_;
  std::optional<bool> batch_can_change_;
  std::map<std::pair<std::int64_t, std::string>, Requirement> known_;
};

}  // namespace onnx_mem
