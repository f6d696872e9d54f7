#include "app/engine/breakdown.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "analyzer/ir/text.h"
#include "app/engine/remat_choice.h"

namespace onnx_mem {
namespace {

constexpr std::size_t kListedTensors = 20;

std::vector<Share> largest_first(const std::map<std::string, Bytes>& bytes_by_name) {
  std::vector<Share> shares;
  shares.reserve(bytes_by_name.size());
  for (const auto& [name, bytes] : bytes_by_name) shares.push_back({name, bytes});
  std::ranges::stable_sort(shares, std::greater(), &Share::bytes);
  return shares;
}

// A path as far as its first numbered part, which is a stage or a block: "blocks.3".
std::string group_of(const std::string& path) {
  std::size_t end = 0;
  for (const std::string& part : split(path, '.')) {
    end += part.size() + 1;
    if (!part.empty() && all_digits(part.substr(part.size() - 1))) break;
  }
  return path.substr(0, end - 1);
}

// Without a wiring, the row has no module and no operator.
TensorRow row_of(const Graph& graph, const std::optional<Wiring>& wiring, const Buffer& buffer) {
  const Tensor& tensor = graph[buffer.owner];
  TensorRow row{.name = tensor.name.text(),
                .type = tensor,
                .bytes = buffer.bytes,
                .role = buffer.role,
                .live = std::pair(buffer.begin, buffer.end)};
  if (!wiring) return row;
  // A weight belongs to the node that reads it.
  int step = wiring->producer(buffer.owner);
  if (step < 0 && !wiring->readers(buffer.owner).empty()) step = wiring->readers(buffer.owner).front();
  if (tensor.origin == Origin::Input) {
    row.module = row.op = "(inputs)";
  } else if (step >= 0 && graph.nodes[step].phase != Phase::Optimizer) {
    row.op = operator_name(graph.nodes[step]);
    row.module = graph.module(graph.nodes[step].module).path;
    if (row.module.empty()) row.module = graph.nodes[step].phase == Phase::Loss ? "(loss)" : "(top level)";
  } else {
    row.module = row.op = step >= 0 ? "(optimizer)" : "(top level)";
  }
  return row;
}

}  // namespace

void break_down(const Graph& graph, const Buffers& buffers, Detail detail, Result& result) {
  result.timeline = timeline_of(buffers);
  const int peak = result.timeline.peak_step;
  result.roles_at_peak = result.timeline.by_role[peak];
  const bool is_brief = detail == Detail::SafeBatches || detail == Detail::Needs;
  if (is_brief) result.timeline.by_role = std::vector<BytesByRole>();
  if (peak < std::ssize(graph.nodes)) {
    result.peak_node = graph.nodes[peak].name.text();
    result.peak_module = graph.module(graph.nodes[peak].module).path;
    result.peak_phase = graph.nodes[peak].phase;
  }
  result.exact = std::ranges::all_of(buffers, [&](const Buffer& buffer) { return graph[buffer.owner].exact; });
  std::optional<Wiring> wiring;
  if (detail != Detail::Needs) wiring.emplace(graph);
  std::map<std::string, Bytes> by_module;
  std::map<std::string, Bytes> by_operator;
  std::vector<const Buffer*> alive;
  for (const Buffer& buffer : buffers) {
    if (detail == Detail::Everything) result.buffers.push_back(row_of(graph, wiring, buffer));
    if (!buffer.alive_at(peak)) continue;
    alive.push_back(&buffer);
    if (is_brief) continue;
    const TensorRow row = row_of(graph, wiring, buffer);
    by_module[graph.file->script ? row.module : group_of(row.module)] += row.bytes;
    by_operator[row.op] += row.bytes;
  }
  result.by_module = largest_first(by_module);
  result.by_operator = largest_first(by_operator);
  const auto listed = std::min(alive.size(), kListedTensors);
  std::ranges::partial_sort(alive, alive.begin() + static_cast<std::ptrdiff_t>(listed), {},
                            [](const Buffer* buffer) { return std::pair(-buffer->bytes, buffer); });
  for (const Buffer* buffer : std::span(alive).first(listed))
    result.peak_tensors.push_back(row_of(graph, wiring, *buffer));
  for (const Node& node : std::span(graph.nodes).first(detail == Detail::Everything ? graph.nodes.size() : 0)) {
    result.step_names.push_back(node.phase == Phase::Forward ? node.name.text()
                                                             : fmt::format("{} ({})", node.name, name_of(node.phase)));
  }
}

std::vector<TensorRow> list_tensors(Session& session, const Scenario& scenario) {
  const Graph graph =
      session.build(session.batch(), scenario.with(choose_remat(session, scenario, Detail::Verdicts).remat.plan));
  const std::optional<Wiring> wiring(graph);
  std::map<TensorId, Buffer> buffers;
  for (const Buffer& buffer : find_buffers(graph)) buffers[buffer.owner] = buffer;
  std::vector<TensorRow> rows;
  for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
    const auto id = static_cast<TensorId>(index);
    const Tensor& tensor = graph[id];
    const auto buffer = buffers.find(graph.storage_of(id));
    const bool owns = buffer != buffers.end() && buffer->first == id;
    if (!tensor.listed && !owns) continue;
    TensorRow row =
        owns ? row_of(graph, wiring, buffer->second)
             : TensorRow{.name = tensor.name.text(), .type = tensor, .bytes = graph.size_of(id), .role = tensor.role};
    if (buffer != buffers.end() && !owns) {
      row.live = {buffer->second.begin, buffer->second.end};
      row.view_of = graph[buffer->first].name.text();
    }
    rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace onnx_mem
