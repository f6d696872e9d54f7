// The rules are those of sdp_utils.cpp, attention.cpp and attention_backward.cu in PyTorch's ATen.
#include "runtimes/pytorch/attention.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/training/derivatives.h"
#include "passes/training/strides.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;
constexpr double kTensorCores = 7.0;
constexpr double kAmpere = 8.0;
constexpr std::int64_t kWidestFlashHead = 256;
constexpr std::int64_t kAlignment = 8;
constexpr std::int64_t kTile = 64;  // of the efficient backward kernel that every device has

// The key is left out, as an export may have turned it.
struct Sizes {
  Shape query;  // batch, heads, tokens, width
  Shape value;

  [[nodiscard]] std::int64_t width() const { return query.back(); }
  [[nodiscard]] std::int64_t queries() const { return query[query.size() - 2]; }
  [[nodiscard]] std::int64_t keys() const { return value[value.size() - 2]; }
  [[nodiscard]] bool is_grouped() const {
    return query.size() > 2 && value.size() == query.size() && value.end()[-3] != query.end()[-3];
  }
  [[nodiscard]] Shape with_last(std::int64_t rows, std::int64_t columns) const {
    Shape shape = query;
    shape.end()[-2] = rows;
    shape.back() = columns;
    return shape;
  }
};

Sizes sizes_of(const Graph& graph, const Node& call) {
  // ONNX's own operator also takes tokens with their heads side by side.
  const auto by_head = [&](std::size_t slot, std::string_view attribute) {
    Shape shape = graph[call.inputs[slot]].shape;
    const std::int64_t heads = call.attributes.integer(attribute);
    if (shape.size() == 3 && heads > 0) return Shape{shape[0], heads, shape[1], shape[2] / heads};
    if (shape.size() < 2) shape.resize(2, 1);
    return shape;
  };
  return {by_head(0, "q_num_heads"), by_head(2, "kv_num_heads")};
}

// The backward pass sums the queries' gradient in float32. The efficient kernel does so in whole tiles, and in half
// precision a head that is wider than a tile also stages one tile of keys and of values (kernel_backward.h). With fewer
// than 100 heads in the batch it stages several, up to 200 in all, which is not counted.
std::int64_t summed_elements(const Sizes& sizes, Kernel kernel, DType dtype) {
  if (kernel == Kernel::Flash) return element_count(sizes.query);
  const std::int64_t width = round_up(sizes.width(), kTile);
  const std::int64_t value_width = round_up(sizes.value.back(), kTile);
  const bool stages = is_half(dtype) && std::max(width, value_width) > kTile;
  return checked_add(element_count(sizes.with_last(round_up(sizes.queries(), kTile), width)),
                     stages ? element_count(sizes.with_last(kTile, checked_add(width, value_width))) : 0);
}

bool has_spaced_rows(const Tensor& tensor) {
  return tensor.rank() > 0 && tensor.shape.back() > 1 && strides_of(tensor).back() != 1;
}

}  // namespace

KernelChoice choose_kernel(const Graph& graph, const Node& call, DType dtype, const Cuda& cuda) {
  const Sizes sizes = sizes_of(graph, call);
  const auto math = [](std::string_view obstacle) { return KernelChoice{Kernel::Math, obstacle}; };
  if (cuda.attention() == AttentionKind::Math) return math("it was asked for");
  const bool is_masked = call.input(3) != kNone;
  const bool is_square = call.attributes.integer("is_causal") == 0 || sizes.queries() == sizes.keys();
  const bool suits_flash = is_half(dtype) && !is_masked && is_square && sizes.width() == sizes.value.back() &&
                           sizes.width() <= kWidestFlashHead;
  const Kernel fused = suits_flash && cuda.capability() >= kAmpere ? Kernel::Flash : Kernel::Efficient;
  if (cuda.attention() == AttentionKind::Fused) return {fused};

  if (!cuda.has_fused_attention()) return math("PyTorch's default build has no fused kernel for the device");
  if (sizes.query.size() != 4 || sizes.value.size() != 4) return math("its operands are not of rank 4");
  if (sizes.query[0] != sizes.value[0]) return math("its operands' batches differ");
  // Only a recording has the real strides.
  if (call.hints &&
      std::ranges::any_of(call.inputs, [&](TensorId id) { return id != kNone && has_spaced_rows(graph[id]); }))
    return math("an operand's last axis is not contiguous");
  if (dtype == DType::Float64) return math("it is in float64");

  std::int64_t alignment = cuda.capability() >= kAmpere ? 4 : 1;
  if (is_half(dtype) && cuda.capability() >= kTensorCores) alignment = kAlignment;
  KernelChoice choice{fused};
  if (fused == Kernel::Efficient) {
    if (dtype == DType::BFloat16 && cuda.capability() < kAmpere) {
      choice = math("the device has no kernel for bfloat16");
    } else if (sizes.width() % alignment != 0 || sizes.value.back() % alignment != 0) {
      choice = math("no kernel of the device takes its head size");
    } else if (sizes.is_grouped() && cuda.is_rocm()) {
      choice = math("ROCm takes grouped heads only in flash attention");
    } else if (sizes.is_grouped()) {
      if (!cuda.is_newer(graph)) choice = math("no kernel of the device takes grouped heads in this type");
      choice.depends_on_release = true;
    }
  }
  choice.depends_on_device = sizes.is_grouped() || dtype == DType::BFloat16 || sizes.width() % kAlignment != 0;
  return choice;
}

