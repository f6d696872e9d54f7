#include "analyzer/load/sort.h"

#include <fmt/format.h>
#include <boost/unordered/unordered_flat_map.hpp>

#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/depth_first_search.hpp>

#include "analyzer/ir/error.h"

namespace onnx_mem {
namespace {

using Dependencies = boost::adjacency_list<boost::vecS, boost::vecS, boost::directedS>;

// Edges lead from a node to its producers, so the order in which nodes finish is a schedule.
class Scheduler : public boost::default_dfs_visitor {
 public:
  Scheduler(const std::vector<Node>& nodes, std::vector<std::size_t>& order) : nodes_(&nodes), order_(&order) {}

  void finish_vertex(std::size_t vertex, const Dependencies& /*graph*/) { order_->push_back(vertex); }
  void back_edge(Dependencies::edge_descriptor edge, const Dependencies& graph) const {
    throw Error(
        fmt::format("the graph has a cycle: {} and {} need each other's results",
                    describe((*nodes_)[boost::source(edge, graph)]), describe((*nodes_)[boost::target(edge, graph)])),
        "export the model again; recurrence needs a Loop or Scan");
  }

 private:
  const std::vector<Node>* nodes_;
  std::vector<std::size_t>* order_;
};

}  // namespace

void sort_nodes(std::vector<Node>& nodes) {
  boost::unordered_flat_map<TensorId, std::size_t> producers;
  producers.reserve(nodes.size());
  for (std::size_t step = 0; step < nodes.size(); ++step) {
    nodes[step].for_each_output([&](TensorId id) { producers[id] = step; });
  }
  std::vector<std::pair<std::size_t, std::size_t>> edges;
  for (std::size_t step = 0; step < nodes.size(); ++step) {
    nodes[step].for_each_read([&](TensorId id) {
      if (const auto found = producers.find(id); found != producers.end()) edges.emplace_back(step, found->second);
    });
  }
  if (std::ranges::all_of(edges, [](const auto& edge) { return edge.first > edge.second; })) return;

  const Dependencies dependencies(edges.begin(), edges.end(), nodes.size());
  std::vector<std::size_t> order;
  std::vector<boost::default_color_type> colours(nodes.size());
  boost::depth_first_search(dependencies, Scheduler(nodes, order), colours.data());
  std::vector<Node> sorted;
  sorted.reserve(nodes.size());
  for (const std::size_t step : order) sorted.push_back(std::move(nodes[step]));
  nodes = std::move(sorted);
}

}  // namespace onnx_mem
