// Keras 3 on TensorFlow without XLA: a graph whose operators run one by one, in one region of the card.
#include "runtimes/runtime.h"

#include <algorithm>
#include <array>

#include "passes/training/training.h"
#include "passes/written_attention.h"
#include "runtimes/tensorflow/passes.h"
#include "runtimes/xla/passes.h"

namespace onnx_mem {
namespace {

// Judged from steps on the CPU: how far the executor's order and the holes in the region may move the peak.
constexpr double kSpreadBelow = 1.1;
constexpr double kSpreadAbove = 1.2;

// What TensorFlow leaves of a card's free memory to CUDA's libraries (MinSystemMemory in gpu_device.cc).
struct Reserve {
  double from_capability;
  Bytes bytes;
};
constexpr Reserve kOnPascal{0, 500 * kMiB};
constexpr Reserve kOnVolta{7, 1050 * kMiB};
constexpr Reserve kOnAmpere{8, 1536 * kMiB};
constexpr Reserve kOnHopper{9, 1800 * kMiB};
// The part of it that the context's high end covers. With this, the high end agrees with the lowest limit that
// TensorFlow's logs show on a T4, 13,627 MiB.
constexpr Bytes kReserveInContext = 700 * kMiB;

class TensorFlowDemand : public Demand {
 public:
  TensorFlowDemand(Workload workload, Bytes reserve) : Demand(std::move(workload)), reserve_(reserve) {}

 private:
  Requirement held(const Device& /*device*/, Bytes /*limit*/, const Environment& environment) override {
    Requirement need = least_held(environment);
    if (!environment.context && !environment.memory_share)
      need.high += std::max<Bytes>(reserve_ - kReserveInContext, 0);
    return need;
  }

  [[nodiscard]] Requirement least_held(const Environment& /*environment*/) const override {
    return {scaled(live(), 1 / kSpreadBelow), live(), scaled(live(), kSpreadAbove) + workspace_over_peak(), live()};
  }

  Bytes reserve_;
};

class TensorFlowRuntime : public Runtime {
 public:
  explicit TensorFlowRuntime(Reserve reserve) : reserve_(reserve) {}

  [[nodiscard]] const Capabilities& capabilities() const override {
    static constexpr Capabilities kCan{
        .name = "tensorflow",
        .evidence = "checked against TensorFlow's own allocator on the CPU; no GPU was measured",
        .runs_framework = true,
        .runs_keras = true};
    return kCan;
  }

  [[nodiscard]] const Runtime& on(const Device& device) const override {
    static const std::array kNewestFirst{TensorFlowRuntime(kOnHopper), TensorFlowRuntime(kOnAmpere),
                                         TensorFlowRuntime(kOnVolta), TensorFlowRuntime(kOnPascal)};
    const double capability = device.capability.value_or(kOnHopper.from_capability);
    for (const TensorFlowRuntime& runtime : kNewestFirst) {
      if (capability >= runtime.reserve_.from_capability) return runtime;
    }
    return *this;
  }

  [[nodiscard]] Recipe adapted(Recipe recipe) const override {
    if (recipe.recovery.attention == AttentionKind::Auto) recipe.recovery.attention = AttentionKind::Math;
    return recipe;
  }

  [[nodiscard]] Passes pipeline(const Recipe& recipe, const Device& /*device*/,
                                const Environment& /*environment*/) const override {
    const bool trains = recipe.trains();
    Passes passes;
    if (recipe.recovery.attention == AttentionKind::Math || recipe.recovery.attention == AttentionKind::Written)
      passes.push_back(write_out_attention(Basis::Guess, "TensorFlow keeps the scores of attention"));
    if (trains) passes.insert(passes.end(), {drop_replaced_loss(recipe.training), choose_trained(recipe.training)});
    passes.insert(passes.end(), {restore_channels_last(), apply_policy(recipe.precision, {.half = DType::Float16})});
    if (trains) passes.push_back(add_loss(recipe.training));
    passes.push_back(simplify());
    // A strategy has no buckets that outlive the step.
    StepOptions step = recipe.training.step;
    step.data_parallel = false;
    step.weight_decay = false;
    if (trains) passes.insert(passes.end(), {record_tape(), add_backward(recipe.plan, step), schedule_gradients()});
    passes.push_back(execute_as_tensorflow(recipe.training.step.data_parallel));
    return passes;
  }

  [[nodiscard]] Fact caveat(const Recipe& /*recipe*/, const Environment& /*environment*/) const override {
    return {Basis::Guess,
            "counted as Keras 3 runs on TensorFlow without XLA, which was measured on the CPU and on no GPU"};
  }

  [[nodiscard]] std::unique_ptr<Demand> demand(Workload workload) const override {
    return std::make_unique<TensorFlowDemand>(std::move(workload), reserve_.bytes);
  }

 private:
  Reserve reserve_;
};

}  // namespace

const Runtime& tensorflow_runtime() {
  static const TensorFlowRuntime kRuntime(kOnHopper);
  return kRuntime;
}

}  // namespace onnx_mem
