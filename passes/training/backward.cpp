#include <algorithm>
#include <optional>

#include "analyzer/ir/text.h"
#include "passes/recording.h"
#include "passes/training/checkpoint.h"
#include "passes/training/derivatives.h"
#include "passes/training/optimizer.h"
#include "passes/training/strides.h"
#include "passes/training/training.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

OpId underlying_of(const Node& forward) { return forward.op == OpId::Stated ? forward.underlying : forward.op; }

// Enough for most steps, so that the lists are not moved as they grow.
void reserve_for_step(Graph& step, const Graph& forward, bool recomputes) {
  const std::size_t growth = recomputes ? 4 : 3;
  step.nodes.reserve(growth * forward.nodes.size());
  step.tensors.reserve(growth * forward.tensors.size() + forward.nodes.size());
}

// Autograd runs the forward nodes' gradients in reverse order. Each becomes one node, which frees what it saved.
class Backward {
 public:
  Backward(Graph& graph, const Plan& plan, const StepOptions& options)
      : graph_(&graph),
        plan_(own_checkpoints(graph)),
        options_(&options),
        wiring_(graph),
        gradients_(graph.tensors.size(), kNone) {
    if (!plan_.empty())
      graph.facts.record(Basis::Hint, "the model has " + counted(std::ssize(plan_), "checkpoint") + " of its own");
    plan_.insert(plan_.end(), plan.begin(), plan.end());
    std::ranges::sort(plan_, {}, &Segment::first);
  }

