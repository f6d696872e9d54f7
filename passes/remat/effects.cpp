#include "passes/remat/effects.h"

#include <algorithm>
#include <set>

#include "analyzer/memory/cost.h"
#include "passes/training/checkpoint.h"

namespace onnx_mem {
namespace {

constexpr int kForever = INT32_MAX;

// Adds amounts over ranges of steps, and finds the highest sum over a base.
class Window {
 public:
  Window(int begin, int end) : begin_(begin), changes_(static_cast<std::size_t>(std::max(end - begin, 0)) + 1) {}

  void add(int from, int to, Bytes bytes) {
    const auto clamped = [&](int step) {
      return static_cast<std::size_t>(
          std::clamp<std::int64_t>(std::int64_t{step} - begin_, 0, std::ssize(changes_) - 1));
    };
    if (from >= to) return;
    changes_[clamped(from)] += bytes;
    changes_[clamped(to)] -= bytes;
  }

  [[nodiscard]] Bytes highest(const std::vector<Bytes>* base) const {
    Bytes sum = 0;
    Bytes most = 0;
    for (std::size_t offset = 0; offset + 1 < changes_.size(); ++offset) {
      sum += changes_[offset];
      most = std::max(most, sum + (base != nullptr ? (*base)[begin_ + offset] : 0));
    }
    return most;
  }

