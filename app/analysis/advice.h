#pragma once

#include "app/analysis/result.h"

namespace onnx_mem {

struct Remedy {
  Strings flags;
  std::string description;
  std::string cost;
  Bytes peak = 0;
  Bytes required = 0;
  Verdict verdict = Verdict::No;
};

struct Advice {
  Result result;                             // as asked
  std::optional<Resolution> max_resolution;  // with the verdict "fits", at this batch
  std::vector<Remedy> remedies;              // those that fit, then those that are tight; the cheapest first

  [[nodiscard]] bool fits() const { return result.devices.front().verdict == Verdict::Fits; }
  [[nodiscard]] bool can_fit() const;
};

// For one device. Without a mode it is about training, if the model can train.
Advice advise(Session& session, Settings settings);

}  // namespace onnx_mem
