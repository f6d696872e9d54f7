#include "analyzer/load/exporters.h"

#include <algorithm>

#include "analyzer/ir/text.h"

namespace onnx_mem {

std::string source_op(const onnx::NodeProto& node) {
  constexpr std::string_view kMark = ": aten.";
  const std::string_view trail = metadata(node, "namespace");
  const std::size_t start = trail.rfind(kMark);
  return start == std::string_view::npos ? "" : split(trail.substr(start + kMark.size()), '.').front();
}

Strings source_tensors(const onnx::GraphProto& graph) {
  Strings names;
  // b_bn1_running_mean: BUFFER target='bn1.running_mean' persistent=True
  for (const std::string& line : split(metadata(graph, "pkg.torch.export.ExportedProgram.graph_signature"), '\n')) {
    const Strings parts = split(line, '\'');
    if (parts.size() == 3 && contains_any(parts[0], {": PARAMETER", ": BUFFER"})) names.push_back(parts[1]);
  }
  return names;
}

Exporter identify_exporter(const onnx::ModelProto& model, bool has_name_scopes) {
  if (has_name_scopes) return Exporter::Dynamo;
  const std::string producer = lowercase(model.producer_name());
  if (producer == "pytorch") return Exporter::TorchScript;
  return contains_any(producer, {"tf2onnx", "keras"}) ? Exporter::TensorFlow : Exporter::Other;
}

void place_folded_layers(Graph& graph, ModuleTree& tree) {
  // "model/stem_bn/batchnorm/sub:0" belongs to the layer "model/stem_bn".
  const auto layer_of = [&](std::string name) {
    for (const char* scope : {"/batchnorm/", "/convolution/"}) {
      if (const std::size_t at = name.rfind(scope); at != std::string::npos) name.resize(at + 1);
    }
    return tree.from_node_name(name);
  };
  for (Node& node : graph.nodes) {
    if (contains(node.name.text(), "/batchnorm/")) node.module = layer_of(node.name.text());
    if (!is_convolution(node.op) || node.input(1) == TensorId::None) continue;
    if (node.module == ModuleId::Root) node.module = layer_of(graph[node.inputs[1]].name.text());
    const std::string bias = node.input(2) != TensorId::None ? graph[node.inputs[2]].name.text() : "";
    if (!contains(bias, "/batchnorm/")) continue;
    node.attributes.set("folded_norm_module", static_cast<std::int64_t>(layer_of(bias)));
    if (contains(node.name.text(), "/batchnorm/")) node.module = layer_of(graph[node.inputs[1]].name.text());
  }
}

void place_rebuilt_nodes(Graph& graph, const std::vector<Module>& modules, ModuleTree& tree) {
  std::vector<Node>& nodes = graph.nodes;
  const auto rebuilt = [](const Node& node) { return node.source_op.empty() && node.module == ModuleId::Root; };
  for (Node& node : nodes) {
    // Newer versions give a layer the metadata of the BatchNorm that was folded into it.
    const bool took_norm =
        one_of(node.op, {OpId::Conv, OpId::ConvTranspose, OpId::Gemm}) && contains(node.source_op.view(), "batch_norm");
    if (took_norm) node.attributes.set("folded_norm_module", static_cast<std::int64_t>(node.module));
    const bool has_weight = node.input(1) != TensorId::None && graph[node.inputs[1]].origin == Origin::Initializer;
    if ((took_norm || rebuilt(node)) && has_weight)
      node.module = tree.from_weight_name(graph[node.inputs[1]].name.text());
  }
  for (auto run = std::ranges::find_if(nodes, rebuilt); run != nodes.end();
       run = std::find_if(run, nodes.end(), rebuilt)) {
    const auto after = std::find_if_not(run, nodes.end(), rebuilt);
    const bool enclosed = run != nodes.begin() && after != nodes.end();
    const ModuleId module = enclosed ? common_module(modules, std::prev(run)->module, after->module) : ModuleId::Root;
    for (; run != after; ++run) run->module = module;
  }
}

}  // namespace onnx_mem
