#include "analyzer/memory/liveness.h"

#include <algorithm>
#include <numeric>

#include "analyzer/ir/error.h"
#include "analyzer/ir/limits.h"

namespace onnx_mem {
namespace {

int step_count(std::span<const Buffer> buffers) {
  int steps = 1;
  for (const Buffer& buffer : buffers) steps = std::max(steps, buffer.end);
  return steps;
}

// Once this has passed, no sum over the buffers can overflow.
void check_total(std::span<const Buffer> buffers) {
  Bytes room = limits::kTotalBytes;
  for (const Buffer& buffer : buffers) {
    room -= buffer.bytes;
    if (room < 0) throw_over_total();
  }
}

}  // namespace

Buffers find_buffers(const Graph& graph, const std::function<Bytes(const Tensor&)>& size_of) {
  const int steps = std::max(static_cast<int>(graph.nodes.size()), 1);
  Buffers buffers;
  buffers.reserve(graph.tensors.size());
  std::vector<int> buffer_of(graph.tensors.size(), -1);
  const auto touch = [&](TensorId id, int step, bool writes) {
    int& index = buffer_of[index_of(id)];
    if (index < 0) {
      const TensorId owner = graph.storage_of(id);
      int& owned = buffer_of[index_of(owner)];
      if (owned < 0) {
        owned = static_cast<int>(buffers.size());
        const bool resident = !writes || owner != id;
        buffers.push_back({owner, resident ? 0 : step, resident ? steps : step, size_of(graph[owner]),
                           graph[owner].role, resident, graph[owner].purpose});
      }
      index = owned;
    }
    buffers[index].end = std::max(buffers[index].end, step + 1);
  };
  for (const TensorId id : graph.inputs) touch(id, 0, true);
  for (int step = 0; step < std::ssize(graph.nodes); ++step) {
    graph.nodes[step].for_each_read([&](TensorId id) { touch(id, step, false); });
    graph.nodes[step].for_each_output([&](TensorId id) { touch(id, step, true); });
  }
  for (const TensorId id : graph.outputs) touch(id, steps - 1, false);
  for (const Outside& outside : graph.outside) {
    if (outside.use == Outside::Use::Certain)
      buffers.push_back(
          {outside.tensor, outside.begin, outside.end, size_of(graph[outside.tensor]), graph[outside.tensor].role});
  }
  return buffers;
}

Buffers find_buffers(const Graph& graph) {
  return find_buffers(graph, [&](const Tensor& tensor) { return graph.size_of(tensor); });
}

void throw_over_total() { throw Error("the tensors are over the limit of 1 EiB in all", "check the input size"); }

Timeline timeline_of(std::span<const Buffer> buffers) {
  Timeline timeline;
  timeline.by_role.resize(static_cast<std::size_t>(step_count(buffers)) + 1);
  check_total(buffers);
  for (const Buffer& buffer : buffers) {
    timeline.by_role[buffer.begin][static_cast<std::size_t>(buffer.role)] += buffer.bytes;
    timeline.by_role[buffer.end][static_cast<std::size_t>(buffer.role)] -= buffer.bytes;
  }
  timeline.by_role.pop_back();
  timeline.total.reserve(timeline.by_role.size());
  BytesByRole live{};
  for (BytesByRole& step : timeline.by_role) {
    std::ranges::transform(live, step, live.begin(), std::plus());
    step = live;
    timeline.total.push_back(std::reduce(live.begin(), live.end()));
    timeline.activation_peak = std::max(timeline.activation_peak, bytes_of(live, Role::Activation));
  }
  timeline.peak_step = static_cast<int>(std::ranges::max_element(timeline.total) - timeline.total.begin());
  return timeline;
}

Bytes peak_of(std::span<const Buffer> buffers) {
  check_total(buffers);
  std::vector<Bytes> live(static_cast<std::size_t>(step_count(buffers)) + 1);
  for (const Buffer& buffer : buffers) {
    live[buffer.begin] += buffer.bytes;
    live[buffer.end] -= buffer.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return std::ranges::max(live);
}

Bytes peak_of(const Graph& graph) { return peak_of(find_buffers(graph)); }

}  // namespace onnx_mem
