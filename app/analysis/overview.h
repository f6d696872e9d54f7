#pragma once

#include "app/analysis/result.h"

namespace onnx_mem {

struct Failure {
  std::string model;
  std::string message;
  std::string help;
};

struct Findings {
  std::vector<Result> results;
  std::vector<Failure> failures;
  Strings notes;
};

// With a mode, that scenario under each runtime. Without one, the usual scenarios.
void add_overview(Session& session, const Settings& settings, Findings& findings);
// One scenario of inference and one of training, or just the mode that is given.
void add_comparison(Session& session, const Settings& settings, Findings& findings);

}  // namespace onnx_mem
