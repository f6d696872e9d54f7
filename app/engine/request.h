#pragma once

#include <optional>
#include <vector>

#include "analyzer/ir/pretrained.h"
#include "analyzer/shapes/request.h"
#include "devices/host.h"
#include "runtimes/runtime.h"

namespace onnx_mem {

// A peak that the user read off the first device.
struct Measurement {
  Bytes peak = 0;
  std::optional<std::int64_t> batch;
  std::optional<double> correction;  // in place of the peak: its ratio to the prediction
};

constexpr std::int64_t kUsualRank = 16;  // of adapters that nobody has given a rank for

// A question about a model.
struct Request {
  SizeRequest size;

  // Where one of these three is open, the engine takes the usual ones.
  std::optional<Mode> mode;
  std::optional<Precision> precision;
  const Runtime* runtime = nullptr;
  // Session::adapted() fills in these three.
  bool from_keras = false;
  std::shared_ptr<const Pretrained> pretrained;
  Precision native = Precision::Native;  // of most weights, if that is a floating-point type

  Recipe recipe;  // all but its mode, its precision and what follows from the rest of the request
  std::int64_t accumulate = 1;

  std::vector<Device> devices;  // at least one
  bool devices_chosen = true;   // or else they are only examples, and no goal for a plan
  Environment environment;
  std::optional<Measurement> measurement;
  std::optional<InputPipeline> host;
  std::size_t threads = 0;  // 0: as many as the machine has
  Facts facts;              // how the request itself was understood
};

}  // namespace onnx_mem
