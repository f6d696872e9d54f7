#include "passes/base.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "analyzer/ir/error.h"
#include "analyzer/ir/pretrained.h"
#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/linear_layers.h"
#include "passes/training/derivatives.h"

namespace onnx_mem {
namespace {

// bitsandbytes keeps one float32 for each block of 4-bit weights, unless it is asked to quantize those too.
constexpr std::int64_t kNf4Block = 64;

DType float_type_of(Base base) {
  if (base == Base::Fp32) return DType::Float32;
  if (base == Base::Fp16) return DType::Float16;
  return base == Base::Bf16 ? DType::BFloat16 : DType::Undefined;
}

Known<std::vector<LinearLayer>> find_quantized(const Graph& graph, Base base, bool trains) {
  std::vector<LinearLayer> layers = find_linear_layers(graph);
  std::erase_if(layers,
                [&](const LinearLayer& layer) { return layer.is_head || !is_float(graph[layer.weight].dtype); });
  const auto learns = [&](const LinearLayer& layer) { return trains && graph[layer.weight].requires_grad; };
  if (!layers.empty() && std::ranges::all_of(layers, learns)) {
    throw Error(
        fmt::format("{} {} is for frozen weights, and every linear layer trains", setting::kBase, word_of(base)),
        fmt::format("add {} 16, or {}", setting::kLora, setting::kFreeze));
  }
  std::erase_if(layers, learns);
  const std::string statement =
      fmt::format("{} in {}, as bitsandbytes stores {}; embeddings and the output head keep their type",
                  counted(std::ssize(layers), "linear layer"), word_of(base),
                  base == Base::Nf4 ? "them without double quantization" : "them");
  return {std::move(layers), {Basis::User, statement}};
}

// The transposes and casts of a weight that is no longer there.
void drop_unread_weights(Graph& graph) {
  for (bool dropped = true; dropped;) {
    const Wiring wiring(graph);
    dropped = false;
    for (Node& node : graph.nodes) {
      const TensorId result = node.output(0);
      const bool is_unread = result != TensorId::None && wiring.readers(result).empty() && !wiring.is_output(result);
      if (!is_unread || graph[result].role != Role::Weight || !one_of(node.op, {OpId::Transpose, OpId::Cast})) continue;
      Rewriter::remove(node);
      dropped = true;
    }
    Rewriter(graph).sweep();
  }
}

// How one weight is packed.
struct Packing {
  DType values = DType::UInt4;
  Bytes constants = 0;  // scales, zeros and indices
};

Packing packing_of_bitsandbytes(const Tensor& weight, std::int64_t features, Base base) {
  if (base == Base::Int8) return {DType::Int8, size_of(DType::Float32, Shape{features})};
  return {DType::UInt4, size_of(DType::Float32, Shape{ceil_div(weight.count(), kNf4Block)})};
}

// Values of 3 or 6 bits have no type, so their last bits are counted with the constants.
Packing packing_of(const Tensor& weight, const Pretrained::Quantization& stored) {
  DType values = stored.bits >= bits_of(DType::UInt4) ? DType::UInt4 : DType::UInt2;
  if (stored.bits >= bits_of(DType::Int8)) values = DType::Int8;
  return {values, std::max<Bytes>(stored.bytes.at(weight.name.text()) - size_of(values, weight.shape), 0)};
}

TensorId add_constants(Graph& graph, const Name& weight, Bytes bytes) {
  return graph.add(byte_block(weight.suffixed(" (scales)"), bytes, Role::Weight));
}

class Packer {
 public:
  explicit Packer(Graph& graph) : graph_(&graph) {}

  // A product runs on a dequantized copy, or else writes 32-bit sums. The gradient needs the copy either way.
  void pack(const LinearLayer& layer, Packing packing, bool writes_sums) {
    Graph& graph = *graph_;
    Node& node = graph.nodes[layer.step];
    const Tensor weight = graph[layer.weight];
    const Tensor result = graph[node.outputs[0]];
    if (!packed_.contains(layer.weight)) {
      Tensor values = weight;
      values.dtype = packing.values;
      values.requires_grad = false;
      values.frozen = true;
      const TensorId constants = add_constants(graph, weight.name, packing.constants);
      packed_[layer.weight] = {graph.add(std::move(values)), constants};
    }
    node.inputs[1] = packed_[layer.weight].first;
    node.held.push_back(packed_[layer.weight].second);
    const TensorType dequantized{.dtype = result.dtype, .shape = weight.shape};
    Tensor temporary;
    static_cast<TensorType&>(temporary) =
        writes_sums ? TensorType{.dtype = DType::Int32, .shape = result.shape} : dequantized;
    temporary.name = weight.name.suffixed(writes_sums ? " (sums)" : " (dequantized)");
    node.outputs.push_back(graph.add(std::move(temporary)));
    node.attributes.set(kScratch, dequantized);
  }

