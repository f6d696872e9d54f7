// An ideal planner, which runs the file's own nodes in one packed arena.
#include "runtimes/runtime.h"

#include <fmt/format.h>

#include "analyzer/memory/reuse.h"
#include "passes/precision.h"
#include "runtimes/graph/passes.h"

namespace onnx_mem {
namespace {

// Steps of search for the packing that a report shows.
constexpr std::int64_t kPackingWork = 300'000;

class GraphDemand : public Demand {
 public:
  using Demand::Demand;

  [[nodiscard]] bool is_nearly_ideal() const override { return true; }
  Details details(const Graph& /*graph*/, int /*peak_step*/) override {
    return {.packing = pack(workload().buffers(), kPackingWork)};
  }

 private:
  Requirement held(const Device& /*device*/, Bytes /*limit*/, const Environment& /*environment*/) override {
    if (!packed_) packed_ = pack(workload().buffers(), 0).size;
    return in_one_block(workload().peaks.resident + *packed_);
  }

  std::optional<Bytes> packed_;  // the size of an arena for all that is not resident
};

class GraphRuntime : public Runtime {
 public:
  [[nodiscard]] const Capabilities& capabilities() const override {
    static constexpr Capabilities kCan{
        .name = "graph",
        .evidence = "a lower bound: an ideal planner's arena plus the context; a real runtime needs more",
        .on_cpus = true,
        .schedules = true,
        .is_lower_bound = true};
    return kCan;
  }

  [[nodiscard]] Passes pipeline(const Recipe& recipe, const Device& device,
                                const Environment& environment) const override {
    const bool reuse = recipe.reuse;
    Passes passes{{"constants", "a sized graph", "no node that computes from weights alone",
                   [](Graph& graph) { graph = fold_constants(std::move(graph)); }},
                  convert_precision(recipe.precision)};
    if (recipe.reorder) {
      passes.push_back({"reorder", "folded constants, and no shared buffers",
                        "the order with the lowest peak that was found",
                        [reuse](Graph& graph) { graph = reorder(std::move(graph), reuse); }});
    }
    if (recipe.remat != Remat::None) {
      const Bytes budget = recipe.remat == Remat::Min ? 0 : recipe.budget.value_or(room_on(device, environment));
      passes.push_back(
          {"recompute", "folded constants, and no shared buffers", "cheap tensors made again, until the budget is met",
           [budget, reuse](Graph& graph) { graph = recompute_cheap_tensors(std::move(graph), budget, reuse); }});
    }
    passes.push_back({"reuse", "the final order", "views and in-place writes, unless the recipe forbids them",
                      [reuse](Graph& graph) { graph = with_reuse(std::move(graph), reuse); }});
    return passes;
  }

  [[nodiscard]] Fact caveat(const Recipe& /*recipe*/, const Environment& /*environment*/) const override {
    return {
        Basis::Guess,
        fmt::format(
            "the graph runtime packs tensors ideally, so it is a lower bound; ONNX Runtime and PyTorch ({}) need more",
            setting::kRuntime)};
  }

  [[nodiscard]] std::unique_ptr<Demand> demand(Workload workload) const override {
    return std::make_unique<GraphDemand>(std::move(workload));
  }
};

}  // namespace

const Runtime& graph_runtime() {
  static const GraphRuntime kRuntime;
  return kRuntime;
}

}  // namespace onnx_mem
