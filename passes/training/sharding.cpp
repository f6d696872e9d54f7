// One device's share of a step whose state is divided among replicas.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/remat/candidates.h"
#include "passes/training/training.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

// DeepSpeed's defaults, in elements: reduce_bucket_size, stage3_prefetch_bucket_size and stage3_max_live_parameters.
constexpr std::int64_t kReduceBucket = 500'000'000;
constexpr std::int64_t kPrefetchBucket = 50'000'000;
constexpr std::int64_t kMostLiveParameters = 1'000'000'000;

// Weights that are gathered together: a repeated block, or all that lies outside those.
struct Unit {
  Name name;
  int first = 0;  // its steps in the forward pass...
  int last = 0;
  int first_back = -1;  // ...and in the backward pass
  int last_back = -1;
  Bytes gathered = 0;
  TensorIds gradients;
};

class Sharder {
 public:
  Sharder(Graph& graph, const Parallel& parallel, bool keeps_master)
      : graph_(&graph), parallel_(parallel), keeps_master_(keeps_master), before_(graph.nodes.size()) {}

  void run() {
    find_units();
    shard_weights();
    if (parallel_.shard != Shard::Fsdp) add_wide_gradients();
    shard_optimizer();
    if (parallel_.shard == Shard::Fsdp || parallel_.shard == Shard::Zero3) gather_weights();
    if (parallel_.shard != Shard::Zero1) reduce_gradients();
    if (parallel_.shard != Shard::Fsdp) add_deepspeed_buffers();
    Rewriter rewriter(*graph_);
    rewriter.rebuild([&](Node& node, int step) {
      for (Node& added : before_[step]) rewriter.emit(std::move(added));
      rewriter.emit(std::move(node));
    });
  }

  [[nodiscard]] std::int64_t block_count() const { return std::ssize(units_) - 1; }

 private:
  Node& optimizer_step() { return graph_->nodes.back(); }
  [[nodiscard]] int last_step() const { return static_cast<int>(graph_->nodes.size()) - 1; }
  Unit& unit_at(int forward_step) { return units_[unit_of_step_[forward_step]]; }
  [[nodiscard]] bool divides_weights() const {
    return parallel_.shard == Shard::Fsdp || parallel_.shard == Shard::Zero3;
  }

  void find_units() {
    const std::vector<Node>& nodes = graph_->nodes;
    const int seed = static_cast<int>(std::ranges::find(nodes, OpId::Seed, &Node::op) - nodes.begin());
    const int optimizer = static_cast<int>(std::ranges::find(nodes, Phase::Optimizer, &Node::phase) - nodes.begin());
    units_.push_back({"model", 0, seed - 1, seed, optimizer - 1});
    unit_of_step_.resize(static_cast<std::size_t>(seed) + 1);
    for (const Span& block : repeated_blocks(*graph_)) {
      std::fill(unit_of_step_.begin() + block.first, unit_of_step_.begin() + block.last + 1, units_.size());
      units_.push_back({graph_->module(block.modules.front()).path, block.first, block.last});
    }
    for (int step = seed + 1; step < optimizer; ++step) {
      Unit& unit = unit_at(nodes[step].forward_step);
      if (unit.first_back < 0) unit.first_back = step;
      unit.last_back = std::max(unit.last_back, step);
    }
    const Wiring wiring(*graph_);
    for (const TensorId id : optimizer_step().inputs) {
      const int maker = wiring.producer(id);
      (maker >= 0 ? unit_at(nodes[maker].forward_step) : units_.front()).gradients.push_back(id);
    }
  }

  void divide(Tensor& tensor) const { tensor.shape = {ceil_div(tensor.count(), parallel_.replicas)}; }

  // FSDP keeps float32 shards and gathers them in 16 bits. DeepSpeed keeps 16-bit ones, and a master copy.
  void shard_weights() {
    const Wiring wiring(*graph_);
    const int seed = units_.front().first_back;
    for (std::size_t index = 0, count = graph_->tensors.size(); index < count; ++index) {
      const auto id = static_cast<TensorId>(index);
      const Tensor weight = (*graph_)[id];
      const auto readers = wiring.readers(id);
      if (!weight.stored() || !(weight.requires_grad || weight.frozen) || readers.empty()) continue;
      const int last_forward = *std::prev(std::ranges::lower_bound(readers, seed));
      Unit& unit = &unit_at(readers.front()) == &unit_at(last_forward) ? unit_at(last_forward) : units_.front();
      unit.gathered += weight.bytes();
      parameters_ += weight.count();
      if (weight.requires_grad) computed_ = weight.dtype;
      if (weight.requires_grad && parallel_.shard != Shard::Fsdp && is_half(weight.dtype)) {
        Tensor master = derived_from(weight, " (master copy)");
        master.role = Role::Optimizer;
        optimizer_step().held.push_back(graph_->add(std::move(master)));
      }
      if (!divides_weights()) continue;
      divide((*graph_)[id]);
      if (keeps_master_ && weight.requires_grad && parallel_.shard == Shard::Fsdp) (*graph_)[id].dtype = DType::Float32;
    }
  }

