// XLA's priority fusion: a result goes into all its readers or into none, whichever its cost model finds quicker.
#include <algorithm>
#include <ranges>

#include "runtimes/xla/fusion_rules.h"
#include "runtimes/xla/kernels.h"

namespace onnx_mem {
namespace {

// Judged from small programs: an exponential and a division take as long as reading this many bytes.
constexpr double kTranscendentalBytes = 6;
constexpr double kErfcBytes = 20;  // it is three polynomials
// gpu_performance_model_base.h: how much quicker a tensor that fits the cache is read.
constexpr double kCacheSpeedup = 2.5;
// Judged: branches that rejoin are counted twice, so the count of kernels is capped.
constexpr int kMostKernels = 8;

double work_of(const Node& node) {
  const OpId op = node.op == OpId::Gradient ? node.underlying : node.op;
  if (node.op == OpId::Erfc) return kErfcBytes;
  const bool is_transcendental =
      one_of(op, {OpId::Sigmoid, OpId::Silu, OpId::Swish, OpId::Gelu, OpId::Mish, OpId::Tanh, OpId::Erf, OpId::Exp,
                  OpId::Log, OpId::Softplus, OpId::Elu, OpId::Selu, OpId::Softmax, OpId::Erfc});
  return is_transcendental ? kTranscendentalBytes : 0;
}

// The kernels in which a gradient reads what its node saved, where that is not in all of its own.
int kernels_reading_saved(const Node& gradient, int own) {
  // It needs only the sign, and that is cheap to make again from what is stored anyway.
  if (one_of(gradient.underlying, {OpId::Relu, OpId::Clip, OpId::LeakyRelu})) return 0;
  return gradient.underlying == OpId::Mul ? 1 : own;
}

class GpuRules : public FusionRules {
 public:
  GpuRules(Graph& graph, const std::vector<bool>& pinned, Bytes cache)
      : graph_(&graph),
        cache_(cache),
        feeds_library_(graph.tensors.size()),
        kernels_(graph.tensors.size()),
        work_(graph.tensors.size()) {
    for (const Node& node : std::views::reverse(graph.nodes)) {
      int own = extra_passes(node);
      node.for_each_output([&](TensorId id) {
        if (graph[id].view_of != TensorId::None) return;  // its readers are counted with those of its storage
        const bool is_stored = pinned[index_of(id)] || feeds_library_[index_of(id)] || !can_fuse(graph, node, id);
        own = std::max(own, extra_passes(node) + (is_stored ? 1 : kernels_[index_of(id)]));
      });
      for (std::size_t slot = 0; slot < node.inputs.size(); ++slot) {
        if (node.inputs[slot] == TensorId::None) continue;
        const std::size_t read = index_of(graph.storage_of(node.inputs[slot]));
        if (is_library_call(node)) feeds_library_[read] = true;
        const bool is_saved = node.op == OpId::Gradient && slot > 0;
        kernels_[read] = std::min(kernels_[read] + (is_saved ? kernels_reading_saved(node, own) : own), kMostKernels);
      }
    }
  }

  bool fuses(const Node& node, TensorId result, const TensorIds& sources) override {
    if (feeds_library_[index_of(result)]) return false;
    const Tensor& tensor = (*graph_)[result];
    const auto count = static_cast<double>(std::max<std::int64_t>(tensor.count(), 1));
    double work = work_of(node);
    node.for_each_read([&](TensorId id) {
      const double share = std::min(1.0, static_cast<double>((*graph_)[id].count()) / count);
      work += share * work_[index_of(graph_->storage_of(id))];
    });
    double reading = 0;
    for (const TensorId id : sources)
      reading += width_of((*graph_)[id].dtype) * std::min(1.0, static_cast<double>((*graph_)[id].count()) / count);
    // GPUs compute bfloat16 in float32, and what lies between two such operations is that wide.
    const DType dtype = tensor.dtype == DType::BFloat16 && work > reading ? DType::Float32 : tensor.dtype;
    const double speed = size_of(dtype, tensor.shape) < cache_ ? kCacheSpeedup : 1;
    // Stored, it is made once, written once and read by each kernel. Fused, each kernel makes it.
    const int kernels = kernels_[index_of(result)];
    const bool is_quicker = (kernels - 1) * std::max(reading, work * speed) <= (kernels + 1) * width_of(dtype);
    if (is_quicker) {
      work_[index_of(result)] = work;
    } else {
      (*graph_)[result].dtype = dtype;
    }
    return is_quicker;
  }

 private:
  static double width_of(DType dtype) { return bits_of(dtype) / 8.0; }

  Graph* graph_;
  Bytes cache_;
  std::vector<bool> feeds_library_;
  std::vector<int> kernels_;  // that would each compute a tensor, were it not stored
  std::vector<double> work_;  // for each element of a fused tensor, in bytes that take as long to read
};

}  // namespace

std::unique_ptr<FusionRules> gpu_fusion_rules(Graph& graph, const std::vector<bool>& pinned, Bytes cache) {
  return std::make_unique<GpuRules>(graph, pinned, cache);
}

}  // namespace onnx_mem