 private:
  int begin_;
  std::vector<Bytes> changes_;
};

}  // namespace

Effects::Effects(const Graph& step)
    : graph_(&step),
      buffers_(find_buffers(step)),
      timeline_(timeline_of(buffers_)),
      uses_(buffers_.size()),
      born_(step.nodes.size()) {
  const auto& nodes = step.nodes;
  const int count = static_cast<int>(std::ranges::find(nodes, Phase::Backward, &Node::phase) - nodes.begin());
  optimizer_from_ = static_cast<int>(std::ranges::find(nodes, Phase::Optimizer, &Node::phase) - nodes.begin());
  std::vector<int> buffer_of(step.tensors.size(), -1);
  for (int index = 0; index < std::ssize(buffers_); ++index) {
    if (buffers_[index].resident || step[buffers_[index].owner].origin == Origin::Input) continue;
    buffer_of[index_of(buffers_[index].owner)] = index;
    born_[buffers_[index].begin].push_back(index);
    uses_[index].last_read = buffers_[index].begin;
  }
  const auto with_buffer = [&](TensorId id, auto visit) {
    if (id == TensorId::None) return;
    if (const int index = buffer_of[index_of(step.storage_of(id))]; index >= 0) visit(index);
  };
  gradient_step_.assign(count, -1);
  backward_from_.assign(static_cast<std::size_t>(count) + 1, optimizer_from_);
  for (int at = optimizer_from_ - 1; at >= count; --at) {
    const int forward = nodes[at].forward_step;
    backward_from_[forward] = at;
    if (forward < count && !nodes[forward].saved.empty() && nodes[at].op == OpId::Gradient)
      gradient_step_[forward] = at;
  }
  for (int at = 1; at <= count; ++at) backward_from_[at] = std::min(backward_from_[at], backward_from_[at - 1]);
  reads_.resize(count);
  flops_before_.push_back(0);
  for (int at = 0; at < count; ++at) {
    flops_before_.push_back(flops_before_.back() + flops_of(step, nodes[at]));
    nodes[at].for_each_read([&](TensorId id) { with_buffer(id, [&](int index) { uses_[index].last_read = at; }); });
    for (const TensorId id : nodes[at].inputs) with_buffer(id, [&](int index) { reads_[at].push_back(index); });
    for (const TensorId id : gradient_step_[at] >= 0 ? nodes[at].saved : TensorIds())
      with_buffer(id, [&](int index) { uses_[index].savers.push_back(at); });
  }
  for (const TensorId id : step.outputs) with_buffer(id, [&](int index) { uses_[index].last_read = kForever; });

  // Whatever is dropped at the peak has to be made again by its own node, at the least.
  for (int at = 0; at < count; ++at) {
    Bytes bytes = 0;
    for (const int index : born_[at])
      bytes += buffers_[index].alive_at(timeline_.peak_step) ? buffers_[index].bytes : 0;
    if (bytes > 0)
      droppable_.emplace_back((flops_before_[at + 1] - flops_before_[at]) / static_cast<double>(bytes), bytes);
  }
  std::ranges::sort(droppable_);
}

Bytes Effects::plain_peak(int first, int end) const {
  Bytes most = 0;
  for (int at = first; at < end; ++at) most = std::max(most, timeline_.total[at]);
  const int from = end == forward_count() ? end : backward_from_[end - 1];
  for (int at = from; at < (first > 0 ? backward_from_[first - 1] : optimizer_from_); ++at)
    most = std::max(most, timeline_.total[at]);
  return most;
}

Bytes Effects::optimizer_peak() const {
  return *std::max_element(timeline_.total.begin() + optimizer_from_, timeline_.total.end());
}

double Effects::least_flops(Bytes budget) const {
  double flops = 0;
  Bytes excess = timeline_.peak() - budget;
  for (auto next = droppable_.begin(); excess > 0 && next != droppable_.end(); excess -= next++->second)
    flops += next->first * static_cast<double>(std::min(excess, next->second));
  return flops;
}

Bytes Effects::recompute_peak(int first, int stop, int last) const {
  Window copies(first, stop + 1);
  for (int at = first; at <= stop; ++at) {
    for (const int index : born_[at]) {
      const Use& use = uses_[index];
      const bool saved = !use.savers.empty() && use.savers.front() <= last;
      copies.add(at, saved || use.last_read > stop ? kForever : use.last_read + 1, buffers_[index].bytes);
    }
  }
  return copies.highest(nullptr);
}

Effect Effects::of(int first, int last) const {
  int first_saver = first;
  int last_saver = last;
  while (first_saver <= last && gradient_step_[first_saver] < 0) ++first_saver;
  if (first_saver > last) return {.peak = plain_peak(first, last + 1)};
  while (gradient_step_[last_saver] < 0) --last_saver;
  const int trigger = gradient_step_[last_saver];
  const int stop = last_recomputed(*graph_, last_saver);

  Effect effect{.stop = stop};
  Window forward(first, last + 1);
  Window backward(backward_from_[last], first > 0 ? backward_from_[first - 1] : optimizer_from_);
  Bytes before_recompute = timeline_.total[trigger];
  for (const int index : born_[trigger]) before_recompute -= buffers_[index].bytes;
  std::set<int> inputs;
  for (int at = first; at <= last; ++at) {
    for (const int index : reads_[at]) {
      if (buffers_[index].begin < first) inputs.insert(index);
    }
    for (const int index : born_[at]) {
      const Use& use = uses_[index];
      const Bytes bytes = buffers_[index].bytes;
      if (use.savers.empty() || use.savers.front() > last) continue;
      if (use.last_read == kForever) {  // the original stays, beside its copy
        backward.add(trigger, gradient_step_[use.savers.front()] + 1, bytes);
        continue;
      }
      if (use.savers.back() <= last) {
        effect.saving += bytes;
        forward.add(use.last_read + 1, kForever, -bytes);
      }
      backward.add(0, trigger, -bytes);
      before_recompute -= bytes;
    }
  }
  for (const int index : inputs) {
    const Buffer& input = buffers_[index];
    const Use& use = uses_[index];
    forward.add(input.end, kForever, input.bytes);
    backward.add(input.end, gradient_step_[first_saver] + 1, input.bytes);
    if (input.end <= trigger) before_recompute += input.bytes;
    if (input.end <= backward_from_[last]) effect.saving -= input.bytes;
    if (!use.savers.empty() && use.savers.back() < first && use.last_read != kForever) effect.orphans += input.bytes;
  }
  effect.peak = std::max({forward.highest(&timeline_.total), backward.highest(&timeline_.total),
                          before_recompute + recompute_peak(first, stop, last)});
  return effect;
}

}  // namespace onnx_mem
