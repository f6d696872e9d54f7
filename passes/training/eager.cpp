#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "passes/modules.h"
#include "passes/training/derivatives.h"
#include "passes/training/strides.h"
#include "passes/training/training.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

// Hidden-sized tensors that a recurrent cell keeps for each step, besides its output: an LSTM's four gates, its cell
// state and the tanh of that, and as many for a GRU.
std::int64_t kept_per_step(std::string_view op) { return op == "RNN" ? 1 : 6; }

class Eager {
 public:
  Eager(Graph& graph, bool gradients) : graph_(&graph), wiring_(graph), gradients_(gradients) {}

  void run() {
    Graph& graph = *graph_;
    for (Tensor& tensor : graph.tensors) tensor.requires_grad = tensor.requires_grad && gradients_ && tensor.stored();
    std::vector<Node> nodes = std::exchange(graph.nodes, {});
    for (step_ = 0; step_ < std::ssize(nodes); ++step_) {
      Node& node = nodes[step_];
      erase_all(node.outputs, kNone);
      if (node.input(0) != kNone && !node.outputs.empty() && graph[node.outputs[0]].kind == Kind::Tensor) lay_out(node);
      append(std::move(node));
    }
    hold_arguments();
    for (const TensorId id : graph.inputs) graph.outputs.push_back(id);  // the caller's variable
    if (!unknown_.empty())
      graph.assume(fmt::format("no gradient rule for {}: counted as saving its inputs",
                               listing({unknown_.begin(), unknown_.end()})));
  }

 private:
  Tensor& tensor(TensorId id) { return (*graph_)[id]; }

  void view(const Node& node, TensorId id, Ints strides) {
    tensor(id).view_of = graph_->storage_of(node.inputs[0]);
    tensor(id).strides = std::move(strides);
  }

  // Inserts a node between `reader` and one of its inputs.
  void insert(const std::string& op, Node& reader, std::size_t slot, Shape shape) {
    Tensor result;
    static_cast<TensorType&>(result) = {.dtype = tensor(reader.inputs[slot]).dtype,
                                        .exact = tensor(reader.inputs[slot]).exact,
                                        .shape = std::move(shape)};
    result.name = tensor(reader.inputs[slot]).name.suffixed(" (copy)");
    result.role = tensor(reader.inputs[slot]).role;
    Node node{.op = op,
              .name = reader.name,
              .module = reader.module,
              .phase = reader.phase,
              .position = reader.position,
              .inputs = {reader.inputs[slot]},
              .outputs = {graph_->add(std::move(result))}};
    reader.inputs[slot] = node.outputs[0];
    if (op == "Expand") expand(node);
    append(std::move(node));
  }

