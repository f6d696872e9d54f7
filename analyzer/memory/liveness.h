#pragma once

#include <array>
#include <span>
#include <vector>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// One allocation, alive during the steps [begin, end). A step is a node's position in the graph.
struct Buffer {
  TensorId owner = TensorId::None;
  int begin = 0;
  int end = 0;
  Bytes bytes = 0;
  Role role = Role::Activation;
  bool resident = false;  // there before the first step and after the last: weights, optimizer state

  [[nodiscard]] bool alive_at(int step) const { return begin <= step && step < end; }
};
using Buffers = std::vector<Buffer>;

// A node's outputs are allocated before its inputs are freed, so both count:
//
//   step   0  1  2
//   a      #  #  #    held for the skip connection
//   b      .  #  #
//   y      .  .  #    peak
//
// A view keeps its storage alive. A graph input lives until its last use, and a graph output to the end.
Buffers find_buffers(const Graph& graph);

using BytesByRole = std::array<Bytes, kRoleCount>;
constexpr Bytes bytes_of(const BytesByRole& bytes, Role role) { return bytes[static_cast<std::size_t>(role)]; }

struct Timeline {
  std::vector<BytesByRole> by_role;  // for each step
  std::vector<Bytes> total;
  int peak_step = 0;
  Bytes activation_peak = 0;

  [[nodiscard]] Bytes peak() const { return total[peak_step]; }
};

Timeline timeline_of(std::span<const Buffer> buffers);
Bytes peak_of(std::span<const Buffer> buffers);
Bytes peak_of(const Graph& graph);

// Allocations and frees in the order that they happen, for the buffers that are not resident.
struct Event {
  int buffer = 0;
  bool allocates = false;
};
std::vector<Event> events_of(std::span<const Buffer> buffers);

}  // namespace onnx_mem
