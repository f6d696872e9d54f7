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

bool Trace::lines_up_with(const Trace& other) const {
  const auto range = [](const Buffer& buffer) { return std::pair(buffer.begin, buffer.end); };
  const auto linear = [&](std::int64_t here, std::int64_t there) {
    return there >= here && (there - here) % (other.batch_ - batch_) == 0;
  };
  return std::ranges::equal(workload_.buffers, other.workload_.buffers, {}, range, range) &&
         std::ranges::equal(layouts_, other.layouts_, [&](const Layout& a, const Layout& b) {
           return std::ranges::equal(a.shape, b.shape, linear);
         });
}

Workload Trace::at(std::int64_t batch, const Trace& other) const {
  Workload workload = workload_;
  workload.largest_convolution = checked_mul(workload_.largest_convolution / batch_, batch);
  Shape shape;
  for (std::size_t index = 0; index < layouts_.size(); ++index) {
    const Shape& further = other.layouts_[index].shape;
    if (further == layouts_[index].shape) continue;
    shape = layouts_[index].shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (further[axis] != shape[axis])
        shape[axis] = std::max<std::int64_t>(
            shape[axis] + checked_mul((further[axis] - shape[axis]) / (other.batch_ - batch_), batch - batch_), 0);
    }
    workload.buffers[index].bytes = size_of(layouts_[index], shape);
  }
  return workload;
}

}  // namespace onnx_mem