  void shard_optimizer() {
    const bool widens = keeps_master_ || parallel_.shard != Shard::Fsdp;
    for (const Node& node : graph_->nodes) {
      if (node.phase != Phase::Optimizer) continue;
      // DeepSpeed's Adam has no temporaries, but takes a float32 copy of its share of the gradients, which is as large.
      for (const TensorId id : &node == &optimizer_step() ? node.held : TensorIds()) resize_state(id, widens);
      for (const TensorId id : node.outputs) resize_state(id, widens);
    }
  }

  // A fused optimizer has no temporaries of PyTorch's to stand for that copy.
  void add_wide_gradients() {
    if (!optimizer_step().outputs.empty()) return;
    for (const TensorId id : TensorIds(optimizer_step().inputs)) {
      Tensor copy = derived_from((*graph_)[id], " (float32)");
      copy.role = Role::Optimizer;
      const TensorId added = graph_->add(std::move(copy));
      optimizer_step().outputs.push_back(added);
    }
  }

  void resize_state(TensorId id, bool widens) {
    Tensor& state = (*graph_)[id];
    divide(state);
    if (widens && is_half(state.dtype)) state.dtype = DType::Float32;
  }

  // A buffer that is made before step `first`, and lives through step `last`.
  TensorId add_buffer(OpId op, Name name, Bytes bytes, Role role, int first, int last, TensorIds inputs = {}) {
    const TensorId id = graph_->add(byte_block(name, bytes, role));
    const Node& owner = graph_->nodes[first];
    const Phase phase =
        owner.phase == Phase::Optimizer || owner.phase == Phase::Recompute ? Phase::Backward : owner.phase;
    before_[first].push_back(
        {.op = op, .name = name, .module = owner.module, .phase = phase, .inputs = std::move(inputs), .outputs = {id}});
    if (last >= first) graph_->nodes[last].held.push_back(id);
    return id;
  }

  // FSDP gathers a unit into one flat buffer, and copies its weights out of that. In the forward pass the flat buffer
  // stays until the next unit's is filled. In the backward pass it is filled a unit ahead.
  void gather_weights() {
    const bool is_flat = parallel_.shard == Shard::Fsdp;
    TensorId flat = kNone;
    for (const Unit& unit : units_) {
      const bool is_root = &unit == &units_.front();
      const TensorId previous = flat;
      if (is_flat)
        flat = add_buffer(OpId::AllGather, unit.name.suffixed(" (gather buffer)"), unit.gathered, Role::Weight,
                          unit.first, is_root && units_.size() > 1 ? -1 : unit.last);
      TensorIds sources{flat, previous};
      erase_all(sources, kNone);
      add_buffer(OpId::AllGather, unit.name.suffixed(" (gathered)"), unit.gathered, Role::Weight, unit.first,
                 is_root ? unit.last_back : unit.last, sources);
    }
    if (flat != kNone) graph_->nodes[std::max(last_of_model(), units_.back().first)].held.push_back(flat);
    int ahead = units_.front().first_back;
    for (auto unit = units_.rbegin(); unit + 1 != units_.rend() && unit->first_back >= 0; ++unit) {
      TensorIds sources;
      if (is_flat)
        sources = {
            add_buffer(OpId::AllGather, unit->name.suffixed(" (prefetched)"), unit->gathered, Role::Weight, ahead, -1)};
      add_buffer(OpId::AllGather, unit->name.suffixed(" (gathered again)"), unit->gathered, Role::Weight,
                 unit->first_back, unit->last_back, sources);
      ahead = unit->first_back;
    }
  }

  [[nodiscard]] int last_of_model() const {
    const auto is_past = [](const Node& node) { return node.phase != Phase::Forward; };
    return static_cast<int>(std::ranges::find_if(graph_->nodes, is_past) - graph_->nodes.begin()) - 1;
  }

