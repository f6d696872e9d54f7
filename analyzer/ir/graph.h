#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/ir/attributes.h"
#include "analyzer/ir/facts.h"
#include "analyzer/ir/hints.h"
#include "analyzer/ir/operators.h"
#include "analyzer/ir/tensor.h"

namespace onnx_mem {

enum class ModuleId : std::uint32_t { Root = 0 };
enum class Phase : std::uint8_t { Forward, Loss, Recompute, Backward, Optimizer };
enum class Exporter : std::uint8_t { Recorder, TorchScript, Dynamo, TensorFlow, Other };  // Recorder: onnx_mem.export

// A module that the framework called. Containers that are only iterated over have no entry.
struct Module {
  std::string path;  // as in named_modules()
  ModuleId parent = ModuleId::Root;
  // Only a recording says these. It has one entry for each call.
  std::string class_name;
  bool wrappable = false;             // a checkpoint can be put around it
  ModuleId follows = ModuleId::Root;  // the call that can share its checkpoint, as it feeds this one and nothing else
};

struct Node;
struct Pretrained;
struct Script;

// Nodes in the order that they run. A subgraph shares the tensor table of the graph that holds it.
struct Body {
  std::string attribute;  // the name that it has in its node
  std::vector<Node> nodes;
  TensorIds inputs;
  TensorIds outputs;
  bool ran = false;  // of a subgraph: it has been sized, and its tensors are as large as they ever get
};

// Nodes of the file are this far apart, so that a layer which the exporter lost has a position of its own.
constexpr int kPositionStep = 2;

struct Node {
  OpId op = OpId::Other;
  OpId underlying = OpId::Other;  // what a Gradient node differentiates, or a Stated node claims to be
  Symbol foreign_op;              // the name of an operator that has no row
  Name name;
  Symbol source_op;  // the framework's operator, where the exporter recorded it: "gelu"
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
  std::shared_ptr<const NodeHints> hints;  // of a recorded operator

  bool in_place = false;         // the model has it write over its first input
  bool no_grad = false;          // it runs with gradients switched off
  bool unchecked = false;        // its results were stated, and no rule has seen that it is what its operator says
  bool has_dead_branch = false;  // of an If whose condition is unknown: one branch cannot take the sizes
  int live_body = -1;            // of an If whose condition is known

  [[nodiscard]] TensorId input(std::size_t slot) const { return slot < inputs.size() ? inputs[slot] : TensorId::None; }
  [[nodiscard]] TensorId output(std::size_t slot) const {
    return slot < outputs.size() ? outputs[slot] : TensorId::None;
  }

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

// What is known of the file. Graphs share it, so a pass that adds a module replaces it with a copy.
struct FileFacts {
  Exporter exporter = Exporter::Other;
  std::vector<Module> modules{1};
  std::map<TensorId, Declared> declared;              // the inputs, and the outputs of operators outside ONNX
  std::map<TensorId, std::string> missing_data;       // small tensors whose external file could not be read
  std::map<std::string, std::int64_t> example_sizes;  // of a recording's named dimensions
  Strings source_tensors;  // the model's parameters and buffers, also those that the exporter dropped
  std::optional<std::int64_t> listed_samples;  // its batch, where that is a list of tensors and no axis
  std::string framework_version;               // that a recording ran on
  Compiled compiled = Compiled::No;
  Bytes file_bytes = 0;
  // By tensor, each axis as the file states it: its extent, -1 if it is unknown, or a lower number for each name.
  std::vector<std::optional<Ints>> stated_axes;
  std::shared_ptr<const Pretrained> pretrained;
  std::shared_ptr<const Script> script;  // in place of nodes, where the file is the recording of a whole program
};

// Memory that no node reads or writes, alive during the steps [begin, end). Only the last passes add any, since it
// is placed by step.
struct Outside {
  enum class Use : std::uint8_t {
    Certain,
    Possible,  // in some common ways to write the job
    Scratch,   // a kernel takes it and gives it back by itself
    Workspace  // cuDNN takes it if there is room
  };
  TensorId tensor = TensorId::None;
  int begin = 0;
  int end = 0;
  Use use = Use::Certain;
};

// What a runtime's passes found out for its allocator, and that does not depend on the batch.
struct Particulars {
  virtual ~Particulars() = default;
};

struct Graph : Body {
  std::vector<Tensor> tensors;
  std::shared_ptr<const FileFacts> file;
  std::vector<Outside> outside;
  std::shared_ptr<const Particulars> particulars;
  Facts facts;
  Bytes offloaded = 0;             // of its state, to the host
  Bytes cached = 0;                // keys and values that outlive the run
  std::int64_t cached_tokens = 0;  // of all sequences, where the request does not give their number
  bool is_stretched = false;       // a recording, at a size where its code would have run otherwise
  const Sizer* sizer = nullptr;    // the runtime's, once its passes have begun

  Tensor& operator[](TensorId id) { return tensors[index_of(id)]; }
  const Tensor& operator[](TensorId id) const { return tensors[index_of(id)]; }
  // Invalidates references to tensors.
  TensorId add(Tensor&& tensor) {
    tensors.push_back(std::move(tensor));
    return static_cast<TensorId>(tensors.size() - 1);
  }
  TensorId add(const Tensor& tensor) { return add(Tensor(tensor)); }
  [[nodiscard]] TensorId storage_of(TensorId id) const {
    while ((*this)[id].view_of != TensorId::None) id = (*this)[id].view_of;
    return id;
  }
  [[nodiscard]] const Module& module(ModuleId id) const { return file->modules[static_cast<std::size_t>(id)]; }
  [[nodiscard]] bool is_recording() const { return file->exporter == Exporter::Recorder; }
  [[nodiscard]] bool is_inside(ModuleId inner, ModuleId outer) const;  // or the same
  // What a tensor takes on the device. Every peak, plan and listing counts this.
  [[nodiscard]] Bytes size_of(const Tensor& tensor) const {
    return sizer != nullptr ? sizer->size_of(tensor) : tensor.bytes();
  }
  [[nodiscard]] Bytes size_of(TensorId id) const { return size_of((*this)[id]); }
};

std::string_view name_of(Phase phase);
std::string operator_name(const Node& node);  // as reports show it: "Conv", "ConvBackward", "Conv (stated)"
std::string describe(const Node& node);       // "node `head/Gemm` (Gemm)"

// Who writes and who reads each tensor, by position in the graph's nodes.
class Wiring {
 public:
  explicit Wiring(const Graph& graph);
  // -1: none
  [[nodiscard]] int producer(TensorId id) const {
    return index_of(id) < producers_.size() ? producers_[index_of(id)] : -1;
  }
  [[nodiscard]] std::span<const int> readers(TensorId id) const {
    const std::size_t index = index_of(id);
    if (index >= producers_.size()) return {};
    return std::span(readers_).subspan(first_reader_[index], first_reader_[index + 1] - first_reader_[index]);
  }
  [[nodiscard]] int sole_reader(TensorId id) const;  // -1: none, several, or a graph output
  [[nodiscard]] bool is_output(TensorId id) const { return index_of(id) < outputs_.size() && outputs_[index_of(id)]; }

 private:
  std::vector<int> producers_;
  std::vector<std::uint32_t> first_reader_;
  std::vector<int> readers_;
  std::vector<bool> outputs_;
};

// A copy that a pass can add some tensors to without moving all the others.
Graph copy_with_room(const Graph& graph);

}  // namespace onnx_mem
