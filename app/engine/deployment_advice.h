#pragma once

#include "app/engine/adjustments.h"
#include "app/engine/result.h"

// What someone who deploys a model in ONNX Runtime can change.
namespace onnx_mem {

struct Change {
  Adjustments adjustments;
  std::string description;
  std::string cost;
};
// Changes of which each saves more than the one before, so the first that fits is the one to make.
using Ladder = std::vector<Change>;

// The session's options, for the result's first device. Each list is independent of the others.
std::vector<Ladder> session_changes(const Result& result);
// Narrower weights on a host, where half precision saves nothing.
Ladder host_quantizations(const Result& result);

// Python that makes these changes to the result's model and session.
Strings onnxruntime_code(const Result& result, const Adjustments& adjustments);

}  // namespace onnx_mem
