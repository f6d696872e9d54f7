#include "passes/remat/effects.h"

#include <algorithm>
#include <queue>
#include <set>

#include "analyzer/memory/cost.h"
#include "passes/training/checkpoint.h"

namespace onnx_mem {
namespace {

constexpr int kForever = INT32_MAX;

// The timeline's highest point is kept for each stretch of this many steps.
constexpr int kStretch = 128;

}  // namespace

Effects::Effects(const Graph& step)
    : graph_(&step),
      buffers_(find_buffers(step)),
      timeline_(timeline_of(buffers_)),
      highest_in_stretch_((timeline_.total.size() / kStretch) + 1),
      born_bytes_(step.nodes.size()),
      uses_(buffers_.size()) {
  for (std::size_t at = 0; at < timeline_.total.size(); ++at)
    highest_in_stretch_[at / kStretch] = std::max(highest_in_stretch_[at / kStretch], timeline_.total[at]);
  const auto& nodes = step.nodes;
  const int count = static_cast<int>(std::ranges::find(nodes, Phase::Backward, &Node::phase) - nodes.begin());
  optimizer_from_ = static_cast<int>(std::ranges::find(nodes, Phase::Optimizer, &Node::phase) - nodes.begin());
  std::vector<int> buffer_of(step.tensors.size(), -1);
  for (int index = 0; index < std::ssize(buffers_); ++index) {
    if (buffers_[index].resident || step[buffers_[index].owner].origin == Origin::Input) continue;
    buffer_of[index_of(buffers_[index].owner)] = index;
    born_bytes_[buffers_[index].begin] += buffers_[index].bytes;
    if (buffers_[index].begin < count) changes_.push_back({buffers_[index].begin, index});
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
  flops_before_.push_back(0);
  for (int at = 0; at < count; ++at) {
    flops_before_.push_back(flops_before_.back() + flops_of(step, nodes[at]));
    nodes[at].for_each_read([&](TensorId id) { with_buffer(id, [&](int index) { uses_[index].last_read = at; }); });
    for (const TensorId id : nodes[at].inputs)
      with_buffer(id, [&](int index) { changes_.push_back({at, index, Change::Kind::Read}); });
    for (const TensorId id : gradient_step_[at] >= 0 ? nodes[at].saved : TensorIds()) {
      with_buffer(id, [&](int index) {
        if (uses_[index].first_saver < 0) uses_[index].first_saver = at;
        uses_[index].last_saver = at;
      });
    }
  }
  for (const TensorId id : step.outputs) with_buffer(id, [&](int index) { uses_[index].last_read = kForever; });
  list_changes();

  // Whatever is dropped at the peak has to be made again by its own node, at the least.
  std::vector<Bytes> at_peak(count);
  for (const auto& [at, index, kind] : changes_)
    at_peak[at] +=
        kind == Change::Kind::Born && buffers_[index].alive_at(timeline_.peak_step) ? buffers_[index].bytes : 0;
  for (int at = 0; at < count; ++at) {
    if (at_peak[at] > 0) droppable_.emplace_back(flops(at, at) / static_cast<double>(at_peak[at]), at_peak[at]);
  }
  std::ranges::sort(droppable_);
}

// Adds the changes that follow from each buffer's uses.
void Effects::list_changes() {
  for (const auto& [at, index, kind] : std::vector(changes_)) {
    if (kind != Change::Kind::Born) continue;
    const Use& use = uses_[index];
    if (use.first_saver >= 0) {
      changes_.push_back({use.first_saver, index, Change::Kind::FirstSaved});
      changes_.push_back({use.last_saver, index, Change::Kind::LastSaved});
    }
    if (const int last = std::max(use.last_read, use.last_saver); last < forward_count() - 1)
      changes_.push_back({last + 1, index, Change::Kind::Unused});
  }
  std::ranges::stable_sort(changes_, {}, &Change::step);
}

Bytes Effects::highest(int begin, int end) const {
  Bytes most = 0;
  while (begin < end) {
    const bool is_whole = begin % kStretch == 0 && end - begin >= kStretch;
    most = std::max(most, is_whole ? highest_in_stretch_[begin / kStretch] : timeline_.total[begin]);
    begin += is_whole ? kStretch : 1;
  }
  return most;
}

Bytes Effects::plain_peak(int first, int end) const {
  return std::max(highest(first, end), highest(end == forward_count() ? end : backward_from_[end - 1],
                                               first > 0 ? backward_from_[first - 1] : optimizer_from_));
}

Bytes Effects::optimizer_peak() const { return highest(optimizer_from_, static_cast<int>(timeline_.total.size())); }

double Effects::least_flops(Bytes budget) const {
  double flops = 0;
  Bytes excess = timeline_.peak() - budget;
  for (auto next = droppable_.begin(); excess > 0 && next != droppable_.end(); excess -= next++->second)
    flops += next->first * static_cast<double>(std::min(excess, next->second));
  return flops;
}

// A span that starts at one step, and grows by a step at a time.
class Effects::Sweep {
 public:
  Sweep(const Effects& effects, int first)
      : e_(&effects),
        first_(first),
        last_(first - 1),
        next_(std::ranges::lower_bound(effects.changes_, first, {}, &Change::step)) {}

  void extend_to(int last) {
    while (last_ < last) {
      ++last_;
      for (; next_ != e_->changes_.end() && next_->step == last_; ++next_) apply(*next_);
      for (; !prolonged_.empty() && prolonged_.top().first <= last_; prolonged_.pop())
        forward_change_ += prolonged_.top().second;
      forward_peak_ = std::max(forward_peak_, e_->timeline_.total[last_] + forward_change_);
      copies_peaks_.push_back(std::max(copies_peaks_.back(), copies_));
      if (e_->gradient_step_[last_] < 0) continue;
      if (first_saver_ < 0) first_saver_ = last_;
      last_saver_ = last_;
    }
  }

  [[nodiscard]] Effect effect() const {
    if (first_saver_ < 0) return {.peak = e_->plain_peak(first_, last_ + 1)};
    const int trigger = e_->gradient_step_[last_saver_];
    Effect effect{.saving = saving_, .stop = last_recomputed(*e_->graph_, last_saver_)};
    Bytes before_recompute = e_->timeline_.total[trigger] - e_->born_bytes_[trigger] - dropped_;
    Differences backward{{0, -dropped_}, {trigger, dropped_}};
    const auto keep = [&](int from, int saver, Bytes bytes) {
      if (const int to = e_->gradient_step_[saver] + 1; from < to)
        backward.insert(backward.end(), {{from, bytes}, {to, -bytes}});
    };
    // An output stays, beside its copy.
    for (const int index : outputs_) keep(trigger, e_->uses_[index].first_saver, e_->buffers_[index].bytes);
    for (const int index : inputs_) {
      const Buffer& input = e_->buffers_[index];
      const Use& use = e_->uses_[index];
      keep(input.end, first_saver_, input.bytes);
      if (input.end <= trigger) before_recompute += input.bytes;
      if (input.end <= e_->backward_from_[last_]) effect.saving -= input.bytes;
      if (use.last_saver >= 0 && use.last_saver < first_ && use.last_read != kForever) effect.orphans += input.bytes;
    }
    effect.peak = std::max({forward_peak_, backward_peak(std::move(backward)),
                            before_recompute + copies_peaks_[effect.stop + 1 - first_]});
    return effect;
  }

 private:
  using Difference = std::pair<int, Bytes>;  // from a step on, so many more bytes than on the timeline
  using Differences = std::vector<Difference>;

  void apply(const Change& change) {
    const Buffer& buffer = e_->buffers_[change.buffer];
    if (buffer.begin < first_) {
      if (change.kind == Change::Kind::Read && inputs_.insert(change.buffer).second)
        prolonged_.emplace(buffer.end, buffer.bytes);
      return;
    }
    const Use& use = e_->uses_[change.buffer];
    switch (change.kind) {
      case Change::Kind::Born:
        copies_ += buffer.bytes;
        break;
      case Change::Kind::FirstSaved:
        if (use.last_read == kForever) {
          outputs_.push_back(change.buffer);
        } else {
          dropped_ += buffer.bytes;
        }
        break;
      case Change::Kind::LastSaved:
        saving_ += use.last_read != kForever ? buffer.bytes : 0;
        break;
      case Change::Kind::Unused:
        // What is saved is now dropped by the first run, and kept by the second.
        (use.first_saver >= 0 ? forward_change_ : copies_) -= buffer.bytes;
        break;
      case Change::Kind::Read:
        break;
    }
  }

  [[nodiscard]] Bytes backward_peak(Differences differences) const {
    const int end = first_ > 0 ? e_->backward_from_[first_ - 1] : e_->optimizer_from_;
    differences.emplace_back(end, 0);
    std::ranges::sort(differences);
    int from = e_->backward_from_[last_];
    Bytes sum = 0;
    Bytes most = 0;
    for (const auto& [step, bytes] : differences) {
      if (const int to = std::min(step, end); from < to)
        most = std::max(most, e_->highest(std::exchange(from, to), to) + sum);
      sum += bytes;
    }
    return most;
  }

  const Effects* e_;
  int first_;
  int last_;
  std::vector<Change>::const_iterator next_;
  int first_saver_ = -1;
  int last_saver_ = -1;
  std::set<int> inputs_;      // buffers from before the span that it reads, and so keeps
  std::vector<int> outputs_;  // of the model, that it makes and saves
  std::priority_queue<Difference, Differences, std::greater<>> prolonged_;  // inputs, from where they would have died
  Bytes forward_change_ = 0;
  Bytes forward_peak_ = 0;
  Bytes dropped_ = 0;                   // saved by the span, and not alive until it runs again
  Bytes saving_ = 0;                    // the part of that which no later node saves
  Bytes copies_ = 0;                    // alive in the second run
  std::vector<Bytes> copies_peaks_{0};  // by the number of steps that it runs
};

std::vector<Effect> Effects::of(int first, std::span<const int> lasts) const {
  Sweep sweep(*this, first);
  std::vector<Effect> effects;
  effects.reserve(lasts.size());
  for (const int last : lasts) {
    sweep.extend_to(last);
    effects.push_back(sweep.effect());
  }
  return effects;
}

}  // namespace onnx_mem