  // Once a unit's gradients are complete they are summed across the replicas, and each keeps its share. FSDP copies
  // them into one buffer for that, which stays until the next unit is done.
  void reduce_gradients() {
    TensorIds shares;
    std::vector<const Unit*> order;
    for (const Unit& unit : units_) {
      if (!unit.gradients.empty()) order.push_back(&unit);
    }
    std::ranges::stable_sort(order, {}, &Unit::last_back);
    for (auto unit = order.begin(); unit != order.end(); ++unit) {
      const TensorIds& gradients = (*unit)->gradients;
      Bytes bytes = 0;
      for (const TensorId id : gradients) bytes += (*graph_)[id].bytes();
      if (keeps_master_ && parallel_.shard == Shard::Fsdp && is_half((*graph_)[gradients.front()].dtype)) bytes *= 2;
      const int done = (*unit)->last_back + 1;
      const int next_done = unit + 1 != order.end() ? unit[1]->last_back : done - 1;
      TensorIds sources = gradients;
      if (parallel_.shard == Shard::Fsdp)
        sources = {add_buffer(OpId::ReduceScatter, (*unit)->name.suffixed(" (reduce buffer)"), bytes, Role::Gradient,
                              done, next_done, gradients)};
      const Name name = (*unit)->name.suffixed(" (gradient shard)");
      const Bytes share = ceil_div(bytes, parallel_.replicas);
      // Stage 3 has its shards from the start, and reduces into them.
      const bool is_resident = parallel_.shard == Shard::Zero3;
      if (is_resident) shares.push_back(add_buffer(OpId::ReduceScatter, name, share, Role::Gradient, 0, -1));
      shares.push_back(
          add_buffer(OpId::ReduceScatter, name, is_resident ? 0 : share, Role::Gradient, done, -1, sources));
    }
    // Gradients that are summed over several batches stay, as shards.
    const Wiring wiring(*graph_);
    for (const TensorId id : optimizer_step().inputs) {
      if (wiring.producer(id) < 0) divide((*graph_)[id]);
    }
    optimizer_step().inputs = std::move(shares);
  }

  void add_deepspeed_buffers() {
    const Unit& root = units_.front();
    const auto bytes_of = [&](std::int64_t elements) { return size_of(computed_, Shape{elements}); };
    if (parallel_.shard != Shard::Zero3) {
      add_buffer(OpId::ReduceScatter, "reduce bucket", bytes_of(kReduceBucket), Role::Gradient, root.first_back,
                 root.last_back);
      return;
    }
    // Stage 3 makes its bucket once, when the optimizer is set up.
    add_buffer(OpId::ReduceScatter, "reduce bucket", bytes_of(kReduceBucket), Role::Gradient, 0, last_step());
    // Weights that are soon needed again stay gathered, up to a limit.
    add_buffer(OpId::AllGather, "weights kept or prefetched",
               bytes_of(std::min(parameters_, kMostLiveParameters + kPrefetchBucket)), Role::Weight, 0, root.last_back);
  }

  Graph* graph_;
  Parallel parallel_;
  bool keeps_master_;
  std::vector<Unit> units_;  // the first is the model's own
  std::vector<std::size_t> unit_of_step_;
  std::vector<std::vector<Node>> before_;  // the nodes to add before each step
  std::int64_t parameters_ = 0;
  DType computed_ = DType::Float32;
};

void shard(Graph& graph, const Parallel& parallel, bool keeps_master) {
  Sharder sharder(graph, parallel, keeps_master);
  sharder.run();
  const std::string how = parallel.shard == Shard::Fsdp ? fmt::format("FSDP2, with a unit for each of {}",
                                                                      counted(sharder.block_count(), "block"))
                                                        : "DeepSpeed's default buckets, an estimate from its source";
  graph.facts.record(Basis::Guess,
                     fmt::format("one of {} devices under {}: {}", parallel.replicas, word_of(parallel.shard), how));
}

void offload(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.phase != Phase::Optimizer) continue;
    for (TensorIds* state : {&node.held, &node.outputs}) {
      erase_where(*state, [&](TensorId id) {
        if (graph[id].role == Role::Optimizer) graph.offloaded += graph[id].bytes();
        return graph[id].role == Role::Optimizer;
      });
    }
  }
  graph.facts.record(Basis::User,
                     fmt::format("the optimizer's {} are in the host's RAM", format_bytes(graph.offloaded)));
}

}  // namespace

Pass shard_state(Parallel parallel, bool keeps_master) {
  return {"shard", "the whole step", "one device's shards, and the buffers that gather and reduce them",
          [=](Graph& graph) { shard(graph, parallel, keeps_master); }, Stage::Compiled};
}

Pass offload_optimizer() {
  return {"offload", "the whole step", "no optimizer state on the device", offload, Stage::Compiled};
}

}  // namespace onnx_mem
