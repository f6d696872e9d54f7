#pragma once

#include "analyzer/ir/graph.h"

namespace onnx_mem {

enum class Precision : std::uint8_t { Native, Fp32, Fp16, Bf16, Amp, Fp8, Int8, Int4 };

// Stores every floating-point tensor in another type. Indices, masks and quantized tensors keep theirs.
//   fp8, int8   operands of convolutions and products are 8 bits wide, with one scale a channel; the rest is fp16
//   int4        their weights, and embedding tables, are 4 bits wide, with one scale for 32 values; the rest is fp16
Graph convert_precision(Graph graph, Precision precision);

// Inserts the casts that torch.autocast makes on CUDA, for a recovered graph.
Graph autocast(Graph graph, DType half);

}  // namespace onnx_mem
