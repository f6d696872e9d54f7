#include "analyzer/load/hints.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <unordered_map>

#include "analyzer/ir/error.h"
#include "analyzer/ir/limits.h"
#include "analyzer/ir/pretrained.h"
#include "analyzer/ir/text.h"
#include "analyzer/load/exporters.h"

namespace onnx_mem {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kNewestVersion = 1;

[[noreturn]] void refuse(std::string_view cause) {
  throw Error(fmt::format("its hints are damaged: {}", cause),
              "write it again with onnx_mem.export, and let no other tool change it");
}

template <typename T>
T among(const std::map<std::string, T>& known, const Json& word) {
  const auto found = known.find(word.get<std::string>());
  if (found == known.end()) refuse(fmt::format("`{}` is unknown", word.get<std::string>()));
  return found->second;
}

// An index into a list of `count` entries.
std::size_t index_below(const Json& number, std::size_t count) {
  const auto index = number.get<std::int64_t>();
  if (index < 0 || std::cmp_greater_equal(index, count)) refuse("they refer to an entry that they do not have");
  return static_cast<std::size_t>(index);
}

// Besides the operators that ran, a recording has nodes that compute sizes, check them, or make an input of them.
bool only_serves_others(const Node& node) {
  if (node.op == OpId::Recorded) return one_of(node.foreign_op.text(), {"onnx_mem.guard", "onnx_mem.given"});
  return is_elementwise(node.op) || one_of(node.op, {OpId::ShapeOf, OpId::Concat, OpId::Squeeze});
}

Pretrained::Lengths lengths_from(const Json& pair) {
  return {pair.at(0).get<std::int64_t>(), pair.at(1).is_null() ? INT64_MAX : pair.at(1).get<std::int64_t>()};
}

Pretrained pretrained_from(const Json& stored) {
  Pretrained model{.loader = stored.at("loader").get<std::string>(),
                   .has_adapters = stored.at("has_adapters").get<bool>(),
                   .takes_padding = stored.at("takes_padding").get<bool>(),
                   .takes_checkpoints = stored.at("takes_checkpoints").get<bool>(),
                   .takes_liger = stored.at("takes_liger").get<bool>(),
                   .is_approximate = stored.at("is_approximate").get<bool>(),
                   .recorded_for = lengths_from(stored.at("recorded_for"))};
  // Advice prints the loader as code.
  if (!std::ranges::all_of(model.loader,
                           [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }))
    refuse("the loader is not the name of a class");
  for (const auto& [input, pair] : stored.at("limits").items()) model.limits[input] = lengths_from(pair);
  for (const Json& side : stored.at("resolution")) model.resolution.push_back(side.get<std::int64_t>());
  if (const Json& packed = stored.at("quantization"); !packed.is_null()) {
    model.quantization = {packed.at("method").get<std::string>(), packed.at("bits").get<std::int64_t>(),
                          packed.at("trains").get<bool>(), packed.at("least_capability").get<double>(),
                          packed.at("bytes").get<std::map<std::string, Bytes>>()};
  }
  return model;
}

class Reader {
 public:
  Reader(const Json& hints, Graph& graph, FileFacts& file) : hints_(&hints), graph_(&graph), file_(&file) {
    for (std::size_t index = 0; index < graph.tensors.size(); ++index)
      tensors_.emplace(graph.tensors[index].name.text(), static_cast<TensorId>(index));
  }

  void read_model() {
    file_->exporter = Exporter::Recorder;
    hints_->at("torch").get_to(file_->framework_version);
    hints_->at("sizes").get_to(file_->example_sizes);
    for (const auto& [name, extent] : file_->example_sizes) {
      if (extent < 0) refuse(fmt::format("the size of `{}` is negative", name));
    }
    if (const auto samples = hints_->value<std::int64_t>("samples", 0); samples > 0) file_->listed_samples = samples;
    for (const Json& name : hints_->at("trained")) store(name).requires_grad = true;
    for (const Json& name : hints_->at("frozen")) store(name).frozen = true;
    for (const Json& name : hints_->at("buffers")) store(name);
    erase_where(graph_->inputs, [&](TensorId id) { return (*graph_)[id].stored(); });
    if (hints_->contains("compiled")) {
      file_->compiled = among<Compiled>({{"default", Compiled::Default}, {"cuda-graphs", Compiled::CudaGraphs}},
                                        hints_->at("compiled"));
    }
    if (hints_->contains("pretrained"))
      file_->pretrained = std::make_shared<const Pretrained>(pretrained_from(hints_->at("pretrained")));
    read_calls();
    for (const Json& note : hints_->at("notes")) graph_->facts.record(Basis::Guess, note.get<std::string>());
  }

  void read_nodes(const onnx::GraphProto& proto) {
    // Constants have become tensors, and every other node must still be in the order in which it ran.
    auto node = graph_->nodes.begin();
    for (const onnx::NodeProto& written : proto.node()) {
      if (written.op_type() == "Constant") continue;
      const bool is_same = node != graph_->nodes.end() && written.output_size() > 0 && node->bodies.empty() &&
                           node->output(0) == tensor_named(written.output(0));
      if (!is_same) refuse("the nodes are not those that were recorded");
      node->module = ModuleId::Root;
      if (const std::string_view text = metadata(written, "onnx_mem"); !text.empty())
        read_node(Json::parse(text), *node);
      if (!node->hints && !only_serves_others(*node)) refuse(fmt::format("{} has none", describe(*node)));
      ++node;
    }
  }

