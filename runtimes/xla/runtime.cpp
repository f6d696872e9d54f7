// A step that XLA compiles, for a GPU or a TPU.
#include "runtimes/runtime.h"

#include <fmt/format.h>

#include <algorithm>

#include "passes/recover/habits.h"
#include "passes/training/training.h"
#include "passes/written_attention.h"
#include "runtimes/xla/passes.h"
#include "runtimes/xla/tiling.h"

namespace onnx_mem {

const Runtime& tensorflow_runtime();

namespace {

// Judged from the errors on compiled steps: how far XLA's own fusions, layouts and order may move the peak.
struct Spread {
  double below;
  double above;
};
constexpr Spread kSpreadOnGpu{1.1, 1.3};
constexpr Spread kSpreadOnTpu{1.15, 1.3};
// Judged: the compiler's own recomputation is not trusted to save more than this factor, so a range stays under it.
constexpr double kWidestRange = 4;
// JAX's documentation, "GPU memory allocation". TensorFlow takes nearly all.
constexpr double kShareOfJax = 0.75;
// The first GPUs with bfloat16.
constexpr double kAmpere = 8.0;

// That of a generation's usual data-centre card: the T4, the A100, the A10, and from the L4 on.
Bytes cache_of(const Device& device) {
  constexpr double kAda = 8.9;
  const double capability = device.capability.value_or(0);
  if (capability < kAmpere) return 4 * kMiB;
  if (capability == kAmpere) return 40 * kMiB;
  return capability < kAda ? 6 * kMiB : 48 * kMiB;
}

class XlaDemand : public Demand {
 public:
  XlaDemand(Workload workload, bool tpu) : Demand(std::move(workload)), tpu_(tpu) {}

  Details details(const Graph& graph, int peak_step) override {
    if (!tpu_) return {};
    return {.padding = padding_at(graph, workload().buffers(), peak_step)};
  }

 private:
  Requirement held(const Device& /*device*/, Bytes limit, const Environment& environment) override {
    Requirement need = least_held(environment);
    // The compiler recomputes only what it must to stay within the limit, and may get as far as a checkpoint on every
    // block would.
    if (need.low <= limit || !workload().rematerialized_peak) return need;
    if (!rematerialized_) rematerialized_ = workload().rematerialized_peak();
    need.low = std::min(need.low, std::max({limit, *rematerialized_, scaled(need.high, 1 / kWidestRange) + 1}));
    return need;
  }

  [[nodiscard]] Requirement least_held(const Environment& /*environment*/) const override {
    const Spread spread = tpu_ ? kSpreadOnTpu : kSpreadOnGpu;
    const Bytes workspace = tpu_ ? 0 : workspace_over_peak();
    return {scaled(live(), 1 / spread.below), live(), scaled(live(), spread.above) + workspace, live()};
  }

  [[nodiscard]] double least_share() const override { return tpu_ ? 1 : kShareOfJax; }

  bool tpu_;
  std::optional<Bytes> rematerialized_;
};

// A file does not show whether Keras would use XLA. `in_doubt`: the step trains on a GPU, and no runtime was named.
void note_framework(Graph& graph, bool in_doubt, bool has_replicas) {
  if (!habits_of(graph).from_keras) return;
  graph.facts.record(Basis::Evidence, "the file is from Keras, so its step is counted as XLA compiles it");
  if (!in_doubt) return;
  const char* when = has_replicas ? "on several GPUs TensorFlow runs without XLA, which is likelier than JAX"
                                  : "Keras runs without XLA under tf.distribute, with some layers, and before Keras 3";
  graph.facts.record({Basis::Guess,
                      fmt::format("{}; the range covers that, as {}", when, how_to_choose(Reading::WithoutXla)),
                      Reading::WithoutXla, true});
}

class XlaRuntime : public Runtime {
 public:
  explicit XlaRuntime(bool tpu, bool presumed = false)
      : tpu_(tpu),
        presumed_(presumed),
        can_{.name = "xla",
             .evidence = tpu ? "an estimate from XLA's padding rules, seven compiled steps and a few published TPU runs"
                             : "checked against XLA's own memory analysis of compiled steps; none was run",
             .on_tpus = true,
             .prefers_tpus = true,
             .runs_framework = true,
             .runs_keras = true,
             .pads_tensors = tpu,
             .recomputes_unasked = true} {}

  [[nodiscard]] const Capabilities& capabilities() const override { return can_; }

