#include "app/analysis/trace.h"

#include <algorithm>
#include <set>

#include "analyzer/ir/operators.h"
#include "devices/tiling.h"

namespace onnx_mem {
namespace {

// Tensors that a convolution reads or writes are tiled by batch and channels, and so is whatever has their shape.
std::set<Shape> feature_map_shapes(const Graph& graph) {
  std::set<Shape> shapes;
  for (const Node& node : graph.nodes) {
    if (!is_convolution(node.op) && !node.op.ends_with("Pool") && node.op != "Resize") continue;
    node.for_each_read([&](TensorId id) { shapes.insert(graph[id].shape); });
    node.for_each_output([&](TensorId id) { shapes.insert(graph[id].shape); });
  }
  return shapes;
}

}  // namespace

Trace::Trace(const Graph& graph, Runtime runtime, std::int64_t batch)
    : batch_(batch), workload_{.runtime = runtime, .buffers = find_buffers(graph), .input_count = graph.inputs.size()} {
  for (int step = 0; step < std::ssize(graph.nodes); ++step) {
    const Node& node = graph.nodes[step];
    if (node.phase == Phase::Optimizer) workload_.optimizer_step = std::min(workload_.optimizer_step, step);
    if (!is_convolution(node.op) || node.input(0) == TensorId::None || node.outputs.empty() ||
        node.outputs[0] == TensorId::None)
      continue;
    workload_.largest_convolution =
        std::max(workload_.largest_convolution, graph[node.inputs[0]].bytes() + graph[node.outputs[0]].bytes());
  }
  const std::set<Shape> feature_maps = runtime == Runtime::Xla ? feature_map_shapes(graph) : std::set<Shape>();
  layouts_.reserve(workload_.buffers.size());
  for (Buffer& buffer : workload_.buffers) {
    const Tensor& tensor = graph[buffer.owner];
    layouts_.push_back(tensor.kind == Kind::Tensor
                           ? Layout{tensor.dtype, tensor.shape, feature_maps.contains(tensor.shape)}
                           : Layout{DType::UInt8, {buffer.bytes}, false});
    buffer.bytes = size_of(layouts_.back(), layouts_.back().shape);
  }
}

Bytes Trace::size_of(const Layout& layout, const Shape& shape) const {
  return workload_.runtime == Runtime::Xla ? tiled_size(layout.dtype, shape, layout.feature_map)
                                           : onnx_mem::size_of(layout.dtype, shape);
}

bool Trace::learn_growth(const Trace& other) {
  const auto range = [](const Buffer& buffer) { return std::pair(buffer.begin, buffer.end); };
  if (!std::ranges::equal(workload_.buffers, other.workload_.buffers, {}, range, range)) return false;
  const std::int64_t distance = other.batch_ - batch_;
  for (std::size_t index = 0; index < layouts_.size(); ++index) {
    const Layout& layout = layouts_[index];
    Shape growth = other.layouts_[index].shape;
    if (growth == layout.shape) continue;
    if (growth.size() != layout.shape.size()) return false;
    int growing_axes = 0;
    for (std::size_t axis = 0; axis < growth.size(); ++axis) {
      growth[axis] -= layout.shape[axis];
      if (growth[axis] < 0 || growth[axis] % distance != 0) return false;
      growth[axis] /= distance;
      // A line that would be negative at batch 1 is a chord of a curve, as when every pair of samples is flattened.
      if (growth[axis] * (batch_ - 1) > layout.shape[axis]) return false;
      growing_axes += growth[axis] > 0 ? 1 : 0;
    }
    const bool straight = growing_axes == 1 && workload_.runtime != Runtime::Xla && bits_of(layout.dtype) >= 8;
    growths_.push_back(
        {index, growth,
         straight ? (other.workload_.buffers[index].bytes - workload_.buffers[index].bytes) / distance : 0});
  }
  return true;
}

Workload Trace::at(std::int64_t batch) const {
  Workload workload = workload_;
  workload.largest_convolution = checked_mul(workload_.largest_convolution / batch_, batch);
  const auto grown = [&](std::int64_t size, std::int64_t per_sample) {
    return std::max<std::int64_t>(checked_add(size, checked_mul(per_sample, batch - batch_)), 0);
  };
  Shape shape;
  for (const Growth& growth : growths_) {
    Bytes& bytes = workload.buffers[growth.buffer].bytes;
    if (growth.bytes_per_sample > 0) {
      bytes = grown(bytes, growth.bytes_per_sample);
      continue;
    }
    shape = layouts_[growth.buffer].shape;
    std::ranges::transform(shape, growth.per_sample, shape.begin(), grown);
    bytes = size_of(layouts_[growth.buffer], shape);
  }
  return workload;
}

}  // namespace onnx_mem
