#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace onnx_mem {

// Numbered as in onnx.proto.
enum class DType : std::uint8_t {
  Undefined,
  Float32,
  UInt8,
  Int8,
  UInt16,
  Int16,
  Int32,
  Int64,
  String,
  Bool,
  Float16,
  Float64,
  UInt32,
  UInt64,
  Complex64,
  Complex128,
  BFloat16,
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  UInt4,
  Int4,
  Float4E2M1,
  Float8E8M0,
  UInt2,
  Int2,
  Float6E2M3,
  Float6E3M2,
};

struct DTypeRow {
  std::string_view name;
  int bits;
};

// A string counts as its 32-byte handle: the length of its text is not in the graph.
inline constexpr std::array<DTypeRow, 29> kDTypes{{
    {"undefined", 0},
    {"float32", 32},
    {"uint8", 8},
    {"int8", 8},
    {"uint16", 16},
    {"int16", 16},
    {"int32", 32},
    {"int64", 64},
    {"string", 256},
    {"bool", 8},
    {"float16", 16},
    {"float64", 64},
    {"uint32", 32},
    {"uint64", 64},
    {"complex64", 64},
    {"complex128", 128},
    {"bfloat16", 16},
    {"float8_e4m3fn", 8},
    {"float8_e4m3fnuz", 8},
    {"float8_e5m2", 8},
    {"float8_e5m2fnuz", 8},
    {"uint4", 4},
    {"int4", 4},
    {"float4_e2m1fn", 4},
    {"float8_e8m0fnu", 8},
    {"uint2", 2},
    {"int2", 2},
    {"float6_e2m3fn", 6},
    {"float6_e3m2fn", 6},
}};

DType dtype_from_onnx(std::int64_t code);
std::optional<DType> dtype_named(std::string_view name);
std::string_view name_of(DType dtype);  // NumPy's name
constexpr int bits_of(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)].bits; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
// 16 bits or wider: the types that models compute and train in.
constexpr bool is_float(DType dtype) { return dtype == DType::Float32 || dtype == DType::Float64 || is_half(dtype); }
constexpr bool is_differentiable(DType dtype) {
  return is_float(dtype) || dtype == DType::Complex64 || dtype == DType::Complex128;
}
bool is_integer(DType dtype);

}  // namespace onnx_mem
