#pragma once

#include "app/engine/estimator.h"
#include "app/engine/result.h"

namespace onnx_mem {

// The devices of a scenario that get one graph.
struct Family {
  std::vector<std::size_t> members;
  Estimator estimator;
};
using Families = std::list<Family>;

// The first has the first device, and `first` is its estimator if the caller has that already.
Families families_of(Session& session, Scenario scenario, Estimator::Doubt doubt = Estimator::Doubt::Covered,
                     std::optional<Estimator> first = {});

// Gives a result its devices, and the facts that their verdicts rest on. The families lose their graphs.
void judge_devices(Session& session, Families& families, Detail detail, const Result* of_judge, Result& result);

}  // namespace onnx_mem
