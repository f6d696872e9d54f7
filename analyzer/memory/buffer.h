#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "analyzer/ir/tensor.h"

namespace onnx_mem {

// One allocation, alive during the steps [begin, end). A step is a node's position in the graph.
struct Buffer {
  TensorId owner = TensorId::None;
  int begin = 0;
  int end = 0;
  Bytes bytes = 0;
  Role role = Role::Activation;
  bool resident = false;  // there before the first step and after the last: weights, optimizer state
  Purpose purpose = Purpose::Result;

  [[nodiscard]] bool alive_at(int step) const { return begin <= step && step < end; }
};
using Buffers = std::vector<Buffer>;

// Allocations and frees in the order that they happen, for the buffers that are not resident.
struct Event {
  int buffer = 0;
  bool allocates = false;
};

// `buffers` have a begin and an end, and say whether they are resident.
template <typename Range>
std::vector<Event> events_of(const Range& buffers) {
  int steps = 1;
  for (const auto& buffer : buffers) steps = std::max(steps, buffer.end);
  // A counting sort by time: the frees at a step's start come before its allocations.
  std::vector<std::uint32_t> next((2 * static_cast<std::size_t>(steps)) + 3);
  const auto for_each_event = [&](auto visit) {
    for (int index = 0; index < std::ssize(buffers); ++index) {
      if (buffers[index].resident) continue;
      visit((2 * buffers[index].begin) + 1, Event{index, true});
      visit(2 * buffers[index].end, Event{index, false});
    }
  };
  for_each_event([&](int time, Event) { ++next[time + 1]; });
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Event> events(next.back());
  for_each_event([&](int time, Event event) { events[next[time]++] = event; });
  return events;
}

// What an allocator held while it served those events.
struct Replay {
  Bytes in_use = 0;        // the most in blocks that were handed out
  Bytes pinned = 0;        // the most that could not have been given back to the driver
  Bytes reserved = 0;      // the most that was held
  bool met_limit = false;  // empty segments had to be released
};

}  // namespace onnx_mem
