#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "analyzer/ir/graph.h"
#include "analyzer/memory/buffer.h"

namespace onnx_mem {

// A node's outputs are allocated before its inputs are freed, so both count:
//
//   step   0  1  2
//   a      #  #  #    held for the skip connection
//   b      .  #  #
//   y      .  .  #    peak
//
// A view keeps its storage alive. A graph input lives until its last use, and a graph output to the end.
Buffers find_buffers(const Graph& graph);
// The same, where `size_of` is called once for each buffer, in their order.
Buffers find_buffers(const Graph& graph, const std::function<Bytes(const Tensor&)>& size_of);
[[noreturn]] void throw_over_total();  // of all buffers together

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

}  // namespace onnx_mem
