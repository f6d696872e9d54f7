#include "analyzer/shapes/evaluator.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <unordered_set>

#include "analyzer/ir/limits.h"
#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "analyzer/shapes/fold.h"
#include "analyzer/shapes/onnx_inference.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {
namespace {

Rule rule_for(const std::string& op) {
  static const Rules kRules = [] {
    Rules all;
    for (auto family : {elementwise_rules, layout_rules, window_rules, data_dependent_rules, sequence_rules, ml_rules,
                        onnxruntime_rules}) {
      all.merge(family());
    }
    return all;
  }();
  if (is_unary(op)) return unary_rule;
  if (is_broadcasting(op)) return broadcast_rule;
  const auto found = kRules.find(op);
  return found != kRules.end() ? found->second : nullptr;
}

bool at_declared_size(const Graph& graph) {
  return std::ranges::all_of(graph.inputs, [&](TensorId id) {
    const auto& dims = graph.file->declared.at(id).dims;
    return dims && std::ranges::equal(*dims, graph[id].shape, {}, &DeclaredDim::extent);
  });
}

}  // namespace

void Evaluator::evaluate(Node& node) {
  const auto located = [&](const Error& error) { return fmt::format("{}: {}", describe(node), error.what()); };
  try {
    apply_rule(op(node));
  } catch (const UnknownValue& error) {
    const Name name = op(node).wants(0) ? (*graph_)[node.outputs[0]].name : node.name;
    throw Error(located(error), fmt::format("{}supply the result's size with --shape {}:SHAPE",
                                            remedy_for_unknown(error.tensor()), name));
  } catch (const SizeError& error) {
    throw SizeError(located(error), error.help());
  } catch (const Error& error) {
    throw Error(located(error), error.help());
  }
}

void Evaluator::apply_rule(const Op& op) {
  Node& node = op.node();
  bool constant = !is_random(node.op);
  node.for_each_read([&](TensorId id) { constant = constant && (*graph_)[id].role == Role::Weight; });
  node.for_each_output([&](TensorId id) {
    static_cast<TensorType&>((*graph_)[id]) = {};
    (*graph_)[id].role = constant ? Role::Weight : Role::Activation;
  });
  if (apply_given_shapes(op)) return;
  if (is_control_flow(node.op)) {
    size_control_flow(op, *this);
  } else if (const Rule rule = rule_for(node.op)) {
    rule(op);
  } else if (!infer_with_onnx(op)) {
    apply_stored_shapes(op);
  }
  node.for_each_output([&](TensorId id) {
    if ((*graph_)[id].dtype == DType::Undefined)
      throw Error(fmt::format("it cannot have the output `{}`", (*graph_)[id].name), "export the model again");
  });
  if (!is_control_flow(node.op)) fold_values(op);
}

bool Evaluator::apply_given_shapes(const Op& op) const {
  if (request_->output_shapes.empty()) return false;
  Strings missing;
  bool any = false;
  for (std::size_t slot = 0; slot < op.node().outputs.size(); ++slot) {
    if (!op.wants(slot)) continue;
    const TensorId id = op.node().outputs[slot];
    const auto given = std::ranges::find(request_->output_shapes, (*graph_)[id].name.text(), &NamedShape::name);
    if (given == request_->output_shapes.end()) {
      missing.push_back((*graph_)[id].name.text());
      continue;
    }
    any = true;
    DType dtype = given->dtype;
    if (dtype == DType::Undefined && graph_->file->declared.contains(id)) dtype = graph_->file->declared.at(id).dtype;
    if (dtype == DType::Undefined) dtype = op.has(0) ? op.in(0).dtype : DType::Float32;
    op.set(slot, dtype, given->shape);
    graph_->assume(fmt::format("`{}` is {} {}, as --shape says", given->name, name_of(dtype), given->shape));
  }
  if (any && !missing.empty())
    throw Error("--shape gives only some of its outputs", fmt::format("also give {}", listing(missing)));
  return any;
}

void Evaluator::apply_stored_shapes(const Op& op) const {
  for (std::size_t slot = 0; slot < op.node().outputs.size(); ++slot) {
    if (!op.wants(slot)) continue;
    const TensorId id = op.node().outputs[slot];
    const auto stored = graph_->file->declared.find(id);
    const bool usable =
        stored != graph_->file->declared.end() && stored->second.kind == Kind::Tensor && stored->second.dims &&
        at_declared_size(*graph_) &&
        std::ranges::all_of(*stored->second.dims, [](const DeclaredDim& dim) { return dim.extent.has_value(); });
    if (!usable) {
      throw Error("the operator is unknown, and the file does not store its result at this size",
                  fmt::format("supply each output with --shape {}:SHAPE[:TYPE]", (*graph_)[id].name));
    }
    Shape shape;
    for (const DeclaredDim& dim : stored->second.dims.value_or(std::vector<DeclaredDim>()))
      shape.push_back(dim.extent.value_or(0));
    op.set(slot, stored->second.dtype, shape);
  }
  graph_->assume(fmt::format("operator {} is unknown; its results have the shapes stored in the file", op.node().op));
}

// Walks back to where the values were lost.
std::string Evaluator::remedy_for_unknown(TensorId id) const {
  const Graph& graph = *graph_;
  const Wiring wiring(graph);
  while (true) {
    if (const auto missing = graph.file->missing_data.find(id); missing != graph.file->missing_data.end()) {
      return fmt::format("`{}` is stored in `{}`: put that file in the model's folder, or ", graph[id].name,
                         missing->second);
    }
    if (graph[id].origin == Origin::Input && graph[id].count() <= static_cast<std::int64_t>(limits::kRank)) {
      return fmt::format("give the input's values with --value {}=V, or ", graph[id].name);
    }
    if (wiring.producer(id) < 0) return "";
    const TensorIds& inputs = graph.nodes[wiring.producer(id)].inputs;
    const auto lost =
        std::ranges::find_if(inputs, [&](TensorId input) { return input != TensorId::None && !graph[input].values; });
    if (lost == inputs.end()) return "";
    id = *lost;
  }
}

Bytes Evaluator::evaluate(Body& body) {
  body_work_ += std::ssize(body.nodes) + 1;
  for (const TensorId id : body.inputs) body_work_ += std::ssize((*graph_)[id].elements) / 8;
  if (body_work_ > limits::kLoopWork) {
    throw Error(fmt::format("stepping through loops is over the limit of {} nodes", limits::kLoopWork),
                "limit the trips with --bound Loop=N");
  }
  boost::unordered_flat_map<TensorId, const Node*> last_reader;
  for (Node& node : body.nodes) {
    evaluate(node);
    node.for_each_output([&](TensorId id) { last_reader[id] = &node; });
    node.for_each_read([&](TensorId id) {
      if (last_reader.contains(id)) last_reader[id] = &node;
    });
  }
  for (const TensorId id : body.outputs) last_reader.erase(id);
  boost::unordered_flat_map<const Node*, Bytes> freed;
  for (const auto& [id, reader] : last_reader) freed[reader] = checked_add(freed[reader], (*graph_)[id].bytes());
  Bytes live = 0;
  Bytes peak = 0;
  for (const Node& node : body.nodes) {
    node.for_each_output([&](TensorId id) {
      if (last_reader.contains(id)) live = checked_add(live, (*graph_)[id].bytes());
    });
    peak = std::max(peak, checked_add(live, node.body_peak));
    live -= freed[&node];
  }
  return peak;
}

}  // namespace onnx_mem