TensorId AttentionDispatch::emit(const Node& call, OpId op, TensorIds inputs, const char* suffix, DType dtype,
                                 Shape shape, Attributes attributes) {
  Tensor tensor = derived_from((*graph_)[call.outputs[0]], suffix);
  tensor.dtype = dtype;
  tensor.shape = std::move(shape);
  const TensorId id = graph_->add(std::move(tensor));
  Node node = node_beside(call, op, std::move(inputs), {id});
  node.attributes = std::move(attributes);
  emit_(std::move(node));
  return id;
}

TensorId AttentionDispatch::converted(const Node& call, TensorId id, DType dtype) {
  if (id == kNone || (*graph_)[id].dtype == dtype) return id;
  const char* suffix = (*graph_)[id].dtype == DType::Bool ? " (mask)" : " (float)";
  return emit(call, OpId::Cast, {id}, suffix, dtype, (*graph_)[id].shape);
}

// The efficient kernel wants each row of its mask to start at a multiple of 8, and a mask for every sample and head.
TensorId AttentionDispatch::aligned_mask(const Node& call, TensorId mask) {
  const Tensor given = (*graph_)[mask];
  const Ints strides = strides_of(given);
  const Sizes sizes = sizes_of(*graph_, call);
  const Shape scores = sizes.with_last(sizes.queries(), sizes.keys());
  if (given.rank() == 0 || given.shape.size() > scores.size()) return mask;
  if (std::any_of(strides.begin(), strides.end() - 1, [](std::int64_t stride) { return stride % kAlignment != 0; })) {
    Shape padded = given.shape;
    padded.back() = round_up(checked_add(padded.back(), 1), kAlignment);
    mask = emit(call, OpId::Pad, {mask}, " (aligned mask)", given.dtype, padded);
    mask = emit(call, OpId::Slice, {mask}, " (mask)", given.dtype, given.shape);
  }
  return emit(call, OpId::Expand, {mask}, " (mask)", given.dtype, scores);
}

void AttentionDispatch::run_fused(Node call, Kernel kernel) {
  Graph& graph = *graph_;
  const Sizes sizes = sizes_of(graph, call);
  const DType dtype = graph[call.inputs[0]].dtype;
  if (call.input(3) != kNone) call.inputs[3] = aligned_mask(call, converted(call, call.inputs[3], dtype));
  // Flash attention runs on heads that are padded to a multiple of 8, and returns a slice of its result.
  const bool pads = kernel == Kernel::Flash && sizes.width() % kAlignment != 0;
  Sizes padded = sizes;
  if (pads) padded.query.back() = padded.value.back() = round_up(sizes.width(), kAlignment);
  for (std::size_t slot = 0; slot < 3 && pads; ++slot) {
    call.held.push_back(call.inputs[slot]);
    call.inputs[slot] =
        emit(call, OpId::Copy, {call.inputs[slot]}, " (padded)", dtype, slot == 0 ? padded.query : padded.value);
  }
  std::optional<Node> slice;
  if (pads && graph[call.outputs[0]].shape == sizes.query) {
    Tensor whole = derived_from(graph[call.outputs[0]], " (padded)");
    whole.shape = padded.query;
    const TensorId id = graph.add(std::move(whole));
    slice = node_beside(call, OpId::Slice, {id}, {std::exchange(call.outputs[0], id)});
  }
  call.attributes.set(kScratch, TensorType{.dtype = DType::Float32, .shape = {summed_elements(padded, kernel, dtype)}});
  // Flash attention keeps the query's layout. The other writes tokens before heads.
  const TensorId result = call.outputs[0];
  const bool keeps_layout = kernel == Kernel::Flash && call.hints;
  const Ints like_query = dense_like(graph[call.inputs[0]], graph[result].shape);
  emit_(std::move(call));
  if (keeps_layout) graph[result].strides = like_query;
  if (slice) emit_(std::move(*slice));
}