  void make_viewable(Node& node, std::size_t slot, const Shape& shape) {
    if (!view_strides(tensor(node.inputs[slot]), shape)) insert("Copy", node, slot, tensor(node.inputs[slot]).shape);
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
        insert("Expand", node, slot, shape);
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
      strides[axis] = checked_mul(strides[axis], checked_integer(std::min<long double>(steps[i], input.shape[axis])));
    }
    return true;
  }

  // Returns false for a node that is no view.
  bool lay_out_view(Node& node) {
    const TensorId result = node.outputs[0];
    const bool same_type = tensor(node.inputs[0]).dtype == tensor(result).dtype;
    if (node.op == "Gather" && tensor(node.inputs[1]).rank() == 0 && tensor(node.inputs[1]).values) node.op = "Select";
    if (same_type && (node.op == "Cast" || node.op == "CastLike" ||
                      (node.op == "Dropout" && !gradients_ && node.outputs.size() == 1)))
      node.op = "Identity";
    if (is_reshaping(node.op)) {
      make_viewable(node, 0, tensor(result).shape);
      view(node, result, view_strides(tensor(node.inputs[0]), tensor(result).shape).value_or(Ints()));
      return true;
    }
    if (node.op == "Expand") expand(node);
    if (!one_of(node.op, {"Transpose", "Select", "Slice", "Split"})) return node.op == "Expand";
    Ints strides = strides_of(tensor(node.inputs[0]));
    const auto rank = std::ssize(strides);
    if (node.op == "Transpose") {
      Ints moved(strides.rbegin(), strides.rend());
      const Ints order = node.attributes.integers("perm");
      if (std::ssize(order) == rank)
        std::ranges::transform(order, moved.begin(), [&](std::int64_t axis) { return strides[(axis + rank) % rank]; });
      strides = moved;
    } else if (node.op == "Select") {
      strides.erase(strides.begin() + ((node.attributes.integer("axis") + rank) % rank));
    } else if (node.op == "Slice" && !apply_steps(node, strides)) {
      return false;
    }
    for (const TensorId id : node.outputs) view(node, id, strides);
    return true;
  }

  void lay_out(Node& node) {
    if (lay_out_view(node)) return;
    if (node.op == "Linear" || node.op == "MatMul") prepare_product(node);
    if (node.op == "GroupNormalization" && !is_contiguous(tensor(node.inputs[0])) &&
        image_like(tensor(node.inputs[0]), tensor(node.inputs[0]).shape).empty()) {
      insert("Copy", node, 0, tensor(node.inputs[0]).shape);
    }
    Tensor& result = tensor(node.outputs[0]);
    if (is_elementwise(node.op) || node.op == "Dropout") {
      const auto full = std::ranges::find_if(
          node.inputs, [&](TensorId id) { return id != kNone && tensor(id).shape == result.shape; });
      if (full != node.inputs.end()) result.strides = dense_like(tensor(*full), result.shape);
      write_in_place(node);
    } else if (node.op == "Attention" && result.rank() == 4) {
      // The fused kernels write tokens before heads, so merging the heads afterwards is free.
      result.strides = {result.shape[1] * result.shape[2] * result.shape[3], result.shape[3],
                        result.shape[1] * result.shape[3], 1};
    } else if (derivative_of(node).gradient == Gradient::Image ||
               (node.op == "Concat" && std::ranges::none_of(node.inputs, [&](TensorId id) {
                  return image_like(tensor(id), result.shape).empty();
                }))) {
      result.strides = image_like(tensor(node.inputs[0]), result.shape);
    }
  }

  // Libraries run these in place after a layer. In training that saves little or nothing, and an export does not show
  // it, so there it is not counted on.
  void write_in_place(const Node& node) {
    const TensorId input = node.inputs[0];
    const bool usual =
        one_of(node.op, {"Relu", "Silu", "HardSwish", "Clip"}) || node.attributes.integer("inplace") != 0;
    if (!usual || tensor(input).origin != Origin::Computed || tensor(input).view_of != kNone ||
        wiring_.sole_reader(input) != step_ || saved_.contains(input))
      return;
    if (!tensor(input).requires_grad || node.attributes.integer("inplace") != 0)
      tensor(node.outputs[0]).view_of = input;
  }

  // The statistics, indices or mask that a kernel writes for its gradient.
  std::optional<TensorType> by_product(const Node& node) {
    const Shape& shape = tensor(node.outputs[0]).shape;
    const auto floats = [](std::int64_t count) { return TensorType{.dtype = DType::Float32, .shape = {count}}; };
    const auto leading = [&](std::int64_t axes) {
      return element_count(std::span(shape).first(
          std::clamp<std::int64_t>(axes < 0 ? axes + std::ssize(shape) : axes, 0, std::ssize(shape))));
    };
    if (node.op == "BatchNormalization") return floats(2 * (shape.size() > 1 ? shape[1] : 1));
    if (node.op == "InstanceNormalization") return floats(2 * leading(2));
    if (node.op == "GroupNormalization")
      return floats(checked_mul(2 * leading(1), std::max<std::int64_t>(node.attributes.integer("num_groups"), 1)));
    if (is_normalization(node.op))
      return floats((node.op == "LayerNormalization" ? 2 : 1) * leading(node.attributes.integer("axis", -1)));
    if (node.op == "Attention") return floats(leading(-1));
    if (node.op == "MaxPool" || node.op == "TopK") return TensorType{.dtype = DType::Int64, .shape = shape};
    if (node.op == "Dropout") return TensorType{.dtype = DType::Bool, .shape = shape};
    if (!is_recurrent(node.op)) return std::nullopt;
    const Shape& input = tensor(node.inputs[0]).shape;
    const Shape& weight = tensor(node.inputs[2]).shape;
    return TensorType{.dtype = tensor(node.outputs[0]).dtype,
                      .shape = {input[0], input[1], weight[0], kept_per_step(node.op), weight[2]}};
  }

  void save(Node& node, Saves saves) {
    const auto needs = [&](std::size_t slot) {
      return node.input(slot) != kNone && tensor(node.inputs[slot]).requires_grad;
    };
    for (std::size_t slot = 0; slot < node.inputs.size(); ++slot) {
      if (node.inputs[slot] == kNone) continue;
      const bool kept = saves == Saves::Inputs || saves == Saves::InputsAndOutput ||
                        (saves == Saves::OtherOperand && slot < 2 && needs(1 - slot)) ||
                        (saves == Saves::Divisor && (slot == 1 || needs(1))) ||
                        (saves == Saves::Selectors && !is_float(tensor(node.inputs[slot]).dtype));
      if (kept) node.saved.push_back(node.inputs[slot]);
    }
    if (saves == Saves::Output || saves == Saves::InputsAndOutput) node.saved.push_back(node.outputs[0]);
    if (const auto type = by_product(node)) {
      Tensor extra;
      static_cast<TensorType&>(extra) = *type;
      extra.name = node.name.suffixed(" (saved)");
      node.outputs.push_back(graph_->add(std::move(extra)));
      node.saved.push_back(node.outputs.back());
    }
    for (const TensorId id : node.saved) saved_.insert(graph_->storage_of(id));
  }

  void append(Node node) {
    // Sizes and scalar factors are Python numbers.
    for (TensorId& id : node.inputs) {
      if (id != kNone && tensor(id).stored() && tensor(id).values && tensor(id).rank() <= 1 &&
          !tensor(id).requires_grad && &id != node.inputs.data())
        id = kNone;
    }
    bool differentiable =
        std::ranges::any_of(node.inputs, [&](TensorId id) { return id != kNone && tensor(id).requires_grad; });
    const Derivative derivative = derivative_of(node);
    differentiable = differentiable && derivative.gradient != Gradient::None &&
                     std::ranges::any_of(node.outputs, [&](TensorId id) { return is_float(tensor(id).dtype); });
    if (differentiable) {
      for (const TensorId id : node.outputs) tensor(id).requires_grad = is_float(tensor(id).dtype);
      if (!derivative.known) unknown_.insert(node.op);
      save(node, derivative.saves);
    }
    graph_->nodes.push_back(std::move(node));
  }

  // The caller of a module holds its arguments until it returns. So does a variable the list that a module has
  // gathered to concatenate; a pair is usually written in place, and dies at once.
  void hold_arguments() {
    const Wiring wiring(*graph_);
    for (const Call& call : find_calls(*graph_)) {
      std::set<TensorId> arguments;
      for (int step = call.first; step <= call.last; ++step) {
        for (const TensorId id : graph_->nodes[step].inputs) {
          if (id == kNone || wiring.producer(id) < 0 || wiring.readers(id).back() >= call.last) continue;
          const Node& node = graph_->nodes[step];
          const bool in_list = node.op == "Concat" && node.inputs.size() > 2 && node.module == call.module;
          if (wiring.producer(id) < call.first || in_list) arguments.insert(id);
        }
      }
      TensorIds& held = graph_->nodes[call.last].held;
      held.insert(held.end(), arguments.begin(), arguments.end());
    }
  }

  Graph* graph_;
  Wiring wiring_;
  bool gradients_;
  int step_ = 0;
  std::set<TensorId> saved_;
  std::set<std::string> unknown_;
};

}  // namespace

Graph run_eagerly(Graph graph, bool gradients) {
  Eager(graph, gradients).run();
  return graph;
}

}  // namespace onnx_mem