 private:
  [[nodiscard]] TensorId tensor_named(const std::string& name) const {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) refuse(fmt::format("there is no tensor `{}`", name));
    return found->second;
  }

  // Tensors are numbered in the order of the file.
  [[nodiscard]] TensorId tensor_before(const Node& node, const Json& name) const {
    const TensorId id = tensor_named(name.get<std::string>());
    if (id >= node.outputs[0]) refuse(fmt::format("{} refers to a later tensor", describe(node)));
    return id;
  }

  // A weight is written as an input, since only an input can have a shape and no data.
  Tensor& store(const Json& name) {
    const TensorId id = tensor_named(name.get<std::string>());
    Tensor& tensor = (*graph_)[id];
    const auto declared = file_->declared.extract(id);
    if (tensor.origin != Origin::Input || declared.mapped().dtype == DType::Undefined)
      refuse(fmt::format("the weight `{}` is not an input", tensor.name));
    for (const DeclaredDim& dim : declared.mapped().dims.value_or(std::vector<DeclaredDim>())) {
      if (dim.extent.value_or(-1) < 0 || tensor.shape.size() == limits::kRank)
        refuse(fmt::format("the weight `{}` has no fixed shape", tensor.name));
      tensor.shape.push_back(dim.extent.value_or(0));
    }
    tensor.dtype = declared.mapped().dtype;
    tensor.origin = Origin::Initializer;
    tensor.role = Role::Weight;
    tensor.listed = false;
    static_cast<void>(tensor.bytes());  // it may overflow
    return tensor;
  }

  void read_calls() {
    std::vector<Module> modules;
    for (const Json& call : hints_->at("calls")) {
      const auto earlier = [&](const char* key) {
        return call.at(key) == -1 ? ModuleId::Root : static_cast<ModuleId>(index_below(call.at(key), modules.size()));
      };
      modules.push_back({.path = call.at("path").get<std::string>(),
                         .parent = earlier("parent"),
                         .class_name = call.at("class").get<std::string>(),
                         .wrappable = call.at("wrappable").get<bool>(),
                         .follows = earlier("follows")});
    }
    if (modules.empty()) refuse("they list no call of the model");
    file_->modules = std::move(modules);
  }

  void read_node(const Json& stored, Node& node) {
    static const std::map<std::string, Autocast> kPolicies{
        {"half", Autocast::Half}, {"float", Autocast::Float}, {"widest", Autocast::Widest}};
    static const std::map<std::string, DType> kRegions{
        {"off", DType::Undefined}, {"float16", DType::Float16}, {"bfloat16", DType::BFloat16}};
    node.source_op = stored.at("op").get<std::string>();
    node.module = static_cast<ModuleId>(index_below(stored.value("call", Json(0)), file_->modules.size()));
    node.in_place = stored.value("inplace", false) && node.input(0) != TensorId::None;
    node.no_grad = stored.value("no_grad", false);
    in_loss_ = in_loss_ || stored.value("loss", false);
    node.phase = in_loss_ ? Phase::Loss : Phase::Forward;

    NodeHints hints;
    if (stored.contains("autocast")) hints.autocast = among(kPolicies, stored.at("autocast"));
    if (stored.contains("region")) hints.region = among(kRegions, stored.at("region"));
    if (stored.contains("type")) {
      hints.fixed_type = !stored.at("type").is_object();
      if (!hints.fixed_type) hints.type_of = tensor_before(node, stored.at("type").at("of"));
    }
    if (stored.contains("checkpoint")) {
      const Json& checkpoints = hints_->at("checkpoints");
      const std::size_t index = index_below(stored.at("checkpoint"), checkpoints.size());
      hints.checkpoint = static_cast<int>(index);
      hints.reentrant = checkpoints.at(index).at("reentrant").get<bool>();
    }
    if (stored.contains("holds")) {
      for (const Json& name : stored.at("holds")) hints.variables.push_back(tensor_before(node, name));
    }
    node.hints = std::make_shared<const NodeHints>(std::move(hints));
  }

  const Json* hints_;
  Graph* graph_;
  FileFacts* file_;
  std::unordered_map<std::string, TensorId> tensors_;
  bool in_loss_ = false;
};

}  // namespace

void apply_hints(const onnx::ModelProto& model, Graph& graph, FileFacts& file) {
  const std::string_view text = metadata(model, "onnx_mem.hints");
  if (text.empty()) {
    // Tools that rewrite a file keep its opsets or its nodes' metadata, and drop the model's.
    const bool was_recorded =
        std::ranges::any_of(model.opset_import(), [](const auto& opset) { return opset.domain() == "onnx_mem"; }) ||
        std::ranges::any_of(model.graph().node(), [](const auto& node) { return !metadata(node, "onnx_mem").empty(); });
    if (was_recorded) refuse("the file has lost them");
    return;
  }
  try {
    const Json hints = Json::parse(text);
    const auto version = hints.at("version").get<std::int64_t>();
    if (version > kNewestVersion) {
      throw Error(fmt::format("its hints are of version {}, and this release reads up to {}", version, kNewestVersion),
                  "upgrade onnx-mem");
    }
    Reader reader(hints, graph, file);
    reader.read_model();
    reader.read_nodes(model.graph());
  } catch (const Json::exception& error) {
    refuse(error.what());
  }
}

}  // namespace onnx_mem
