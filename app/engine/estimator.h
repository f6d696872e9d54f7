#pragma once

#include <list>

#include "app/engine/session.h"
#include "app/engine/trace.h"

namespace onnx_mem {

// The two batches that all others are solved from.
std::array<std::int64_t, 2> anchor_batches(const Session& session);

// An allocator's waste jumps from one batch to the next. So that a search can try them all, the high end of a large
// batch is that of the next of 16 checked batches in each doubling. Every batch up to 64 is checked.
std::int64_t checked_batch_from(std::int64_t batch);
std::int64_t checked_batch_below(std::int64_t batch);

// What a scenario needs at any batch size. It builds the graph at two sizes and solves for the others.
class Estimator {
 public:
  enum class Doubt : std::uint8_t { Covered, Ignored };  // whether the range covers other readings of the model
  Estimator(Session& session, Scenario scenario, Doubt doubt = Doubt::Covered);

  // These four are at the requested batch.
  [[nodiscard]] const Scenario& scenario() const { return scenario_; }
  [[nodiscard]] const Graph& graph() const { return graph_; }
  Demand& demand() { return *demand_; }
  Requirement requirement(const Device& device);

  [[nodiscard]] const Environment& environment() const { return scenario_.request.environment; }

  bool batch_can_change();
  Demand& demand_at(std::int64_t batch);  // valid until the next call
  // Nothing where there is no evidence for a time. For a batch other than the requested one, it must be able to change.
  std::optional<double> step_seconds(std::int64_t batch, const Device& device);

 private:
  [[nodiscard]] Trace trace(std::int64_t batch) const;
  const std::vector<Launch>& launches_at(std::int64_t batch);
  [[nodiscard]] Workload requested_workload() const;
  [[nodiscard]] std::unique_ptr<Demand> demand_for(Workload workload, std::int64_t batch);
  void anchor();

  Session* session_;
  Scenario scenario_;
  Graph graph_;
  struct Rival {
    std::unique_ptr<Estimator> estimator;
    bool may_be_less;  // a reading that goes against a hint or evidence only raises the high end
    std::int64_t batch_factor;
  };
  std::vector<Rival> rivals_;
  std::unique_ptr<Demand> demand_;
  std::optional<Trace> anchor_;  // what other batches are solved from, if it is `straight_`
  bool straight_ = false;
  std::map<std::int64_t, std::vector<Launch>> launches_;  // at the requested batch and the anchors
  std::optional<bool> batch_can_change_;
  std::list<std::pair<std::int64_t, std::unique_ptr<Demand>>> recent_;
};

}  // namespace onnx_mem
