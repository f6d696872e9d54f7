#pragma once

#include "app/engine/session.h"

namespace onnx_mem {

// Loads ONNX files. A pretrained model is first exported for this size by the Python package, which keeps a cache.
// An Error names the model that cannot be opened.
Session open_models(const Strings& names, const SizeRequest& size, bool trusts_remote_code = false);

}  // namespace onnx_mem
