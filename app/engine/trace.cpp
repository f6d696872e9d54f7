#include "app/engine/trace.h"

#include <boost/unordered/unordered_flat_map.hpp>

#include <algorithm>

namespace onnx_mem {
namespace {

// cuDNN's fast algorithms copy a convolution's input and output into another layout, or transform them. A depthwise
// convolution has a direct kernel.
Bytes workspace_of(const Graph& graph, const Node& node) {
  if (!is_convolution(node.op) || node.input(0) == TensorId::None || node.output(0) == TensorId::None) return 0;
  const Tensor& input = graph[node.inputs[0]];
  const std::int64_t groups = node.attributes.integer("group", 1);
  if (groups > 1 && input.rank() > 1 && groups == input.shape[1]) return 0;
  return checked_add(input.bytes(), graph[node.outputs[0]].bytes());
}

bool is_same_but_for_size(const Allocations::Block& one, const Allocations::Block& other) {
  const auto place = [](const Allocations::Block& block) {
    return std::tie(block.begin, block.end, block.role, block.resident, block.purpose, block.use);
  };
  return place(one) == place(other);
}

}  // namespace

// Lists a graph's blocks, and groups those of one type, shape and use.
class Trace::Collector {
 public:
  Collector(const Graph& graph, Trace& trace) : graph_(&graph), trace_(&trace) {}

  Allocations run() {
    const Graph& graph = *graph_;
    // Tensors are large, so each is grouped when it is first met.
    std::vector<int> groups;
    groups.reserve(graph.tensors.size());
    const Buffers buffers = find_buffers(graph, [&](const Tensor& tensor) {
      groups.push_back(group_of(tensor, Use::Certain));
      return Bytes{0};
    });
    all_.blocks.reserve(buffers.size() + (graph.nodes.size() / 2));
    for (std::size_t index = 0; index < buffers.size(); ++index) add(buffers[index], groups[index]);
    add_kernel_memory();
    for (const auto& [id, begin, end, use] : graph.outside) {
      if (use != Use::Certain) add({id, begin, end, 0, graph[id].role}, group_of(graph[id], use));
    }
    all_.input_count = graph.inputs.size();
    all_.is_whole_program = graph.file->script != nullptr;
    all_.particulars = graph.particulars;
    return std::move(all_);
  }

 private:
  void add_kernel_memory() {
    const Graph& graph = *graph_;
    std::vector<int> workspaces(graph.nodes.size(), -1);  // the group of each step's
    for (int step = 0; step < std::ssize(graph.nodes); ++step) {
      const Node& node = graph.nodes[step];
      if (node.phase == Phase::Optimizer) all_.optimizer_step = std::min(all_.optimizer_step, step);
      if (node.op == OpId::Gradient && is_convolution(node.underlying) && node.forward_step >= 0 &&
          node.forward_step < step) {
        workspaces[step] = workspaces[node.forward_step];
      } else if (const Bytes bytes = workspace_of(graph, node); bytes > 0) {
        workspaces[step] = group_of(bytes, Use::Workspace);
      }
      if (workspaces[step] >= 0) add({.begin = step, .end = step + 1}, workspaces[step]);
      if (const auto size = trace_->runtime_->scratch_of(graph, node))
        add({.begin = step, .end = step + 1}, group_of(scaled(graph.size_of(size->tensor), size->share), Use::Scratch));
    }
  }

  void add(const Buffer& buffer, int group) {
    const Use use = all_.groups[group].use;
    if (use == Use::Certain && !buffer.resident && buffer.purpose != Purpose::Scratch)
      trace_->arrays_[group].is_indexed = true;
    all_.blocks.push_back(
        {buffer.owner, buffer.begin, buffer.end, group, buffer.role, buffer.resident, buffer.purpose, use});
  }

  int group_of(Bytes bytes, Use use) { return group_of(DType::UInt8, Layout::LastAxes, {bytes}, use); }
  int group_of(const Tensor& tensor, Use use) {
    return tensor.kind == Kind::Tensor ? group_of(tensor.dtype, tensor.layout, tensor.shape, use)
                                       : group_of(tensor.bytes(), use);
  }

