// Which results are views, how each lies in memory, and the copies that this forces.
#include <algorithm>

#include "analyzer/ir/rewriter.h"
#include "passes/training/derivatives.h"
#include "passes/training/strides.h"
#include "runtimes/pytorch/attention.h"
#include "runtimes/pytorch/eager.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

class Views {
 public:
  Views(Graph& graph, bool gradients) : graph_(&graph), rewriter_(graph), gradients_(gradients) {}

  void run(const Cuda& cuda) {
    AttentionDispatch attention(*graph_, cuda, [this](Node node) { emit(std::move(node)); });
    rewriter_.rebuild([&](Node& node, int) {
      if (node.op == OpId::Attention && node.output(0) != kNone) {
        attention.dispatch(std::move(node));
      } else {
        emit(std::move(node));
      }
    });
    attention.record_facts();
  }

 private:
  void emit(Node&& node) {
    erase_all(node.outputs, kNone);
    if (node.input(0) != kNone && !node.outputs.empty() && tensor(node.outputs[0]).kind == Kind::Tensor) lay_out(node);
    rewriter_.emit(std::move(node));
  }

  Tensor& tensor(TensorId id) { return (*graph_)[id]; }

  void view(const Node& node, TensorId id, Ints strides) {
    tensor(id).view_of = graph_->storage_of(node.inputs[0]);
    tensor(id).strides = std::move(strides);
  }

  // Inserts a node between `reader` and one of its inputs.
  void insert(OpId op, Node& reader, std::size_t slot, Shape shape) {
    Tensor result = derived_from(tensor(reader.inputs[slot]), " (copy)");
    result.shape = std::move(shape);
    result.values.reset();
    if (reader.hints) reader.held.push_back(reader.inputs[slot]);  // as its caller does
    reader.inputs[slot] = rewriter_.emit(reader, op, {reader.inputs[slot]}, std::move(result));
    if (op == OpId::Expand) expand(graph_->nodes.back());
  }

  void make_viewable(Node& node, std::size_t slot, const Shape& shape) {
    if (!view_strides(tensor(node.inputs[slot]), shape))
      insert(OpId::Copy, node, slot, tensor(node.inputs[slot]).shape);
  }

  void expand(const Node& node) {
    const Tensor& input = tensor(node.inputs[0]);
    const Shape& shape = tensor(node.outputs[0]).shape;
    Ints strides = strides_of(input);
    for (std::size_t axis = 0; axis < strides.size(); ++axis)
      strides[axis] *= input.shape[axis] == shape[shape.size() - strides.size() + axis] ? 1 : 0;
    strides.insert(strides.begin(), shape.size() - strides.size(), 0);
    view(node, node.outputs[0], strides);
  }

  // matmul folds its batch axes into one, which copies an operand whose strides do not allow that.
  void prepare_product(Node& node) {
    const Shape result = tensor(node.outputs[0]).shape;
    const bool folds_rows = tensor(node.inputs[1]).rank() <= 2;
    for (std::size_t slot = 0; slot < (folds_rows ? 1 : 2); ++slot) {
      Shape shape = tensor(node.inputs[slot]).shape;
      if (shape.size() < 3 || result.size() < shape.size() || element_count(shape) == 0) continue;
      const std::int64_t columns = shape.back();
      const std::int64_t rows = shape[shape.size() - 2];
      if (!folds_rows &&
          element_count(std::span(result).first(result.size() - 2)) > element_count(shape) / (rows * columns) &&
          result.size() == std::max(tensor(node.inputs[0]).shape.size(), tensor(node.inputs[1]).shape.size())) {
        shape.assign(result.begin(), result.end() - 2);
        shape.insert(shape.end(), {rows, columns});
        insert(OpId::Expand, node, slot, shape);
      }
      const std::int64_t matrices = element_count(shape) / (rows * columns);
      make_viewable(node, slot, folds_rows ? Shape{matrices * rows, columns} : Shape{matrices, rows, columns});
    }
  }

  // False for a slice that runs backwards, which is torch.flip and copies.
  bool apply_steps(const Node& slice, Ints& strides) {
    const auto values_of = [&](std::size_t slot) {
      return slice.input(slot) != kNone && tensor(slice.inputs[slot]).values ? *tensor(slice.inputs[slot]).values
                                                                             : Values();
    };
    const Values axes = values_of(3);
    const Values steps = values_of(4);
    const Tensor& input = tensor(slice.inputs[0]);
    for (std::size_t i = 0; i < std::min(axes.size(), steps.size()); ++i) {
      // The operands of a slice that is only bounded have not been checked.
      if (!(steps[i] > 0 && axes[i] >= -input.rank() && axes[i] < input.rank())) return false;
      const auto axis = (static_cast<std::int64_t>(axes[i]) + input.rank()) % input.rank();
      strides[axis] = checked_mul(strides[axis], checked_integer(std::min<double>(steps[i], input.shape[axis])));
    }
    return true;
  }

  // A recorded operator that has no rule says which results are views, and how the first lay in the example.
  void lay_out_as_recorded(const Node& node) {
    Tensor& first = tensor(node.outputs[0]);
    first.strides =
        strides_in_order(first.shape, node.attributes.integers("order"), node.attributes.integer("gaps") != 0);
    const Ints aliases = node.attributes.integers("aliases");
    for (std::size_t slot = 0; slot < std::min(aliases.size(), node.outputs.size()); ++slot) {
      const TensorId viewed = node.input(aliases[slot]);
      if (viewed == kNone) continue;
      Tensor& result = tensor(node.outputs[slot]);
      result.view_of = graph_->storage_of(viewed);
      if (result.shape == tensor(viewed).shape) result.strides = tensor(viewed).strides;
      if (slot > 0 && result.shape == first.shape) result.strides = first.strides;
    }
  }

