#pragma once

#include <mutex>

#include "passes/pass.h"
#include "passes/recipe.h"
#include "runtimes/onnxruntime/heap.h"
#include "runtimes/onnxruntime/provider.h"

namespace onnx_mem::ort {

// What creating a session leaves behind, besides its graph.
struct LoadedSession : Particulars {
  Deployment deployment;
  bool has_half_convolutions = false;  // or any others that are not in float32
  LoadLog log;
  std::vector<Bytes> in_arena;        // weights that kernels have packed there
  std::vector<bool> precedes_result;  // for each block of a workload's scratch
  Bytes bookkeeping = 0;              // the library's own code and its record of the graph
  Bytes tables_on_disk = 0;           // external embeddings, which become resident as their rows are read
  Bytes weights = 0;                  // at the batch that this was made for; folded constants may grow with it

  [[nodiscard]] const Heaps& heaps() const;  // after loading

 private:
  mutable std::once_flag replayed_;
  mutable Heaps heaps_;
};

// For a workload that was made without a graph, this is an empty session with the default options.
const LoadedSession& session_of(const std::shared_ptr<const Particulars>& particulars);

// Optimizes a sized graph at the default level, and plans its buffers. The graph's particulars are a LoadedSession.
Pass create_session(Provider provider, Deployment deployment);

// A recipe's types as ONNX Runtime's own tools make them for the CPU.
Pass convert_for_cpu(Precision precision);

}  // namespace onnx_mem::ort