  void run() {
    step_ = static_cast<int>(graph_->nodes.size());
    reserve_for_step(*graph_, *graph_, !plan_.empty());
    const int count = step_;
    seed();
    for (step_ = count - 1; step_ >= 0; --step_) {
      differentiate(Node(graph_->nodes[step_]));
      finish_parameters();
    }
    std::int64_t unreached = 0;
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      const auto id = static_cast<TensorId>(index);
      unreached += tensor(id).stored() && tensor(id).requires_grad && !wiring_.readers(id).empty() ? 1 : 0;
    }
    unreached -= std::ssize(parameters_);
    if (unreached > 0)
      graph_->facts.record(Basis::Evidence, "no gradient from an output reaches " +
                                                counted(unreached, "weight tensor") +
                                                ", so a loss on them is not counted");
    std::ranges::reverse(parameters_);
    add_optimizer(*graph_, parameters_, final_gradients_, *options_);
  }

 private:
  Tensor& tensor(TensorId id) { return (*graph_)[id]; }

  TensorId make(TensorId of, DType dtype, Shape shape, Ints strides = {}) {
    outputs_.push_back(static_cast<TensorId>(graph_->tensors.size()));
    Tensor& gradient = graph_->tensors.emplace_back();
    gradient.name = tensor(of).name.suffixed(" (gradient)");
    gradient.role = Role::Gradient;
    gradient.dtype = dtype;
    gradient.exact = tensor(of).exact;
    gradient.layout = tensor(of).layout;
    gradient.shape = std::move(shape);
    gradient.strides = std::move(strides);
    return outputs_.back();
  }

  TensorId make_like(TensorId of, Ints strides = {}) {
    const Tensor& source = tensor(of);
    return make(of, source.dtype,
                source.kind == Kind::Tensor ? source.shape : Shape{source.bytes() * 8 / bits_of(source.dtype)},
                std::move(strides));
  }

  TensorId make_view(TensorId of, TensorId storage, Ints strides) {
    const TensorId id = make_like(of, std::move(strides));
    tensor(id).view_of = graph_->storage_of(storage);
    return id;
  }

  // Emits a node that writes the tensors made since the last one.
  void emit(OpId op, TensorIds inputs, TensorIds held = {}) {
    Node& node = graph_->nodes.emplace_back();
    node.op = op;
    node.phase = Phase::Backward;
    node.forward_step = step_;
    node.inputs = std::move(inputs);
    node.outputs = outputs_;
    outputs_.clear();
    node.held = std::move(held);
    if (op == OpId::Seed) {
      node.name = "loss.backward";
      return;
    }
    const Node& forward = graph_->nodes[step_];
    node.underlying = underlying_of(forward);
    node.foreign_op = forward.foreign_op;
    node.name = forward.name;
    node.module = forward.module;
  }

  void seed() {
    for (const TensorId id : graph_->outputs) {
      const auto in_loss = [&](int step) { return step >= 0 && graph_->nodes[step].phase == Phase::Loss; };
      const bool scored = std::ranges::any_of(wiring_.readers(id), in_loss);
      if (tensor(id).requires_grad && !scored && gradients_[index_of(id)] == kNone)
        gradients_[index_of(id)] = make_like(id);
    }
    emit(OpId::Seed, {});
  }

  // Autograd sums a broadcast gradient down to its input's shape, and casts it to its input's type.
  TensorId fitted(TensorId input, TensorId gradient) {
    if (tensor(gradient).count() != tensor(input).count()) {
      gradient = make(input, tensor(gradient).dtype, tensor(input).shape);
    } else if (tensor(gradient).shape != tensor(input).shape) {
      gradient = reshaped(input, gradient);
    }
    return tensor(gradient).dtype == tensor(input).dtype
               ? gradient
               : make_like(input, dense_like(tensor(gradient), tensor(input).shape));
  }

  TensorId reshaped(TensorId input, TensorId gradient) {
    const auto strides = tensor(gradient).count() == tensor(input).count()
                             ? view_strides(tensor(gradient), tensor(input).shape)
                             : std::nullopt;
    const TensorId result = strides ? make_view(input, gradient, *strides) : make_like(input);
    tensor(result).dtype = tensor(gradient).dtype;
    return result;
  }

  TensorId transposed(const Node& node, TensorId gradient) {
    const Ints strides = strides_of(tensor(gradient));
    const auto rank = std::ssize(strides);
    Ints back(strides.rbegin(), strides.rend());
    const Ints order = node.attributes.integers("perm");
    for (std::int64_t axis = 0; std::ssize(order) == rank && axis < rank; ++axis)
      back[(order[axis] + rank) % rank] = strides[axis];
    return make_view(node.inputs[0], gradient, back);
  }

  TensorId elementwise(const Node& node, std::size_t slot, TensorId gradient, int temporaries) {
    const TensorId input = node.inputs[slot];
    // The divisor's gradient comes first, and the dividend's takes the room of one of its temporaries.
    if (node.op == OpId::Div && slot == 1 && node.input(0) != kNone && tensor(node.inputs[0]).requires_grad)
      --temporaries;
    const DType dtype = one_of(node.op, {OpId::Cast, OpId::CastLike}) ? tensor(input).dtype : tensor(gradient).dtype;
    TensorId result = kNone;
    for (int made = 0; made <= temporaries; ++made) {
      result = make(input, dtype, tensor(gradient).shape, dense_like(tensor(gradient), tensor(gradient).shape));
      tensor(result).layout = tensor(gradient).layout;
    }
    return fitted(input, result);
  }

  TensorId gradient_for(const Node& node, std::size_t slot, TensorId gradient) {
    const Derivative derivative = derivative_of(node, slot);
    const TensorId input = node.inputs[slot];
    // A recorded operator that keeps its operand's shape is most likely elementwise, and then keeps the layout too.
    if (node.op == OpId::Recorded && tensor(input).shape == tensor(gradient).shape)
      return make_like(input, dense_like(tensor(gradient), tensor(input).shape));
    switch (derivative.gradient) {
      case Gradient::Same:
        return fitted(input, gradient);
      case Gradient::Elementwise:
        return elementwise(node, slot, gradient, derivative.temporaries);
      case Gradient::Reshaped:
        return reshaped(input, gradient);
      case Gradient::Transposed:
        return transposed(node, gradient);
      case Gradient::Narrowed:
        return tensor(input).dtype == tensor(gradient).dtype ? make_view(input, gradient, strides_of(tensor(gradient)))
                                                             : make_like(input);
      case Gradient::Expanded:
        if (tensor(input).dtype != tensor(gradient).dtype) return make_like(input);
        return make_view(input, gradient, Ints(tensor(input).shape.size(), 0));
      case Gradient::Image:
        return make_like(input, image_like(tensor(input), tensor(input).shape));
      case Gradient::Strided:
        return make_like(input, dense_like(tensor(input), tensor(input).shape));
      default:
        for (int made = 0; made < derivative.temporaries; ++made) make_like(input);
        return make_like(input);
    }
  }

  // A product reads its gradient as matrices, and copies one whose strides do not allow that.
  TensorId as_matrices(const Node& node, TensorId gradient) {
    const Shape shape = tensor(gradient).shape;
    if (shape.size() < 3 || element_count(shape) == 0 || node.input(1) == kNone) return gradient;
    const std::int64_t rows = shape[shape.size() - 2];
    const std::int64_t matrices = element_count(shape) / (rows * shape.back());
    if (view_strides(tensor(gradient), tensor(node.inputs[1]).rank() <= 2 ? Shape{matrices * rows, shape.back()}
                                                                          : Shape{matrices, rows, shape.back()}))
      return gradient;
    const TensorId copy = make_like(node.outputs[0]);
    emit(OpId::Copy, {gradient});
    return copy;
  }

  // The checkpoint that holds this step, once it has recomputed. It does that when the first saved tensor is asked of
  // it or, if it is reentrant, when the first gradient arrives.
  const Checkpoint* checkpoint(const Node& node) {
    if (checkpoint_ && checkpoint_->first() <= step_) return &*checkpoint_;
    const auto segment = std::ranges::lower_bound(plan_, node.position, {}, &Segment::last);
    if (segment == plan_.end() || segment->first > node.position) return nullptr;
    if (node.saved.empty() && !segment->reentrant) return nullptr;
    int first = step_;
    int last = step_;
    while (first > 0 && graph_->nodes[first - 1].position >= segment->first) --first;
    while (graph_->nodes[last + 1].phase != Phase::Backward && graph_->nodes[last + 1].position <= segment->last)
      ++last;
    if (!segment->reentrant)
      return &checkpoint_.emplace(*graph_, wiring_, first, last, last_recomputed(*graph_, step_));
    Checkpoint& whole = checkpoint_.emplace(*graph_, wiring_, first, last, last);
    // Its backward pass is one call, which has the results and their gradients as arguments.
    for (int step = first; step <= last; ++step) {
      for (const TensorId id : graph_->nodes[step].outputs) {
        if (gradients_[index_of(id)] != kNone) whole.keep({whole.recomputed(id), gradients_[index_of(id)]});
      }
    }
    return &whole;
  }

  // What a kernel needs only while it runs.
  void add_scratch(const Node& node) {
    std::vector<TensorType> scratch = scratch_of_gradient(*graph_, node);
    if (const Bytes bytes = stated_scratch(node); bytes > 0)
      scratch.push_back({.dtype = DType::UInt8, .shape = {bytes}});
    for (const TensorType& type : scratch)
      tensor(make(node.outputs[0], type.dtype, type.shape)).name = node.name.suffixed(" (scratch)");
  }

  // A recorded function gives it in the shapes of two empty outputs: for full precision, and for half.
  Bytes stated_scratch(const Node& node) {
    const std::int64_t slot = node.op == OpId::Recorded ? node.attributes.integer("scratch") : 0;
    if (slot <= 0 || slot >= std::ssize(node.outputs) - 1) return 0;
    const Ints operands = node.attributes.integers("gradients");
    const TensorId first = operands.empty() ? kNone : node.input(operands[0]);
    const TensorId stated = node.outputs[first != kNone && is_half(tensor(first).dtype) ? slot + 1 : slot];
    return stated == kNone || tensor(stated).shape.empty() ? 0 : tensor(stated).shape.back();
  }

  void differentiate(const Node& node) {
    TensorIds reads;
    for (const TensorId id : node.outputs) {
      if (gradients_[index_of(id)] != kNone) reads.push_back(gradients_[index_of(id)]);
    }
    if (reads.empty()) return;
    const Checkpoint* segment = checkpoint(node);
    if (derivative_of(node).gradient == Gradient::Product) reads.front() = as_matrices(node, reads.front());
    for (const TensorId id : node.saved) reads.push_back(segment != nullptr ? segment->recomputed(id) : id);
    ShortList<std::pair<TensorId, TensorId>> results;
    for (std::size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const TensorId input = node.inputs[slot];
      if (input != kNone && tensor(input).requires_grad && derivative_of(node, slot).gradient != Gradient::None)
        results.emplace_back(input, gradient_for(node, slot, reads.front()));
    }
    add_scratch(node);
    emit(OpId::Gradient, reads, segment != nullptr ? segment->kept_by(node) : TensorIds());
    for (const auto& [input, gradient] : results) accumulate(input, gradient);
  }

  // Where a tensor was read twice, its gradients are summed. A runtime may then do that in place.
  void accumulate(TensorId input, TensorId gradient) {
    const TensorId earlier = std::exchange(gradients_[index_of(input)], gradient);
    if (earlier == kNone) return;
    gradients_[index_of(input)] = make_like(input, dense_like(tensor(earlier), tensor(input).shape));
    emit(OpId::GradientSum, {earlier, gradient});
  }

  // A parameter's gradient is complete once its first reader has been differentiated.
  void finish_parameters() {
    for (const TensorId id : TensorIds(graph_->nodes[step_].inputs)) {
      if (id == kNone || !tensor(id).stored() || wiring_.readers(id).front() != step_) continue;
      TensorId gradient = std::exchange(gradients_[index_of(id)], kNone);
      if (gradient == kNone) continue;
      if (options_->accumulates) {
        const TensorId total = make_like(id);
        outputs_.clear();  // no node writes it, which makes it resident
        emit(OpId::AccumulateGrad, {gradient, total});
        gradient = total;
      } else if (tensor(graph_->storage_of(gradient)).bytes() != tensor(id).bytes()) {
        const TensorId part = std::exchange(gradient, make_like(id));
        emit(OpId::AccumulateGrad, {part});
      }
      parameters_.push_back(id);
      final_gradients_.push_back(gradient);
    }
  }

  Graph* graph_;
  Plan plan_;
  const StepOptions* options_;
  Wiring wiring_;
  TensorIds gradients_;  // of each forward tensor
  int step_ = 0;
  TensorIds outputs_;
  std::optional<Checkpoint> checkpoint_;
  TensorIds parameters_;
  TensorIds final_gradients_;
};

}  // namespace

Graph copy_for_step(const Graph& forward, const Plan& plan) {
  Graph copy;
  reserve_for_step(copy, forward, !plan.empty());
  copy = forward;
  return copy;
}

Graph with_backward(const Graph& forward, const Plan& plan, const StepOptions& options) {
  Graph step = copy_for_step(forward, plan);
  Backward(step, plan, options).run();
  return step;
}

Pass add_backward(Plan plan, StepOptions options) {
  return {"backward", "strides, and what each node saves",
          "the plan's recomputation, the gradients and the optimizer's step",
          [plan = std::move(plan), options](Graph& graph) { Backward(graph, plan, options).run(); }, Stage::Step};
}

}  // namespace onnx_mem
