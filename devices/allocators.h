#pragma once

#include <span>

#include "analyzer/memory/liveness.h"

namespace onnx_mem {

struct Replay {
  Bytes in_use = 0;        // the most in blocks that were handed out
  Bytes pinned = 0;        // the most that could not have been given back to the driver
  Bytes reserved = 0;      // the most that was held
  bool met_limit = false;  // empty segments had to be released
};

// Two steps through PyTorch's caching allocator: the optimizer's state is made late in the first, among its leftovers.
// When a new segment would pass `limit`, empty ones are released first. A job that runs out goes on regardless, and
// ends with `pinned` above the limit.
Replay replay_pytorch(std::span<const Buffer> buffers, std::span<const Event> events, int optimizer_step, Bytes limit);
// The same with expandable segments, whose unused pages can always be unmapped.
Replay replay_expandable(std::span<const Buffer> buffers, std::span<const Event> events, int optimizer_step);

// The first run through ONNX Runtime's arena, which never gives memory back. Weights and inputs lie outside it.
Replay replay_onnxruntime(std::span<const Buffer> buffers, std::span<const Event> events);

}  // namespace onnx_mem