  int group_of(DType dtype, Layout layout, const Shape& shape, Use use) {
    const auto [entry, is_new] = groups_.try_emplace({dtype, layout, use, shape}, static_cast<int>(groups_.size()));
    if (is_new) {
      const Array& array = trace_->arrays_.emplace_back(Array{dtype, layout, shape});
      all_.groups.push_back({use, trace_->size_of(array, trace_->batch_)});
    }
    return entry->second;
  }

  const Graph* graph_;
  Trace* trace_;
  Allocations all_;
  boost::unordered_flat_map<std::tuple<DType, Layout, Use, Shape>, int> groups_;
};

Trace::Trace(const Graph& graph, const Runtime& runtime, std::int64_t batch) : Trace(runtime, batch) {
  schedule_ = std::make_shared<const Schedule>(Collector(graph, *this).run());
}

std::optional<Shape> Trace::growth_of(const Shape& near, const Shape& far, std::int64_t distance) const {
  if (near == far) return Shape();
  if (near.size() != far.size()) return std::nullopt;
  Shape growth(near.size());
  for (std::size_t axis = 0; axis < near.size(); ++axis) {
    if (far[axis] < near[axis] || (far[axis] - near[axis]) % distance != 0) return std::nullopt;
    growth[axis] = (far[axis] - near[axis]) / distance;
    // A size that grows faster than the batch, as with every pair of samples, would be negative at a smaller batch.
    if (growth[axis] * std::max<std::int64_t>(batch_ - 1, 1) > near[axis]) return std::nullopt;
  }
  return growth;
}

std::optional<Trace> Trace::growing_to(const Trace& far) const {
  const std::vector<Allocations::Block>& others = far.schedule_->allocations().blocks;
  if (!std::ranges::equal(schedule_->allocations().blocks, others, is_same_but_for_size)) return std::nullopt;
  Trace line(*runtime_, batch_);
  Allocations all = schedule_->allocations();
  const std::vector<Allocations::Group> near_groups = std::exchange(all.groups, {});
  // Blocks that have one shape at this batch may have several at the other.
  boost::unordered_flat_map<std::pair<int, int>, int> groups;
  for (std::size_t index = 0; index < others.size(); ++index) {
    int& group = all.blocks[index].group;
    const auto [entry, is_new] = groups.try_emplace({group, others[index].group}, static_cast<int>(all.groups.size()));
    if (is_new) {
      const Array& larger = far.arrays_[others[index].group];
      std::optional<Shape> growth = growth_of(arrays_[group].shape, larger.shape, far.batch_ - batch_);
      if (!growth) return std::nullopt;
      all.groups.push_back({near_groups[group].use, growth->empty() ? near_groups[group].fixed : std::nullopt});
      line.arrays_.emplace_back(arrays_[group]).per_sample = std::move(*growth);
      line.arrays_.back().is_indexed = arrays_[group].is_indexed && larger.is_indexed;
    }
    group = entry->second;
  }
  line.schedule_ = std::make_shared<const Schedule>(std::move(all));
  return line;
}

Bytes Trace::size_of(const Array& array, std::int64_t batch) const {
  Tensor tensor;
  tensor.dtype = array.dtype;
  tensor.layout = array.layout;
  tensor.shape = array.shape;
  for (std::size_t axis = 0; axis < array.per_sample.size(); ++axis)
    tensor.shape[axis] = checked_add(array.shape[axis], checked_mul(array.per_sample[axis], batch - batch_));
  return runtime_->size_of(tensor);
}

Workload Trace::at(std::int64_t batch) const {
  const std::vector<Allocations::Group>& groups = schedule_->allocations().groups;
  Sizes sizes(groups.size());
  std::int64_t most_elements = 0;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const Array& array = arrays_[group];
    const std::optional<Bytes> fixed = groups[group].fixed;
    sizes[group] = fixed ? *fixed : size_of(array, batch);
    if (array.is_indexed && sizes[group] > most_elements)
      most_elements = std::max(most_elements, sizes[group] / std::max(bits_of(array.dtype) / 8, 1));
  }
  Workload workload(schedule_, std::move(sizes));
  workload.most_elements = most_elements;
  return workload;
}

}  // namespace onnx_mem
