#pragma once

#include "runtimes/workload.h"

namespace onnx_mem {

// Two steps through PyTorch's caching allocator: the optimizer's state is made late in the first, among its leftovers.
// When a new segment would pass `limit`, empty ones are released first. A job that runs out goes on regardless, and
// ends with `pinned` above the limit.
Replay replay_pytorch(const Workload& workload, Bytes limit);
// The same with expandable segments, whose unused pages can always be unmapped.
Replay replay_expandable(const Workload& workload);

// Whether the allocator is asked for a block.
inline bool is_allocated(Use use) { return use == Use::Certain || use == Use::Scratch; }

}  // namespace onnx_mem
