#include "analyzer/ir/shape.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "analyzer/ir/error.h"
#include "analyzer/ir/limits.h"

namespace onnx_mem {
namespace {

[[noreturn]] void overflow() { throw Error("a size does not fit in 64 bits", "check the input size"); }

}  // namespace

std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) overflow();
  return sum;
}

std::int64_t checked_mul(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) overflow();
  return product;
}

std::int64_t checked_integer(long double value) {
  if (value == static_cast<long double>(INT64_MAX)) return INT64_MAX;  // which rounds up where long double is a double
  if (std::isnan(value) || value < -0x1p63L || value >= 0x1p63L) overflow();
  return static_cast<std::int64_t>(value);
}

std::int64_t element_count(std::span<const std::int64_t> shape) {
  // Zero is multiplied in last, so that every part of an accepted shape has a product within the limit.
  std::int64_t count = 1;
  bool empty = false;
  for (const std::int64_t extent : shape) {
    if (extent < 0) throw SizeError(fmt::format("shape {} has a negative dimension", fmt::join(shape, "x")));
    empty = empty || extent == 0;
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(extent, 1), &count) || count > limits::kTensorElements) {
      throw Error(fmt::format("shape {} is over the limit of 2^50 elements", fmt::join(shape, "x")),
                  "check the input size");
    }
  }
  return empty ? 0 : count;
}

Bytes size_of(DType dtype, std::span<const std::int64_t> shape) {
  return ceil_div(element_count(shape) * bits_of(dtype), 8);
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
