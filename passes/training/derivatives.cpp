#include "passes/training/derivatives.h"

#include <unordered_map>

namespace onnx_mem {
namespace {

using enum Saves;
using enum Gradient;

struct Row {
  std::initializer_list<std::string_view> ops;
  Derivative derivative;
};

std::unordered_map<std::string_view, Derivative> build_table() {
  const std::initializer_list<Row> rows{
      {{"Conv", "ConvTranspose", "DeformConv", "MaxPool", "AveragePool", "BatchNormalization", "InstanceNormalization",
        "GroupNormalization", "GridSample"},
       {Inputs, Image}},
      {{"LayerNormalization", "RMSNormalization", "PRelu", "NllLoss", "MseLoss", "ReduceL1", "ReduceSumSquare"},
       {Inputs, Contiguous}},
      {{"Linear", "MatMul", "Gemm", "Einsum"}, {OtherOperand, Product}},
      {{"Attention"}, {InputsAndOutput, Strided}},
      {{"LSTM", "GRU", "RNN", "ReduceProd", "ReduceLogSumExp", "ReduceL2", "LpNormalization", "LRN", "ReduceMax",
        "ReduceMin", "GlobalMaxPool", "LpPool"},
       {InputsAndOutput, Contiguous, 1}},
      {{"Softmax", "LogSoftmax"}, {Output, Contiguous}},
      {{"Relu", "Sigmoid", "Tanh", "Exp"}, {Output, Elementwise}},
      {{"Sqrt"}, {Output, Elementwise, 1}},
      {{"Rsqrt", "Reciprocal", "Tan"}, {Output, Elementwise, 2}},
      {{"Silu", "Swish", "Gelu", "Mish", "HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Selu", "Celu", "Clip",
        "Softplus", "Log", "ThresholdedRelu"},
       {Inputs, Elementwise}},
      {{"Abs", "Sin", "Cos", "Sinh", "Cosh", "Max", "Min"}, {Inputs, Elementwise, 1}},
      {{"Pow", "Erf", "Softsign", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"}, {Inputs, Elementwise, 2}},
      {{"Mul"}, {OtherOperand, Elementwise}},
      {{"Div"}, {Divisor, Elementwise}},
      {{"Where"}, {Selectors, Elementwise}},
      {{"Neg", "Cast", "CastLike", "Mean", "Dropout", "Trilu", "Roll"}, {Nothing, Elementwise}},
      {{"Add", "Sub", "Sum", "Copy", "Identity", "Expand", "Mod"}, {Nothing, Same}},
      {{"Reshape", "Flatten", "Squeeze", "Unsqueeze"}, {Nothing, Reshaped}},
      {{"Transpose"}, {Nothing, Transposed}},
      {{"Concat"}, {Nothing, Narrowed}},
      {{"ReduceSum"}, {Nothing, Expanded}},
      {{"ReduceMean", "GlobalAveragePool", "Slice", "Select", "Split", "Tile", "DepthToSpace", "SpaceToDepth",
        "Col2Im"},
       {Nothing, Contiguous}},
      {{"CumSum"}, {Nothing, Contiguous, 2}},
      {{"Resize", "Upsample", "Pad"}, {Nothing, Image}},
      {{"Gather", "GatherND", "ScatterND", "ScatterElements", "TopK", "RoiAlign"}, {Selectors, Contiguous}},
      {{"GatherElements"}, {Inputs, Contiguous}},
      {{"Shape", "Size", "ConstantOfShape", "Floor", "Ceil", "Round", "Sign", "RandomUniformLike", "RandomNormalLike",
        "Bernoulli", "EyeLike", "OneHot"},
       {Nothing, None}},
  };
  std::unordered_map<std::string_view, Derivative> table;
  for (const Row& row : rows) {
    for (const std::string_view op : row.ops) table[op] = row.derivative;
  }
  return table;
}

}  // namespace

Derivative derivative_of(const Node& node) {
  static const auto kTable = build_table();
  const auto found = kTable.find(node.op);
  if (found == kTable.end()) return {.known = false};
  Derivative derivative = found->second;
  if (node.attributes.integer("inplace") != 0) derivative.saves = Output;
  if (node.op == "Pad" && node.attributes.text("mode", "constant") != "constant") derivative.saves = Inputs;
  return derivative;
}

}  // namespace onnx_mem