  // Returns false for a node that is no view.
  bool lay_out_view(Node& node) {
    const TensorId result = node.outputs[0];
    const bool same_type = tensor(node.inputs[0]).dtype == tensor(result).dtype;
    if (node.op == OpId::Gather && tensor(node.inputs[1]).rank() == 0 && tensor(node.inputs[1]).values)
      node.op = OpId::Select;
    if (same_type && (node.op == OpId::Cast || node.op == OpId::CastLike ||
                      (node.op == OpId::Dropout && !gradients_ && node.outputs.size() == 1)))
      node.op = OpId::Identity;
    if (node.op == OpId::Contiguous && !is_contiguous(tensor(node.inputs[0]))) node.op = OpId::Copy;
    if ((node.hints && node.in_place) || node.op == OpId::Update) {
      view(node, result, tensor(node.inputs[0]).strides);
      return true;
    }
    if (is_reshaping(node.op)) {
      make_viewable(node, 0, tensor(result).shape);
      view(node, result, view_strides(tensor(node.inputs[0]), tensor(result).shape).value_or(Ints()));
      return true;
    }
    if (node.op == OpId::Expand) expand(node);
    if (!one_of(node.op, {OpId::Transpose, OpId::Select, OpId::Slice, OpId::Split})) return node.op == OpId::Expand;
    Ints strides = strides_of(tensor(node.inputs[0]));
    const auto rank = std::ssize(strides);
    if (node.op == OpId::Transpose) {
      Ints moved(strides.rbegin(), strides.rend());
      const Ints order = node.attributes.integers("perm");
      if (std::ssize(order) == rank)
        std::ranges::transform(order, moved.begin(), [&](std::int64_t axis) { return strides[(axis + rank) % rank]; });
      strides = moved;
    } else if (node.op == OpId::Select) {
      strides.erase(strides.begin() + ((node.attributes.integer("axis") + rank) % rank));
    } else if (node.op == OpId::Slice && !apply_steps(node, strides)) {
      return false;
    }
    for (const TensorId id : node.outputs) view(node, id, strides);
    return true;
  }

  // cuDNN takes only contiguous tensors or, for a BatchNorm, those with their channels last.
  bool copies_first_operand(const Node& node) {
    const Tensor& operand = tensor(node.inputs[0]);
    if (is_contiguous(operand)) return false;
    if (node.op == OpId::InstanceNormalization || is_recurrent(node.op)) return true;
    const bool runs_in_cudnn = node.op == OpId::BatchNormalization && operand.rank() > 2 && node.input(2) != kNone &&
                               operand.dtype != DType::BFloat16;
    return runs_in_cudnn && image_like(operand, operand.shape).empty();
  }

  void lay_out(Node& node) {
    if (lay_out_view(node)) return;
    if (node.op == OpId::Recorded || (node.op == OpId::Copy && node.hints)) {
      lay_out_as_recorded(node);
      return;
    }
    if (node.op == OpId::Linear || node.op == OpId::MatMul) prepare_product(node);
    if (node.hints && copies_first_operand(node)) insert(OpId::Copy, node, 0, tensor(node.inputs[0]).shape);
    if (node.op == OpId::GroupNormalization && !is_contiguous(tensor(node.inputs[0])) &&
        image_like(tensor(node.inputs[0]), tensor(node.inputs[0]).shape).empty()) {
      insert(OpId::Copy, node, 0, tensor(node.inputs[0]).shape);
    }
    Tensor& result = tensor(node.outputs[0]);
    if (is_broadcasting(node.op) && node.hints) {
      ShortList<const Tensor*> operands;
      for (const TensorId id : node.inputs) {
        if (id != kNone) operands.push_back(&tensor(id));
      }
      result.strides = dense_like_all(operands, result.shape);
    } else if (is_elementwise(node.op) || node.op == OpId::Dropout ||
               (node.op == OpId::BatchNormalization && node.hints)) {
      const auto full = std::ranges::find_if(
          node.inputs, [&](TensorId id) { return id != kNone && tensor(id).shape == result.shape; });
      if (full != node.inputs.end()) result.strides = dense_like(tensor(*full), result.shape);

    } else if (node.op == OpId::Attention && result.rank() == 4) {
      // The fused kernels write tokens before heads, so merging the heads afterwards is free.
      result.strides = {result.shape[1] * result.shape[2] * result.shape[3], result.shape[3],
                        result.shape[1] * result.shape[3], 1};
    } else if (derivative_of(node).gradient == Gradient::Image ||
               (node.op == OpId::Concat && std::ranges::none_of(node.inputs, [&](TensorId id) {
                  return image_like(tensor(id), result.shape).empty();
                }))) {
      result.strides = image_like(tensor(node.inputs[0]), result.shape);
    }
  }

  Graph* graph_;
  Rewriter rewriter_;
  bool gradients_;
};

}  // namespace

Pass lay_out_views(bool gradients, const Cuda& cuda) {
  return {"views", "final types", "strides, views, a Copy wherever strides force one, and a kernel for each attention",
          [=](Graph& graph) { Views(graph, gradients).run(cuda); }};
}

}  // namespace onnx_mem
