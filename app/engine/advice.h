#pragma once

#include "app/engine/remedies.h"

namespace onnx_mem {

// For the request's one device. Without a mode it is about training, if the model can train.
Advice advise(Session& session, Request request, const Latitude& latitude);
// For the result's first device. It is much quicker: it stops once `count` changes fit, and searches no sizes.
Advice first_changes(Session& session, Result result, const Latitude& latitude, std::int64_t count);
// The largest batch below the result's whose peak is within a limit, or 0.
std::int64_t batch_within(Session& session, const Result& result, Bytes limit);

}  // namespace onnx_mem
