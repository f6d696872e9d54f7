#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "analyzer/ir/dtype.h"
#include "analyzer/ir/name.h"
#include "analyzer/ir/shape.h"

namespace onnx_mem {

enum class TensorId : std::uint32_t { None = UINT32_MAX };
using TensorIds = ShortList<TensorId>;
constexpr std::size_t index_of(TensorId id) { return static_cast<std::size_t>(id); }

// The elements of a small tensor. Every size is exact; integers above 2^53 are rounded, as they only mean "no limit".
using Values = std::vector<double>;
using SharedValues = std::shared_ptr<const Values>;
inline SharedValues share(Values values) { return std::make_shared<const Values>(std::move(values)); }

enum class Kind : std::uint8_t { Tensor, Sequence, Map, Absent };  // Absent: an optional that holds nothing
enum class Origin : std::uint8_t { Computed, Input, Initializer, ConstantNode };
enum class Role : std::uint8_t { Weight, Activation, Gradient, Optimizer };
constexpr std::size_t kRoleCount = 4;
// A runtime may plan a kernel's scratch, and what a run returns, apart from other results.
enum class Purpose : std::uint8_t { Result, Scratch, Returned };
// Which two axes a device that tiles its arrays lays innermost.
enum class Layout : std::uint8_t { LastAxes, BatchAndChannels, BatchAndLast, Leanest };

struct Element {
  Shape shape;
  SharedValues values;
  bool operator==(const Element&) const = default;
};

// What shape inference knows of a value.
struct TensorType {
  Kind kind = Kind::Tensor;
  DType dtype = DType::Undefined;
  bool exact = true;  // false: the shape, and any values, are upper bounds
  bool optional = false;
  Shape shape;
  SharedValues values;
  std::vector<Element> elements;  // of a sequence

  [[nodiscard]] std::int64_t rank() const { return std::ssize(shape); }
  [[nodiscard]] std::int64_t count() const { return element_count(shape); }
  [[nodiscard]] Bytes bytes() const { return kind == Kind::Tensor ? size_of(dtype, shape) : bytes_of_container(); }

 private:
  [[nodiscard]] Bytes bytes_of_container() const;
};

struct Tensor : TensorType {
  Name name;
  Origin origin = Origin::Computed;
  Role role = Role::Activation;
  bool listed = false;    // an input or a node output of the file's main graph
  bool external = false;  // a weight whose data lies in a file of its own
  bool requires_grad = false;
  bool frozen = false;     // a parameter that does not train
  bool may_train = false;  // a weight that was only guessed to be a buffer
  Purpose purpose = Purpose::Result;
  Layout layout = Layout::LastAxes;
  TensorId view_of = TensorId::None;  // the tensor that owns the storage, if this one does not
  Ints strides;                       // in elements; empty means contiguous

  [[nodiscard]] bool stored() const { return origin == Origin::Initializer || origin == Origin::ConstantNode; }
};

// The bytes that a tensor takes on a device. A runtime that pads tensors overrides this.
class Sizer {
 public:
  virtual ~Sizer() = default;
  [[nodiscard]] virtual Bytes size_of(const Tensor& tensor) const { return tensor.bytes(); }
};

std::string_view name_of(Kind kind);
std::string_view name_of(Role role);
Tensor byte_block(Name name, Bytes bytes, Role role);  // memory that has a size but no shape
Tensor integer_constant(Name name, const Ints& values);

}  // namespace onnx_mem
