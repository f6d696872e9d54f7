#include "analyzer/ir/dtype.h"

#include <fmt/format.h>

#include "analyzer/ir/error.h"

namespace onnx_mem {

DType dtype_from_onnx(std::int64_t code) {
  if (code < 0 || code >= std::ssize(kDTypes)) {
    throw Error(fmt::format("element type {} is unknown", code), "export the model with ONNX 1.24's types");
  }
  return static_cast<DType>(code);
}

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t code = 1; code < kDTypes.size(); ++code) {
    if (kDTypes[code].name == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

std::string_view name_of(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)].name; }

bool is_integer(DType dtype) { return name_of(dtype).starts_with("int") || name_of(dtype).starts_with("uint"); }

}  // namespace onnx_mem
