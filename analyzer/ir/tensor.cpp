#include "analyzer/ir/tensor.h"

#include <array>

namespace onnx_mem {

Bytes TensorType::bytes_of_container() const {
  switch (kind) {
    case Kind::Map:
      return size_of(dtype, shape) + size_of(DType::Int64, shape);
    case Kind::Sequence: {
      Bytes total = 0;
      for (const Element& element : elements) total = checked_add(total, size_of(dtype, element.shape));
      return total;
    }
    case Kind::Tensor:
    case Kind::Absent:
      break;
  }
  return 0;
}

std::string_view name_of(Kind kind) {
  return std::array{"tensor", "sequence", "map", "optional"}[static_cast<std::size_t>(kind)];
}

std::string_view name_of(Role role) {
  return std::array{"weights", "activations", "gradients", "optimizer"}[static_cast<std::size_t>(role)];
}

Tensor byte_block(Name name, Bytes bytes, Role role) {
  Tensor tensor;
  tensor.name = name;
  tensor.role = role;
  tensor.dtype = DType::UInt8;
  tensor.shape = {bytes};
  return tensor;
}

Tensor integer_constant(Name name, const Ints& values) {
  Tensor tensor;
  tensor.name = name;
  tensor.origin = Origin::ConstantNode;
  tensor.role = Role::Weight;
  tensor.dtype = DType::Int64;
  tensor.shape = {std::ssize(values)};
  tensor.values = share({values.begin(), values.end()});
  return tensor;
}

}  // namespace onnx_mem
