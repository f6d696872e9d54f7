#pragma once

#include <memory>
#include <string_view>

#include "devices/speed.h"
#include "passes/pass.h"
#include "passes/recipe.h"
#include "runtimes/demand.h"

namespace onnx_mem {

struct Capabilities {
  std::string_view name;
  std::string_view evidence;  // how far its figures have been checked
  bool on_gpus = true;
  bool on_tpus = false;
  bool on_cpus = false;
  bool prefers_tpus = false;      // a request that names it, and no kind of device, means those
  bool runs_framework = false;    // it starts from the recovered operators, and can train and autocast
  bool runs_keras = false;        // it is the default for a file from Keras
  bool schedules = false;         // it takes a recipe's `reuse` and `reorder`, and `remat` in inference
  bool pads_tensors = false;      // so a size is no straight line in the batch
  bool fragments = false;         // its allocator's waste does not grow evenly with the batch
  bool is_lower_bound = false;    // no real runtime needs so little
  bool judges_inference = false;  // the default verdict for inference must hold in it
  bool recomputes_unasked = false;
  bool runs_large_models = false;  // it takes a recipe that is_for_large_models()
  bool expands_segments = false;   // it heeds Environment::expandable_segments
  bool serves = false;             // it takes a recipe that serves, also without runs_large_models
  bool is_timed = false;           // its nodes are kernels whose time is known
  bool has_overview_row = false;   // beside the default runtime's

  [[nodiscard]] bool runs_on(const Device& device) const {
    if (device.cpu) return on_cpus;
    return device.tpu ? on_tpus : on_gpus;
  }
};

// The size of a block that a kernel takes and gives back by itself.
struct ShareOfTensor {
  TensorId tensor = TensorId::None;
  double share = 1;
};

// All that one runtime knows: its passes, its tensors' sizes, its allocator and its range.
class Runtime : public Sizer {
 public:
  [[nodiscard]] virtual const Capabilities& capabilities() const = 0;
  // The same runtime as it is on a device, and the one that would run the step under another reading.
  [[nodiscard]] virtual const Runtime& on(const Device& /*device*/) const { return *this; }
  [[nodiscard]] virtual const Runtime& under(Reading /*reading*/) const { return *this; }
  // The recipe with the runtime's own habits filled in.
  [[nodiscard]] virtual Recipe adapted(Recipe recipe) const { return recipe; }
  // From the sized or the recovered graph to the one whose liveness is the answer, in the order of their stages.
  [[nodiscard]] virtual Passes pipeline(const Recipe& recipe, const Device& device,
                                        const Environment& environment) const = 0;
  // Whether two devices get the same graph, so that they can share the work.
  [[nodiscard]] virtual bool treats_alike(const Graph& /*recovered*/, const Recipe& /*recipe*/, const Device& /*one*/,
                                          const Device& /*other*/) const {
    return true;
  }
  [[nodiscard]] virtual std::optional<ShareOfTensor> scratch_of(const Graph& /*graph*/, const Node& /*node*/) const {
    return std::nullopt;
  }
  // What a node of the finished graph asks of a card; nothing for a view. Only for a runtime that is timed.
  [[nodiscard]] virtual std::optional<Launch> launch_of(const Graph& /*graph*/, const Node& /*node*/) const {
    return std::nullopt;
  }
  [[nodiscard]] virtual std::unique_ptr<Demand> demand(Workload workload) const = 0;
  // What every report under this runtime should say, if anything.
  [[nodiscard]] virtual Fact caveat(const Recipe& /*recipe*/, const Environment& /*environment*/) const { return {}; }
};

}  // namespace onnx_mem
