#pragma once

#include "app/engine/adjustments.h"
#include "app/engine/scenario.h"

// Advice for people who train with transformers, as code that they can paste.
namespace onnx_mem {

// What the code settles that the scenario has left open.
Adjustments settled_by_recipe(const Scenario& scenario);
// The whole scenario, and not only what has changed: the libraries' defaults are not ours. `name` is the user's
// variable.
Strings trainer_recipe(const Scenario& scenario, std::int64_t batch, std::optional<std::int64_t> tokens);

}  // namespace onnx_mem
