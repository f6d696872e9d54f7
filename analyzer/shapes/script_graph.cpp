#include <fmt/format.h>

#include "analyzer/shapes/script.h"

namespace onnx_mem {
namespace {

using Storage = Sample::Storage;

// A storage keeps its shape only where that gives its size.
bool is_dense(const Storage& storage) {
  double bits = bits_of(storage.dtype);
  for (const std::int64_t extent : storage.shape) bits *= static_cast<double>(extent);
  return storage.bytes > 0 && bits == 8 * static_cast<double>(storage.bytes);
}

void add_nodes(const Script& script, const Sample& sample, Graph& graph, std::vector<Name>& results) {
  struct Names {
    Symbol op;
    Name node;
    Name result;
  };
  std::map<std::pair<std::size_t, std::size_t>, Names> known;
  graph.nodes.reserve(sample.steps.size());
  for (const auto [op, site] : sample.steps) {
    const auto module = static_cast<ModuleId>(site + 1);
    const auto [entry, is_new] = known.try_emplace({op, site});
    if (is_new) {
      const std::string& name = script.operators[op];
      const std::string& path = script.sites[site].module;
      const std::string& line = graph.module(module).path;
      entry->second = {name, line, fmt::format("{} in {}", name, path.empty() ? line : path)};
    }
    graph.nodes.push_back({.foreign_op = entry->second.op, .name = entry->second.node, .module = module});
    results.push_back(entry->second.result);
  }
}

}  // namespace

BoundInputs bind_script(const Script& script, const SizeRequest& request) {
  BoundInputs inputs;
  for (const auto& [axis, size] : sizes_for(script, request)) {
    const InputAxis place{inputs.types.size(), 0};
    inputs.types.push_back({.shape = {size, size}});
    if (axis == ScriptAxis::Batch) inputs.batch_axes.push_back(place);
    if (axis == ScriptAxis::Resolution) inputs.height = place;
    if (axis == ScriptAxis::Tokens) inputs.sequence = place;
  }
  return inputs;
}

Graph graph_of_script(const Graph& model, const SizeRequest& request) {
  const Script& script = *model.file->script;
  const Sample sample = sample_at(script, sizes_for(script, request));
  Graph graph = model;
  for (const std::string& note : sample.notes) graph.facts.record(Basis::Guess, note);
  std::vector<Name> results;
  add_nodes(script, sample, graph, results);
  graph.tensors.reserve(sample.storages.size() + sample.convolutions.size());
  for (const Storage& storage : sample.storages) {
    Tensor tensor = byte_block(results[storage.birth], storage.bytes, storage.role);
    tensor.exact = sample.exact;
    if (storage.kind == Storage::Kind::Projected) {
      tensor.name = tensor.name.suffixed(", kept by the later steps");
      tensor.purpose = Purpose::Returned;
    } else if (is_dense(storage)) {
      tensor.dtype = storage.dtype;
      tensor.shape = storage.shape;
    }
    const TensorId id = graph.add(std::move(tensor));
    if (storage.death == storage.birth) continue;
    if (storage.kind == Storage::Kind::Scratch || storage.kind == Storage::Kind::Possible) {
      graph.outside.push_back(
          {id, storage.birth, storage.death,
           storage.kind == Storage::Kind::Scratch ? Outside::Use::Scratch : Outside::Use::Possible});
      continue;
    }
    graph.nodes[storage.birth].outputs.push_back(id);
    if (storage.death - 1 > storage.birth) graph.nodes[storage.death - 1].held.push_back(id);
  }
  for (const auto& [step, input, output] : sample.convolutions) {
    const Bytes bytes = checked_add(sample.storages[input].bytes, sample.storages[output].bytes);
    graph.outside.push_back(
        {graph.add(byte_block(results[step], bytes, Role::Activation)), step, step + 1, Outside::Use::Workspace});
  }
  return graph;
}

}  // namespace onnx_mem
