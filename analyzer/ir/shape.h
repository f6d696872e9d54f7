#pragma once

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "analyzer/ir/dtype.h"
#include "analyzer/ir/limits.h"

namespace onnx_mem {

// Most shapes and lists of operands are this short. They lie inside their owner, so a graph is copied without
// allocating.
template <typename T>
using ShortList = absl::InlinedVector<T, 4>;

template <typename T>
void erase_all(ShortList<T>& list, std::type_identity_t<T> value) {
  list.erase(std::remove(list.begin(), list.end(), value), list.end());
}

template <typename T, typename Predicate>
void erase_where(ShortList<T>& list, Predicate predicate) {
  list.erase(std::remove_if(list.begin(), list.end(), predicate), list.end());
}

using Bytes = std::int64_t;
using Ints = ShortList<std::int64_t>;
using Shape = Ints;

constexpr Bytes kKiB = 1024;
constexpr Bytes kMiB = 1024 * kKiB;
constexpr Bytes kGiB = 1024 * kMiB;

[[noreturn]] void throw_overflow();
[[noreturn]] void throw_bad_shape(std::span<const std::int64_t> shape);

// Arithmetic on numbers from a file or a user. Overflow is an Error.
inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) throw_overflow();
  return sum;
}
inline std::int64_t checked_mul(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product == INT64_MIN) throw_overflow();
  return product;
}
std::int64_t checked_integer(double value);  // rounds toward zero

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a / b) + (a % b > 0 ? 1 : 0); }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr Bytes scaled(Bytes bytes, double factor) { return static_cast<Bytes>(static_cast<double>(bytes) * factor); }
constexpr double ratio(std::int64_t a, std::int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

inline std::int64_t element_count(std::span<const std::int64_t> shape) {
  // Zero is multiplied in last, so that every part of an accepted shape has a product within the limit.
  std::int64_t count = 1;
  bool empty = false;
  for (const std::int64_t extent : shape) {
    empty = empty || extent == 0;
    const bool overflows = __builtin_mul_overflow(count, std::max<std::int64_t>(extent, 1), &count);
    if (extent < 0 || overflows || count > limits::kTensorElements) throw_bad_shape(shape);
  }
  return empty ? 0 : count;
}
inline Bytes size_of(DType dtype, std::span<const std::int64_t> shape) {
  return ((element_count(shape) * bits_of(dtype)) + 7) / 8;
}
Ints contiguous_strides(const Shape& shape);
std::string to_text(const Shape& shape);  // 1x3x224x224

}  // namespace onnx_mem