  [[nodiscard]] const Runtime& on(const Device& device) const override {
    static const XlaRuntime kOnGpu(false);
    static const XlaRuntime kOnTpu(true);
    static const XlaRuntime kPresumedOnGpu(false, true);
    if (device.tpu) return kOnTpu;
    return presumed_ ? kPresumedOnGpu : kOnGpu;
  }

  [[nodiscard]] const Runtime& under(Reading reading) const override {
    return reading == Reading::WithoutXla ? tensorflow_runtime() : *this;
  }

  [[nodiscard]] Bytes size_of(const Tensor& tensor) const override {
    if (!tpu_) return tensor.bytes();
    if (tensor.kind != Kind::Tensor) return tiled_size(DType::UInt8, Shape{tensor.bytes()}, Layout::LastAxes);
    return tiled_size(tensor.dtype, tensor.shape, tensor.layout);
  }

  [[nodiscard]] Recipe adapted(Recipe recipe) const override {
    if (recipe.recovery.attention == AttentionKind::Auto) recipe.recovery.attention = AttentionKind::Math;
    recipe.training.step.data_parallel = false;  // gradients are summed across replicas in place
    return recipe;
  }

  [[nodiscard]] Passes pipeline(const Recipe& recipe, const Device& device,
                                const Environment& /*environment*/) const override {
    const XlaTarget target = target_for(device);
    const bool trains = recipe.trains();
    Passes passes{{"framework", "a recovered graph", "a fact, if the file is from Keras",
                   [in_doubt = presumed_ && trains, has_replicas = device.replicas > 1](Graph& graph) {
                     note_framework(graph, in_doubt, has_replicas);
                   }}};
    if (recipe.recovery.attention == AttentionKind::Math || recipe.recovery.attention == AttentionKind::Written)
      passes.push_back(write_out_attention(Basis::Guess, "XLA keeps the scores of attention"));
    if (trains) passes.insert(passes.end(), {drop_replaced_loss(recipe.training), choose_trained(recipe.training)});
    passes.insert(passes.end(), {restore_channels_last(), apply_policy(recipe.precision, target)});
    if (trains) passes.push_back(add_loss(recipe.training));
    passes.insert(passes.end(), {simplify(), legalize(target, trains)});
    if (trains) passes.push_back(linearize(target));
    if (tpu_) passes.push_back(assign_layouts());
    StepOptions step = recipe.training.step;
    step.weight_decay = false;  // it is part of the one loop that updates a weight
    if (trains) passes.insert(passes.end(), {add_backward(recipe.plan, step), schedule_gradients()});
    passes.push_back(fuse_as_xla(target));
    return passes;
  }

  [[nodiscard]] bool treats_alike(const Graph& /*recovered*/, const Recipe& /*recipe*/, const Device& one,
                                  const Device& other) const override {
    return target_for(one) == target_for(other) && (!presumed_ || (one.replicas > 1) == (other.replicas > 1));
  }

  [[nodiscard]] Fact caveat(const Recipe& recipe, const Environment& environment) const override {
    if (!tpu_ && !environment.memory_share) {
      return {Basis::Guess,
              fmt::format("the range covers JAX's default of {:.0f}% of the card; TensorFlow takes nearly "
                          "all, and {} sets it",
                          100 * kShareOfJax, setting::kMemoryShare)};
    }
    if (!tpu_ || !recipe.trains()) return {};
    return {Basis::Guess, "TPU figures are estimates: XLA may recompute by itself, and then fits more"};
  }

  [[nodiscard]] std::unique_ptr<Demand> demand(Workload workload) const override {
    return std::make_unique<XlaDemand>(std::move(workload), tpu_);
  }

 private:
  [[nodiscard]] XlaTarget target_for(const Device& device) const {
    const bool has_bfloat16 = tpu_ || device.capability.value_or(0) >= kAmpere;
    return {tpu_, has_bfloat16 ? DType::BFloat16 : DType::Float16, tpu_ ? 0 : cache_of(device)};
  }

  bool tpu_;
  bool presumed_;  // it is a default, and not what the user has named
  Capabilities can_;
};

}  // namespace

const Runtime& xla_runtime() {
  static const XlaRuntime kRuntime(true);
  return kRuntime;
}

const Runtime& presumed_xla_runtime() {
  static const XlaRuntime kRuntime(false, true);
  return kRuntime;
}

}  // namespace onnx_mem
