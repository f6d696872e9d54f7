#pragma once

#include <map>

#include "app/engine/session.h"
#include "app/engine/trace.h"

namespace onnx_mem {

// The two batches that all others are solved from. The requested one stands in for the near one wherever it can.
std::int64_t near_batch(const Session& session);
std::int64_t far_batch(const Session& session);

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
  // Frees the graph's nodes and tensors, which leaves room for the next. Its facts and its file stay, and so do its
  // kernels' times if step_seconds() has been asked for them.
  void drop_graph();

  [[nodiscard]] const Environment& environment() const { return scenario_.request.environment; }

  bool batch_can_change();
  Demand& demand_at(std::int64_t batch);  // valid until the next call
  // Nothing where there is no evidence for a time. For a batch other than the requested one, it must be able to change.
  std::optional<double> step_seconds(std::int64_t batch, const Device& device);

 private:
  Trace anchor_at(std::int64_t batch);
  const std::vector<Launch>& launches_at(std::int64_t batch);
  [[nodiscard]] Workload requested_workload() const;
  [[nodiscard]] std::unique_ptr<Demand> demand_for(Workload workload, std::int64_t batch);
  void anchor();

  Session* session_;
  Scenario scenario_;
  Graph graph_;
  Trace trace_;  // of that graph
  struct Rival {
    std::unique_ptr<Estimator> estimator;
    bool may_be_less;  // a reading that goes against a hint or evidence only raises the high end
    std::int64_t batch_factor;
  };
  std::vector<Rival> rivals_;
  std::unique_ptr<Demand> demand_;
  std::optional<bool> batch_can_change_;
  bool is_anchored_ = false;
  std::optional<Trace> line_;  // what other batches are solved from; without it, each is built
  std::map<std::int64_t, std::vector<Launch>> launches_;  // at the batches that were built
  std::map<std::int64_t, std::unique_ptr<Demand>> demands_;
};

}  // namespace onnx_mem