 private:
  Graph* graph_;
  std::map<TensorId, std::pair<TensorId, TensorId>> packed_;  // each weight's values and constants
};

void quantize(Graph& graph, Base base, bool trains) {
  Packer packer(graph);
  const std::vector<LinearLayer> layers = find_quantized(graph, base, trains).adopt(graph.facts);
  for (const LinearLayer& layer : layers) {
    const std::int64_t features = graph[graph.nodes[layer.step].outputs[0]].shape.back();
    packer.pack(layer, packing_of_bitsandbytes(graph[layer.weight], features, base), base == Base::Int8);
  }
  drop_unread_weights(graph);
}

void quantize_as_stored(Graph& graph, const Pretrained::Quantization& stored) {
  const auto is_packed = [&](TensorId id) {
    return graph[id].stored() && is_float(graph[id].dtype) && stored.bytes.contains(graph[id].name.text());
  };
  Packer packer(graph);
  for (const LinearLayer& layer : find_linear_layers(graph)) {
    if (!is_packed(layer.weight)) continue;
    const Packing packing = packing_of(graph[layer.weight], stored);
    packer.pack(layer, packing, stored.is_bitsandbytes() && packing.values == DType::Int8);
  }
  drop_unread_weights(graph);
  // What is left are stacked experts, whose kernels read the packed values.
  for (Node& node : graph.nodes) {
    for (const TensorId id : node.inputs) {
      if (id == TensorId::None || !is_packed(id)) continue;
      const Packing packing = packing_of(graph[id], stored);
      graph[id].dtype = packing.values;
      node.held.push_back(add_constants(graph, Name(graph[id].name), packing.constants));
    }
  }
  graph.facts.record(
      Basis::Hint,
      fmt::format("{} in {} bits ({}), as the config says; a layer is counted with an unpacked copy while "
                  "it runs. {} chooses another type",
                  counted(std::ssize(stored.bytes), "weight"), stored.bits, stored.method, setting::kBase));
}

const Pretrained::Quantization* stored_quantization(const Graph& graph, const Recipe& recipe) {
  const Pretrained* model = graph.file->pretrained.get();
  return recipe.packs_as_config && model != nullptr && model->quantization ? &*model->quantization : nullptr;
}

// peft's utils/other.py. Tutorials call it, and then train under autocast.
Known<bool> is_prepared_for_kbit(const Recipe& recipe) {
  if (!recipe.trains() || !recipe.has_packed_base()) return {};
  const char* call = "peft's prepare_model_for_kbit_training";
  if (recipe.training.kbit == Kbit::Prepared)
    return {true, {Basis::User, fmt::format("{} has made all that is not quantized float32", call)}};
  if (recipe.training.kbit == Kbit::Plain) return {false, {Basis::User, fmt::format("{} is not called", call)}};
  return {false,
          {Basis::Guess, fmt::format("the range covers {}; {} plain if you do not call it", call, setting::kKbit),
           Reading::KbitPrepared, true}};
}

void store(Graph& graph, const Recipe& recipe) {
  const DType stored = is_prepared_for_kbit(recipe).adopt(graph.facts) ? DType::Float32 : float_type_of(recipe.base);
  for (Tensor& tensor : graph.tensors) {
    if (!is_float(tensor.dtype) || !(tensor.frozen || (!recipe.trains() && tensor.requires_grad))) continue;
    tensor.frozen = true;
    if (stored != DType::Undefined) tensor.dtype = stored;
  }
  if (!recipe.has_packed_base()) return;
  for (const LinearLayer& layer : find_linear_layers(graph)) {
    if (!layer.is_head && graph[layer.weight].frozen) graph.nodes[layer.step].attributes.set(kKeepsInputType, 1);
  }
}

}  // namespace

Precision precision_beside(Base base, Precision asked) {
  if (asked != Precision::Native) return asked;
  if (base == Base::Fp32) return Precision::Fp32;
  if (base == Base::Fp16) return Precision::Fp16;
  return base == Base::Bf16 ? Precision::Bf16 : asked;
}

Pass load_as_float16() {
  return {"float16", "a recovered graph", "float16 in place of bfloat16", [](Graph& graph) {
            for (Tensor& tensor : graph.tensors) {
              if (tensor.dtype == DType::BFloat16) tensor.dtype = DType::Float16;
            }
          }};
}

Pass store_base(const Recipe& recipe) {
  return {"base", "the parameters that train", "frozen weights in the base's type",
          [recipe](Graph& graph) { store(graph, recipe); }};
}

Pass quantize_base(const Recipe& recipe) {
  return {"quantize", "final types", "packed weights for frozen linear layers, with their constants and temporaries",
          [recipe](Graph& graph) {
            if (const Pretrained::Quantization* stored = stored_quantization(graph, recipe)) {
              quantize_as_stored(graph, *stored);
            } else {
              quantize(graph, recipe.base, recipe.trains());
            }
          }};
}

}  // namespace onnx_mem
