// ONNX Runtime at its default level of optimization, with the provider that a device has.
#include "runtimes/runtime.h"

#include <fmt/format.h>

#include "analyzer/ir/error.h"
#include "passes/precision.h"
#include "passes/serving.h"
#include "runtimes/onnxruntime/demands.h"
#include "runtimes/onnxruntime/session.h"

namespace onnx_mem {
namespace {

using ort::provider_of;

class OnnxRuntime : public Runtime {
 public:
  static const OnnxRuntime& of_hosts() {
    static const OnnxRuntime kRuntime(true, "checked against real processes of ONNX Runtime 1.32, on Linux");
    return kRuntime;
  }
  static const OnnxRuntime& of_cards() {
    static const OnnxRuntime kRuntime(false,
                                      "checked against ONNX Runtime's CPU arena; its CUDA provider was not measured");
    return kRuntime;
  }

  [[nodiscard]] const Capabilities& capabilities() const override { return can_; }
  [[nodiscard]] const Runtime& on(const Device& device) const override { return device.cpu ? of_hosts() : of_cards(); }

  [[nodiscard]] Passes pipeline(const Recipe& recipe, const Device& device,
                                const Environment& /*environment*/) const override {
    if (!on_cpu_ && recipe.deployment.arena == Deployment::Arena::Off)
      throw Error("CUDA's provider always has an arena", fmt::format("use {} exact-arena", setting::kSession));
    Passes passes{on_cpu_ ? ort::convert_for_cpu(recipe.precision) : convert_precision(recipe.precision)};
    if (recipe.serves) passes.push_back(keep_cache(true));
    passes.push_back(ort::create_session(provider_of(device), recipe.deployment));
    return passes;
  }

  [[nodiscard]] bool treats_alike(const Graph& graph, const Recipe& /*recipe*/, const Device& one,
                                  const Device& other) const override {
    // The generations of cards differ only in their kernels for attention.
    return provider_of(one) == provider_of(other) ||
           std::ranges::none_of(graph.nodes, [](const Node& node) { return is_in(node.op, family::kAttention); });
  }

  [[nodiscard]] std::unique_ptr<Demand> demand(Workload workload) const override {
    return on_cpu_ ? ort::process_demand(std::move(workload)) : ort::card_demand(std::move(workload));
  }

  [[nodiscard]] Fact caveat(const Recipe& recipe, const Environment& /*environment*/) const override {
    if (!on_cpu_) return {};
    if (recipe.deployment.arena == Deployment::Arena::Off) {
      return {Basis::Guess,
              "one session runs one request at a time. Without an arena, the figure depends on how malloc fragments, "
              "and may be off by a factor of two"};
    }
    return {Basis::Guess, "one session is loaded from the file's path, and runs one request of this size at a time"};
  }

 private:
  OnnxRuntime(bool on_cpu, std::string_view evidence)
      : on_cpu_(on_cpu),
        can_{.name = "onnxruntime",
             .evidence = evidence,
             .on_cpus = true,
             .fragments = true,
             .judges_inference = true,
             .serves = true,
             .has_overview_row = true} {}

  bool on_cpu_;
  Capabilities can_;
};

}  // namespace

const Runtime& onnxruntime_runtime() { return OnnxRuntime::of_cards(); }

}  // namespace onnx_mem
