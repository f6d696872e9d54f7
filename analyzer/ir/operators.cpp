#include "analyzer/ir/operators.h"

#include <boost/unordered/unordered_flat_set.hpp>

#include "analyzer/ir/text.h"

namespace onnx_mem {

bool is_unary(std::string_view op) {
  // Silu and Rsqrt are not ONNX operators: recovery makes them.
  static const boost::unordered_flat_set<std::string_view> kOps{
      "Abs",         "Acos",       "Acosh",       "Affine",     "Asin",  "Asinh",     "Atan",
      "Atanh",       "BitwiseNot", "Cast",        "CastLike",   "Ceil",  "Celu",      "Clip",
      "Cos",         "Cosh",       "Elu",         "Erf",        "Exp",   "Floor",     "Gelu",
      "HardSigmoid", "HardSwish",  "ImageScaler", "IsInf",      "IsNaN", "LeakyRelu", "Log",
      "Mish",        "Neg",        "Not",         "Reciprocal", "Relu",  "Round",     "Rsqrt",
      "Selu",        "Shrink",     "Sigmoid",     "Sign",       "Silu",  "Sin",       "Sinh",
      "Softplus",    "Softsign",   "Sqrt",        "Swish",      "Tan",   "Tanh",      "ThresholdedRelu"};
  return kOps.contains(op);
}

bool is_broadcasting(std::string_view op) {
  static const boost::unordered_flat_set<std::string_view> kOps{
      "Add",        "And",         "BitShift", "BitwiseAnd", "BitwiseOr",
      "BitwiseXor", "Div",         "Equal",    "Greater",    "GreaterOrEqual",
      "Less",       "LessOrEqual", "Max",      "Mean",       "Min",
      "Mod",        "Mul",         "Or",       "PRelu",      "Pow",
      "Sub",        "Sum",         "Where",    "Xor"};
  return kOps.contains(op);
}

bool is_elementwise(std::string_view op) { return is_unary(op) || is_broadcasting(op); }

bool is_reshaping(std::string_view op) {
  return one_of(op, {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"});
}

bool is_reduction(std::string_view op) { return op.starts_with("Reduce") || op.starts_with("Global"); }

bool is_normalization(std::string_view op) { return op.ends_with("Normalization"); }

bool is_convolution(std::string_view op) {
  return one_of(op, {"Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv", "com.microsoft.FusedConv"});
}

bool is_matrix_product(std::string_view op) { return contains(op, "MatMul") || contains(op, "Gemm") || op == "Linear"; }

bool is_recurrent(std::string_view op) { return one_of(op, {"LSTM", "GRU", "RNN"}); }

bool is_random(std::string_view op) { return op.starts_with("Random") || op == "Bernoulli" || op == "Multinomial"; }

bool is_control_flow(std::string_view op) { return one_of(op, {"If", "Loop", "Scan", "SequenceMap"}); }

}  // namespace onnx_mem
