#include "analyzer/shapes/evaluator.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>

#include "analyzer/ir/limits.h"
#include "analyzer/ir/operators.h"
#include "analyzer/shapes/fold.h"
#include "analyzer/shapes/rules/rules.h"
#include "analyzer/shapes/stated.h"

namespace onnx_mem {
namespace {

void require_every_output(const Op& op) {
  op.node().for_each_output([&](TensorId id) {
    if (op.graph()[id].dtype == DType::Undefined)
      throw Error(fmt::format("it cannot have the output `{}`", op.graph()[id].name), "export the model again");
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
  if (apply_given_shapes(op, request_->output_shapes)) return;
  if (is_control_flow(node.op)) {
    size_control_flow(op, *this);
    require_every_output(op);
    return;
  }
  if (!infer(op)) apply_stored_shapes(op);
  require_every_output(op);
  fold_values(op);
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
