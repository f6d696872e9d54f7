#pragma once

#include "app/engine/estimator.h"
#include "app/engine/result.h"

namespace onnx_mem {

struct RematChoice {
  RematResult remat;
  std::optional<Estimator> estimator;  // of the plan on the first device, if choosing it needed one
};

// The plan that the recipe asks for. The curve of all plans is kept if it was needed, or with Detail::Everything.
RematChoice choose_remat(Session& session, const Scenario& scenario, Detail detail);
// Whether each batch gets a plan of its own.
bool is_replanned(const Recipe& recipe, const Plan& plan);
// Where that is so: the plan that the first device's largest batches get.
Plan plan_at_limit(Session& session, const Scenario& scenario);

}  // namespace onnx_mem