// The math backend computes in float32, and keeps one matrix of weights.
void AttentionDispatch::run_math(const Node& call) {
  Graph& graph = *graph_;
  const Sizes sizes = sizes_of(graph, call);
  const DType given = graph[call.outputs[0]].dtype;
  const DType dtype = is_half(given) ? DType::Float32 : given;
  const Shape scores = sizes.with_last(sizes.queries(), sizes.keys());
  const auto step = [&](OpId op, TensorIds inputs, const char* suffix, const Shape& shape) {
    return emit(call, op, std::move(inputs), suffix, dtype, shape);
  };
  TensorId mask = call.input(3);
  if (mask != kNone && graph[mask].dtype == DType::Bool) mask = converted(call, mask, given);
  TensorIds locals{converted(call, call.inputs[0], dtype), converted(call, call.inputs[1], dtype),
                   converted(call, call.inputs[2], dtype)};
  const TensorId query = step(OpId::Mul, {locals[0]}, " (scaled query)", sizes.query);
  if (call.attributes.integer("is_causal") != 0)
    mask = step(OpId::ConstantOfShape, {}, " (causal mask)", {sizes.queries(), sizes.keys()});
  TensorId key = locals[1];
  TensorId value = locals[2];
  if (sizes.is_grouped())
    key = locals.emplace_back(step(OpId::Copy, {key}, " (repeated key)", sizes.with_last(sizes.keys(), sizes.width())));
  if (sizes.is_grouped() || graph[value].shape != sizes.value)
    value = step(OpId::Copy, {value}, " (repeated value)", sizes.with_last(sizes.keys(), sizes.value.back()));
  key = step(OpId::Mul, {key}, " (scaled key)", sizes.with_last(sizes.width(), sizes.keys()));
  TensorId weights = step(OpId::MatMul, {query, key}, " (scores)", scores);
  if (mask != kNone) weights = step(OpId::Add, {weights, locals.emplace_back(mask)}, " (masked scores)", scores);
  weights = emit(call, OpId::Softmax, {weights}, " (weights)", dtype, scores, Attributes({{kFindsMaskedRows, 1}}));
  if (call.attributes.integer("dropout") != 0) weights = step(OpId::Dropout, {weights}, " (dropped)", scores);
  const TensorId sum =
      step(OpId::MatMul, {weights, value}, " (float)", sizes.with_last(sizes.queries(), sizes.value.back()));

  Node last = node_beside(call, dtype == given ? OpId::Reshape : OpId::Cast, {sum}, call.outputs);
  last.hints = call.hints;
  last.held = call.held;
  last.held.insert(last.held.end(), locals.begin(), locals.end());
  call.for_each_read([&](TensorId id) { last.held.push_back(id); });
  // It also returns the weights, in the caller's type, and nobody takes them.
  last.held.push_back(converted(call, weights, given));
  emit_(std::move(last));
}

void AttentionDispatch::dispatch(Node call) {
  const KernelChoice choice = choose_kernel(*graph_, call, (*graph_)[call.inputs[0]].dtype, *cuda_);
  ++calls_by_obstacle_[choice.obstacle];
  depends_on_device_ = depends_on_device_ || choice.depends_on_device;
  if (choice.depends_on_release)
    cuda_->note_release(*graph_, "fuses grouped heads only with flash attention", "always fuses grouped heads");
  if (choice.kernel == Kernel::Math) {
    run_math(call);
  } else {
    run_fused(std::move(call), choice.kernel);
  }
}

void AttentionDispatch::record_facts() const {
  const bool is_open = cuda_->attention() == AttentionKind::Auto || cuda_->attention() == AttentionKind::Masked;
  const std::string where =
      depends_on_device_ ? fmt::format("at compute capability {:.1f}, ", cuda_->capability()) : "";
  for (const auto& [obstacle, count] : calls_by_obstacle_) {
    Fact fact{is_open ? Basis::Evidence : Basis::User};
    if (obstacle.empty()) {
      fact.statement = fmt::format("{}fused attention in {} keeps no scores; {} if not", where, counted(count, "layer"),
                                   how_to_choose(Reading::MathAttention));
      if (is_open) fact.otherwise = Reading::MathAttention;
    } else {
      fact.statement = fmt::format("{}attention in {} takes the math backend and keeps its scores, as {}; {} if not",
                                   where, counted(count, "layer"), obstacle, how_to_choose(Reading::FusedAttention));
    }
    graph_->facts.record(std::move(fact));
  }
  // Under autocast, code that is written out also keeps the scores in half precision. A recording would show such code.
  if (cuda_->attention() == AttentionKind::Math && !calls_by_obstacle_.empty() && !graph_->is_recording()) {
    Fact fact{Basis::Guess, fmt::format("math means PyTorch's backend; the range covers softmax(QK)V written out ({})",
                                        how_to_choose(Reading::WrittenAttention))};
    fact.otherwise = Reading::WrittenAttention;
    fact.widens_range = true;
    graph_->facts.record(std::move(fact));
  }
  if (depends_on_device_ && cuda_->is_capability_guessed()) {
    graph_->facts.record(Basis::Guess, fmt::format("the device is taken to have the attention kernels of compute "
                                                   "capability {:.1f}; `capability` in a device file sets it",
                                                   cuda_->capability()));
  }
}

}  // namespace onnx_mem
