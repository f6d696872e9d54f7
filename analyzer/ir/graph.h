#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/ir/attributes.h"
#include "analyzer/ir/tensor.h"

namespace onnx_mem {

enum class ModuleId : std::uint32_t { Root = 0 };
enum class Phase : std::uint8_t { Forward, Loss, Recompute, Backward, Optimizer };
enum class Exporter : std::uint8_t { TorchScript, Dynamo, TensorFlow, Other };

// A module that the framework called. Containers that are only iterated over have no entry.
struct Module {
  std::string path;  // as in named_modules()
  ModuleId parent = ModuleId::Root;
};

struct Node;

// Nodes in the order that they run. A subgraph shares the tensor table of the graph that holds it.
struct Body {
  std::string attribute;  // the name that it has in its node
  std::vector<Node> nodes;
  TensorIds inputs;
  TensorIds outputs;
};

struct Node {
  std::string op;  // with its domain in front, outside the default domain
  Name name;
  std::string source_op;  // the framework's operator, where the exporter recorded it: "gelu"
  int opset = 0;
  ModuleId module = ModuleId::Root;
  Phase phase = Phase::Forward;
  int position = 0;       // its place in the file, which is the same at every batch size; see flatten()
  int forward_step = -1;  // of a backward or recomputed node: the forward node that it belongs to
  TensorIds inputs;       // None marks an optional one that is left out
  TensorIds outputs;
  TensorIds held;   // alive until this node has run, without being operands
  TensorIds saved;  // what the node's gradient will read
  Attributes attributes;
  std::vector<Body> bodies;
  Bytes body_peak = 0;           // what the bodies need beyond the node's own inputs and outputs
  bool unchecked = false;        // its results were stated, and no rule has seen that it is what its operator says
  bool has_dead_branch = false;  // of an If whose condition is unknown: one branch cannot take the sizes
  int live_body = -1;            // of an If whose condition is known

  [[nodiscard]] TensorId input(std::size_t slot) const { return slot < inputs.size() ? inputs[slot] : TensorId::None; }

  template <typename Visit>
  void for_each_read(Visit visit) const {
    for (const TensorId id : inputs) {
      if (id != TensorId::None) visit(id);
    }
    for (const TensorId id : held) visit(id);
  }
  template <typename Visit>
  void for_each_output(Visit visit) const {
    for (const TensorId id : outputs) {
      if (id != TensorId::None) visit(id);
    }
  }
};

struct DeclaredDim {
  std::optional<std::int64_t> extent;
  std::string symbol;
  bool operator==(const DeclaredDim&) const = default;
};

// A type as the file states it.
struct Declared {
  Kind kind = Kind::Tensor;
  DType dtype = DType::Undefined;
  bool optional = false;
  std::optional<std::vector<DeclaredDim>> dims;
};

// Facts about the file, which no pass changes.
struct FileFacts {
  Exporter exporter = Exporter::Other;
  std::vector<Module> modules{1};
  std::map<TensorId, Declared> declared;         // the inputs, and the outputs of operators outside ONNX
  std::map<TensorId, std::string> missing_data;  // small tensors whose external file could not be read
};

struct Graph : Body {
  std::vector<Tensor> tensors;
  std::shared_ptr<const FileFacts> file;
  Strings assumptions;
  std::map<std::string, std::string> alternatives;  // option and value that would reverse an uncertain assumption

  Tensor& operator[](TensorId id) { return tensors[index_of(id)]; }
  const Tensor& operator[](TensorId id) const { return tensors[index_of(id)]; }
  TensorId add(Tensor tensor);  // invalidates references to tensors
  [[nodiscard]] TensorId storage_of(TensorId id) const;
  [[nodiscard]] const Module& module(ModuleId id) const { return file->modules[static_cast<std::size_t>(id)]; }
  [[nodiscard]] bool is_inside(ModuleId inner, ModuleId outer) const;  // or the same
  void assume(std::string assumption);                                 // once, however often it is said
  void assume_of_node(std::string assumption);                         // only the first few are listed
};

std::string_view name_of(Phase phase);
std::string describe(const Node& node);  // "node `head/Gemm` (Gemm)"

// Who writes and who reads each tensor, by position in the graph's nodes.
class Wiring {
 public:
  explicit Wiring(const Graph& graph);
  [[nodiscard]] int producer(TensorId id) const;  // -1: none
  [[nodiscard]] std::span<const int> readers(TensorId id) const;
  [[nodiscard]] int sole_reader(TensorId id) const;  // -1: none, several, or a graph output
  [[nodiscard]] bool is_output(TensorId id) const { return index_of(id) < outputs_.size() && outputs_[index_of(id)]; }

 private:
  std::vector<int> producers_;
  std::vector<std::size_t> first_reader_;
  std::vector<int> readers_;
  std::vector<bool> outputs_;
};

// A copy that a pass can add some tensors to without moving all the others.
Graph copy_with_room(const Graph& graph);

// Drops the nodes that no output needs, and those whose operator a rewrite has cleared.
void remove_dead_nodes(Graph& graph);

}  // namespace onnx_mem
