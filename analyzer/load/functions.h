#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <string>
#include <tuple>

namespace onnx_mem {

// A model's local functions. Recursion, and inlining past the node limit, are refused before any is inlined.
class Functions {
 public:
  explicit Functions(const onnx::ModelProto& model);
  [[nodiscard]] const onnx::FunctionProto* called_by(const onnx::NodeProto& node) const;

 private:
  using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;
  std::size_t inlined_size(const Nodes& nodes, int depth);

  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, const onnx::FunctionProto*> by_name_;
  std::map<const onnx::FunctionProto*, std::size_t> sizes_;
};

}  // namespace onnx_mem
