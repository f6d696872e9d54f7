#include "analyzer/ir/shape.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "analyzer/ir/error.h"

namespace onnx_mem {
namespace {

constexpr double kBeyondInt64 = 0x1p63;

}  // namespace

void throw_overflow() { throw Error("a size does not fit in 64 bits", "check the input size"); }

void throw_bad_shape(std::span<const std::int64_t> shape) {
  if (std::ranges::min(shape) < 0)
    throw SizeError(fmt::format("shape {} has a negative dimension", fmt::join(shape, "x")));
  throw Error(fmt::format("shape {} is over the limit of 2^50 elements", fmt::join(shape, "x")),
              "check the input size");
}

std::int64_t checked_integer(double value) {
  if (value == kBeyondInt64) return INT64_MAX;  // which a double rounds up
  if (std::isnan(value) || std::abs(value) > kBeyondInt64) throw_overflow();
  return static_cast<std::int64_t>(value);
}

Ints contiguous_strides(const Shape& shape) {
  Ints strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

std::string to_text(const Shape& shape) { return shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x")); }

}  // namespace onnx_mem
